#include "evenmoe/shuffle.hpp"

#include "adapt.hpp"

namespace evenmoe::python {

void bind_shuffle(nb::module_& module) {
  module.def("shuffle_workspace_bytes", &shuffle_workspace_bytes);
  module.def("shuffle", [](Capsule tokens, Capsule counts, Capsule out, OptionalCapsule totals,
                           std::int64_t expert_start, std::int64_t expert_end, bool is_padded,
                           bool init_with_zeros, RawWorkspace workspace, RawStream stream) {
    const Adapter adapt(totals ? "combine_shuffling" : "split_shuffling");
    const ShuffleTensors tensors{.tokens = adapt.any("tokens", tokens),
                                 .counts = adapt.integers("token_counts", counts),
                                 .out = adapt.any("out", out)};
    const ShuffleOptions options{.expert_start = adapt.narrow("expert_start", expert_start),
                                 .expert_end = adapt.narrow("expert_end", expert_end),
                                 .is_padded = is_padded,
                                 .init_with_zeros = init_with_zeros};
    const auto view = adapt.optional_integers("totals", totals);
    const Unlocked unlocked(tensors.tokens);
    if (view) {
      combine_shuffling(tensors, *view, options, to_workspace(workspace), to_stream(stream));
    } else {
      split_shuffling(tensors, options, to_workspace(workspace), to_stream(stream));
    }
  });
}

}  // namespace evenmoe::python
