// align.hpp, shuffle.hpp and swiglu.hpp.
#include "arguments.hpp"
#include "evenmoe/align.hpp"
#include "evenmoe/shuffle.hpp"
#include "evenmoe/swiglu.hpp"

namespace evenmoe::python {
namespace {

using RawAligned = std::vector<Tensor>;  ///< The first three or all four of AlignOutputs.
using RawAlignOptions = std::tuple<Int, Int, bool, bool, bool, bool>;
using RawBatchedOptions = std::pair<Int, Int>;
using RawSwiglu = std::tuple<Tensor, Tensor, OptionalTensor>;
using RawSwigluOptions = std::pair<double, std::optional<double>>;

constexpr Name kAlign = "align_block_size";
constexpr Name kBatched = "batched_align_block_size";

AlignOutputs outputs_of(Arguments& in, const RawAligned& out) {
  AlignOutputs outputs{.sorted_ids = in.integers("sorted_ids", out.at(0)),
                       .expert_ids = in.integers("expert_ids", out.at(1)),
                       .total = in.integers("total", out.at(2))};
  if (out.size() > 3) outputs.scatter_idx = in.integers("scatter_idx", out[3]);
  return outputs;
}

AlignOptions options_of(const Arguments& in, const RawAlignOptions& raw) {
  const auto& [block_size, num_experts, pad, cap_length, mark_unused, ignore_invalid] = raw;
  return {.block_size = in.narrow("block_size", block_size),
          .num_experts = in.narrow("num_experts", num_experts),
          .pad_sorted_ids = pad,
          .cap_length = cap_length,
          .mark_unused = mark_unused,
          .ignore_invalid_experts = ignore_invalid};
}

BatchedAlignOptions options_of(const Arguments& in, const RawBatchedOptions& raw) {
  return {.block_size = in.narrow("block_size", raw.first),
          .capacity = in.narrow("capacity", raw.second)};
}

void align(const Tensor& topk_ids, const OptionalTensor& expert_map, const RawAligned& out,
           const RawAlignOptions& raw_options, Stream stream) {
  Arguments in(kAlign);
  const TensorView ids = in.integers("topk_ids", topk_ids);
  const std::optional<TensorView> map = in.integers("expert_map", expert_map);
  const AlignOutputs outputs = outputs_of(in, out);
  const AlignOptions options = options_of(in, raw_options);
  const Workspace workspace = in.workspace(ids, align_sizes(ids.numel(), options).workspace_bytes);
  const Unlocked unlocked(ids);
  align_block_size(ids, map, outputs, options, workspace, stream);
}

void align_batched(const Tensor& raw_counts, const RawAligned& out,
                   const RawBatchedOptions& raw_options, Stream stream) {
  Arguments in(kBatched);
  const TensorView counts = in.integers("counts", raw_counts);
  const AlignOutputs outputs = outputs_of(in, out);
  const BatchedAlignOptions options = options_of(in, raw_options);
  const AlignSizes sizes = batched_align_sizes(counts.numel(), options);
  const Workspace workspace = in.workspace(counts, sizes.workspace_bytes);
  const Unlocked unlocked(counts);
  batched_align_block_size(counts, outputs, options, workspace, stream);
}

/// With totals it combines, and without them it splits.
void shuffle(const Tensor& tokens, const Tensor& counts, const Tensor& out,
             const OptionalTensor& raw_totals, const std::tuple<Int, Int, bool, bool>& raw_options,
             Stream stream) {
  Arguments in(raw_totals ? "combine_shuffling" : "split_shuffling");
  const auto& [start, end, is_padded, init_with_zeros] = raw_options;
  const ShuffleTensors tensors{.tokens = in.any("tokens", tokens),
                               .counts = in.integers("token_counts", counts),
                               .out = in.any("out", out)};
  const std::optional<TensorView> totals = in.integers("totals", raw_totals);
  const ShuffleOptions options{.expert_start = in.narrow("expert_start", start),
                               .expert_end = in.narrow("expert_end", end),
                               .is_padded = is_padded,
                               .init_with_zeros = init_with_zeros};
  const Workspace workspace = in.workspace(
      tensors.tokens, shuffle_workspace_bytes(tensors.counts.size(0), tensors.counts.size(1)));
  const Unlocked unlocked(tensors.tokens);
  if (totals) return combine_shuffling(tensors, *totals, options, workspace, stream);
  split_shuffling(tensors, options, workspace, stream);
}

SwigluTensors tensors_of(Arguments& in, const RawSwiglu& raw) {
  const auto& [a, out, rows] = raw;
  return {.a = in.any("a", a),
          .out = in.any("out", out),
          .rows = in.integers("the routing's row count", rows)};
}

SwigluOptions options_of(const RawSwigluOptions& raw) {
  return {.alpha = static_cast<float>(raw.first),
          .limit = static_cast<float>(raw.second.value_or(SwigluOptions().limit))};
}

void run_swiglu(const RawSwiglu& raw, const RawSwigluOptions& options,
                const std::array<OptionalTensor, 4>& raw_scales, bool saturate_inf, Stream stream) {
  Arguments in("swiglu");
  const SwigluTensors tensors = tensors_of(in, raw);
  const SwigluScales scales{.input = in.any("input_scale", raw_scales[0]),
                            .expected = in.any("expected_scale", raw_scales[1]),
                            .actual = in.any("actual_scale", raw_scales[2]),
                            .checksum = in.any("checksum", raw_scales[3]),
                            .saturate_inf = saturate_inf};
  const Unlocked unlocked(tensors.a);
  swiglu(tensors, options_of(options), scales, stream);
}

/// The gradient of `out` stands in its place.
void run_swiglu_backward(const RawSwiglu& raw, const Tensor& grad_a,
                         const RawSwigluOptions& options, Stream stream) {
  Arguments in("swiglu_backward");
  const auto [a, grad_out, rows] = tensors_of(in, raw);
  const SwigluGradients gradients{.out = grad_out, .a = in.floats("the gradient of a", grad_a)};
  const Unlocked unlocked(a);
  swiglu_backward(a, rows, gradients, options_of(options), stream);
}

}  // namespace

void bind_rows(nb::module_& module) {
  module.def("aligned_length", [](Int picks, const RawAlignOptions& options) {
    return align_sizes(picks, options_of(Arguments(kAlign), options)).sorted_ids;
  });
  module.def("batched_aligned_length", [](Int experts, const RawBatchedOptions& options) {
    return batched_align_sizes(experts, options_of(Arguments(kBatched), options)).sorted_ids;
  });
  module.def("align_block_size", &align);
  module.def("batched_align_block_size", &align_batched);
  module.def("shuffle_workspace_bytes", &shuffle_workspace_bytes);
  module.def("shuffle", &shuffle);
  module.def("swiglu", &run_swiglu);
  module.def("swiglu_backward", &run_swiglu_backward);
}

}  // namespace evenmoe::python
