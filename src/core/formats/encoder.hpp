// How a general matmul's results, and swiglu's, become stored elements.
#pragma once

#include <cstdint>

#include "core/formats/numbers.hpp"

namespace evenmoe::detail {

/// A value v is stored as v * (1 / expected_scale), rounded to the output's type; fp8 saturates.
/// Every member may be null.
struct OutputEncoder {
  const float* expected_scale = nullptr;
  /// Raised to actual_scale_of(|v|) over all stored values. Non-negative floats order as their
  /// bits, so an integer maximum does it, in any order.
  float* actual_scale = nullptr;
  std::uint32_t* checksum = nullptr;  ///< The bits of every v are XORed into it.
  /// [rows, ceil(width / 32)]: the output is MXFP8 along its rows, with scales rounded up.
  std::uint8_t* mx_scales = nullptr;
  bool saturate = false;  ///< Clamp to largest_output(), whatever the type. NaN stays.

  [[nodiscard]] EVENMOE_HOST_DEVICE bool plain() const {
    return expected_scale == nullptr && actual_scale == nullptr && checksum == nullptr &&
           mx_scales == nullptr && !saturate;
  }
};

EVENMOE_HOST_DEVICE constexpr float largest_output(DType dtype) {
  if (is_fp8(dtype)) return fp8_traits(dtype).largest;
  if (dtype == DType::kFloat16) return 65472;  // As in triton_kernels: a step below 65504.
  return from_bits(dtype == DType::kBFloat16 ? 0x7F7F0000U : 0x7F7FFFFFU);
}

/// NaN counts as infinity.
EVENMOE_HOST_DEVICE float actual_scale_of(float magnitude, DType dtype) {
  if (bits_of(magnitude) >= kInfinityBits) return from_bits(kInfinityBits);
  return fmaf(magnitude, 1 / largest_output(dtype), 1e-30F);
}

}  // namespace evenmoe::detail
