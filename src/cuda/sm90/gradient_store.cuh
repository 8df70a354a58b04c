// How a consumer of a weight gradient stores its 64 x 256 accumulators: 16-bit types in square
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
  ptx::announce_store(static_cast<std::uint16_t*>(job.out.short_data()) + first,
                      std::int64_t{2} * columns, min(rows - at[1], kLineElements),
                      min(2 * (columns - at[0]), kLineBytes));
}

/// A tile's sums in 16 bits, kept in registers until there is time to store them, half at a time.
template <DType kType, int kAccumulators>
class HeldBoxes {
 public:
  static constexpr int kBoxes = 2;

  __device__ HeldBoxes(const WeightGradientJob& job, const CUtensorMap& map, int consumer, int warp)
      : job_(job), map_(map), consumer_(consumer), warp_(warp) {}

  /// Whatever the output's type, so that the registers are free until then.
  __device__ __forceinline__ void take(const float (&accumulators)[kAccumulators],
                                       const GradientCorner& corner, bool is_fp32) {
#pragma unroll
    for (int pair = 0; pair < kAccumulators / 2; ++pair) {
      std::uint32_t& bits = matrices_[pair / 4][pair % 4];
      bits = gpu::pack<kType>(accumulators[2 * pair], accumulators[(2 * pair) + 1]);
      ptx::pin(bits);
    }
    corner_ = corner;
    if (is_fp32) corner_.expert = kNone;
  }

  /// By the whole warpgroup. So many of its latest stores left from other boxes than these.
  template <int kHalf, int kOthers = 0>
  __device__ __forceinline__ void store(std::byte (&boxes)[kBoxes][kBoxBytes]) const {
    if (corner_.expert == kNone) return;
    // As in Staging::lane().
    const int lane = (ptx::thread_index() | (corner_.i >> 31)) & (ptx::kWarpSize - 1);
    ptx::wait_for_store_reads<kOthers>();
    ptx::sync_warpgroup(1 + consumer_);
#pragma unroll
    for (int index = 0; index < kBoxes * kParts; ++index) {
      // The 8 x 8 matrix whose address this lane gives.
      const int down = (2 * warp_) + (lane / 8 % 2);
      const int across = (2 * (index % kParts)) + (lane / 16);
      const auto address = [&](int lines, int piece) {
        return ptx::shared_address(boxes[index / kParts]) +
               (((8 * lines) + (lane % 8)) * kLineBytes) +
               ((piece ^ (lane % 8)) * mma::kCoreMatrixBytes);
      };
      const auto& matrices = matrices_[(kHalf * kBoxes * kParts) + index];
      if (job_.sorted_is_inner) {
        ptx::store_matrices<false>(address(down, across), matrices);
      } else {
        ptx::store_matrices<true>(address(across, down), matrices);
      }
    }
    ptx::fence_shared_for_async();
    ptx::sync_warpgroup(1 + consumer_);
    if (warp_ < kBoxes && ptx::elect_lane()) {
      const int j = corner_.j + (((kHalf * kBoxes) + warp_) * kLineElements);
      const std::int32_t at[] = {job_.sorted_is_inner ? j : corner_.i,
                                 job_.sorted_is_inner ? corner_.i : j, corner_.expert};
      if constexpr (ptx::kForSanitizer) announce_box(job_, at);
      ptx::store_box(map_, at, boxes[warp_]);
      ptx::commit_stores();
    }
    __syncwarp();
  }

 private:
  static constexpr int kNone = -1;
  static constexpr int kParts = kLineElements / 16;  ///< One stmatrix each.
  static_assert(kAccumulators == 2 * kBoxes * kParts * 8);

  const WeightGradientJob& job_;
  const CUtensorMap& map_;
  int consumer_;
  int warp_;
  GradientCorner corner_{.expert = kNone};
  std::uint32_t matrices_[kAccumulators / 8][4] = {};
};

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
