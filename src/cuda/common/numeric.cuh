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

/// Elements that move with one instruction, as whole registers. The compiler takes a Vector of
/// 16-bit ones apart as soon as it is loaded, and so waits for it there.
template <DType kType, int kCount>
class alignas(size_of(kType) * kCount) Words {
  static constexpr bool kPairs = size_of(kType) == 2 && kCount > 1;

 public:
  /// Rounds value(0), value(1) and so on.
  template <class Value>
  static __device__ __forceinline__ Words of(Value value) {
    Words all;
#pragma unroll
    for (int at = 0; at < kCount; at += kPairs ? 2 : 1) {
      if constexpr (kPairs) {
        all.words_[at / 2] = pack<kType>(value(at), value(at + 1));
      } else {
        all.words_[at] = static_cast<Element<kType>>(value(at));
      }
    }
    return all;
  }

  /// Keeps the compiler from holding on to what operator[] has widened so far.
  __device__ __forceinline__ void forget_widened() {
    if constexpr (kPairs) {
#pragma unroll
      for (std::uint32_t& word : words_) asm volatile("" : "+r"(word));
    }
  }

  __device__ __forceinline__ float operator[](int at) const {
    if constexpr (!kPairs) {
      return static_cast<float>(words_[at]);
    } else if constexpr (kType == DType::kFloat16) {
      const auto& pair = reinterpret_cast<const __half2&>(words_[at / 2]);
      return at % 2 == 0 ? __low2float(pair) : __high2float(pair);
    } else {
      return __uint_as_float(at % 2 == 0 ? words_[at / 2] << 16 : words_[at / 2] & 0xFFFF0000U);
    }
  }

 private:
  std::conditional_t<kPairs, std::uint32_t, Element<kType>> words_[kPairs ? kCount / 2 : kCount];
};

}  // namespace evenmoe::detail::gpu
