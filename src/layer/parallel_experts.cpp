// The layer across ranks. The matmuls read the dispatched rows, and write over them, in place.
#include "layer/parallel_stages.hpp"

namespace evenmoe {
namespace detail {
namespace {

struct Forward {
  Exchange exchange;
  MatmulJob gate_up;
  MatmulJob down;
  ExpertsPlan plan;
};

Forward prepare(const BufferState& state, const Checker& check, const ExpertsTensors& tensors,
                const ExpertsOptions& options, Workspace workspace) {
  Arena arena(workspace);
  Forward forward{.exchange = prepare_exchange(state, check, arena, tensors, options,
                                               workspace.data != nullptr)};
  check_rows_like_x(check, "out", tensors.out, tensors.x);
  state.check_outside(check, "out", tensors.out);
  const Exchange& exchange = forward.exchange;
  forward.gate_up = prepare_matmul(check, arena, exchange.rows,
                                   {.input = exchange.buffer,
                                    .weights = tensors.gate_up,
                                    .bias = tensors.gate_up_bias,
                                    .activation = options.activation});
  forward.gate_up.pre_activation = checked_pre_activation(check, tensors, exchange.rows);
  forward.down = prepare_matmul(check, arena, exchange.rows,
                                {.input = output_of(forward.gate_up),
                                 .weights = tensors.down,
                                 .bias = tensors.down_bias,
                                 .output = exchange.buffer.data,
                                 .after = &forward.gate_up});
  exchange.use_pool(forward.gate_up, false, state.geometry);
  exchange.use_pool(forward.down, true, state.geometry);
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
  const detail::Exchange& exchange = forward.exchange;
  state_->exchange("experts", stream, [&](detail::Transport& link) {
    // Planning also waits until no peer still multiplies with the slots of the layer before.
    link.plan(exchange.planning, stream);
    link.dispatch(exchange.dispatch, exchange.replicas(), stream);
    backend.matmul(forward.gate_up, forward.plan.gate_up, stream);
    backend.matmul(forward.down, forward.plan.down, stream);
    link.combine({.plan = exchange.planning.plan,
                  .tokens = exchange.planning.tokens,
                  .out = detail::as_matrix(tensors.out),
                  .apply_weights = true},
                 stream);
    link.barrier(stream);
  });
}

}  // namespace ep
}  // namespace evenmoe
