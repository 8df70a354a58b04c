// The layer's passes. They take the records of evenmoe._experts.
#include <span>

#include "arguments.hpp"
#include "evenmoe/ep.hpp"
#include "layer/passes.hpp"
#include "layer/ranks.hpp"
#include "layer/unfused.hpp"
#include "ops/route_jobs.hpp"

namespace evenmoe::python {
namespace {

namespace layer = detail::layer;
using Operation = detail::Call::Operation;

using RawProjection =
    std::tuple<Tensor, OptionalTensor, OptionalTensor, Name, std::optional<RawFast>, OptionalTensor,
               OptionalTensor, OptionalTensor, OptionalTensor>;
using RawOptions = std::tuple<Name, bool, bool, double, std::optional<double>, double, double,
                              std::optional<double>, Name, bool, Name, std::optional<Name>, bool,
                              OptionalTensor, OptionalTensor>;
using RawRequest = std::tuple<Tensor, Tensor, Tensor, RawProjection, RawProjection, RawOptions>;
using RawPeers = std::optional<
    std::tuple<ep::Buffer*, std::pair<std::uint32_t, std::uint32_t>, OptionalTensor, bool>>;
using RawUnfused = std::tuple<Tensor, Tensor, OptionalTensor, RawProjection, Name, bool>;

constexpr Name kExperts = "experts";
constexpr Name kBackward = "experts_backward";

layer::Projection projection_of(Arguments& in, const layer::ProjectionNames& names,
                                const RawProjection& raw) {
  const auto& [weights, scales, extra, format, fast, input_scales, a, b, bias] = raw;
  Operand operand = format == to_string(Format::kNone)
                        ? in.floats(names.weights, weights)
                        : in.operand(names.weights, {weights, scales, extra, format, fast});
  operand.input_scales = in.floats(names.input_scales, input_scales);
  layer::Projection projection{
      .names = &names, .weights = operand, .bias = in.floats(names.bias, bias)};
  if (a && b)
    projection.adapter = {in.floats(names.a->weights, *a), in.floats(names.b->weights, *b)};
  return projection;
}

layer::Request request_of(Arguments& in, const RawRequest& raw,
                          const OptionalTensor& pre_activation = {}) {
  const auto& [x, ids, weights, gate_up, down, raw_options] = raw;
  const auto& [kind, gated, interleaved, alpha, limit, up_offset, gate_cap, up_cap, kernel,
               quantize_activations, scale_format, precision, bitwise_invariance, x_elements,
               x_scales] = raw_options;
  const ExpertsOptions options{
      .activation =
          in.activation({kind, gated, interleaved, alpha, limit, up_offset, gate_cap, up_cap}),
      .kernel = in.kernel(kernel),
      .quantize_activations = quantize_activations,
      .scale_format = in.choice<ScaleFormat>("scale_format", scale_format, {"float32", "ue8m0"}),
      .fp8_training = precision.has_value()};
  return {.x = in.floats("x", x),
          .ids = in.integers("ids", ids),
          .weights = in.floats("weights", weights),
          .gate_up = projection_of(in, layer::kGateUp, gate_up),
          .down = projection_of(in, layer::kDown, down),
          .activation = options.activation,
          .precision = layer::precision_of(options, x_elements.has_value()),
          .kernel = options.kernel,
          .bitwise_invariance = bitwise_invariance,
          .pre_activation = in.floats("pre_activation", pre_activation),
          .quantized_x = x_elements ? std::optional(in.operand(
                                          "x", {*x_elements, x_scales, {}, "fp8_row", {}}))
                                    : std::nullopt};
}

layer::ProjectionGradients gradients_of(Arguments& in, const layer::ProjectionNames& names,
                                        const OptionalTensor& weights, const OptionalTensor& bias,
                                        const OptionalTensor& a = {},
                                        const OptionalTensor& b = {}) {
  return {.weights = in.floats(names.weights_gradient, weights),
          .bias = in.floats(names.bias_gradient, bias),
          .a = in.floats(names.a->weights_gradient, a),
          .b = in.floats(names.b->weights_gradient, b)};
}

/// Null on one device. The slot pool grows as it must, with gradients if the experts are trained.
std::unique_ptr<layer::Ranks> ranks_of(Arguments& in, const RawPeers& peers, Operation operation) {
  if (!peers) return nullptr;
  const auto& [buffer, identity, stamp, trained] = *peers;
  const ep::LayerCall call{
      .layer = identity.first, .copy = identity.second, .stamp = in.integers("the stamp", stamp)};
  return std::make_unique<layer::Ranks>(
      *buffer, operation, call,
      trained ? layer::PoolGrowth::kToTrain : layer::PoolGrowth::kAsNeeded);
}

/// Without `result` it makes one, once the request is known to be within the limits. It gives None,
/// with nothing written, if a tensor is declined.
OptionalTensor run_forward(Arguments in, const RawRequest& raw, OptionalTensor result,
                           const OptionalTensor& pre_activation, const RawPeers& peers,
                           const OptionalTensor& given, Stream stream,
                           const detail::RouteJob* route = nullptr) {
  layer::Request request = request_of(in, raw, pre_activation);
  request.route = route;
  if (in.declined()) return std::nullopt;
  const auto ranks = ranks_of(in, peers, Operation::kExperts);
  const layer::Forward forward(request, ranks.get());
  if (!result) result = std::get<0>(raw).new_empty(request.x.size(0), request.x.size(1));
  const TensorView out = in.floats("out", *result);
  if (in.declined()) return std::nullopt;
  const Workspace workspace = in.workspace(request.x, given ? 0 : forward.workspace_bytes(), given);
  {
    const Unlocked unlocked(request.x, peers.has_value());
    forward.run(out, workspace, stream);
  }
  return result;
}

/// For a call that goes round the dispatcher, whose arguments may be of any type.
OptionalTensor try_forward(nb::handle request, const std::optional<nb::handle>& out,
                           const OptionalTensor& workspace, bool grad_enabled, Stream stream) {
  using enum Arguments::Takes;
  RawRequest raw;
  OptionalTensor result;
  if (!nb::try_cast(request, raw) || (out && !nb::try_cast(*out, result))) return std::nullopt;
  return run_forward(Arguments(kExperts, grad_enabled ? kPlainWithoutGradient : kPlain), raw,
                     std::move(result), {}, {}, workspace, stream);
}

/// The same for a request whose ids and weights the router is still to write.
OptionalTensor try_routed(nb::handle request, const Tensor& logits, const RawRouteOptions& options,
                          bool grad_enabled, Stream stream) {
  using enum Arguments::Takes;
  const Arguments::Takes takes = grad_enabled ? kPlainWithoutGradient : kPlain;
  RawRequest raw;
  if (!nb::try_cast(request, raw)) return std::nullopt;
  Arguments in("route", takes);
  const RouteTensors tensors = in.route_tensors({logits, {}, std::get<2>(raw), std::get<1>(raw)});
  if (in.declined()) return std::nullopt;
  const detail::RouteJob route = detail::route_job(tensors, in.route_options(options));
  return run_forward(Arguments(kExperts, takes), raw, {}, {}, {}, {}, stream, &route);
}

auto plan_forward(const RawRequest& raw, const RawPeers& peers) {
  Arguments in(kExperts);
  const layer::Request request = request_of(in, raw);
  const auto ranks = ranks_of(in, peers, Operation::kExperts);
  const ExpertsPlan plan = layer::Forward(request, ranks.get()).plan();
  return std::tuple(to_string(plan.gate_up), to_string(plan.down), plan.workspace_bytes);
}

void run_backward(const RawRequest& raw, const Tensor& pre_activation, const Tensor& grad,
                  const std::array<OptionalTensor, 10>& outputs, bool accumulate,
                  const RawPeers& peers, Stream stream) {
  const auto& [x, weights, gate_up, down, gate_up_bias, down_bias, gate_up_a, gate_up_b, down_a,
               down_b] = outputs;
  Arguments in(kBackward);
  const layer::Request request = request_of(in, raw, pre_activation);
  const layer::Gradients gradients{
      .out = in.floats(layer::kOutGradient, grad),
      .x = in.floats(layer::kXGradient, x),
      .weights = in.floats(layer::kWeightsGradient, weights),
      .gate_up = gradients_of(in, layer::kGateUp, gate_up, gate_up_bias, gate_up_a, gate_up_b),
      .down = gradients_of(in, layer::kDown, down, down_bias, down_a, down_b),
      .accumulate = accumulate};
  const auto ranks = ranks_of(in, peers, Operation::kExpertsBackward);
  const layer::Backward backward(request, gradients, ranks.get());
  const Workspace workspace = in.workspace(request.x, backward.workspace_bytes());
  const Unlocked unlocked(request.x, peers.has_value());
  backward.run(workspace, stream);
}

layer::UnfusedRequest unfused_of(Arguments& in, const RawUnfused& raw) {
  const auto& [input, ids, weights, projection, kernel, bitwise_invariance] = raw;
  return {.input = in.floats("x", input),
          .ids = in.integers("ids", ids),
          .weights = in.floats("weights", weights),
          .projection = projection_of(in, weights ? layer::kDown : layer::kGateUp, projection),
          .kernel = in.kernel(kernel),
          .bitwise_invariance = bitwise_invariance};
}

void project(const RawUnfused& raw, const Tensor& result, Stream stream) {
  Arguments in(kExperts);
  const layer::UnfusedRequest request = unfused_of(in, raw);
  const TensorView out = in.floats("out", result);
  const layer::Unfused unfused(request);
  const Workspace workspace = in.workspace(out, unfused.workspace_bytes());
  const Unlocked unlocked(out);
  unfused.forward(out, workspace, stream);
}

void project_backward(const RawUnfused& raw, const Tensor& grad,
                      const std::array<OptionalTensor, 4>& outputs, Stream stream) {
  const auto& [input, weights, matrices, bias] = outputs;
  Arguments in(kBackward);
  const layer::UnfusedRequest request = unfused_of(in, raw);
  const layer::UnfusedGradients gradients{
      .out = in.floats(layer::kOutGradient, grad),
      .input = in.floats(layer::kXGradient, input),
      .weights = in.floats(layer::kWeightsGradient, weights),
      .projection = gradients_of(in, *request.projection.names, matrices, bias)};
  const layer::Unfused unfused(request);
  const Workspace workspace = in.workspace(request.input, unfused.workspace_bytes(gradients));
  const Unlocked unlocked(request.input);
  unfused.backward(gradients, workspace, stream);
}

}  // namespace

void bind_experts(nb::module_& module) {
  module.def("experts", [](const RawRequest& request, const Tensor& out,
                           const OptionalTensor& pre_activation, const RawPeers& peers,
                           const OptionalTensor& workspace, Stream stream) {
    run_forward(Arguments(kExperts), request, out, pre_activation, peers, workspace, stream);
  });
  module.def("try_experts", &try_forward);
  module.def("try_routed_experts", &try_routed);
  module.def("plan_experts", &plan_forward);
  module.def("experts_backward", &run_backward);
  module.def("project", &project);
  module.def("project_backward", &project_backward);
}

}  // namespace evenmoe::python
