#include "layer/parallel_stages.hpp"

#include <algorithm>

namespace evenmoe::detail {
namespace {

PlanRequest take_plan(Arena& arena, const Geometry& geometry) {
  const auto take = [&](std::int64_t count) { return arena.take<std::int32_t>(count); };
  const std::int64_t groups = geometry.groups();
  // A rank computes its own experts, and those of one other rank.
  const bool imports = geometry.ranks > 1 && geometry.balance != ep::Balance::kOff;
  const int layout_groups =
      max_groups(geometry.capacity, geometry.local_experts * std::int64_t{imports ? 2 : 1});
  return {.plan = {.dst = take(geometry.picks),
                   .cu_seqlens = take(groups),
                   .experts_to_copy = take(std::int64_t{geometry.ranks} * geometry.slots),
                   .zero_fill_ranges = take(2 * groups),
                   .remote_stats = take(2),
                   .dup_groups = take(std::int64_t{3} * geometry.capacity),
                   .dup_loffs = take(geometry.capacity),
                   .dup_counts = take(2)},
          .layout = {.groups = arena.take<Group>(layout_groups),
                     .claims = arena.take<std::uint32_t>(kClaimCounters),
                     .max_groups = layout_groups,
                     .padding = geometry.padding}};
}

/// Only this rank's tokens are known to the host. Its peers likely have as many; but they may be
/// full while it is empty, so a large buffer never counts on fewer than a few rows an expert.
int expected_group_rows(const Geometry& geometry, int tokens) {
  constexpr int kFewRows = 8;
  const auto mean = [&](int picks) {
    return ceil_div(picks, std::min(std::max(picks, 1), geometry.local_experts));
  };
  return std::max(mean(tokens * geometry.top_k), std::min(mean(geometry.picks), kFewRows));
}

}  // namespace

void ParallelCall::use_pool(MatmulJob& job, bool down, const Geometry& geometry) const {
  if (!planning.pooled || slots.empty()) return;
  const auto& [weights, bias, scales] = down ? pooled_down : pooled_gate_up;
  job.pool = {.data = weights.data,
              .expert_stride = weights.stride / size_of(job.weights.dtype),
              .experts = geometry.slots,
              .bias = job.bias,
              .scales = scales.data,
              .scales_expert_stride = scales.stride / size_of(job.weights.encoding.scales.dtype)};
  if (job.bias.data == nullptr) return;
  job.pool.bias.data = bias.data;
  job.pool.bias.row_stride = bias.stride / size_of(job.bias.dtype);
}

std::int32_t* stamp_of(const Checker& check, const ep::LayerCall& call) {
  if (!call.stamp) return nullptr;
  check.tensor("the stamp", *call.stamp, DType::kInt32, {{"", 1}});
  return call.stamp->data<std::int32_t>();
}

ParallelCall prepare_exchange(Call::Operation operation, const BufferState& state,
                              const Checker& check, Arena& arena, const ExpertsTensors& tensors,
                              const ExpertsOptions& options, bool reserved) {
  const Geometry& geometry = state.geometry;
  check_experts(check, tensors, options);
  const Plane x = rows_to_send(state, check, tensors.x);
  check.tensor("ids", tensors.ids, Elements::kInteger, {{"T"}, {"the buffer's K", geometry.top_k}});
  state.check_outside(check, "weights", tensors.weights);
  const bool pooled = tensors.gate_up.data.size(0) == geometry.local_experts;
  if (!pooled && tensors.gate_up.data.size(0) != geometry.groups()) {
    check.fail("gate_up",
               concat("hold this rank's m=", geometry.local_experts,
                      " experts, or the E+B=", geometry.groups(), " of the shared range"),
               shape_text(tensors.gate_up.data));
  }

  if (tensors.pre_activation) state.check_outside(check, "pre_activation", *tensors.pre_activation);

  const auto tokens = static_cast<int>(tensors.x.size(0));
  ParallelCall exchange{.call = Call(operation), .planning = take_plan(arena, geometry)};
  exchange.call.with(Call::Option::kQuantizeActivations, options.quantize_activations);
  exchange.call.with(Call::Option::kUe8m0,
                     options.quantize_activations && options.scale_format == ScaleFormat::kUe8m0);
  exchange.planning.ids = as_matrix(tensors.ids);
  exchange.planning.tokens = tokens;
  exchange.planning.pooled = pooled;
  exchange.dispatch = {.plan = exchange.planning.plan,
                       .tokens = tokens,
                       .sources = {x},
                       .weights = as_matrix(tensors.weights),
                       .with_weights = true,
                       .zero_padding = false};
  exchange.rows = {.layout = exchange.planning.layout,
                   .most = geometry.capacity,
                   .expected_in_group = expected_group_rows(geometry, tokens),
                   .name = "NvS"};
  exchange.buffer = {.data = state.transport->regions().rows,
                     .row_stride = state.options.hidden,
                     .column_stride = 1,
                     .dtype = state.options.dtype};
  if (geometry.balance == ep::Balance::kOff) return exchange;

  std::vector<NamedTensor> parameters;
  std::vector<Plane*> places;
  const auto add = [&](const char* name, const std::optional<TensorView>& view, Plane& place) {
    if (!view) return;
    parameters.push_back({.name = name, .view = *view});
    places.push_back(&place);
    exchange.call.with(name, *view);
  };
  exchange.call.with(options.activation).with(pooled ? "own" : "range", tensors.gate_up.data);
  add("gate_up", tensors.gate_up.data, exchange.pooled_gate_up.weights);
  add("down", tensors.down.data, exchange.pooled_down.weights);
  add("gate_up_bias", tensors.gate_up_bias, exchange.pooled_gate_up.bias);
  add("down_bias", tensors.down_bias, exchange.pooled_down.bias);
  add("the scales of gate_up", tensors.gate_up.scales, exchange.pooled_gate_up.scales);
  add("the scales of down", tensors.down.scales, exchange.pooled_down.scales);
  exchange.slots = pooled ? slots_in_pool(state, check, parameters, PoolHalf::kWeights, reserved)
                          : slots_in_range(state, check, parameters);
  for (std::size_t index = 0; index < places.size(); ++index) {
    *places[index] = exchange.slots[index].slots;
  }
  return exchange;
}

}  // namespace evenmoe::detail
