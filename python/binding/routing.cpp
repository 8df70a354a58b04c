#include "evenmoe/routing.hpp"

#include "adapt.hpp"
#include "evenmoe/swiglu.hpp"

namespace evenmoe::python {
namespace {

constexpr Adapter kRouting("routing");
constexpr Adapter kRoutingBackward("routing_backward");
constexpr Adapter kSwiglu("swiglu");
constexpr Adapter kSwigluBackward("swiglu_backward");

void bind_tables(nb::module_& module) {
  nb::class_<RoutingOptions>(module, "RoutingOptions")
      .def("__init__", [](RoutingOptions* self, std::int64_t top_k, bool sm_first,
                          std::int64_t simulated_ep) {
        new (self) RoutingOptions{.top_k = kRouting.narrow("k", top_k),
                                  .sm_first = sm_first,
                                  .simulated_ep = kRouting.narrow("simulated_ep", simulated_ep)};
      });
  module.def("routing_sizes",
             [](std::int64_t tokens, std::int64_t experts, const RoutingOptions& options) {
               const RoutingSizes sizes = routing_sizes(tokens, experts, options);
               return std::pair(sizes.tiles, sizes.workspace_bytes);
             });
  module.def("routing", [](Capsule logits, OptionalCapsule expt_indx, OptionalCapsule n_rows,
                           Capsule gate_scal, Capsule row_slot, Capsule slot_row, Capsule ids,
                           Capsule hist, Capsule token_offs_raw, Capsule token_offs_pad,
                           Capsule block_pid_map, const RoutingOptions& options,
                           RawWorkspace workspace, RawStream stream) {
    const RoutingInputs inputs{.logits = kRouting.floats("logits", logits),
                               .expt_indx = kRouting.optional_integers("expt_indx", expt_indx),
                               .n_rows = kRouting.optional_integers("n_rows", n_rows)};
    const RoutingOutputs outputs{
        .gate_scal = kRouting.floats("gate_scal", gate_scal),
        .row_slot = kRouting.indices("row_slot", row_slot),
        .slot_row = kRouting.indices("slot_row", slot_row),
        .ids = kRouting.indices("ids", ids),
        .hist = kRouting.indices("hist", hist),
        .token_offs_raw = kRouting.indices("token_offs_raw", token_offs_raw),
        .token_offs_pad = kRouting.indices("token_offs_pad", token_offs_pad),
        .block_pid_map = kRouting.indices("block_pid_map", block_pid_map)};
    const Unlocked unlocked(inputs.logits);
    routing(inputs, outputs, options, to_workspace(workspace), to_stream(stream));
  });
  module.def("routing_backward",
             [](Capsule logits, Capsule ids, Capsule slot_row, Capsule grad_gate_scal,
                Capsule grad_logits, const RoutingOptions& options, RawStream stream) {
               const Adapter& adapt = kRoutingBackward;
               const TensorView logits_view = adapt.floats("logits", logits);
               const TensorView ids_view = adapt.indices("ids", ids);
               const TensorView rows = adapt.indices("slot_row", slot_row);
               const RoutingGradients gradients{
                   .gate_scal = adapt.floats("the gradient of gate_scal", grad_gate_scal),
                   .logits = adapt.floats("the gradient of logits", grad_logits)};
               const Unlocked unlocked(logits_view);
               routing_backward(logits_view, ids_view, rows, gradients, options, to_stream(stream));
             });
}

SwigluTensors swiglu_tensors(const Adapter& adapt, Capsule a, Capsule out, OptionalCapsule rows) {
  return {.a = adapt.any("a", a),
          .out = adapt.any("out", out),
          .rows = adapt.optional_integers("the routing's row count", rows)};
}

SwigluOptions swiglu_options(double alpha, std::optional<double> limit) {
  SwigluOptions options{.alpha = static_cast<float>(alpha)};
  if (limit) options.limit = static_cast<float>(*limit);
  return options;
}

void bind_swiglu(nb::module_& module) {
  module.def("swiglu", [](Capsule a, Capsule out, OptionalCapsule rows, double alpha,
                          std::optional<double> limit, OptionalCapsule input_scale,
                          OptionalCapsule expected_scale, OptionalCapsule actual_scale,
                          OptionalCapsule checksum, bool saturate_inf, RawStream stream) {
    const SwigluTensors tensors = swiglu_tensors(kSwiglu, a, out, rows);
    const SwigluScales scales{.input = kSwiglu.optional_any("input_scale", input_scale),
                              .expected = kSwiglu.optional_any("expected_scale", expected_scale),
                              .actual = kSwiglu.optional_any("actual_scale", actual_scale),
                              .checksum = kSwiglu.optional_any("checksum", checksum),
                              .saturate_inf = saturate_inf};
    const Unlocked unlocked(tensors.a);
    swiglu(tensors, swiglu_options(alpha, limit), scales, to_stream(stream));
  });
  module.def("swiglu_backward", [](Capsule a, Capsule grad_out, OptionalCapsule rows, double alpha,
                                   std::optional<double> limit, Capsule grad_a, RawStream stream) {
    const SwigluTensors tensors = swiglu_tensors(kSwigluBackward, a, grad_out, rows);
    const TensorView result = kSwigluBackward.floats("the gradient of a", grad_a);
    const Unlocked unlocked(tensors.a);
    swiglu_backward(tensors.a, tensors.rows, {.out = tensors.out, .a = result},
                    swiglu_options(alpha, limit), to_stream(stream));
  });
}

}  // namespace

void bind_routing(nb::module_& module) {
  bind_tables(module);
  bind_swiglu(module);
}

}  // namespace evenmoe::python
