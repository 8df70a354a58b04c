// From stored weights to the 16-bit pairs of a tensor-core fragment. Nothing here rounds.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstdint>

#include "core/formats/packed_layout.hpp"
#include "cuda/ptx/wgmma.cuh"

namespace evenmoe::detail::sm90 {

/// Two e4m3. The way through half precision keeps NaN.
template <DType kType>
__device__ __forceinline__ std::uint32_t widen(std::uint16_t codes) {
  std::uint32_t halves = 0;
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(halves) : "h"(codes));
  if constexpr (kType == DType::kFloat16) return halves;
  const float2 values = __half22float2(reinterpret_cast<const __half2&>(halves));
  return __byte_perm(__float_as_uint(values.x), __float_as_uint(values.y), 0x7632);
}

/// The bfloat16 fragments of block 0 or 1 of a lane's piece of a packed tile: two slices of two
/// rows.
__device__ __forceinline__ void expand_block(std::uint32_t (&fragments)[2][4], const uint4& piece,
                                             std::uint32_t scales, int block) {
  const uint2 words = block == 0 ? uint2{piece.x, piece.y} : uint2{piece.z, piece.w};
  // A scale's byte is a bfloat16's exponent.
  const std::uint32_t both = __byte_perm(scales, 0, block == 0 ? 0x4140 : 0x4342) << 7;
  const auto pair = reinterpret_cast<const __nv_bfloat162&>(both);
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const __nv_bfloat162 scale = half == 0 ? __low2bfloat162(pair) : __high2bfloat162(pair);
#pragma unroll
    for (int part = 0; part < 4; ++part) {
      const std::uint32_t elements = packed::expand(half == 0 ? words.x : words.y, part);
      const __nv_bfloat162 values =
          __hmul2(reinterpret_cast<const __nv_bfloat162&>(elements), scale);
      std::uint32_t& fragment = fragments[part / 2][(part % 2 * 2) + half];
      fragment = reinterpret_cast<const std::uint32_t&>(values);
      ptx::pin(fragment);
    }
  }
}

}  // namespace evenmoe::detail::sm90
