#include "evenmoe/align.hpp"

#include "adapt.hpp"

namespace evenmoe::python {
namespace {

constexpr Adapter kAlign("align_block_size");
constexpr Adapter kBatched("batched_align_block_size");

AlignOutputs outputs_of(const Adapter& adapt, Capsule sorted_ids, Capsule expert_ids,
                        Capsule total) {
  return {.sorted_ids = adapt.indices("sorted_ids", sorted_ids),
          .expert_ids = adapt.indices("expert_ids", expert_ids),
          .total = adapt.indices("total", total)};
}

void bind_flat(nb::module_& module) {
  nb::class_<AlignOptions>(module, "AlignOptions")
      .def("__init__",
           [](AlignOptions* self, std::int64_t block_size, std::int64_t num_experts,
              bool pad_sorted_ids, bool cap_length, bool mark_unused, bool ignore_invalid_experts) {
             new (self) AlignOptions{.block_size = kAlign.narrow("block_size", block_size),
                                     .num_experts = kAlign.narrow("num_experts", num_experts),
                                     .pad_sorted_ids = pad_sorted_ids,
                                     .cap_length = cap_length,
                                     .mark_unused = mark_unused,
                                     .ignore_invalid_experts = ignore_invalid_experts};
           });
  module.def("align_sizes", &align_sizes);
  module.def(
      "align_block_size",
      [](Capsule topk_ids, OptionalCapsule expert_map, Capsule sorted_ids, Capsule expert_ids,
         Capsule total, const AlignOptions& options, RawWorkspace workspace, RawStream stream) {
        const TensorView ids = kAlign.integers("topk_ids", topk_ids);
        const std::optional<TensorView> map = kAlign.optional_integers("expert_map", expert_map);
        const AlignOutputs outputs = outputs_of(kAlign, sorted_ids, expert_ids, total);
        const Unlocked unlocked(ids);
        align_block_size(ids, map, outputs, options, to_workspace(workspace), to_stream(stream));
      });
}

void bind_batched(nb::module_& module) {
  nb::class_<BatchedAlignOptions>(module, "BatchedAlignOptions")
      .def("__init__",
           [](BatchedAlignOptions* self, std::int64_t block_size, std::int64_t capacity) {
             new (self) BatchedAlignOptions{.block_size = kBatched.narrow("block_size", block_size),
                                            .capacity = kBatched.narrow("capacity", capacity)};
           });
  module.def("batched_align_sizes", &batched_align_sizes);
  module.def("batched_align_block_size", [](Capsule counts, Capsule sorted_ids, Capsule expert_ids,
                                            Capsule total, const BatchedAlignOptions& options,
                                            RawWorkspace workspace, RawStream stream) {
    const TensorView view = kBatched.integers("counts", counts);
    const AlignOutputs outputs = outputs_of(kBatched, sorted_ids, expert_ids, total);
    const Unlocked unlocked(view);
    batched_align_block_size(view, outputs, options, to_workspace(workspace), to_stream(stream));
  });
}

}  // namespace

void bind_align(nb::module_& module) {
  nb::class_<AlignSizes>(module, "AlignSizes")
      .def_ro("sorted_ids", &AlignSizes::sorted_ids)
      .def_ro("workspace_bytes", &AlignSizes::workspace_bytes);
  bind_flat(module);
  bind_batched(module);
}

}  // namespace evenmoe::python
