// How a consumer of weight_gradient.cu stores its 64 x 256 accumulators: 16-bit types in square
// boxes through shared memory, transposed or not; fp32 straight from the registers.
#pragma once

#include <cuda.h>

#include <cstddef>
#include <cstdint>

#include "core/jobs/backward.hpp"
#include "cuda/common/numeric.cuh"
#include "cuda/ptx/fragments.cuh"
#include "cuda/ptx/sanitizer.cuh"
#include "cuda/ptx/tma.cuh"
#include "cuda/sm90/tiles.hpp"

namespace evenmoe::detail::sm90 {

inline constexpr int kBoxBytes = kLineElements * kLineBytes;

/// Where a consumer's accumulators belong: i along the gathered factor, j along the sorted one.
struct GradientCorner {
  int expert;
  int i;
  int j;
};

__device__ inline void announce_box(const WeightGradientJob& job, const std::int32_t (&at)[3]) {
  const int columns = job.sorted_is_inner ? job.sorted_width : job.gathered.width;
  const int rows = job.sorted_is_inner ? job.gathered.width : job.sorted_width;
  const std::int64_t first =
      (at[2] * job.out.expert_elements) + (std::int64_t{at[1]} * columns) + at[0];
  ptx::announce_store(static_cast<std::uint16_t*>(job.out.data) + first, std::int64_t{2} * columns,
                      min(rows - at[1], kLineElements), min(2 * (columns - at[0]), kLineBytes));
}

template <DType kType, int kAccumulators>
__device__ __forceinline__ void store_boxes(const float (&accumulators)[kAccumulators],
                                            const WeightGradientJob& job, const CUtensorMap& map,
                                            const GradientCorner& corner,
                                            std::byte (&boxes)[2][kBoxBytes], int consumer,
                                            int warp) {
  constexpr int kBoxValues = kLineElements / 2;
  const int lane = ptx::lane_index();
#pragma unroll
  for (int box = 0; box < kAccumulators / kBoxValues; ++box) {
    ptx::wait_for_store_reads<1>();
    ptx::sync_warpgroup(1 + consumer);
#pragma unroll
    for (int part = 0; part < kLineElements / 16; ++part) {
      std::uint32_t matrices[4];
#pragma unroll
      for (int matrix = 0; matrix < 4; ++matrix) {
        const int sum = (box * kBoxValues) + (8 * part) + (2 * matrix);
        matrices[matrix] = gpu::pack<kType>(accumulators[sum], accumulators[sum + 1]);
      }
      // The 8 x 8 matrix whose address this lane gives.
      const int down = (2 * warp) + (lane / 8 % 2);
      const int across = (2 * part) + (lane / 16);
      const auto address = [&](int lines, int piece) {
        return ptx::shared_address(boxes[box % 2]) + (((8 * lines) + (lane % 8)) * kLineBytes) +
               ((piece ^ (lane % 8)) * mma::kCoreMatrixBytes);
      };
      if (job.sorted_is_inner) {
        ptx::store_matrices<false>(address(down, across), matrices);
      } else {
        ptx::store_matrices<true>(address(across, down), matrices);
      }
    }
    ptx::fence_shared_for_async();
    ptx::sync_warpgroup(1 + consumer);
    if (warp == 0 && ptx::elect_lane()) {
      const int j = corner.j + (box * kLineElements);
      const std::int32_t at[] = {job.sorted_is_inner ? j : corner.i,
                                 job.sorted_is_inner ? corner.i : j, corner.expert};
      if constexpr (ptx::kForSanitizer) announce_box(job, at);
      ptx::store_box(map, at, boxes[box % 2]);
      ptx::commit_stores();
    }
    __syncwarp();
  }
}

/// Either way round, a warp's access covers whole sectors.
template <int kAccumulators>
__device__ __forceinline__ void store_fp32(const float (&accumulators)[kAccumulators],
                                           const WeightGradientJob& job,
                                           const GradientCorner& corner, int warp) {
  constexpr int kBatch = 16;
  const int i = corner.i + (16 * warp) + (ptx::lane_index() / 4);
  const int j = corner.j + (2 * (ptx::lane_index() % 4));
  const std::int64_t i_stride = job.sorted_is_inner ? job.sorted_width : 1;
  const std::int64_t j_stride = job.sorted_is_inner ? 1 : job.gathered.width;
  float* const out = static_cast<float*>(job.out.data) + (corner.expert * job.out.expert_elements) +
                     (i * i_stride) + (j * j_stride);
  const auto for_each = [&](int first, auto visit) {
#pragma unroll
    for (int sum = first; sum < first + kBatch; ++sum) {
      const int down = sum / 2 % 2 * 8;
      const int across = (sum / 4 * 8) + (sum % 2);
      if (i + down < job.gathered.width && j + across < job.sorted_width)
        visit(sum, out[(down * i_stride) + (across * j_stride)]);
    }
  };
#pragma unroll
  for (int first = 0; first < kAccumulators; first += kBatch) {
    float before[kBatch] = {};
    if (job.out.accumulate)
      for_each(first, [&](int sum, const float& held) { before[sum - first] = held; });
    for_each(first, [&](int sum, float& held) { held = before[sum - first] + accumulators[sum]; });
  }
}

}  // namespace evenmoe::detail::sm90
