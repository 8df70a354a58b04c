#include "evenmoe/matmul.hpp"

#include "adapt.hpp"

namespace evenmoe::python {
namespace {

constexpr Adapter kMatmul("grouped_matmul");
constexpr Adapter kBackward("grouped_matmul_backward");

void bind_tensors(nb::module_& module) {
  nb::class_<MatmulTensors>(module, "MatmulTensors")
      .def("__init__",
           [](MatmulTensors* self, const RawOperand& x, const RawOperand& w, Capsule out) {
             new (self) MatmulTensors{.x = kMatmul.operand("x", x),
                                      .w = kMatmul.operand("w", w),
                                      .out = kMatmul.any("out", out)};
           })
      .def("set_encoding",
           [](MatmulTensors& self, OptionalCapsule out_scales, OptionalCapsule actual_scale,
              OptionalCapsule checksum, OptionalCapsule expected_scale) {
             self.out_scales = kMatmul.optional_any("the scales of out", out_scales);
             self.actual_scale = kMatmul.optional_any("actual_scale", actual_scale);
             self.checksum = kMatmul.optional_any("checksum", checksum);
             self.expected_scale = kMatmul.optional_any("expected_scale", expected_scale);
           })
      .def("set_tables",
           [](MatmulTensors& self, OptionalCapsule offs, OptionalCapsule gather,
              OptionalCapsule scatter, OptionalCapsule scatter_inverse) {
             self.offs = kMatmul.optional_integers("offs", offs);
             self.gather = kMatmul.optional_integers("gather", gather);
             self.scatter = kMatmul.optional_integers("scatter", scatter);
             self.scatter_inverse =
                 kMatmul.optional_integers("the inverse of scatter", scatter_inverse);
           })
      .def("set_terms", [](MatmulTensors& self, OptionalCapsule bias, OptionalCapsule betas,
                           OptionalCapsule gammas) {
        self.bias = kMatmul.optional_floats("bias", bias);
        self.betas = kMatmul.optional_floats("betas", betas);
        self.gammas = kMatmul.optional_floats("gammas", gammas);
      });
}

void bind_options(nb::module_& module) {
  nb::class_<MatmulSettings>(module, "MatmulSettings")
      .def("__init__", [](MatmulSettings* self, std::int64_t block_m, std::int64_t block_k,
                          std::int64_t num_stages, std::int64_t epilogue_subtile,
                          std::optional<bool> persistent, std::int64_t idle_sms, bool allow_tf32,
                          std::int64_t split_k, bool fused_scatter, bool bitwise_invariance,
                          std::string_view kernel) {
        new (self) MatmulSettings{
            .tuning = {.block_m = kMatmul.narrow("block_m", block_m),
                       .block_k = kMatmul.narrow("block_k", block_k),
                       .num_stages = kMatmul.narrow("num_stages", num_stages),
                       .epilogue_subtile = kMatmul.narrow("epilogue_subtile", epilogue_subtile),
                       .persistent = persistent,
                       .idle_sms = kMatmul.narrow("idle_sms", idle_sms),
                       .allow_tf32 = allow_tf32},
            .split_k = kMatmul.narrow("split_k", split_k),
            .fused_scatter = fused_scatter,
            .bitwise_invariance = bitwise_invariance,
            .kernel = kMatmul.kernel(kernel)};
      });
  nb::class_<MatmulOptions>(module, "MatmulOptions")
      .def("__init__",
           [](MatmulOptions* self, const MatmulSettings& settings, bool zero_unused_rows) {
             new (self) MatmulOptions{.zero_unused_rows = zero_unused_rows, .settings = settings};
           })
      .def(
          "set_epilogue", [](MatmulOptions& self, std::int64_t top_k, double out_alpha,
                             bool saturate_inf, std::string_view kind, bool gated, bool interleaved,
                             double alpha, std::optional<double> limit, double up_offset) {
            self.top_k = kMatmul.narrow("top_k", top_k);
            self.out_alpha = static_cast<float>(out_alpha);
            self.saturate_inf = saturate_inf;
            self.activation = kMatmul.activation(kind, gated, interleaved, alpha, limit, up_offset);
          });
}

void bind_forward(nb::module_& module) {
  nb::class_<MatmulPlan>(module, "MatmulPlan")
      .def_ro("name", &MatmulPlan::name)
      .def_prop_ro("kernel", [](const MatmulPlan& plan) { return to_string(plan.kernel); })
      .def_prop_ro("tile",
                   [](const MatmulPlan& plan) {
                     return std::tuple(plan.tile.rows, plan.tile.channels, plan.tile.depth);
                   })
      .def_ro("grid", &MatmulPlan::grid)
      .def_ro("splits", &MatmulPlan::splits)
      .def_ro("workspace_bytes", &MatmulPlan::workspace_bytes);
  module.def("plan_grouped_matmul", &plan_grouped_matmul);
  module.def("grouped_matmul_workspace_bytes", &grouped_matmul_workspace_bytes);
  module.def("grouped_matmul_cost", [](const MatmulTensors& tensors, const MatmulOptions& options,
                                       OptionalCapsule offs, OptionalCapsule gather) {
    const MatmulCost cost =
        grouped_matmul_cost(tensors, options,
                            {.offs = kMatmul.optional_integers("offs", offs),
                             .gather = kMatmul.optional_integers("gather", gather)});
    return std::tuple(cost.flops, cost.flop_bits, cost.bytes);
  });
  module.def("grouped_matmul", [](const MatmulTensors& tensors, const MatmulOptions& options,
                                  RawWorkspace workspace, RawStream stream) {
    const Unlocked unlocked(tensors.x.data);
    grouped_matmul(tensors, options, to_workspace(workspace), to_stream(stream));
  });
}

void bind_backward(nb::module_& module) {
  nb::class_<MatmulBackwardTensors>(module, "MatmulBackwardTensors")
      .def("__init__", [](MatmulBackwardTensors* self, Capsule x, const RawOperand& w, Capsule offs,
                          Capsule grad_out, OptionalCapsule grad_x, OptionalCapsule grad_w) {
        new (self) MatmulBackwardTensors{.x = kBackward.floats("x", x),
                                         .w = kBackward.operand("w", w),
                                         .offs = kBackward.integers("offs", offs),
                                         .grad_out = kBackward.floats("grad_out", grad_out),
                                         .grad_x = kBackward.optional_floats("grad_x", grad_x),
                                         .grad_w = kBackward.optional_floats("grad_w", grad_w)};
      });
  module.def(
      "grouped_matmul_backward_workspace_bytes",
      [](const MatmulBackwardTensors& tensors, const MatmulSettings& settings, bool accumulate) {
        return grouped_matmul_backward_workspace_bytes(
            tensors, {.settings = settings, .accumulate = accumulate});
      });
  module.def("grouped_matmul_backward",
             [](const MatmulBackwardTensors& tensors, const MatmulSettings& settings,
                bool accumulate, RawWorkspace workspace, RawStream stream) {
               const Unlocked unlocked(tensors.x);
               grouped_matmul_backward(tensors, {.settings = settings, .accumulate = accumulate},
                                       to_workspace(workspace), to_stream(stream));
             });
}

}  // namespace

void bind_matmul(nb::module_& module) {
  bind_tensors(module);
  bind_options(module);
  bind_forward(module);
  bind_backward(module);
}

}  // namespace evenmoe::python
