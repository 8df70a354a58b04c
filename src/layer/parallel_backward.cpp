// The layer's backward pass across ranks. The buffer's rows hold the output's gradient, then x,
// then x's gradient; and its weights the routing weights, then their gradient. So training needs no
// more rows than inference.
#include "layer/backward_stages.hpp"
#include "layer/parallel_stages.hpp"

namespace evenmoe {
namespace detail {
namespace {

struct Backward {
  ParallelCall exchange;
  Plane grad_out;
  CombineRequest combine;
  BackwardJobs jobs;
  /// The same gradients for the replicas, which their owners then add.
  ProjectionGradients of_pooled_gate_up;
  ProjectionGradients of_pooled_down;
  std::vector<SlotTensor> gradient_slots;
  std::vector<PoisonJob::Output> parameter_gradients;
};

void prepare_gradient_slots(Backward& backward, const BufferState& state, const Checker& check,
                            const ExpertsGradients& gradients, bool reserved) {
  std::vector<NamedTensor> wanted;
  std::vector<GradientOutput*> outputs;
  const auto add = [&](const char* name, const std::optional<TensorView>& view, auto& job) {
    if (!view || !job) return;
    check_gradient(check, wanted.emplace_back(NamedTensor{.name = name, .view = *view}));
    outputs.push_back(&job->out);
    backward.parameter_gradients.push_back(
        {.data = view->data<std::byte>(), .bytes = view->numel() * size_of(view->dtype())});
  };
  ProjectionGradients& gate_up = backward.of_pooled_gate_up = backward.jobs.of_gate_up;
  ProjectionGradients& down = backward.of_pooled_down = backward.jobs.of_down;
  add("the gradient of gate_up", gradients.gate_up, gate_up.weights);
  add("the gradient of down", gradients.down, down.weights);
  add("the gradient of gate_up_bias", gradients.gate_up_bias, gate_up.bias);
  add("the gradient of down_bias", gradients.down_bias, down.bias);
  if (state.geometry.balance == ep::Balance::kOff) {
    gate_up = down = {};
    return;
  }
  backward.gradient_slots = slots_in_pool(state, check, wanted, PoolHalf::kGradients, reserved);
  for (std::size_t index = 0; index < outputs.size(); ++index) {
    GradientOutput& out = *outputs[index];
    out.data = backward.gradient_slots[index].slots.data;
    out.experts = state.geometry.slots;
    out.accumulate = true;  // Slots hold zeros, and the idle ones need no visit.
    out.source = WeightSource::kPool;
  }
}

Backward prepare(const BufferState& state, const Checker& check, const ExpertsTensors& tensors,
                 const ExpertsGradients& gradients, const ExpertsBackwardOptions& options,
                 Workspace workspace) {
  const bool reserved = workspace.data != nullptr;
  Arena arena(workspace);
  Backward backward{.exchange = prepare_exchange(Call::Operation::kExpertsBackward, state, check,
                                                 arena, tensors, options.forward, reserved)};
  const ParallelCall& exchange = backward.exchange;
  if (!exchange.planning.pooled) {
    check.fail("gate_up", "hold this rank's experts (the shared range has no backward pass)",
               shape_text(tensors.gate_up.data));
  }
  if (!gradients.x || !gradients.weights)
    check.fail("the gradients of x and weights", "be given across ranks", "none");
  check.tensor("the gradient of out", gradients.out, tensors.x.dtype(),
               {{"T", tensors.x.size(0)}, {"H", tensors.x.size(1)}});
  backward.grad_out = plane_to_send(state, check, "the gradient of out", gradients.out);

  auto* const row_weights = reinterpret_cast<float*>(state.transport->regions().weights);
  const RowSource buffer{.matrix = exchange.buffer, .width = state.options.hidden};
  BackwardJobs& jobs = backward.jobs =
      prepare_backward(check, arena, tensors, gradients, options,
                       {.rows = exchange.rows,
                        .grad_out = buffer,
                        .x = buffer,
                        .weights = {.matrix = {.data = row_weights, .row_stride = 1}},
                        .grad_rows = exchange.buffer.data,
                        .grad_weights = row_weights});
  if (jobs.down) exchange.use_pool(jobs.down->matmul, true, state.geometry);
  if (jobs.gate_up) exchange.use_pool(*jobs.gate_up, false, state.geometry);
  if (jobs.routing) exchange.use_pool(jobs.routing->down, true, state.geometry);
  prepare_gradient_slots(backward, state, check, gradients, reserved);
  backward.exchange.call.with(Call::Option::kGateUpGradient, gradients.gate_up.has_value())
      .with(Call::Option::kDownGradient, gradients.down.has_value())
      .with(Call::Option::kGateUpBiasGradient, gradients.gate_up_bias.has_value())
      .with(Call::Option::kDownBiasGradient, gradients.down_bias.has_value());

  state.check_outside(check, "the gradient of x", *gradients.x);
  state.check_outside(check, "the gradient of weights", *gradients.weights);
  backward.combine = {.plan = exchange.planning.plan,
                      .tokens = exchange.planning.tokens,
                      .out = as_matrix(*gradients.x),
                      .weights_out = gradients.weights->data<float>()};
  return backward;
}

void run(const Backward& backward, const Backend& backend, Exchange& link, Stream stream) {
  const ParallelCall& exchange = backward.exchange;
  const BackwardJobs& jobs = backward.jobs;
  DispatchRequest dispatch = exchange.dispatch;
  dispatch.sources[0] = backward.grad_out;
  link.plan(exchange.planning, stream);
  link.dispatch(dispatch, exchange.replicas(), stream);
  if (jobs.down) backend.down_backward(*jobs.down, jobs.plan.down, stream);
  jobs.of_down.run(backend, stream);
  backward.of_pooled_down.run(backend, stream);
  if (jobs.routing) backend.routing_gradient(*jobs.routing, stream);

  if (jobs.of_gate_up.weights) {
    dispatch = exchange.dispatch;
    dispatch.with_weights = false;
    link.barrier(stream);
    link.dispatch(dispatch, {}, stream);
  }
  jobs.of_gate_up.run(backend, stream);
  backward.of_pooled_gate_up.run(backend, stream);

  if (jobs.gate_up) backend.matmul(*jobs.gate_up, jobs.plan.gate_up, stream);
  link.combine(backward.combine, stream);
  // Either way, no peer reads this rank's rows afterwards.
  if (backward.gradient_slots.empty()) return link.barrier(stream);
  link.reduce_slots({.experts_to_copy = exchange.planning.plan.experts_to_copy,
                     .tensors = backward.gradient_slots,
                     .pooled = true},
                    stream);
}

}  // namespace
}  // namespace detail

namespace ep {

ExpertsPlan Buffer::plan_experts_backward(const ExpertsTensors& tensors,
                                          const ExpertsGradients& gradients,
                                          const ExpertsBackwardOptions& options) const {
  return detail::prepare(*state_, state_->enter("experts_backward"), tensors, gradients, options,
                         {})
      .jobs.plan;
}

void Buffer::experts_backward(const ExpertsTensors& tensors, const ExpertsGradients& gradients,
                              const ExpertsBackwardOptions& options, Workspace workspace,
                              Stream stream, const LayerCall& call) try {
  const detail::Entry check = state_->enter("experts_backward");
  detail::Backward backward =
      detail::prepare(*state_, check, tensors, gradients, options, workspace);
  detail::check_workspace(check, workspace, backward.jobs.plan, tensors, gradients);
  backward.exchange.call.with(call).about(detail::stamp_of(check, call), call.stamp ? 1 : 0);
  state_->exchange(backward.exchange.call, stream, [&](detail::Exchange& link) {
    detail::run(backward, check.backend(), link, stream);
    detail::poison_outputs(link, backward.parameter_gradients, stream);
  });
} catch (const Error& error) {
  state_->refuse_and_throw(error, stream);
}

}  // namespace ep
}  // namespace evenmoe
