// From 128 x 128 bfloat16 in shared memory to their CodeTile, by eight warps.
//
// A warp takes 16 columns. ldmatrix transposes them, and is given its rows in such an order that a
// lane ends up with a whole run of one column: 16 rows, which it stores at once. The four lanes of
// a column share its amax by shuffles, so no barrier is needed.
#pragma once

#include <cuda_bf16.h>

#include <cstdint>

#include "core/jobs/backward.hpp"
#include "cuda/ptx/fragments.cuh"
#include "cuda/quantize/fp8_rows.cuh"

namespace evenmoe::detail::gpu {

class ValueTile {
 public:
  static constexpr int kWarps = 8;
  static constexpr int kThreads = kWarps * ptx::kWarpSize;
  static constexpr int kChunkColumns = 8;
  static constexpr int kRowChunks = kFp8Block / kChunkColumns;
  /// The rows that the block covers if each thread takes a chunk.
  static constexpr int kPassRows = kThreads / kRowChunks;
  using Chunk = Words<DType::kBFloat16, kChunkColumns>;

  /// Swizzled, so that the eight rows of each matrix below lie in different banks.
  __device__ __forceinline__ Chunk& at(int row, int chunk) {
    return chunks_[row][chunk ^ ((row % 2) | ((row / CodeTile::kRun % 4) << 1))];
  }

  /// By all threads, after a barrier.
  __device__ __forceinline__ void store_codes(CodeTile& to) {
    constexpr int kWarpChunks = kRowChunks / kWarps;
    const int first = ptx::warp_index() * kWarpChunks;
#pragma unroll
    for (int chunk = 0; chunk < kWarpChunks; ++chunk) store_columns(to, first + chunk);
  }

 private:
  static constexpr int kColumnLanes = 4;
  static constexpr int kLaneRuns = kFp8Block / CodeTile::kRun / kColumnLanes;
  /// Four pairs of neighbouring rows. A run has two of these.
  using Pairs = std::uint32_t[4];

  __device__ __forceinline__ void store_columns(CodeTile& to, int chunk) {
    const int lane = ptx::lane_index();
    const int first_row = (lane % 8 / 2 * CodeTile::kRun) + (lane / 8 * 2) + (lane % 2);
    Pairs runs[kLaneRuns][2];
    __nv_bfloat162 amaxes = {};
#pragma unroll
    for (int run = 0; run < kLaneRuns; ++run) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const int row = first_row + (run * kColumnLanes * CodeTile::kRun) + (half * 8);
        ptx::load_matrices<true>(runs[run][half], ptx::shared_address(&at(row, chunk)));
#pragma unroll
        for (const std::uint32_t& pair : runs[run][half])
          amaxes = __hmax2_nan(amaxes, __habs2(reinterpret_cast<const __nv_bfloat162&>(pair)));
      }
    }
    float amax = max_or_nan(__low2float(amaxes), __high2float(amaxes));
#pragma unroll
    for (int distance = 1; distance < kColumnLanes; distance *= 2)
      amax = max_or_nan(amax, __shfl_xor_sync(ptx::kAllLanes, amax, distance));
    const Fp8Scale scale(amax, fp8_traits(DType::kFloat8E4M3).largest, ScaleFormat::kUe8m0);
    const float inverse = scale.divide(1);  // Exact, for a power of two.

    const int column = (chunk * kChunkColumns) + (lane / kColumnLanes);
    if (lane % kColumnLanes == 0) to.scales[CodeTile::scale_index(column)] = scale.value();
#pragma unroll
    for (int run = 0; run < kLaneRuns; ++run) {
      Vector<std::uint16_t, CodeTile::kRun / 2> codes;
#pragma unroll
      for (int pair = 0; pair < CodeTile::kRun / 2; ++pair) {
        const std::uint32_t word = runs[run][pair / 4][pair % 4];
        codes.at[pair] = __nv_cvt_float2_to_fp8x2(
            {__uint_as_float(word << 16) * inverse, __uint_as_float(word & 0xFFFF0000U) * inverse},
            __NV_SATFINITE, __NV_E4M3);
      }
      reinterpret_cast<decltype(codes)&>(
          to.codes[(run * kColumnLanes) + (lane % kColumnLanes)][column]) = codes;
    }
  }

  Chunk chunks_[kFp8Block][kRowChunks];
};

}  // namespace evenmoe::detail::gpu
