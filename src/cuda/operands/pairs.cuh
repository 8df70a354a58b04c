// Two 16-bit floats in a register, as tensor-core fragments hold them, and 8-bit elements widened
// to those. Nothing here rounds but the arithmetic on pairs.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstdint>
#include <type_traits>

#include "cuda/common/numeric.cuh"
#include "evenmoe/tensor.hpp"

namespace evenmoe::detail {

template <DType kType>
using Pair = std::conditional_t<kType == DType::kFloat16, __half2, __nv_bfloat162>;

template <DType kType>
__device__ __forceinline__ Pair<kType> as_pair(std::uint32_t bits) {
  return reinterpret_cast<const Pair<kType>&>(bits);
}

template <class Halves>
__device__ __forceinline__ std::uint32_t bits_of_pair(Halves pair) {
  return reinterpret_cast<const std::uint32_t&>(pair);
}

/// Half 0 or 1 in both places, which an instruction reads for free.
template <class Halves>
__device__ __forceinline__ Halves repeat(Halves pair, int half) {
  if constexpr (std::is_same_v<Halves, __half2>) {
    return half == 0 ? __low2half2(pair) : __high2half2(pair);
  } else {
    return half == 0 ? __low2bfloat162(pair) : __high2bfloat162(pair);
  }
}

template <DType kType>
__device__ __forceinline__ float2 as_floats(std::uint32_t bits) {
  if constexpr (kType == DType::kFloat16) return __half22float2(as_pair<kType>(bits));
  return {__uint_as_float(bits << 16), __uint_as_float(bits & 0xFFFF0000U)};
}

/// A conversion reads either half of a word for free, but a shift would stay.
__device__ __forceinline__ std::uint16_t half_of(std::uint32_t word, int half) {
  std::uint16_t halves[2];
  asm("mov.b32 {%0, %1}, %2;" : "=h"(halves[0]), "=h"(halves[1]) : "r"(word));
  return halves[half];
}

/// Two e4m3, NaN included.
template <DType kType>
__device__ __forceinline__ std::uint32_t widen(std::uint16_t codes) {
#if __CUDA_ARCH__ >= 890
  std::uint32_t halves = 0;
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(halves) : "h"(codes));
  if constexpr (kType == DType::kFloat16) return halves;
  const float2 values = as_floats<DType::kFloat16>(halves);
  return __byte_perm(__float_as_uint(values.x), __float_as_uint(values.y), 0x7632);
#else
  // Each code goes below eight copies of its sign, then to its place, and a product mends the bias.
  constexpr bool kHalf = kType == DType::kFloat16;
  std::uint32_t apart = codes;
  asm("prmt.b32 %0, %0, 0, 0x9180;" : "+r"(apart));
  const auto values =
      __hmul2(as_pair<kType>(kHalf ? (apart << 7) & 0xBF80BF80U : (apart << 4) & 0x87F087F0U),
              as_pair<kType>(kHalf ? 0x5C005C00U : 0x7B807B80U));
  // NaN has come out as 480. Only that overflows in this product, and infinity times 0 is NaN.
  const auto probe = __hmul2(values, as_pair<kType>(kHalf ? 0x58605860U : 0x7B0C7B0CU));
  return bits_of_pair(__hfma2(probe, as_pair<kType>(0), values));
#endif
}

/// A pair of type kFrom times two factors, rounded once.
template <DType kType, DType kFrom = kType>
__device__ __forceinline__ std::uint32_t scale_pair(std::uint32_t pair, float low, float high) {
  const float2 values = as_floats<kFrom>(pair);
  return gpu::pack<kType>(values.x * low, values.y * high);
}

/// The truth tables of lop3's operands.
inline constexpr int kA = 0xF0;
inline constexpr int kB = 0xCC;
inline constexpr int kC = 0xAA;

/// One instruction, where the compiler would make two of an expression with two constants.
template <int kTable>
__device__ __forceinline__ std::uint32_t lop3(std::uint32_t a, std::uint32_t b, std::uint32_t c) {
  asm("lop3.b32 %0, %0, %1, %2, %3;" : "+r"(a) : "r"(b), "r"(c), "n"(kTable));
  return a;
}

__device__ __forceinline__ std::uint32_t mask_and_set(std::uint32_t bits, std::uint32_t mask,
                                                      std::uint32_t set) {
  return lop3<(kA & kB) | kC>(bits, mask, set);
}

/// The int8 in bytes `first` and the next. Each goes into the mantissa of a number whose last place
/// is 1, which is then taken away. bfloat16 has room for seven bits, so the sign's goes with that.
template <DType kType>
__device__ __forceinline__ std::uint32_t widen_int8(std::uint32_t codes, int first) {
  const std::uint32_t apart = __byte_perm(codes, 0, first == 0 ? 0x4140 : 0x4342);
  if constexpr (kType == DType::kFloat16) {
    constexpr std::uint32_t kAnchor = 0x64806480U;  // 1024 + 128
    return bits_of_pair(__hsub2(as_pair<kType>(apart ^ kAnchor), as_pair<kType>(kAnchor)));
  } else {
    constexpr std::uint32_t kAnchor = 0x43004300U;  // 128
    return bits_of_pair(__hsub2(as_pair<kType>(mask_and_set(apart, 0x007F007FU, kAnchor)),
                                as_pair<kType>(mask_and_set(apart, 0x00800080U, kAnchor))));
  }
}

}  // namespace evenmoe::detail
