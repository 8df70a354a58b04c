#include "evenmoe/matmul.hpp"

#include "arguments.hpp"

namespace evenmoe::python {
namespace {

/// x, w and out, and then the optional ones in the order that tensors_of() reads them.
using RawTensors = std::tuple<RawOperand, RawOperand, Tensor, std::array<OptionalTensor, 11>>;
using RawSettings =
    std::tuple<Int, Int, Int, Int, std::optional<bool>, Int, bool, Int, bool, bool, Name>;
using RawOptions = std::tuple<std::tuple<Int, double, bool, bool>, RawActivation, RawSettings>;

constexpr Name kMatmul = "grouped_matmul";

MatmulTensors tensors_of(Arguments& in, const RawTensors& raw) {
  const auto& [x, w, out, others] = raw;
  const auto& [out_scales, actual_scale, checksum, expected_scale, offs, gather, scatter,
               scatter_inverse, bias, betas, gammas] = others;
  return {.x = in.operand("x", x),
          .w = in.operand("w", w),
          .bias = in.floats("bias", bias),
          .offs = in.integers("offs", offs),
          .gather = in.integers("gather", gather),
          .scatter = in.integers("scatter", scatter),
          .scatter_inverse = in.integers("the inverse of scatter", scatter_inverse),
          .betas = in.floats("betas", betas),
          .gammas = in.floats("gammas", gammas),
          .out = in.any("out", out),
          .out_scales = in.any("the scales of out", out_scales),
          .expected_scale = in.any("expected_scale", expected_scale),
          .actual_scale = in.any("actual_scale", actual_scale),
          .checksum = in.any("checksum", checksum)};
}

MatmulSettings settings_of(const Arguments& in, const RawSettings& raw) {
  const auto& [block_m, block_k, num_stages, epilogue_subtile, persistent, idle_sms, allow_tf32,
               split_k, fused_scatter, bitwise_invariance, kernel] = raw;
  return {.tuning = {.block_m = in.narrow("block_m", block_m),
                     .block_k = in.narrow("block_k", block_k),
                     .num_stages = in.narrow("num_stages", num_stages),
                     .epilogue_subtile = in.narrow("epilogue_subtile", epilogue_subtile),
                     .persistent = persistent,
                     .idle_sms = in.narrow("idle_sms", idle_sms),
                     .allow_tf32 = allow_tf32},
          .split_k = in.narrow("split_k", split_k),
          .fused_scatter = fused_scatter,
          .bitwise_invariance = bitwise_invariance,
          .kernel = in.kernel(kernel)};
}

MatmulOptions options_of(const Arguments& in, const RawOptions& raw) {
  const auto& [epilogue, activation, settings] = raw;
  const auto& [top_k, out_alpha, saturate_inf, zero_unused_rows] = epilogue;
  return {.top_k = in.narrow("top_k", top_k),
          .out_alpha = static_cast<float>(out_alpha),
          .activation = in.activation(activation),
          .saturate_inf = saturate_inf,
          .zero_unused_rows = zero_unused_rows,
          .settings = settings_of(in, settings)};
}

void run(Arguments& in, const MatmulTensors& tensors, const MatmulOptions& options,
         const OptionalTensor& given, Stream stream) {
  const std::size_t bytes = given ? 0 : grouped_matmul_workspace_bytes(tensors, options);
  const Workspace workspace = in.workspace(tensors.x.data, bytes, given);
  const Unlocked unlocked(tensors.x.data);
  grouped_matmul(tensors, options, workspace, stream);
}

/// The fields of MatmulPlan, and then those of MatmulCost. The two tables are on the CPU.
auto plan(const RawTensors& raw, const RawOptions& raw_options, const OptionalTensor& offs,
          const OptionalTensor& gather) {
  Arguments in(kMatmul);
  const MatmulTensors tensors = tensors_of(in, raw);
  const MatmulOptions options = options_of(in, raw_options);
  const auto [name, kernel, tile, grid, splits, bytes] = plan_grouped_matmul(tensors, options);
  const MatmulCost cost = grouped_matmul_cost(
      tensors, options,
      {.offs = in.integers("offs", offs), .gather = in.integers("gather", gather)});
  return std::tuple(name, to_string(kernel), std::tuple(tile.rows, tile.channels, tile.depth), grid,
                    splits, bytes, cost.flops, cost.flop_bits, cost.bytes);
}

void run_ragged(const Tensor& x, const RawOperand& w, const Tensor& offs, const Tensor& out,
                const RawSettings& settings, Stream stream) {
  Arguments in(kMatmul);
  const MatmulTensors tensors{.x = in.floats("x", x),
                              .w = in.operand("w", w),
                              .offs = in.integers("offs", offs),
                              .out = in.floats("out", out)};
  run(in, tensors, {.zero_unused_rows = true, .settings = settings_of(in, settings)}, {}, stream);
}

void run_backward(const Tensor& x, const RawOperand& w, const Tensor& offs, const Tensor& grad_out,
                  const std::pair<OptionalTensor, OptionalTensor>& gradients, bool accumulate,
                  const RawSettings& settings, Stream stream) {
  Arguments in("grouped_matmul_backward");
  const MatmulBackwardTensors tensors{.x = in.floats("x", x),
                                      .w = in.operand("w", w),
                                      .offs = in.integers("offs", offs),
                                      .grad_out = in.floats("grad_out", grad_out),
                                      .grad_x = in.floats("grad_x", gradients.first),
                                      .grad_w = in.floats("grad_w", gradients.second)};
  const MatmulBackwardOptions options{.settings = settings_of(in, settings),
                                      .accumulate = accumulate};
  const Workspace workspace =
      in.workspace(tensors.x, grouped_matmul_backward_workspace_bytes(tensors, options));
  const Unlocked unlocked(tensors.x);
  grouped_matmul_backward(tensors, options, workspace, stream);
}

}  // namespace

void bind_matmul(nb::module_& module) {
  module.def("grouped_matmul", [](const RawTensors& tensors, const RawOptions& options,
                                  const OptionalTensor& workspace, Stream stream) {
    Arguments in(kMatmul);
    run(in, tensors_of(in, tensors), options_of(in, options), workspace, stream);
  });
  module.def("plan_grouped_matmul", &plan);
  module.def("grouped_mm", &run_ragged);
  module.def("grouped_mm_backward", &run_backward);
}

}  // namespace evenmoe::python
