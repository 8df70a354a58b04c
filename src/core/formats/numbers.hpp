// The narrow number formats, bit by bit. Every backend shares these, so their bytes agree.
#pragma once

#include <array>
#include <bit>
#include <cmath>
#include <cstddef>
#include <cstdint>

#include "core/portability.hpp"
#include "evenmoe/operand.hpp"

namespace evenmoe::detail {

inline constexpr int kMxBlock = traits_of(Format::kMxfp4).block.columns;
inline constexpr int kFp8Block = traits_of(Format::kFp8Row).block.columns;
inline constexpr int kSmallestBlock = traits_of(Format::kNvfp4).block.columns;
inline constexpr std::uint8_t kMxNan = 255;

EVENMOE_HOST_DEVICE constexpr bool is_fp8(DType dtype) {
  return dtype == DType::kFloat8E4M3 || dtype == DType::kFloat8E5M2 ||
         dtype == DType::kFloat8E4M3Fnuz;
}

/// fp8 included.
EVENMOE_HOST_DEVICE constexpr bool is_any_float(DType dtype) {
  return dtype == DType::kFloat32 || size_of(dtype) == 2 || is_fp8(dtype);
}

EVENMOE_HOST_DEVICE constexpr std::uint32_t bits_of(float value) {
  return std::bit_cast<std::uint32_t>(value);
}
EVENMOE_HOST_DEVICE constexpr float from_bits(std::uint32_t bits) {
  return std::bit_cast<float>(bits);
}
/// For an exponent from -126 to 127.
EVENMOE_HOST_DEVICE constexpr float power_of_two(int exponent) {
  return from_bits(static_cast<std::uint32_t>(exponent + 127) << 23);
}

inline constexpr std::uint32_t kSignBit = 0x80000000U;
inline constexpr std::uint32_t kInfinityBits = 0x7F800000U;
inline constexpr std::uint32_t kNanBits = 0x7FC00000U;

EVENMOE_HOST_DEVICE constexpr bool is_finite(float value) {
  return (bits_of(value) & kInfinityBits) != kInfinityBits;
}
EVENMOE_HOST_DEVICE constexpr bool is_finite_fp16(std::uint16_t code) {
  return (code & 0x7C00U) != 0x7C00U;
}

struct Minifloat {
  int mantissa_bits;
  int bias;
  float largest;

  /// The value of a code without its sign, as if every code were finite.
  [[nodiscard]] EVENMOE_HOST_DEVICE constexpr float magnitude(std::uint32_t code) const {
#ifndef __CUDA_ARCH__
    // The product below would start from a subnormal, which a host may be set to read as zero.
    if (code >> mantissa_bits == 0)
      return static_cast<float>(code) * power_of_two(1 - bias - mantissa_bits);
#endif
    return from_bits(code << (23 - mantissa_bits)) * power_of_two(127 - bias);
  }
};

inline constexpr float kLargestFp4 = 6;

EVENMOE_HOST_DEVICE constexpr Minifloat fp8_traits(DType dtype) {
  if (dtype == DType::kFloat8E5M2) return {.mantissa_bits = 2, .bias = 15, .largest = 57344};
  if (dtype == DType::kFloat8E4M3) return {.mantissa_bits = 3, .bias = 7, .largest = 448};
  return {.mantissa_bits = 3, .bias = 8, .largest = 240};
}

EVENMOE_HOST_DEVICE constexpr float decode_fp8(std::uint32_t code, DType dtype) {
  const std::uint32_t rest = code & 0x7FU;
  std::uint32_t bits = bits_of(fp8_traits(dtype).magnitude(rest));
  if (dtype == DType::kFloat8E5M2 && rest >= 0x7C) bits = rest == 0x7C ? kInfinityBits : kNanBits;
  if (dtype == DType::kFloat8E4M3 && rest == 0x7F) bits = kNanBits;
  if (dtype == DType::kFloat8E4M3Fnuz && code == 0x80) bits = kNanBits;
  return from_bits(bits | ((code & 0x80U) << 24));
}

/// Rounds to nearest even and saturates, infinity too.
EVENMOE_HOST_DEVICE constexpr std::uint8_t encode_fp8(float value, DType dtype) {
  const Minifloat traits = fp8_traits(dtype);
  const bool unsigned_zero = dtype == DType::kFloat8E4M3Fnuz;
  std::uint32_t bits = bits_of(value) & ~kSignBit;
  if (bits > kInfinityBits) return unsigned_zero ? 0x80 : 0x7F;
  bits = bits < bits_of(traits.largest) ? bits : bits_of(traits.largest);
  const int dropped = 23 - traits.mantissa_bits;
  // Below the normal range, adding a float whose last place is one step does the rounding.
  const float anchor = power_of_two(dropped + 1 - traits.bias);
  const std::uint32_t code =
      bits < bits_of(power_of_two(1 - traits.bias))
          ? bits_of(from_bits(bits) + anchor) - bits_of(anchor)
          : ((bits + (1U << (dropped - 1)) - 1 + ((bits >> dropped) & 1U)) >> dropped) -
                ((127U - traits.bias) << traits.mantissa_bits);
  return unsigned_zero && code == 0 ? 0 : code | ((bits_of(value) & kSignBit) >> 24);
}

/// Symmetric: -128 is read, but never written.
inline constexpr float kLargestInt8 = 127;

/// Rounds to nearest even and saturates. NaN gives 0: its block's scale carries that.
EVENMOE_HOST_DEVICE constexpr std::uint8_t encode_int8(float value) {
  std::uint32_t bits = bits_of(value) & ~kSignBit;
  if (bits > kInfinityBits) return 0;
  bits = bits < bits_of(kLargestInt8) ? bits : bits_of(kLargestInt8);
  // Adding a float whose last place is 1 does the rounding.
  const float anchor = power_of_two(23);
  const std::uint32_t magnitude = bits_of(from_bits(bits) + anchor) - bits_of(anchor);
  return (bits_of(value) & kSignBit) != 0 ? -magnitude : magnitude;
}

/// The magnitude that a block's largest value is scaled to, in elements of a byte each.
EVENMOE_HOST_DEVICE constexpr float largest_element(DType dtype) {
  return dtype == DType::kInt8 ? kLargestInt8 : fp8_traits(dtype).largest;
}

/// Elements of a byte each. It takes several, so that their type is looked at once.
template <std::size_t kCount>
EVENMOE_HOST_DEVICE constexpr std::array<std::uint8_t, kCount> encode_bytes(
    const std::array<float, kCount>& values, DType dtype) {
  std::array<std::uint8_t, kCount> codes{};
  if (dtype == DType::kInt8) {
    for (std::size_t i = 0; i < kCount; ++i) codes[i] = encode_int8(values[i]);
  } else {
    for (std::size_t i = 0; i < kCount; ++i) codes[i] = encode_fp8(values[i], dtype);
  }
  return codes;
}

EVENMOE_HOST_DEVICE constexpr float decode_fp4(std::uint32_t code) {
  const Minifloat traits{.mantissa_bits = 1, .bias = 1, .largest = kLargestFp4};
  return from_bits(bits_of(traits.magnitude(code & 7U)) | ((code & 8U) << 28));
}

/// Ties go away from zero. Saturates, NaN too: its block's scale carries that.
EVENMOE_HOST_DEVICE constexpr std::uint8_t encode_fp4(float value) {
  const std::uint32_t bits = bits_of(value) & ~kSignBit;
  std::uint32_t code = ((bits + (1U << 21)) >> 22) - (126U << 1);
  if (bits < bits_of(1.0F))
    code = (bits >= bits_of(0.25F) ? 1 : 0) + (bits >= bits_of(0.75F) ? 1 : 0);
  return (code < 7 ? code : 7) | ((bits_of(value) & kSignBit) >> 28);
}

/// The zero point of int4 elements that have none of their own.
inline constexpr int kInt4Zero = 8;

/// The code of the least float16 or bfloat16 that is at least this positive or NaN value. float16
/// saturates.
EVENMOE_HOST_DEVICE constexpr std::uint16_t encode_up(float value, DType dtype) {
  const std::uint32_t bits = bits_of(value);
  if (dtype == DType::kBFloat16) return bits > kInfinityBits ? 0x7FC0 : (bits + 0xFFFFU) >> 16;
  if (bits > kInfinityBits) return 0x7E00;
  if (bits >= bits_of(65504.0F)) return 0x7BFF;
  if (bits >= bits_of(power_of_two(-14))) return ((bits + 0x1FFFU) >> 13) - (112U << 10);
  const float steps = value * power_of_two(24);
  const auto whole = static_cast<std::uint16_t>(steps);
  return static_cast<float>(whole) < steps ? whole + 1 : whole;
}

EVENMOE_HOST_DEVICE constexpr float decode_mx_scale(std::uint32_t byte) {
  if (byte == kMxNan) return from_bits(kNanBits);
  return from_bits(byte == 0 ? 1U << 22 : byte << 23);
}

/// `amax` is the block's largest magnitude, NaN if it holds one; `largest` that of an element.
EVENMOE_HOST_DEVICE constexpr std::uint8_t encode_mx_scale(float amax, float largest, bool up) {
  if ((bits_of(amax) & ~kSignBit) >= kInfinityBits) return kMxNan;
  return (bits_of(amax / largest) + (up ? 0x7FFFFFU : 0)) >> 23;
}

/// What a block's values are multiplied by before they are encoded.
EVENMOE_HOST_DEVICE constexpr float mx_multiplier(std::uint32_t scale) {
  if (scale == 0) return 0;
  return from_bits(scale < 254 ? (254 - scale) << 23 : 1U << (276 - scale));
}

/// The fp32 scale of a block.
class Fp8Scale {
 public:
  /// A block of zeros gets the least normal scale; one with NaN or infinity decodes as NaN.
  EVENMOE_HOST_DEVICE Fp8Scale(float amax, float largest,
                               ScaleFormat format = ScaleFormat::kFloat32)
      : value_(scale_for(amax, largest, format)), inverse_(invert(value_)) {}

  /// A static one, which is positive and normal.
  EVENMOE_HOST_DEVICE explicit Fp8Scale(float value) : value_(value), inverse_(invert(value)) {}

  /// The nearest number within e4m3's range at this scale. NaN stays.
  [[nodiscard]] EVENMOE_HOST_DEVICE float saturate(float number) const {
    const float limit = value_ * fp8_traits(DType::kFloat8E4M3).largest;
    return fabsf(number) > limit ? copysignf(limit, number) : number;
  }

  [[nodiscard]] EVENMOE_HOST_DEVICE float value() const { return value_; }

  [[nodiscard]] EVENMOE_HOST_DEVICE float divide(float number) const {
    return quotient(number, value_, inverse_);
  }

 private:
  // A GPU divides by calling a subroutine, for the sake of ranges that cannot occur here.

  /// The product with the inverse, mended by its remainder.
  EVENMOE_HOST_DEVICE static float quotient(float number, float divisor, float inverse) {
    const float guess = number * inverse;
    return fmaf(-fmaf(guess, divisor, -number), inverse, guess);
  }

  EVENMOE_HOST_DEVICE static float invert(float value) {
#ifdef __CUDA_ARCH__
    float guess = value;
    asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(guess));
    return fmaf(guess, -fmaf(value, guess, -1), guess);
#else
    return 1 / value;
#endif
  }

  EVENMOE_HOST_DEVICE static float scale_for(float amax, float largest, ScaleFormat format) {
    if (bits_of(amax) == kInfinityBits) return amax;
    const float scale = quotient(amax, largest, 1 / largest);
    const std::uint32_t dropped = format == ScaleFormat::kUe8m0 ? 0x7FFFFFU : 0;
    if (scale >= power_of_two(-126)) return from_bits((bits_of(scale) + dropped) & ~dropped);
    return scale < power_of_two(-126) ? power_of_two(-126) : scale;  // NaN stays.
  }

  float value_;
  float inverse_;
};

/// An element of any float type, fp8 included, or of int8.
EVENMOE_HOST_DEVICE float read_float(const void* array, DType dtype, std::int64_t at) {
  if (dtype == DType::kFloat32) return static_cast<const float*>(array)[at];
  if (is_fp8(dtype)) return decode_fp8(static_cast<const std::uint8_t*>(array)[at], dtype);
  if (dtype == DType::kInt8) return static_cast<const std::int8_t*>(array)[at];
  const std::uint32_t code = static_cast<const std::uint16_t*>(array)[at];
  if (dtype == DType::kBFloat16) return from_bits(code << 16);
  const Minifloat half{.mantissa_bits = 10, .bias = 15, .largest = 65504};
  const std::uint32_t rest = code & 0x7FFFU;
  const std::uint32_t bits =
      rest >= 0x7C00 ? kInfinityBits | (rest << 13) : bits_of(half.magnitude(rest));
  return from_bits(bits | ((code & 0x8000U) << 16));
}

}  // namespace evenmoe::detail
