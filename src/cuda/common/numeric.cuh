// Conversions between the stored types and fp32.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstdint>
#include <type_traits>

#include "core/strided.hpp"

namespace evenmoe::detail::gpu {

template <DType kType>
using Element =
    std::conditional_t<kType == DType::kFloat32, float,
                       std::conditional_t<kType == DType::kFloat16, __half, __nv_bfloat16>>;

/// Elements that move with one instruction.
template <class T, int kCount>
struct alignas(sizeof(T) * kCount) Vector {
  T at[kCount];
};

/// An element of a matrix of any float type, unconverted: nothing waits for the load until
/// to_float() is called.
__device__ __forceinline__ std::uint32_t load_bits(const Matrix& matrix, std::int64_t row,
                                                   std::int64_t column) {
  const std::int64_t at = matrix.offset(row, column);
  if (matrix.dtype == DType::kFloat32) return static_cast<const std::uint32_t*>(matrix.data)[at];
  return static_cast<const std::uint16_t*>(matrix.data)[at];
}

/// The same through L2, for a kernel that has not waited for its predecessor: L1 may be stale.
__device__ __forceinline__ std::uint32_t load_bits_early(const Matrix& matrix, std::int64_t row,
                                                         std::int64_t column) {
  const std::int64_t at = matrix.offset(row, column);
  if (matrix.dtype == DType::kFloat32)
    return __ldcg(static_cast<const std::uint32_t*>(matrix.data) + at);
  return __ldcg(static_cast<const std::uint16_t*>(matrix.data) + at);
}

__device__ __forceinline__ float to_float(std::uint32_t bits, DType dtype) {
  if (dtype == DType::kFloat16) return __half2float(__ushort_as_half(bits));
  return __uint_as_float(dtype == DType::kBFloat16 ? bits << 16 : bits);
}

__device__ __forceinline__ float load_float(const Matrix& matrix, std::int64_t row,
                                            std::int64_t column = 0) {
  return to_float(load_bits(matrix, row, column), matrix.dtype);
}

__device__ __forceinline__ void store_float(void* array, DType dtype, std::int64_t at,
                                            float value) {
  if (dtype == DType::kFloat32) static_cast<float*>(array)[at] = value;
  if (dtype == DType::kFloat16) static_cast<__half*>(array)[at] = __float2half(value);
  if (dtype == DType::kBFloat16) static_cast<__nv_bfloat16*>(array)[at] = __float2bfloat16(value);
}

/// Rounds two values to a 16-bit type, `low` at the lower address.
template <DType kType>
__device__ __forceinline__ std::uint32_t pack(float low, float high) {
  std::uint32_t bits = 0;
  if constexpr (kType == DType::kBFloat16) {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(high), "f"(low));
  }
  return bits;
}

}  // namespace evenmoe::detail::gpu
