// The float types in memory, and their scalar conversions, which round to nearest even.
#pragma once

#include <bit>
#include <cstdint>

#include "core/strided.hpp"

namespace evenmoe::detail::cpu {

enum class BFloat16 : std::uint16_t {};
enum class Float16 : std::uint16_t {};

inline float to_float(float value) { return value; }

inline float to_float(BFloat16 value) {
  return std::bit_cast<float>(static_cast<std::uint32_t>(value) << 16);
}

inline float to_float(Float16 value) {
  const auto bits = static_cast<std::uint32_t>(value);
  const std::uint32_t magnitude = bits & 0x7FFFU;
  const std::uint32_t rebias = magnitude >= 0x7C00U ? 224U << 23 : 112U << 23;
  const std::uint32_t wide =
      magnitude < 0x400U ? std::bit_cast<std::uint32_t>(static_cast<float>(magnitude) * 0x1p-24F)
                         : (magnitude << 13) + rebias;
  return std::bit_cast<float>(wide | (bits & 0x8000U) << 16);
}

template <class T>
T from_float(float value);

template <>
inline float from_float<float>(float value) {
  return value;
}

template <>
inline BFloat16 from_float<BFloat16>(float value) {
  const auto bits = std::bit_cast<std::uint32_t>(value);
  const bool nan = (bits & 0x7FFFFFFFU) > 0x7F800000U;
  return static_cast<BFloat16>((nan ? bits | 0x400000U : bits + 0x7FFFU + (bits >> 16 & 1U)) >> 16);
}

template <>
inline Float16 from_float<Float16>(float value) {
  const auto bits = std::bit_cast<std::uint32_t>(value);
  const std::uint32_t magnitude = bits & 0x7FFFFFFFU;
  std::uint32_t half = 0;
  if (magnitude >= 143U << 23) {
    half = magnitude > 0x7F800000U ? 0x7E00U : 0x7C00U;
  } else if (magnitude < 113U << 23) {
    // Next to 0.5 a float steps by 2^-24, as a subnormal half does, so the addition rounds.
    half = std::bit_cast<std::uint32_t>(std::bit_cast<float>(magnitude) + 0.5F) - (126U << 23);
  } else {
    half = (magnitude - (112U << 23) + 0xFFFU + (magnitude >> 13 & 1U)) >> 13;
  }
  return static_cast<Float16>(half | (bits >> 16 & 0x8000U));
}

/// Calls `visit` with a value of the element type that a float DType names.
template <class Visit>
decltype(auto) with_float_type(DType dtype, Visit visit) {
  if (dtype == DType::kBFloat16) return visit(BFloat16{});
  if (dtype == DType::kFloat16) return visit(Float16{});
  return visit(float{});
}

/// One element of a matrix of any float type.
inline float float_at(const Matrix& matrix, std::int64_t row, std::int64_t column = 0) {
  return with_float_type(matrix.dtype, [&]<class T>(T) {
    return to_float(static_cast<const T*>(matrix.data)[matrix.offset(row, column)]);
  });
}

/// Rounds to the matrix's float type.
inline void set_float(const Matrix& matrix, std::int64_t row, std::int64_t column, float value) {
  with_float_type(matrix.dtype, [&]<class T>(T) {
    static_cast<T*>(matrix.data)[matrix.offset(row, column)] = from_float<T>(value);
  });
}

}  // namespace evenmoe::detail::cpu
