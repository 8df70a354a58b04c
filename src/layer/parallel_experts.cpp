// The layer across ranks. The matmuls read the dispatched rows, and write over them, in place.
#include <algorithm>
#include <vector>

#include "ep/state.hpp"
#include "layer/stages.hpp"

namespace evenmoe {
namespace detail {
namespace {

struct Forward {
  PlanRequest planning;
  DispatchRequest dispatch;
  std::vector<SlotTensor> slots;
  MatmulJob gate_up;
  MatmulJob down;
  ExpertsPlan plan;
};

PlanRequest take_plan(Arena& arena, const Geometry& geometry) {
  const auto take = [&](std::int64_t count) { return arena.take<std::int32_t>(count); };
  const std::int64_t groups = geometry.groups();
  // A rank computes its own experts, and those of one other rank.
  const bool imports = geometry.ranks > 1 && geometry.balance != ep::Balance::kOff;
  const int most_groups =
      max_groups(geometry.capacity, geometry.local_experts * std::int64_t{imports ? 2 : 1});
  return {.plan = {.dst = take(geometry.picks),
                   .cu_seqlens = take(groups),
                   .experts_to_copy = take(std::int64_t{geometry.ranks} * geometry.slots),
                   .zero_fill_ranges = take(2 * groups),
                   .remote_stats = take(2),
                   .dup_groups = take(std::int64_t{3} * geometry.capacity),
                   .dup_loffs = take(geometry.capacity),
                   .dup_counts = take(2)},
          .layout = {.groups = arena.take<Group>(most_groups),
                     .claims = arena.take<std::uint32_t>(kClaimCounters),
                     .max_groups = most_groups,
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

void use_pool(MatmulJob& job, const Geometry& geometry, const SlotTensor& weights,
              const SlotTensor* bias) {
  job.pool = {.data = weights.slots.data,
              .expert_stride = weights.slots.stride / size_of(job.input.dtype),
              .experts = geometry.slots,
              .bias = job.bias};
  if (bias == nullptr) return;
  job.pool.bias.data = bias->slots.data;
  job.pool.bias.row_stride = bias->slots.stride / size_of(job.pool.bias.dtype);
}

/// Without a workspace, only the sizes and the plan are of use.
Forward prepare(const BufferState& state, const Checker& check, const ExpertsTensors& tensors,
                const ExpertsOptions& options, Workspace workspace) {
  const Geometry& geometry = state.geometry;
  check_experts(check, tensors, options);
  check_rows_like_x(check, "out", tensors.out, tensors.x);
  if (tensors.pre_activation)
    check.fail("pre_activation", "be absent across ranks, where there is no backward pass",
               "a tensor");
  const Plane x = rows_to_send(state, check, tensors.x);
  check.tensor("ids", tensors.ids, Elements::kInteger, {{"T"}, {"the buffer's K", geometry.top_k}});
  state.check_outside(check, "weights", tensors.weights);
  state.check_outside(check, "out", tensors.out);
  const bool pooled = tensors.gate_up.size(0) == geometry.local_experts;
  if (!pooled && tensors.gate_up.size(0) != geometry.groups()) {
    check.fail("gate_up",
               concat("hold this rank's m=", geometry.local_experts,
                      " experts, or the E+B=", geometry.groups(), " of the shared range"),
               shape_text(tensors.gate_up));
  }

  Arena arena(workspace);
  const auto tokens = static_cast<int>(tensors.x.size(0));
  Forward forward{.planning = take_plan(arena, geometry)};
  forward.planning.ids = as_matrix(tensors.ids);
  forward.planning.tokens = tokens;
  forward.planning.pooled = pooled;
  forward.dispatch = {.plan = forward.planning.plan,
                      .tokens = tokens,
                      .sources = {x},
                      .weights = as_matrix(tensors.weights),
                      .with_weights = true,
                      .zero_padding = false};

  const Rows rows{.layout = forward.planning.layout,
                  .most = geometry.capacity,
                  .expected_in_group = expected_group_rows(geometry, tokens)};
  const Matrix buffer{.data = state.transport->regions().rows,
                      .row_stride = state.options.hidden,
                      .column_stride = 1,
                      .dtype = state.options.dtype};
  forward.gate_up = prepare_matmul(check, arena, rows,
                                   {.input = buffer,
                                    .weights = tensors.gate_up,
                                    .bias = tensors.gate_up_bias,
                                    .activation = options.activation});
  forward.down = prepare_matmul(check, arena, rows,
                                {.input = output_of(forward.gate_up),
                                 .weights = tensors.down,
                                 .bias = tensors.down_bias,
                                 .output = buffer.data,
                                 .after = &forward.gate_up});

  if (geometry.balance != ep::Balance::kOff) {
    std::vector<NamedTensor> parameters{{.name = "gate_up", .view = tensors.gate_up},
                                        {.name = "down", .view = tensors.down}};
    if (tensors.gate_up_bias)
      parameters.push_back({.name = "gate_up_bias", .view = *tensors.gate_up_bias});
    if (tensors.down_bias) parameters.push_back({.name = "down_bias", .view = *tensors.down_bias});
    forward.slots = pooled ? slots_in_pool(state, check, parameters, workspace.data != nullptr)
                           : slots_in_range(state, check, parameters);
    if (pooled) {
      use_pool(forward.gate_up, geometry, forward.slots[0],
               tensors.gate_up_bias ? &forward.slots[2] : nullptr);
      use_pool(forward.down, geometry, forward.slots[1],
               tensors.down_bias ? &forward.slots.back() : nullptr);
    }
  }
  forward.plan = plan_matmuls(check, forward.gate_up, forward.down, options.kernel, arena);
  return forward;
}

}  // namespace
}  // namespace detail

namespace ep {

ExpertsPlan Buffer::plan_experts(const ExpertsTensors& tensors,
                                 const ExpertsOptions& options) const {
  return detail::prepare(*state_, state_->enter("experts"), tensors, options, {}).plan;
}

void Buffer::experts(const ExpertsTensors& tensors, const ExpertsOptions& options,
                     Workspace workspace, Stream stream) {
  const detail::Checker check = state_->enter("experts");
  const detail::Forward forward = detail::prepare(*state_, check, tensors, options, workspace);
  detail::check_workspace(check, workspace, forward.plan, tensors);

  const detail::Backend& backend = check.backend();
  const detail::PlanArrays& plan = forward.planning.plan;
  state_->exchange("experts", stream, [&](detail::Transport& link) {
    // Planning also waits until no peer still multiplies with the slots of the layer before.
    link.plan(forward.planning, stream);
    link.dispatch(forward.dispatch,
                  {.experts_to_copy = plan.experts_to_copy,
                   .tensors = forward.slots,
                   .pooled = forward.planning.pooled},
                  stream);
    backend.matmul(forward.gate_up, forward.plan.gate_up, stream);
    backend.matmul(forward.down, forward.plan.down, stream);
    link.combine({.plan = plan,
                  .tokens = forward.planning.tokens,
                  .out = detail::as_matrix(tensors.out),
                  .apply_weights = true},
                 stream);
    link.barrier(stream);
  });
}

}  // namespace ep
}  // namespace evenmoe
