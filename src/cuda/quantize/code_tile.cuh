// From 128 x 128 bfloat16 in shared memory to their CodeTile, by eight warps.
//
// A warp takes 16 columns. ldmatrix transposes them, and is given its rows in such an order that a
// lane ends up with a whole run of one column: 16 rows, which it stores at once. The four lanes of
// a column share its amax by shuffles. Only the search for a common scale takes a barrier.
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
  __device__ __forceinline__ void store_codes(CodeTile& to, bool is_sorted_operand) {
    const int first = ptx::warp_index() * kWarpChunks;
    Columns columns[kWarpChunks];
#pragma unroll
    for (int chunk = 0; chunk < kWarpChunks; ++chunk) columns[chunk] = load_columns(first + chunk);
    const float common = is_sorted_operand ? common_amax(columns) : -1;
    if (ptx::thread_index() == 0) to.common_scale = common < 0 ? 0 : scale_of(common).value();
#pragma unroll
    for (int chunk = 0; chunk < kWarpChunks; ++chunk) {
      store_columns(to, first + chunk, columns[chunk],
                    scale_of(common < 0 ? columns[chunk].amax : common));
    }
  }

 private:
  static constexpr int kWarpChunks = kRowChunks / kWarps;
  static constexpr int kColumnLanes = 4;
  static constexpr int kLaneRuns = kFp8Block / CodeTile::kRun / kColumnLanes;

  /// A lane's share of a chunk of columns.
  struct Columns {
    std::uint32_t runs[kLaneRuns][2][4];  ///< Pairs of neighbouring rows.
    float amax;
  };

  static __device__ __forceinline__ Fp8Scale scale_of(float amax) {
    return {amax, fp8_traits(DType::kFloat8E4M3).largest, ScaleFormat::kUe8m0};
  }

  __device__ __forceinline__ Columns load_columns(int chunk) {
    const int lane = ptx::lane_index();
    const int first_row = (lane % 8 / 2 * CodeTile::kRun) + (lane / 8 * 2) + (lane % 2);
    Columns own;
    __nv_bfloat162 amaxes = {};
#pragma unroll
    for (int run = 0; run < kLaneRuns; ++run) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const int row = first_row + (run * kColumnLanes * CodeTile::kRun) + (half * 8);
        ptx::load_matrices<true>(own.runs[run][half], ptx::shared_address(&at(row, chunk)));
#pragma unroll
        for (const std::uint32_t& pair : own.runs[run][half])
          amaxes = __hmax2_nan(amaxes, __habs2(reinterpret_cast<const __nv_bfloat162&>(pair)));
      }
    }
    own.amax = max_or_nan(__low2float(amaxes), __high2float(amaxes));
#pragma unroll
    for (int distance = 1; distance < kColumnLanes; distance *= 2)
      own.amax = max_or_nan(own.amax, __shfl_xor_sync(ptx::kAllLanes, own.amax, distance));
    return own;
  }

  /// The tile's amax if its columns may share a scale, and otherwise -1. Magnitudes order as their
  /// bits, with NaN above all; and less 1, with zero above all.
  __device__ __forceinline__ float common_amax(const Columns (&columns)[kWarpChunks]) {
    const auto over_lanes = [](uint2 range) {
      return uint2{__reduce_min_sync(ptx::kAllLanes, range.x),
                   __reduce_max_sync(ptx::kAllLanes, range.y)};
    };
    uint2 range{UINT32_MAX, 0};
#pragma unroll
    for (const Columns& own : columns)
      range = {min(range.x, bits_of(own.amax) - 1), max(range.y, bits_of(own.amax))};
    range = over_lanes(range);
    const int warp = ptx::warp_index();
    if (ptx::lane_index() == 0) ranges_[warp] = range;
    __syncthreads();
    range = over_lanes(ranges_[ptx::lane_index() % kWarps]);
    const float most = from_bits(range.y);
    return is_finite(most) && most <= from_bits(range.x + 1) * CodeTile::kMaxSpread ? most : -1;
  }

  static __device__ __forceinline__ void store_columns(CodeTile& to, int chunk, const Columns& own,
                                                       Fp8Scale scale) {
    const int lane = ptx::lane_index();
    const float inverse = scale.divide(1);  // Exact, for a power of two.

    const int column = (chunk * kChunkColumns) + (lane / kColumnLanes);
    if (lane % kColumnLanes == 0) to.scales[CodeTile::scale_index(column)] = scale.value();
#pragma unroll
    for (int run = 0; run < kLaneRuns; ++run) {
      Vector<std::uint16_t, CodeTile::kRun / 2> codes;
#pragma unroll
      for (int pair = 0; pair < CodeTile::kRun / 2; ++pair) {
        const std::uint32_t word = own.runs[run][pair / 4][pair % 4];
        codes.at[pair] = __nv_cvt_float2_to_fp8x2(
            {__uint_as_float(word << 16) * inverse, __uint_as_float(word & 0xFFFF0000U) * inverse},
            __NV_SATFINITE, __NV_E4M3);
      }
      reinterpret_cast<decltype(codes)&>(
          to.codes[(run * kColumnLanes) + (lane % kColumnLanes)][column]) = codes;
    }
  }

  Chunk chunks_[kFp8Block][kRowChunks];
  alignas(128) uint2 ranges_[kWarps];
};

}  // namespace evenmoe::detail::gpu
