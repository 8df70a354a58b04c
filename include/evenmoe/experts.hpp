#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>

#include "evenmoe/activation.hpp"
#include "evenmoe/kernel.hpp"
#include "evenmoe/operand.hpp"
#include "evenmoe/tensor.hpp"

namespace evenmoe {

/// A low-rank adapter (LoRA): its projection acts as if b * a were added to its weights. It reads
/// the projection's input as that is before any quantising. Fold a scale into b.
struct Adapter {
  TensorView a;  ///< [E, r, input], of x's type.
  TensorView b;  ///< [E, output, r], with its rows in the order of the weights'.
};

/// Inputs may have any strides. x, out and the weights that are not quantised share one float type.
struct ExpertsTensors {
  TensorView x;        ///< [T, H]
  TensorView ids;      ///< [T, K], int32 or int64. One outside [0, E) is skipped.
  TensorView weights;  ///< [T, K], any float type. Those of skipped ids are not used.
  Operand gate_up;     ///< [E, 2I, H], or [E, I, H] without a gate.
  Operand down;        ///< [E, H, I]
  std::optional<TensorView> gate_up_bias = std::nullopt;  ///< [E, 2I] or [E, I], any float type.
  /// [E, H], any float type; added before weighting.
  std::optional<TensorView> down_bias = std::nullopt;
  TensorView out;  ///< Output: [T, H] with contiguous rows. May be x itself.
  /// Output, for experts_backward(): [T * K, pre_activation_width()] of x's type, contiguous.
  /// Asking for it does not change `out`. What it holds where is private.
  std::optional<TensorView> pre_activation = std::nullopt;
  /// [T, H] in Format::kFp8Row, with contiguous rows, to read in place of x. Of that only the shape
  /// and the type then count, so `out` will do for it. Not with a pre-activation.
  std::optional<Operand> quantized_x = std::nullopt;
  std::optional<Adapter> gate_up_lora = std::nullopt;  ///< Not with a quantised x.
  std::optional<Adapter> down_lora = std::nullopt;
};

struct ExpertsOptions {
  Activation activation;
  Kernel kernel = Kernel::kAuto;  ///< Forces both matmuls; kInapplicable is thrown if it cannot.
  /// Both matmuls take their input in Format::kFp8Row. Gradients pass through that unchanged.
  bool quantize_activations = false;
  ScaleFormat scale_format = ScaleFormat::kFloat32;  ///< Of quantised activations.
  /// A token's row of `out`, and of x's gradient, has the same bits in any batch and on any number
  /// of ranks.
  bool bitwise_invariance = false;
  /// Every product of both passes takes fp8 operands; see experts_backward(). The weights are
  /// Format::kFp8Block copies of master weights, whose gradients can be asked for. It stands for
  /// quantize_activations with ScaleFormat::kUe8m0. Not with fp16, adapters or a quantised x.
  bool fp8_training = false;
};

struct ExpertsPlan {
  Kernel gate_up = Kernel::kAuto;
  Kernel down = Kernel::kAuto;
  /// Depends on shapes, type, device type, the options and the gradients wanted. It never shrinks
  /// as T grows.
  std::size_t workspace_bytes = 0;
};

/// The rows of gate_up, 2I or I, and room for the adapters' ranks and for a quantised activation.
std::int64_t pre_activation_width(std::int64_t gate_up_rows, DType dtype,
                                  const ExpertsOptions& options, std::int64_t gate_up_lora_rank = 0,
                                  std::int64_t down_lora_rank = 0);

/// Checks the arguments and says what experts() would do. Reads no tensor's contents.
ExpertsPlan plan_experts(const ExpertsTensors& tensors, const ExpertsOptions& options = {});

/// out[t] = sum over j of weights[t, j] * expert(ids[t, j])(x[t]).
///
/// Products accumulate in fp32. The activation and each expert's output are rounded to x's type;
/// the weighted sum runs in fp32 by ascending j. An element of `out` that is not finite because one
/// of those overflowed fp16 is computed again without that rounding. Neither allocates nor waits
/// for the device.
///
/// With an adapter, the product with a is rounded to x's type too, and nothing is computed again.
/// Where no kernel fuses them, so are the products with b and with the weights. In fp16 an expert's
/// output is then weighted before it is rounded.
void experts(const ExpertsTensors& tensors, const ExpertsOptions& options, Workspace workspace,
             Stream stream = {});

}  // namespace evenmoe
