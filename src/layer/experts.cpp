// The layer's public functions, which convert their arguments for the passes.
#include "evenmoe/experts.hpp"

#include "evenmoe/backward.hpp"
#include "evenmoe/ep.hpp"
#include "layer/passes.hpp"
#include "layer/ranks.hpp"

namespace evenmoe {
namespace {

namespace layer = detail::layer;
using Operation = detail::Call::Operation;

layer::Request request_of(const ExpertsTensors& tensors, const ExpertsOptions& options) {
  return {.x = tensors.x,
          .ids = tensors.ids,
          .weights = tensors.weights,
          .gate_up = {.names = &layer::kGateUp,
                      .weights = tensors.gate_up,
                      .bias = tensors.gate_up_bias,
                      .adapter = tensors.gate_up_lora},
          .down = {.names = &layer::kDown,
                   .weights = tensors.down,
                   .bias = tensors.down_bias,
                   .adapter = tensors.down_lora},
          .activation = options.activation,
          .precision = layer::precision_of(options, tensors.quantized_x.has_value()),
          .kernel = options.kernel,
          .bitwise_invariance = options.bitwise_invariance,
          .pre_activation = tensors.pre_activation,
          .quantized_x = tensors.quantized_x};
}

layer::Gradients gradients_of(const ExpertsGradients& gradients,
                              const ExpertsBackwardOptions& options) {
  return {.out = gradients.out,
          .x = gradients.x,
          .weights = gradients.weights,
          .gate_up = {.weights = gradients.gate_up,
                      .bias = gradients.gate_up_bias,
                      .a = gradients.gate_up_lora_a,
                      .b = gradients.gate_up_lora_b},
          .down = {.weights = gradients.down,
                   .bias = gradients.down_bias,
                   .a = gradients.down_lora_a,
                   .b = gradients.down_lora_b},
          .accumulate = options.accumulate};
}

ExpertsPlan plan_forward(const ExpertsTensors& tensors, const ExpertsOptions& options,
                         layer::Ranks* ranks) {
  const layer::Request request = request_of(tensors, options);
  const layer::Forward forward(request, ranks);
  forward.check_out(tensors.out);
  return forward.plan();
}

}  // namespace

std::int64_t pre_activation_width(std::int64_t gate_up_rows, DType dtype,
                                  const ExpertsOptions& options, std::int64_t gate_up_lora_rank,
                                  std::int64_t down_lora_rank) {
  return layer::pre_activation_width(gate_up_rows, options.activation, layer::precision_of(options),
                                     dtype, {gate_up_lora_rank, down_lora_rank});
}

ExpertsPlan plan_experts(const ExpertsTensors& tensors, const ExpertsOptions& options) {
  return plan_forward(tensors, options, nullptr);
}

void experts(const ExpertsTensors& tensors, const ExpertsOptions& options, Workspace workspace,
             Stream stream) {
  layer::Forward(request_of(tensors, options)).run(tensors.out, workspace, stream);
}

ExpertsPlan plan_experts_backward(const ExpertsTensors& tensors, const ExpertsGradients& gradients,
                                  const ExpertsBackwardOptions& options) {
  return layer::Backward(request_of(tensors, options.forward), gradients_of(gradients, options))
      .plan();
}

void experts_backward(const ExpertsTensors& tensors, const ExpertsGradients& gradients,
                      const ExpertsBackwardOptions& options, Workspace workspace, Stream stream) {
  layer::Backward(request_of(tensors, options.forward), gradients_of(gradients, options))
      .run(workspace, stream);
}

namespace ep {

ExpertsPlan Buffer::plan_experts(const ExpertsTensors& tensors,
                                 const ExpertsOptions& options) const {
  layer::Ranks ranks(*this, Operation::kExperts);
  return plan_forward(tensors, options, &ranks);
}

void Buffer::experts(const ExpertsTensors& tensors, const ExpertsOptions& options,
                     Workspace workspace, Stream stream, const LayerCall& call) try {
  layer::Ranks ranks(*this, Operation::kExperts, call);
  layer::Forward(request_of(tensors, options), &ranks).run(tensors.out, workspace, stream);
} catch (const Error& error) {
  state_->refuse_and_throw(error, stream);
}

ExpertsPlan Buffer::plan_experts_backward(const ExpertsTensors& tensors,
                                          const ExpertsGradients& gradients,
                                          const ExpertsBackwardOptions& options) const {
  layer::Ranks ranks(*this, Operation::kExpertsBackward);
  return layer::Backward(request_of(tensors, options.forward), gradients_of(gradients, options),
                         &ranks)
      .plan();
}

void Buffer::experts_backward(const ExpertsTensors& tensors, const ExpertsGradients& gradients,
                              const ExpertsBackwardOptions& options, Workspace workspace,
                              Stream stream, const LayerCall& call) try {
  layer::Ranks ranks(*this, Operation::kExpertsBackward, call);
  layer::Backward(request_of(tensors, options.forward), gradients_of(gradients, options), &ranks)
      .run(workspace, stream);
} catch (const Error& error) {
  state_->refuse_and_throw(error, stream);
}

}  // namespace ep
}  // namespace evenmoe
