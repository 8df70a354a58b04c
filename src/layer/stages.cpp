#include "layer/stages.hpp"

#include <cmath>

#include "core/message.hpp"

namespace evenmoe::detail {

void check_activation(const Checker& check, const Activation& activation) {
  check.range("activation.kind", static_cast<int>(activation.kind), 0,
              static_cast<int>(ActivationKind::kIdentity));
  check.finite("activation.alpha", activation.alpha);
  check.finite("activation.up_offset", activation.up_offset);
  if (std::isnan(activation.limit) || activation.limit <= 0) {
    check.fail("activation.limit", "be positive", concat(activation.limit));
  }
  if (activation.alpha != 1 && activation.kind != ActivationKind::kSilu) {
    check.fail("activation.alpha", "be 1 for any kind but silu", concat(activation.alpha));
  }
  if (!activation.gated && activation.interleaved) {
    check.fail("activation.interleaved", "be false without a gate", "true");
  }
  if (!activation.gated && activation.up_offset != 0) {
    check.fail("activation.up_offset", "be 0 without a gate", concat(activation.up_offset));
  }
}

SortJob prepare_sort(const Checker& check, Arena& arena, const TensorView& ids,
                     std::int64_t experts, std::string_view owner) {
  if (experts < 1 || experts > kMaxExperts) {
    check.fail(owner, concat("hold from 1 to ", kMaxExperts, " experts"), concat(experts));
  }
  check.range("the number of tokens", ids.size(0), 0, kMaxRows);
  check.range("the number of ids a token", ids.size(1), 0, kMaxRows);
  check.range("the number of ids", ids.numel(), 0, kMaxRows);
  SortJob job{.ids = as_matrix(ids),
              .slots = static_cast<int>(ids.numel()),
              .top_k = static_cast<int>(ids.size(1)),
              .experts = static_cast<int>(experts)};
  job.layout.max_groups = max_groups(job.slots, experts);
  job.layout.groups = arena.take<Group>(job.layout.max_groups);
  job.layout.row_slot = arena.take<std::int32_t>(job.slots);
  job.layout.slot_row = arena.take<std::int32_t>(job.slots);
  job.layout.claims = arena.take<std::uint32_t>(kClaimCounters);
  job.scratch = arena.take<std::int32_t>(sort_scratch_size(job.experts));
  return job;
}

MatmulJob prepare_matmul(const Checker& check, Arena& arena, const SortJob& sort,
                         const Projection& projection) {
  const TensorView& weights = projection.weights;
  const std::int64_t width = weights.size(1) / (projection.activation.gated ? 2 : 1);
  check.range("an expert's input width", weights.size(2), 1, kMaxWidth);
  check.range("an expert's output width", width, 1, kMaxWidth);
  MatmulJob job{.layout = sort.layout,
                .max_rows = sort.slots,
                .input = projection.input,
                .slots_per_input = projection.slots_per_input,
                .weights = {.data = weights.data(),
                            .expert_stride = weights.stride(0),
                            .channel_stride = weights.stride(1),
                            .depth_stride = weights.stride(2),
                            .experts = sort.experts},
                .bias = as_matrix(projection.bias),
                .activation = projection.activation,
                .width = static_cast<int>(width),
                .depth = static_cast<int>(weights.size(2))};
  job.output = arena.take(sort.slots * width * size_of(weights.dtype()));
  job.scratch = arena.take(check.backend().matmul_scratch_bytes(weights.dtype(), job.depth));
  return job;
}

}  // namespace evenmoe::detail
