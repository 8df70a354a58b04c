#pragma once

#include <limits>
#include <optional>

#include "evenmoe/tensor.hpp"

namespace evenmoe {

struct SwigluTensors {
  TensorView a;    ///< [M, 2N] with contiguous rows: any float type, fp8 included.
  TensorView out;  ///< Output: [M, N] of a's type, contiguous, and apart from it.
  /// One int32 or int64 on the device, such as the last of token_offs_raw. The rows from there on
  /// are neither read nor written.
  std::optional<TensorView> rows = std::nullopt;
};

/// One element each, on the device, and fp32 but for the checksum.
struct SwigluScales {
  std::optional<TensorView> input = std::nullopt;     ///< Multiplies a.
  std::optional<TensorView> expected = std::nullopt;  ///< A result v is stored times its inverse.
  /// Raised to the largest |v| over the type's largest value, plus 1e-30. NaN counts as infinity.
  std::optional<TensorView> actual = std::nullopt;
  std::optional<TensorView> checksum = std::nullopt;  ///< fp32 or int32. Every v is XORed into it.
  bool saturate_inf = false;  ///< Clamp to the type's largest value, as fp8 always does.
};

struct SwigluOptions {
  float alpha = 1.0F;
  float limit = std::numeric_limits<float>::infinity();
};

/// With g = min(a[2i], limit) and u = clamp(a[2i + 1], -limit, limit), in fp32:
///   out[i] = g * sigmoid(alpha * g) * (u + 1)
void swiglu(const SwigluTensors& tensors, const SwigluOptions& options = {},
            const SwigluScales& scales = {}, Stream stream = {});

struct SwigluGradients {
  TensorView out;  ///< [M, N] of a's type, contiguous.
  TensorView a;    ///< Output: like a, but contiguous. It gets zeros from `rows` on.
};

/// For a swiglu() of `a` and `rows` without scales or fp8. A clamp passes the gradient at its
/// limit, and none beyond.
void swiglu_backward(const TensorView& a, const std::optional<TensorView>& rows,
                     const SwigluGradients& gradients, const SwigluOptions& options = {},
                     Stream stream = {});

}  // namespace evenmoe
