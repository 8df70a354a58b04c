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

/// A matrix, or a stack of them. MX elements are contiguous along the last axis.
struct Operand {
  Operand() = default;
  // NOLINTNEXTLINE(google-explicit-constructor): plain tensors are operands as they are.
  Operand(const TensorView& values) : data(values) {}
  Operand(const TensorView& elements, Format kind, const TensorView& factors)
      : data(elements), format(kind), scales(factors) {}

  /// MXFP4 matrices that to_fast_layout() has put in `bytes`, with their scales.
  static Operand in_fast_layout(const TensorView& bytes, MatrixShape shape) {
    Operand operand(bytes);
    operand.format = Format::kMxfp4;
    operand.fast = shape;
    return operand;
  }

  TensorView data;
  Format format = Format::kNone;
  std::optional<TensorView> scales;
  std::optional<MatrixShape> fast;
};

}  // namespace evenmoe
