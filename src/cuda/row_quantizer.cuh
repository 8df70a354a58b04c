// One block of Format::kFp8Row, by eight neighbouring lanes that hold 16 values each.
#pragma once

#include <cuda_fp8.h>

#include <cstdint>

#include "core/formats.hpp"
#include "cuda/activation.cuh"
#include "cuda/ptx/grid.cuh"

namespace evenmoe::detail::gpu {

inline constexpr int kQuantizedPerLane = 16;
inline constexpr int kLanesPerBlock = kFp8Block / kQuantizedPerLane;

struct QuantizedPiece {
  uint4 codes;
  float scale;
};

/// All lanes of the warp call it, with zeros for values that do not exist.
__device__ __forceinline__ QuantizedPiece quantize_piece(const float (&values)[kQuantizedPerLane]) {
  float amax = 0;
#pragma unroll
  for (const float value : values) amax = max_or_nan(amax, fabsf(value));
#pragma unroll
  for (int distance = 1; distance < kLanesPerBlock; distance *= 2) {
    amax = max_or_nan(amax, __shfl_xor_sync(ptx::kAllLanes, amax, distance));
  }
  const Fp8Scale scale(amax, fp8_traits(DType::kFloat8E4M3).largest);
  const auto pair = [&](int at) -> std::uint32_t {
    return __nv_cvt_float2_to_fp8x2({scale.divide(values[at]), scale.divide(values[at + 1])},
                                    __NV_SATFINITE, __NV_E4M3);
  };
  const auto word = [&](int at) { return pair(at) | (pair(at + 2) << 16); };
  return {.codes = {word(0), word(4), word(8), word(12)}, .scale = scale.value()};
}

}  // namespace evenmoe::detail::gpu
