// The layer across ranks. The matmuls read the dispatched rows, and write over them, in place.
#include "layer/parallel_stages.hpp"
#include "layer/projections.hpp"

namespace evenmoe {
namespace detail {
namespace {

struct Forward {
  ParallelCall exchange;
  std::optional<QuantizeJob> quantize;
  Projections projections;
};

/// Each token is quantised once, at home, and travels as fp8.
QuantizeJob send_quantized(const BufferState& state, Arena& arena, const TensorView& x,
                           DispatchRequest& dispatch, MatmulJob& gate_up) {
  gate_up.input = as_matrix(x);
  QuantizeJob job = quantize_input(arena, gate_up, state.options.max_tokens);
  job.from.rows = job.to.rows = x.size(0);
  const auto [elements, scales] =
      state.bytes.planes(state.transport->regions(), state.geometry.capacity, true);
  dispatch.quantized = true;
  dispatch.sources[0] = {.data = static_cast<std::byte*>(gate_up.input.data),
                         .stride = elements.stride};
  dispatch.sources[1] = {.data = static_cast<std::byte*>(gate_up.input_encoding.scales.data),
                         .stride = scales.stride};
  read_quantized(gate_up, {.elements = reinterpret_cast<std::uint8_t*>(elements.data),
                           .scales = reinterpret_cast<float*>(scales.data)});
  return job;
}

Forward prepare(const BufferState& state, const Checker& check, const ExpertsTensors& tensors,
                const ExpertsOptions& options, Workspace workspace) {
  Arena arena(workspace);
  Forward forward{.exchange = prepare_exchange(Call::Operation::kExperts, state, check, arena,
                                               tensors, options, workspace.data != nullptr)};
  check_rows_like_x(check, "out", tensors.out, tensors.x);
  state.check_outside(check, "out", tensors.out);
  ParallelCall& exchange = forward.exchange;
  Projections& projections = forward.projections =
      prepare_projections(check, arena, exchange.rows, tensors, options.activation,
                          {.matrix = exchange.buffer}, exchange.buffer.data);
  if (options.quantize_activations) {
    forward.quantize =
        send_quantized(state, arena, tensors.x, exchange.dispatch, projections.gate_up);
    forward.quantize->scale_format = options.scale_format;
  }
  if (tensors.x.dtype() == DType::kFloat16) {
    // Rows travel weighted, since an expert's output may overflow fp16 where its share does not.
    projections.down.terms.gammas = {.data = state.transport->regions().weights, .row_stride = 1};
  }
  exchange.use_pool(projections.gate_up, false, state.geometry);
  exchange.use_pool(projections.down, true, state.geometry);
  projections.choose_kernels(check, arena, options);
  return forward;
}

}  // namespace
}  // namespace detail

namespace ep {

ExpertsPlan Buffer::plan_experts(const ExpertsTensors& tensors,
                                 const ExpertsOptions& options) const {
  return detail::prepare(*state_, state_->enter("experts"), tensors, options, {}).projections.plan;
}

void Buffer::experts(const ExpertsTensors& tensors, const ExpertsOptions& options,
                     Workspace workspace, Stream stream, const LayerCall& call) try {
  const detail::Entry check = state_->enter("experts");
  detail::Forward forward = detail::prepare(*state_, check, tensors, options, workspace);
  forward.exchange.call.with(call);
  forward.exchange.planning.stamp = detail::stamp_of(check, call);
  detail::check_workspace(check, workspace, forward.projections.plan, tensors);

  const detail::Backend& backend = check.backend();
  const detail::ParallelCall& exchange = forward.exchange;
  state_->exchange(exchange.call, stream, [&](detail::Exchange& link) {
    if (forward.quantize && exchange.planning.tokens > 0)
      backend.quantize(*forward.quantize, stream);
    // Planning also waits until no peer still multiplies with the slots of the layer before.
    link.plan(exchange.planning, stream);
    link.dispatch(exchange.dispatch, exchange.replicas(), stream);
    forward.projections.run(backend, stream);
    link.combine({.plan = exchange.planning.plan,
                  .tokens = exchange.planning.tokens,
                  .out = detail::as_matrix(tensors.out),
                  .apply_weights = forward.projections.down.terms.gammas.data == nullptr},
                 stream);
    link.barrier(stream);
  });
} catch (const Error& error) {
  state_->refuse_and_throw(error, stream);
}

}  // namespace ep
}  // namespace evenmoe
