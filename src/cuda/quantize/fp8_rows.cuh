// Format::kFp8Row in registers: neighbouring lanes hold one block of 128 between them.
#pragma once

#include <cuda_fp8.h>

#include <cstdint>

#include "core/formats/numbers.hpp"
#include "cuda/common/activation.cuh"
#include "cuda/common/numeric.cuh"
#include "cuda/ptx/grid.cuh"

namespace evenmoe::detail::gpu {

template <int kCount>
struct QuantizedChunk {
  Vector<std::uint16_t, kCount / 2> pairs;
  float scale;

  /// What a pair of codes stands for.
  [[nodiscard]] __device__ float2 values(int pair) const {
    const float2 codes = __half22float2(__nv_cvt_fp8x2_to_halfraw2(pairs.at[pair], __NV_E4M3));
    return {codes.x * scale, codes.y * scale};
  }
  [[nodiscard]] __device__ float value(int at) const {
    return at % 2 == 0 ? values(at / 2).x : values(at / 2).y;
  }
};

template <int kCount>
__device__ __forceinline__ QuantizedChunk<kCount> quantize_chunk(const float (&values)[kCount],
                                                                 Fp8Scale scale) {
  QuantizedChunk<kCount> chunk{.scale = scale.value()};
#pragma unroll
  for (int at = 0; at < kCount; at += 2) {
    chunk.pairs.at[at / 2] = __nv_cvt_float2_to_fp8x2(
        {scale.divide(values[at]), scale.divide(values[at + 1])}, __NV_SATFINITE, __NV_E4M3);
  }
  return chunk;
}

/// All lanes of the warp call it, with zeros for values that do not exist.
template <int kCount>
__device__ __forceinline__ QuantizedChunk<kCount> quantize_chunk(const float (&values)[kCount],
                                                                 ScaleFormat format) {
  float amax = 0;
#pragma unroll
  for (const float value : values) amax = max_or_nan(amax, fabsf(value));
#pragma unroll
  for (int distance = 1; distance < kFp8Block / kCount; distance *= 2) {
    amax = max_or_nan(amax, __shfl_xor_sync(ptx::kAllLanes, amax, distance));
  }
  return quantize_chunk(values, Fp8Scale(amax, fp8_traits(DType::kFloat8E4M3).largest, format));
}

}  // namespace evenmoe::detail::gpu
