// The narrow formats from their definitions, in double precision, with nothing shared with src.
#pragma once

#include <array>
#include <cmath>

#include "evenmoe/tensor.hpp"

namespace evenmoe::testing {

inline constexpr std::array kFp8Types{DType::kFloat8E4M3, DType::kFloat8E5M2,
                                      DType::kFloat8E4M3Fnuz};

inline double fp8_value(int code, DType dtype) {
  const int steps = dtype == DType::kFloat8E5M2 ? 4 : 8;
  const int exponent = code % 128 / steps;
  const double fraction = static_cast<double>(code % steps) / steps;
  const double sign = code < 128 ? 1 : -1;
  int bias = 7;
  if (dtype == DType::kFloat8E5M2) {
    if (exponent == 31) return fraction == 0 ? sign * HUGE_VAL : NAN;
    bias = 15;
  } else if (dtype == DType::kFloat8E4M3Fnuz) {
    if (code == 128) return NAN;
    bias = 8;
  } else if (code % 128 == 127) {
    return NAN;
  }
  return sign * (exponent == 0 ? std::ldexp(fraction, 1 - bias)
                               : std::ldexp(1 + fraction, exponent - bias));
}

/// The code of the largest finite value.
constexpr int last_fp8_code(DType dtype) {
  if (dtype == DType::kFloat8E5M2) return 0x7B;
  return dtype == DType::kFloat8E4M3 ? 0x7E : 0x7F;
}

inline double fp4_value(int code) {
  constexpr std::array kMagnitudes{0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0};
  return code < 8 ? kMagnitudes.at(code) : -kMagnitudes.at(code - 8);
}

inline double mx_scale_value(int byte) { return byte == 255 ? NAN : std::ldexp(1.0, byte - 127); }

/// Equal with the sign of a zero, or both NaN.
inline bool same(double a, double b) {
  return std::isnan(a) ? std::isnan(b) : a == b && std::signbit(a) == std::signbit(b);
}

}  // namespace evenmoe::testing
