// A call of the layer as the passes take it, and its checks. The public structs and the binding
// both convert to this form, once.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <optional>
#include <string_view>

#include "core/jobs/forward.hpp"
#include "evenmoe/experts.hpp"
#include "evenmoe/format.hpp"
#include "ops/check.hpp"

namespace evenmoe::detail::layer {

/// What errors call a projection's tensors.
struct ProjectionNames {
  std::string_view weights;
  std::string_view scales;
  std::string_view extra;
  std::string_view input_scales;
  std::string_view bias;
  std::string_view weights_gradient;
  std::string_view bias_gradient;
  const ProjectionNames* a = nullptr;  ///< This and the next name its adapter's factors.
  const ProjectionNames* b = nullptr;
};

inline constexpr ProjectionNames kGateUpA{.weights = "a of gate_up_lora",
                                          .weights_gradient = "the gradient of a of gate_up_lora"};
inline constexpr ProjectionNames kGateUpB{.weights = "b of gate_up_lora",
                                          .weights_gradient = "the gradient of b of gate_up_lora"};
inline constexpr ProjectionNames kDownA{.weights = "a of down_lora",
                                        .weights_gradient = "the gradient of a of down_lora"};
inline constexpr ProjectionNames kDownB{.weights = "b of down_lora",
                                        .weights_gradient = "the gradient of b of down_lora"};
inline constexpr ProjectionNames kGateUp{.weights = "gate_up",
                                         .scales = "the scales of gate_up",
                                         .extra = "the zeros or global scales of gate_up",
                                         .input_scales = "the input scales of gate_up",
                                         .bias = "gate_up_bias",
                                         .weights_gradient = "the gradient of gate_up",
                                         .bias_gradient = "the gradient of gate_up_bias",
                                         .a = &kGateUpA,
                                         .b = &kGateUpB};
inline constexpr ProjectionNames kDown{.weights = "down",
                                       .scales = "the scales of down",
                                       .extra = "the zeros or global scales of down",
                                       .input_scales = "the input scales of down",
                                       .bias = "down_bias",
                                       .weights_gradient = "the gradient of down",
                                       .bias_gradient = "the gradient of down_bias",
                                       .a = &kDownA,
                                       .b = &kDownB};

/// One linear map of every expert.
struct Projection {
  const ProjectionNames* names = nullptr;
  Operand weights;                 ///< [E, channels, depth], with their scales.
  std::optional<TensorView> bias;  ///< [E, channels]
  std::optional<Adapter> adapter;

  /// The adapter's factors, as projections of their own.
  [[nodiscard]] Projection factor_a() const {
    return {.names = names->a, .weights = adapter.value_or(Adapter{}).a};
  }
  [[nodiscard]] Projection factor_b() const {
    return {.names = names->b, .weights = adapter.value_or(Adapter{}).b};
  }
  /// The adapter's, or 0.
  [[nodiscard]] int rank() const { return adapter ? static_cast<int>(adapter->a.size(1)) : 0; }

  /// Whether a quantised row has one scale, which leaves a kernel the time to expand the weights.
  [[nodiscard]] bool scales_whole_rows() const {
    return traits_of(weights.format).element.packing > 1;
  }
  /// Whether its product reads quantised rows as their values, rounded to x's type, unless a kernel
  /// asks for Fusions::interleaved_input. These weights have 16-bit kernels, and mostly no others.
  [[nodiscard]] bool takes_rounded_rows() const {
    const FormatTraits& traits = traits_of(weights.format);
    return traits.is_mx() || traits.element.packing > 1 || traits.rounds_values() ||
           weights.format == Format::kInt8Channel;
  }
};

/// The format in which the products read each operand, where Format::kNone is x's type. Weights
/// carry their own format.
struct Precision {
  Format x = Format::kNone;           ///< In the product with gate_up, and in gate_up's gradient.
  Format activation = Format::kNone;  ///< Likewise with down.
  /// In the products with the weights. If they are quantised, both operands of a weight gradient
  /// are too, along the rows; and the weights stand for master weights.
  Format gradients = Format::kNone;
  ScaleFormat scales = ScaleFormat::kFloat32;

  [[nodiscard]] bool trains_in_fp8() const { return gradients != Format::kNone; }
  /// Whether a backward pass reads the activation's codes, rather than computing it again.
  [[nodiscard]] bool keeps_activation() const {
    return activation != Format::kNone && !trains_in_fp8();
  }
};

Precision precision_of(const ExpertsOptions& options, bool x_is_quantized = false);

/// Of activations in Format::kFp8Row.
constexpr std::int64_t scales_per_row(std::int64_t width) {
  return traits_of(Format::kFp8Row).scales_shape({.rows = 1, .columns = width}).columns;
}

/// As in ExpertsTensors and ExpertsOptions.
struct Request {
  TensorView x;
  TensorView ids;
  TensorView weights;
  Projection gate_up;
  Projection down;
  Activation activation;
  Precision precision;
  Kernel kernel = Kernel::kAuto;
  bool bitwise_invariance = false;
  std::optional<TensorView> pre_activation;
  std::optional<Operand> quantized_x;
  /// For a forward pass on one device: the job that writes ids and weights, if that is still to
  /// run.
  const RouteJob* route = nullptr;

  [[nodiscard]] bool has_adapters() const { return gate_up.adapter || down.adapter; }

  /// Whether x is quantised for each pick, once that has reached its expert: for the expert's
  /// static scale, since each rank's kernel may want the codes in an order of its own, or since an
  /// adapter reads the row as it was.
  [[nodiscard]] bool quantizes_picks(bool across_ranks) const {
    return precision.x != Format::kNone && !quantized_x &&
           (gate_up.weights.input_scales ||
            (across_ranks && (gate_up.scales_whole_rows() || gate_up.adapter)));
  }
};

/// Outputs. An absent one is not computed.
struct ProjectionGradients {
  std::optional<TensorView> weights;
  std::optional<TensorView> bias;
  std::optional<TensorView> a;  ///< This and the next are the adapter's.
  std::optional<TensorView> b;

  [[nodiscard]] bool any_matrix() const { return weights || a || b; }
  [[nodiscard]] bool any() const { return any_matrix() || bias; }
};

/// As in ExpertsGradients and ExpertsBackwardOptions.
struct Gradients {
  TensorView out;
  std::optional<TensorView> x;
  std::optional<TensorView> weights;
  ProjectionGradients gate_up;
  ProjectionGradients down;
  bool accumulate = false;
};

inline constexpr std::string_view kOutGradient = "the gradient of out";
inline constexpr std::string_view kXGradient = "the gradient of x";
inline constexpr std::string_view kWeightsGradient = "the gradient of weights";

/// Those of a checked request.
struct Sizes {
  std::int64_t experts = 0;
  int hidden = 0;    ///< H
  int inner = 0;     ///< I
  int channels = 0;  ///< gate_up's: 2I or I.
};

/// All but the pre-activation, whose rows depend on where the layer runs.
Sizes check_request(const Checker& check, const Request& request);
void check_pre_activation(const Checker& check, const Request& request, const Sizes& sizes,
                          Axis rows);
void check_gradients(const Checker& check, const Request& request, const Gradients& gradients);

/// Plain weights must be of `dtype`. `axes` are the experts, the channels and the depth.
StoredStack check_projection(const Checker& check, const Projection& projection, DType dtype,
                             std::initializer_list<Axis> axes);
/// `master` is the type of the weights that quantised ones stand for, if they do.
void check_gradients(const Checker& check, const Projection& projection,
                     const ProjectionGradients& gradients, bool accumulate,
                     std::optional<DType> master = std::nullopt);
void check_weights_gradient(const Checker& check, const TensorView& view, const TensorView& ids);
void check_widths(const Checker& check, std::int64_t input, std::int64_t output);

/// For the sort on one device. Returns the axis of the Layout's rows.
Axis check_picks(const Checker& check, const TensorView& ids, std::int64_t experts,
                 std::string_view owner);

/// For an output.
void check_rows_like_x(const Checker& check, std::string_view name, const TensorView& view,
                       const TensorView& x);

/// That the workspace has `bytes`, and that those hold none of the request's tensors.
void check_workspace(const Checker& check, Workspace workspace, std::size_t bytes,
                     const Request& request, const TensorView& out);
/// Also that no two gradients share memory.
void check_workspace(const Checker& check, Workspace workspace, std::size_t bytes,
                     const Request& request, const Gradients& gradients);

/// See evenmoe::pre_activation_width().
std::int64_t pre_activation_width(std::int64_t channels, const Activation& activation,
                                  const Precision& precision, DType dtype,
                                  std::array<std::int64_t, 2> ranks);

/// Each projection's input by its adapter's a: contiguous, and by the Layout's row.
struct KeptAtRank {
  void* gate_up = nullptr;
  void* down = nullptr;
};

// What the request's pre-activation keeps behind its own rows, in this order.
std::optional<KeptAtRank> kept_at_rank(const Request& request, const Sizes& sizes);
QuantizedRows kept_activation(const Request& request, const Sizes& sizes);

}  // namespace evenmoe::detail::layer
