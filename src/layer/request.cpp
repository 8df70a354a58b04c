#include "layer/request.hpp"

#include <array>
#include <span>
#include <utility>

#include "core/math.hpp"
#include "core/message.hpp"
#include "ops/operand.hpp"

namespace evenmoe::detail::layer {
namespace {

void check_accumulator(const Checker& check, std::string_view name, const TensorView& view,
                       bool accumulate) {
  if (!accumulate || view.dtype() == DType::kFloat32) return;
  check.fail(name, "be float32, to accumulate into", to_string(view.dtype()),
             ErrorCode::kWrongType);
}

void check_adapter(const Checker& check, const Projection& projection, DType dtype, Axis output,
                   Axis input) {
  if (!projection.adapter) return;
  const auto& [a, b] = *projection.adapter;
  const Axis experts{"E", stack_of(projection.weights).experts};
  check.tensor(projection.names->a->weights, a, dtype, {experts, {"r"}, input});
  check.range(concat("r, the rank of ", projection.names->a->weights, ","), a.size(1), 1,
              kMaxWidth);
  check.tensor(projection.names->b->weights, b, dtype, {experts, output, {"r", a.size(1)}});
  check_widths(check, input.size, output.size);
}

/// In the pre-activation. What follows it is then as aligned for any number of rows.
std::int64_t room_for(std::int64_t rank) { return round_up<std::int64_t>(rank, 8); }

/// The pre-activation's columns before those of a quantised activation.
std::int64_t float_columns(std::int64_t channels, std::array<std::int64_t, 2> ranks) {
  return channels + room_for(ranks[0]) + room_for(ranks[1]);
}

void check_fp8_training(const Checker& check, const Request& request) {
  if (request.quantized_x) check.fail("x", "hold floats for fp8 training", "quantised rows");
  if (request.x.dtype() == DType::kFloat16) {
    check.fail("x", "be bfloat16 or float32 for fp8 training", "float16", ErrorCode::kWrongType);
  }
  for (const Projection* projection : {&request.gate_up, &request.down}) {
    const auto& [names, weights, bias, adapter] = *projection;
    if (weights.format != Format::kFp8Block) {
      check.fail(names->weights, "be fp8_block for fp8 training", to_string(weights.format),
                 ErrorCode::kWrongType);
    }
    if (weights.input_scales)
      check.fail(names->input_scales, "be left out for fp8 training", "some");
    if (adapter) check.fail(concat(names->weights, "_lora"), "be left out for fp8 training", "one");
  }
}

}  // namespace

Precision precision_of(const ExpertsOptions& options, bool x_is_quantized) {
  if (options.fp8_training) {
    return {.x = Format::kFp8Row,
            .activation = Format::kFp8Row,
            .gradients = Format::kFp8Row,
            .scales = ScaleFormat::kUe8m0};
  }
  const Format rows = options.quantize_activations ? Format::kFp8Row : Format::kNone;
  return {.x = x_is_quantized ? Format::kFp8Row : rows,
          .activation = rows,
          .scales = options.scale_format};
}

Sizes check_request(const Checker& check, const Request& request) {
  check_activation(check, request.activation);
  check.range("scale_format", static_cast<int>(request.precision.scales), 0,
              static_cast<int>(ScaleFormat::kUe8m0));
  check.tensor("x", request.x, Elements::kFloat, {{"T"}, {"H"}});
  const Axis tokens{"T", request.x.size(0)};
  const Axis hidden{"H", request.x.size(1)};
  check.tensor("ids", request.ids, Elements::kInteger, {tokens, {"K"}});
  check.tensor("weights", request.weights, Elements::kFloat, {tokens, {"K", request.ids.size(1)}});
  if (request.precision.trains_in_fp8()) check_fp8_training(check, request);
  if (const std::optional<Operand>& rows = request.quantized_x) {
    if (rows->format != Format::kFp8Row)
      check.fail("a quantised x", "be fp8_row", to_string(rows->format), ErrorCode::kWrongType);
    checked_operand(check, "x", *rows, {tokens, hidden});
    if (request.pre_activation)
      check.fail("pre_activation", "be left out for a quantised x", "one");
    if (request.gate_up.adapter) check.fail("gate_up_lora", "be left out for a quantised x", "one");
  }

  const DType dtype = request.x.dtype();
  const bool gated = request.activation.gated;
  const StoredStack gate_up =
      check_projection(check, request.gate_up, dtype, {{"E"}, {gated ? "2I" : "I"}, hidden});
  if (gated && gate_up.rows % 2 != 0) {
    check.fail("gate_up", "have shape [E, 2I, H] with an even 2I",
               concat("[", gate_up.experts, ", ", gate_up.rows, ", ", hidden.size, "]"));
  }
  const Axis inner{"I", gate_up.rows / (gated ? 2 : 1)};
  check_projection(check, request.down, dtype, {{"E", gate_up.experts}, hidden, inner});
  check_widths(check, hidden.size, inner.size);
  check_adapter(check, request.gate_up, dtype, {gated ? "2I" : "I", gate_up.rows}, hidden);
  check_adapter(check, request.down, dtype, hidden, inner);
  return {.experts = gate_up.experts,
          .hidden = static_cast<int>(hidden.size),
          .inner = static_cast<int>(inner.size),
          .channels = static_cast<int>(gate_up.rows)};
}

void check_pre_activation(const Checker& check, const Request& request, const Sizes& sizes,
                          Axis rows) {
  if (!request.pre_activation) return;
  const TensorView& view = *request.pre_activation;
  const DType dtype = request.x.dtype();
  const std::int64_t width =
      pre_activation_width(sizes.channels, request.activation, request.precision, dtype,
                           {request.gate_up.rank(), request.down.rank()});
  check.tensor("pre_activation", view, dtype, {rows, {"", width}});
  if (request.precision.keeps_activation() && !is_aligned(view.data(), sizeof(float))) {
    check.fail("pre_activation", "be aligned to 4 bytes, for quantised activations",
               concat("address ", view.data()));
  }
  check.contiguous("pre_activation", view);
  check.distinct("pre_activation", view, "x", request.x);
}

void check_gradients(const Checker& check, const Request& request, const Gradients& gradients) {
  const TensorView& x = request.x;
  check.tensor(kOutGradient, gradients.out, x.dtype(), {{"T", x.size(0)}, {"H", x.size(1)}});
  if (gradients.x) check_rows_like_x(check, kXGradient, *gradients.x, x);
  if (gradients.weights) check_weights_gradient(check, *gradients.weights, request.ids);
  const auto master = request.precision.trains_in_fp8() ? std::optional(x.dtype()) : std::nullopt;
  check_gradients(check, request.gate_up, gradients.gate_up, gradients.accumulate, master);
  check_gradients(check, request.down, gradients.down, gradients.accumulate, master);
}

StoredStack check_projection(const Checker& check, const Projection& projection, DType dtype,
                             std::initializer_list<Axis> axes) {
  const auto& [names, weights, bias, adapter] = projection;
  if (weights.format == Format::kNone) check.tensor(names->weights, weights.data, dtype, axes);
  const StoredStack stack = checked_operand(check, names->weights, weights, axes);
  if (weights.input_scales) {
    if (weights.format == Format::kNone)
      check.fail(names->weights, "be quantised, since it has input scales", "plain floats");
    check.tensor(names->input_scales, *weights.input_scales, DType::kFloat32,
                 {{"E", stack.experts}});
  }
  if (bias) {
    check.tensor(names->bias, *bias, Elements::kFloat,
                 {{"E", stack.experts}, {axes.begin()[1].name, stack.rows}});
  }
  return stack;
}

void check_gradients(const Checker& check, const Projection& projection,
                     const ProjectionGradients& gradients, bool accumulate,
                     std::optional<DType> master) {
  const StoredStack stack = stack_of(projection.weights);
  const Axis experts{"E", stack.experts};
  if (gradients.weights) {
    const std::string_view name = projection.names->weights_gradient;
    const TensorView& view = *gradients.weights;
    if (projection.weights.format != Format::kNone && !master) {
      check.fail(name, "be left out, as quantised weights are frozen", "a tensor");
    }
    const DType dtype = view.dtype() == DType::kFloat32
                            ? DType::kFloat32
                            : master.value_or(projection.weights.data.dtype());
    check.tensor(name, view, dtype, {experts, {"", stack.rows}, {"", stack.columns}});
    check.contiguous_or_transposed(name, view);
    check_accumulator(check, name, view, accumulate);
  }
  if (gradients.bias) {
    const std::string_view name = projection.names->bias_gradient;
    check.tensor(name, *gradients.bias, Elements::kFloat, {experts, {"", stack.rows}});
    check.contiguous(name, *gradients.bias);
    check_accumulator(check, name, *gradients.bias, accumulate);
  }
  for (const auto& [factor, view] : {std::pair(projection.factor_a(), gradients.a),
                                     std::pair(projection.factor_b(), gradients.b)}) {
    if (!view) continue;
    if (!projection.adapter)
      check.fail(factor.names->weights_gradient, "be left out without the adapter", "a tensor");
    check_gradients(check, factor, {.weights = view}, accumulate);
  }
}

void check_weights_gradient(const Checker& check, const TensorView& view, const TensorView& ids) {
  check.tensor(kWeightsGradient, view, DType::kFloat32, {{"T", ids.size(0)}, {"K", ids.size(1)}});
  check.contiguous(kWeightsGradient, view);
}

void check_widths(const Checker& check, std::int64_t input, std::int64_t output) {
  check.range("an expert's input width", input, 1, kMaxWidth);
  check.range("an expert's output width", output, 1, kMaxWidth);
}

Axis check_picks(const Checker& check, const TensorView& ids, std::int64_t experts,
                 std::string_view owner) {
  if (experts < 1 || experts > kMaxExperts) {
    check.fail(owner, concat("hold from 1 to ", kMaxExperts, " experts"), concat(experts));
  }
  check.range("the number of tokens", ids.size(0), 0, kMaxRows);
  check.range("the number of ids a token", ids.size(1), 0, kMaxRows);
  check.range("the number of ids", ids.numel(), 0, kMaxRows);
  return {"T*K", ids.numel()};
}

void check_rows_like_x(const Checker& check, std::string_view name, const TensorView& view,
                       const TensorView& x) {
  check.tensor(name, view, x.dtype(), {{"T", x.size(0)}, {"H", x.size(1)}});
  check.contiguous_rows(name, view);
}

void check_workspace(const Checker& check, Workspace workspace, std::size_t bytes,
                     const Request& request, const TensorView& out) {
  check.workspace(workspace, bytes);
  const Workspace used{.data = workspace.data, .bytes = bytes};
  check_apart(check, used, "x", request.quantized_x ? *request.quantized_x : request.x);
  check.apart(used, "ids", request.ids);
  check.apart(used, "weights", request.weights);
  for (const Projection* projection : {&request.gate_up, &request.down}) {
    check_apart(check, used, projection->names->weights, projection->weights);
    if (projection->bias) check.apart(used, projection->names->bias, *projection->bias);
    if (!projection->adapter) continue;
    check.apart(used, projection->names->a->weights, projection->adapter->a);
    check.apart(used, projection->names->b->weights, projection->adapter->b);
  }
  if (request.pre_activation) check.apart(used, "pre_activation", *request.pre_activation);
  check.apart(used, "out", out);
}

void check_workspace(const Checker& check, Workspace workspace, std::size_t bytes,
                     const Request& request, const Gradients& gradients) {
  check_workspace(check, workspace, bytes, request, gradients.out);
  // Only the first may have gaps, which Checker::distinct allows of its second tensor.
  const std::array outputs{std::pair{kXGradient, gradients.x},
                           std::pair{kWeightsGradient, gradients.weights},
                           std::pair{kGateUp.weights_gradient, gradients.gate_up.weights},
                           std::pair{kDown.weights_gradient, gradients.down.weights},
                           std::pair{kGateUp.bias_gradient, gradients.gate_up.bias},
                           std::pair{kDown.bias_gradient, gradients.down.bias},
                           std::pair{kGateUpA.weights_gradient, gradients.gate_up.a},
                           std::pair{kGateUpB.weights_gradient, gradients.gate_up.b},
                           std::pair{kDownA.weights_gradient, gradients.down.a},
                           std::pair{kDownB.weights_gradient, gradients.down.b}};
  for (std::size_t index = 0; index < outputs.size(); ++index) {
    const auto& [name, output] = outputs[index];
    if (!output) continue;
    check.apart({.data = workspace.data, .bytes = bytes}, name, *output);
    for (const auto& [earlier_name, earlier] : std::span(outputs).first(index)) {
      if (earlier) check.distinct(name, *output, earlier_name, *earlier);
    }
  }
}

std::int64_t pre_activation_width(std::int64_t channels, const Activation& activation,
                                  const Precision& precision, DType dtype,
                                  std::array<std::int64_t, 2> ranks) {
  const std::int64_t floats = float_columns(channels, ranks);
  if (!precision.keeps_activation()) return floats;
  // The elements, the scales, and one scale more to align those.
  const std::int64_t inner = channels / (activation.gated ? 2 : 1);
  const std::int64_t scales = scales_per_row(inner) + 1;
  return floats + ceil_div<std::int64_t>(inner + (4 * scales), size_of(dtype));
}

std::optional<KeptAtRank> kept_at_rank(const Request& request, const Sizes& sizes) {
  if (!request.pre_activation || request.pre_activation->data() == nullptr) return std::nullopt;
  const std::int64_t column_bytes = request.pre_activation->size(0) * size_of(request.x.dtype());
  auto* const first = request.pre_activation->data<std::byte>() + (sizes.channels * column_bytes);
  return KeptAtRank{.gate_up = first,
                    .down = first + (room_for(request.gate_up.rank()) * column_bytes)};
}

QuantizedRows kept_activation(const Request& request, const Sizes& sizes) {
  if (!request.pre_activation || !request.precision.keeps_activation()) return {};
  auto* const bytes = request.pre_activation->data<std::uint8_t>();
  if (bytes == nullptr) return {};
  const std::int64_t rows = request.pre_activation->size(0);
  const std::int64_t floats =
      float_columns(sizes.channels, {request.gate_up.rank(), request.down.rank()});
  const std::int64_t elements = rows * floats * size_of(request.x.dtype());
  const auto scales = round_up<std::int64_t>(elements + (rows * sizes.inner), sizeof(float));
  return {.elements = bytes + elements, .scales = reinterpret_cast<float*>(bytes + scales)};
}

}  // namespace evenmoe::detail::layer
