// The layer's passes. They take the records of evenmoe._experts, with PyTorch's own tensors.
#include <nanobind/stl/vector.h>

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <tuple>
#include <utility>
#include <vector>

#include "adapt.hpp"
#include "dlpack.hpp"
#include "evenmoe/ep.hpp"
#include "layer/passes.hpp"
#include "layer/ranks.hpp"
#include "layer/unfused.hpp"

namespace evenmoe::python {
namespace {

namespace layer = detail::layer;
using Operation = detail::Call::Operation;
using Tensor = nb::handle;  ///< Or None.

constexpr Adapter kExperts("experts");
constexpr Adapter kBackward("experts_backward");

using RawProjection = std::tuple<Tensor, Tensor, Tensor, std::optional<std::vector<std::int64_t>>>;
using RawOptions = std::tuple<std::string_view, bool, bool, double, std::optional<double>, double,
                              std::string_view, bool, std::string_view>;
using RawRequest = std::tuple<Tensor, Tensor, Tensor, RawProjection, RawProjection, RawOptions>;
using RawGradients = std::tuple<Tensor, Tensor, Tensor, Tensor, Tensor, Tensor>;
using RawPeers = std::tuple<ep::Buffer*, std::pair<std::uint32_t, std::uint32_t>, Tensor, bool>;
using RawUnfused = std::tuple<Tensor, Tensor, Tensor, RawProjection, std::string_view>;

layer::Projection projection_from(Viewer& view, const layer::ProjectionNames& names,
                                  const RawProjection& raw) {
  const auto& [weights, scales, bias, encoding] = raw;
  Operand operand(encoding ? view.any(names.weights, weights)
                           : view.floats(names.weights, weights));
  if (encoding) {
    operand.format = static_cast<Format>(encoding->at(0));
    if (!scales.is_none()) operand.scales = view.any(names.weights, scales);
    if (encoding->size() > 1) operand.fast = {.rows = encoding->at(1), .columns = encoding->at(2)};
  }
  return {.names = &names, .weights = operand, .bias = view.optional_floats(names.bias, bias)};
}

ExpertsOptions options_from(const RawOptions& raw) {
  const auto& [kind, gated, interleaved, alpha, limit, up_offset, kernel, quantize_activations,
               scale_format] = raw;
  return {.activation = kExperts.activation(kind, gated, interleaved, alpha, limit, up_offset),
          .kernel = kExperts.kernel(kernel),
          .quantize_activations = quantize_activations,
          .scale_format = static_cast<ScaleFormat>(
              kExperts.choice("scale_format", scale_format, {"float32", "ue8m0"}))};
}

layer::Request request_from(Viewer& view, const RawRequest& raw,
                            Tensor pre_activation = nb::none()) {
  const auto& [x, ids, weights, gate_up, down, raw_options] = raw;
  const ExpertsOptions options = options_from(raw_options);
  return {.x = view.floats("x", x),
          .ids = view.integers("ids", ids),
          .weights = view.floats("weights", weights),
          .gate_up = projection_from(view, layer::kGateUp, gate_up),
          .down = projection_from(view, layer::kDown, down),
          .activation = options.activation,
          .precision = layer::precision_of(options),
          .kernel = options.kernel,
          .pre_activation = view.optional_floats("pre_activation", pre_activation)};
}

layer::ProjectionGradients gradients_from(Viewer& view, const layer::ProjectionNames& names,
                                          Tensor weights, Tensor bias) {
  return {.weights = view.optional_floats(names.weights_gradient, weights),
          .bias = view.optional_floats(names.bias_gradient, bias)};
}

/// Null on one device. The slot pool grows as it must, with gradients if the experts are trained.
std::unique_ptr<layer::Ranks> ranks_from(Viewer& view, const std::optional<RawPeers>& peers,
                                         Operation operation, RawStream stream = {}) {
  if (!peers) return nullptr;
  const auto& [buffer, identity, stamp, trained] = *peers;
  ep::LayerCall call{.layer = identity.first, .copy = identity.second};
  if (!stamp.is_none()) call.stamp = view.integers("the stamp", stamp);
  const auto reserve = [owner = buffer, gradients = trained,
                        stream](std::span<const TensorView> parameters) {
    owner->reserve(parameters, gradients, to_stream(stream));
  };
  return std::make_unique<layer::Ranks>(*buffer, operation, call, reserve);
}

/// Runs `body` on a workspace from `allocate`. Ranks that are threads of one process wait for each
/// other on the host, so they release the GIL on a GPU too.
template <class Body>
void run(const nb::callable& allocate, std::size_t bytes, const TensorView& x, bool across_ranks,
         Body body) {
  const nb::object memory = allocate(bytes);
  const Workspace workspace = to_workspace({nb::cast<std::uintptr_t>(memory.attr("data_ptr")()),
                                            nb::cast<std::size_t>(memory.attr("nbytes"))});
  std::optional<nb::gil_scoped_release> unlocked;
  if (across_ranks || x.device().type == DeviceType::kCpu) unlocked.emplace();
  body(workspace);
}

/// The whole op in one call, result and workspace included. None, with nothing written, if it is
/// declined.
nb::object try_forward(const Dlpack& dlpack, nb::handle arguments, nb::object result,
                       std::optional<RawWorkspace> workspace, bool grad_enabled, RawStream stream) {
  RawRequest raw;
  if (!nb::try_cast(arguments, raw)) return nb::none();
  Viewer view(dlpack, kExperts,
              grad_enabled ? Viewer::Takes::kPlainWithoutGradient : Viewer::Takes::kPlain);
  const layer::Request request = request_from(view, raw);
  std::optional<TensorView> out = view.optional_floats("out", result);
  if (view.declined()) return nb::none();
  const layer::Forward forward(request);  // It checks every limit, before anything is allocated.
  if (!out) {
    result = dlpack.new_empty(std::get<0>(raw), request.x.size(0), request.x.size(1));
    out = view.floats("out", result);
    if (view.declined()) return nb::none();
  }
  std::shared_ptr<void> own;
  if (!workspace) {
    const std::size_t bytes = forward.workspace_bytes();
    own = dlpack.allocate(request.x.device(), bytes);
    if (!own) return nb::none();
    workspace = {reinterpret_cast<std::uintptr_t>(own.get()), bytes};
  }
  {
    const Unlocked unlocked(request.x);
    forward.run(*out, to_workspace(*workspace), to_stream(stream));
  }
  return result;
}

auto plan_forward(const Dlpack& dlpack, const RawRequest& raw,
                  const std::optional<RawPeers>& peers) {
  Viewer view(dlpack, kExperts);
  const layer::Request request = request_from(view, raw);
  const auto ranks = ranks_from(view, peers, Operation::kExperts);
  const ExpertsPlan plan = layer::Forward(request, ranks.get()).plan();
  return std::tuple(to_string(plan.gate_up), to_string(plan.down), plan.workspace_bytes);
}

void run_forward(const Dlpack& dlpack, const RawRequest& raw,
                 const std::pair<Tensor, Tensor>& outputs, const std::optional<RawPeers>& peers,
                 const nb::callable& allocate, RawStream stream) {
  const auto& [result, pre_activation] = outputs;
  Viewer view(dlpack, kExperts);
  const layer::Request request = request_from(view, raw, pre_activation);
  const TensorView out = view.floats("out", result);
  const auto ranks = ranks_from(view, peers, Operation::kExperts, stream);
  const layer::Forward forward(request, ranks.get());
  run(allocate, forward.workspace_bytes(), request.x, peers.has_value(),
      [&](Workspace workspace) { forward.run(out, workspace, to_stream(stream)); });
}

void run_backward(const Dlpack& dlpack, const RawRequest& raw, Tensor pre_activation, Tensor grad,
                  const RawGradients& outputs, bool accumulate,
                  const std::optional<RawPeers>& peers, const nb::callable& allocate,
                  RawStream stream) {
  const auto& [x, weights, gate_up, down, gate_up_bias, down_bias] = outputs;
  Viewer view(dlpack, kBackward);
  const layer::Request request = request_from(view, raw, pre_activation);
  const layer::Gradients gradients{
      .out = view.floats(layer::kOutGradient, grad),
      .x = view.optional_floats(layer::kXGradient, x),
      .weights = view.optional_floats(layer::kWeightsGradient, weights),
      .gate_up = gradients_from(view, layer::kGateUp, gate_up, gate_up_bias),
      .down = gradients_from(view, layer::kDown, down, down_bias),
      .accumulate = accumulate};
  const auto ranks = ranks_from(view, peers, Operation::kExpertsBackward, stream);
  const layer::Backward backward(request, gradients, ranks.get());
  run(allocate, backward.workspace_bytes(), request.x, peers.has_value(),
      [&](Workspace workspace) { backward.run(workspace, to_stream(stream)); });
}

layer::UnfusedRequest unfused_from(Viewer& view, const RawUnfused& raw) {
  const auto& [input, ids, weights, projection, kernel] = raw;
  return {.input = view.floats("x", input),
          .ids = view.integers("ids", ids),
          .weights = view.optional_floats("weights", weights),
          .projection =
              projection_from(view, weights.is_none() ? layer::kGateUp : layer::kDown, projection),
          .kernel = kExperts.kernel(kernel)};
}

void project(const Dlpack& dlpack, const RawUnfused& raw, Tensor result,
             const nb::callable& allocate, RawStream stream) {
  Viewer view(dlpack, kExperts);
  const layer::UnfusedRequest request = unfused_from(view, raw);
  const TensorView out = view.floats("out", result);
  const layer::Unfused unfused(request);
  run(allocate, unfused.workspace_bytes(), request.input, /*across_ranks=*/false,
      [&](Workspace workspace) { unfused.forward(out, workspace, to_stream(stream)); });
}

void project_backward(const Dlpack& dlpack, const RawUnfused& raw, Tensor grad,
                      const std::tuple<Tensor, Tensor, Tensor, Tensor>& outputs,
                      const nb::callable& allocate, RawStream stream) {
  const auto& [input, weights, matrices, bias] = outputs;
  Viewer view(dlpack, kBackward);
  const layer::UnfusedRequest request = unfused_from(view, raw);
  const layer::UnfusedGradients gradients{
      .out = view.floats(layer::kOutGradient, grad),
      .input = view.optional_floats(layer::kXGradient, input),
      .weights = view.optional_floats(layer::kWeightsGradient, weights),
      .projection = gradients_from(view, *request.projection.names, matrices, bias)};
  const layer::Unfused unfused(request);
  run(allocate, unfused.workspace_bytes(gradients), request.input, /*across_ranks=*/false,
      [&](Workspace workspace) { unfused.backward(gradients, workspace, to_stream(stream)); });
}

}  // namespace

void bind_experts(nb::module_& module) {
  module.def("try_experts", &try_forward, nb::arg(), nb::arg(), nb::arg().none(), nb::arg().none(),
             nb::arg(), nb::arg());
  module.def("plan_experts", &plan_forward);
  module.def("experts", &run_forward);
  module.def("experts_backward", &run_backward);
  module.def("project", &project);
  module.def("project_backward", &project_backward);
}

}  // namespace evenmoe::python
