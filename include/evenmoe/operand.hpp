// A matmul's operand: plain floats, or quantised elements with their scales.
#pragma once

#include <cstdint>
#include <optional>

#include "evenmoe/format.hpp"
#include "evenmoe/tensor.hpp"

namespace evenmoe {

/// The values that an fp32 scale of fp8 elements may take.
enum class ScaleFormat : std::uint8_t {
  kFloat32,  ///< amax / (the largest element).
  kUe8m0,    ///< That, rounded up to a power of two.
};

/// What matrices in the fast layout hold.
struct FastContents {
  Format format = Format::kMxfp4;
  DType scale_dtype = DType::kUInt8;
  bool has_zeros = false;

  friend constexpr bool operator==(FastContents, FastContents) = default;
};

/// A matrix, or a stack of them. MX and 4-bit elements are contiguous along the last axis.
struct Operand {
  Operand() = default;
  // NOLINTNEXTLINE(google-explicit-constructor): plain tensors are operands as they are.
  Operand(const TensorView& values) : data(values) {}
  Operand(const TensorView& elements, Format kind, const TensorView& factors)
      : data(elements), format(kind), scales(factors) {}

  /// Matrices that to_fast_layout() has put in `bytes`, with their scales and extras.
  static Operand in_fast_layout(const TensorView& bytes, MatrixShape shape,
                                FastContents contents = {}) {
    Operand operand(bytes);
    operand.format = contents.format;
    operand.fast = {.shape = shape, .contents = contents};
    return operand;
  }

  /// What it holds in the fast layout, or would hold there.
  [[nodiscard]] FastContents fast_contents() const {
    if (fast) return fast->contents;
    return {.format = format,
            .scale_dtype = scales ? scales->dtype() : DType::kUInt8,
            .has_zeros = zeros.has_value()};
  }

  struct Fast {
    MatrixShape shape;
    FastContents contents;
  };

  TensorView data;
  Format format = Format::kNone;
  std::optional<TensorView> scales;
  std::optional<TensorView> zeros;          ///< See Extra::kZeros.
  std::optional<TensorView> global_scales;  ///< See Extra::kGlobalScales.
  /// float32 [E], for the quantised weights of experts(): the static scale of each matrix's input,
  /// which ExpertsOptions::quantize_activations then uses in place of those that it would measure.
  std::optional<TensorView> input_scales;
  std::optional<Fast> fast;
};

}  // namespace evenmoe
