// The gradients of route() and experts(). No float is added atomically, so they are bit-identical
// from run to run. Like the forward pass, they neither allocate nor wait for the device.
#pragma once

#include <optional>

#include "evenmoe/experts.hpp"
#include "evenmoe/route.hpp"
#include "evenmoe/tensor.hpp"

namespace evenmoe {

struct RouteGradients {
  TensorView weights;  ///< [T, K], any float type and strides.
  TensorView logits;   ///< Output: [T, E] with contiguous rows, any float type.
};

/// `logits`, `ids` and the options are route()'s. The choice of experts has no gradient.
void route_backward(const TensorView& logits, const TensorView& ids,
                    const RouteGradients& gradients, const RouteOptions& options = {},
                    Stream stream = {});

/// All but `out` are outputs, which must not overlap. An absent one is not computed.
struct ExpertsGradients {
  TensorView out;                                    ///< [T, H] of x's type, any strides.
  std::optional<TensorView> x = std::nullopt;        ///< [T, H] of x's type, with contiguous rows.
  std::optional<TensorView> weights = std::nullopt;  ///< [T, K] fp32, contiguous; 0 if skipped.
  /// Shaped like the parameter, in x's type or fp32. Contiguous, or the transpose of that.
  /// Quantised weights have none, except with fp8_training.
  std::optional<TensorView> gate_up = std::nullopt;
  std::optional<TensorView> down = std::nullopt;
  /// Shaped like the parameter, contiguous, in any float type.
  std::optional<TensorView> gate_up_bias = std::nullopt;
  std::optional<TensorView> down_bias = std::nullopt;
  /// Those of the adapters' factors, under the same rules as those of the weights.
  std::optional<TensorView> gate_up_lora_a = std::nullopt;
  std::optional<TensorView> gate_up_lora_b = std::nullopt;
  std::optional<TensorView> down_lora_a = std::nullopt;
  std::optional<TensorView> down_lora_b = std::nullopt;
};

struct ExpertsBackwardOptions {
  ExpertsOptions forward;
  /// Add to the parameters' gradients, which must then be fp32. Otherwise they are overwritten,
  /// those of experts without rows with zeros.
  bool accumulate = false;
};

/// Checks the arguments. The kernels are those that multiply by each projection's weights.
ExpertsPlan plan_experts_backward(const ExpertsTensors& tensors, const ExpertsGradients& gradients,
                                  const ExpertsBackwardOptions& options = {});

/// `tensors` are those of the forward call, with the pre_activation that it wrote; their `out` is
/// ignored. The ids are sorted again, so nothing else need be kept.
///
/// Products accumulate in fp32. Rounded to x's type are the pre-activation, the gradient of the
/// activation (before the routing weight), that of the pre-activation, the activation times the
/// routing weight, and each pick's share of x's gradient. The second and the last of these are not,
/// where they overflow fp16 in a projection without an adapter.
///
/// With fp8_training, the rows of x and of out's gradient are first rounded to Format::kFp8Row, and
/// so are those of the pre-activation's gradient for their product with gate_up. A weight gradient
/// rounds both its operands along the rows instead, with a scale for each 128 of an expert's. All
/// those scales are powers of two. The weights may be other copies than the forward pass's, of the
/// same values: Hopper's kernels need them transposed in memory here.
///
/// A pick whose weight is 0, and a token whose gradient is all zeros, add nothing to the gradients
/// of x and the parameters, even if they hold NaN.
void experts_backward(const ExpertsTensors& tensors, const ExpertsGradients& gradients,
                      const ExpertsBackwardOptions& options, Workspace workspace,
                      Stream stream = {});

}  // namespace evenmoe
