// route.hpp and routing.hpp.
#include "evenmoe/route.hpp"

#include "arguments.hpp"
#include "evenmoe/backward.hpp"
#include "evenmoe/routing.hpp"

namespace evenmoe::python {
namespace {

using RawRoutingOptions = std::tuple<Int, bool, Int>;

RoutingOptions options_of(const Arguments& in, const RawRoutingOptions& raw) {
  const auto& [top_k, sm_first, simulated_ep] = raw;
  return {.top_k = in.narrow("k", top_k),
          .sm_first = sm_first,
          .simulated_ep = in.narrow("simulated_ep", simulated_ep)};
}

/// False, with nothing done, if the tensors are declined.
bool run_route(Arguments in, const RawRoute& raw, const RawRouteOptions& options, Stream stream) {
  const RouteTensors tensors = in.route_tensors(raw);
  if (in.declined()) return false;
  const Unlocked unlocked(tensors.logits);
  route(tensors, in.route_options(options), stream);
  return true;
}

void run_route_backward(const std::array<Tensor, 4>& raw, const RawRouteOptions& options,
                        Stream stream) {
  Arguments in("route_backward");
  const TensorView logits = in.floats("logits", raw[0]);
  const TensorView ids = in.integers("ids", raw[1]);
  const RouteGradients gradients{.weights = in.floats("the gradient of weights", raw[2]),
                                 .logits = in.floats("the gradient of logits", raw[3])};
  const Unlocked unlocked(logits);
  route_backward(logits, ids, gradients, in.route_options(options), stream);
}

void run_routing(const Tensor& logits, const OptionalTensor& expt_indx,
                 const OptionalTensor& n_rows, const std::array<Tensor, 8>& out,
                 const RawRoutingOptions& raw_options, Stream stream) {
  Arguments in("routing");
  const RoutingInputs inputs{.logits = in.floats("logits", logits),
                             .expt_indx = in.integers("expt_indx", expt_indx),
                             .n_rows = in.integers("n_rows", n_rows)};
  const RoutingOutputs outputs{.gate_scal = in.floats("gate_scal", out[0]),
                               .row_slot = in.integers("row_slot", out[1]),
                               .slot_row = in.integers("slot_row", out[2]),
                               .ids = in.integers("ids", out[3]),
                               .hist = in.integers("hist", out[4]),
                               .token_offs_raw = in.integers("token_offs_raw", out[5]),
                               .token_offs_pad = in.integers("token_offs_pad", out[6]),
                               .block_pid_map = in.integers("block_pid_map", out[7])};
  const RoutingOptions options = options_of(in, raw_options);
  const RoutingSizes sizes = routing_sizes(inputs.logits.size(0), inputs.logits.size(1), options);
  const Workspace workspace = in.workspace(inputs.logits, sizes.workspace_bytes);
  const Unlocked unlocked(inputs.logits);
  routing(inputs, outputs, options, workspace, stream);
}

void run_routing_backward(const std::array<Tensor, 5>& raw, const RawRoutingOptions& options,
                          Stream stream) {
  Arguments in("routing_backward");
  const TensorView logits = in.floats("logits", raw[0]);
  const TensorView ids = in.integers("ids", raw[1]);
  const TensorView slot_row = in.integers("slot_row", raw[2]);
  const RoutingGradients gradients{.gate_scal = in.floats("the gradient of gate_scal", raw[3]),
                                   .logits = in.floats("the gradient of logits", raw[4])};
  const Unlocked unlocked(logits);
  routing_backward(logits, ids, slot_row, gradients, options_of(in, options), stream);
}

}  // namespace

void bind_route(nb::module_& module) {
  module.def("route", [](const RawRoute& tensors, const RawRouteOptions& options, Stream stream) {
    run_route(Arguments("route"), tensors, options, stream);
  });
  module.def("try_route", [](nb::handle tensors, nb::handle options, Stream stream) {
    std::pair<RawRoute, RawRouteOptions> raw;
    return nb::try_cast(tensors, raw.first) && nb::try_cast(options, raw.second) &&
           run_route(Arguments("route", Arguments::Takes::kPlain), raw.first, raw.second, stream);
  });
  module.def("route_backward", &run_route_backward);
  module.def("routing_tiles", [](Int tokens, Int experts, const RawRoutingOptions& options) {
    return routing_sizes(tokens, experts, options_of(Arguments("routing"), options)).tiles;
  });
  module.def("routing", &run_routing);
  module.def("routing_backward", &run_routing_backward);
}

}  // namespace evenmoe::python
