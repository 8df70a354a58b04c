// The tiles of a parameter's gradient, in any precision. The two blocks of a cluster take
// neighbouring columns of the gathered factor, and the same ones of the sorted factor.
#pragma once

#include <algorithm>
#include <cstdint>

#include "cuda/sm90/arrivals.cuh"
#include "cuda/sm90/gradient_store.cuh"
#include "cuda/sm90/work_queue.cuh"

namespace evenmoe::detail::sm90 {

/// Columns of the gathered factor, by columns of the sorted one, by 16-bit rows.
inline constexpr mma::Tile kGradientTile{.m = 128, .n = 256, .k = 64};
inline constexpr int kGradientCluster = 2;
inline constexpr int kQueuedGradientTiles = 8;  // Twice the stages, as a tile may have one step.

struct GradientTile {
  int first_row;
  int rows;
  int first_block;  ///< Of CodeTiles.
  bool is_fp32;
  GradientCorner corner;

  [[nodiscard]] __device__ bool exists() const { return rows > 0; }
};

using GradientQueue = WorkQueue<GradientTile, kQueuedGradientTiles>;

__device__ inline int rank_in_cluster() { return ptx::block_index() % kGradientCluster; }

inline dim3 gradient_grid(const WeightGradientJob& job, int sms) {
  const std::int64_t units = std::int64_t{job.layout.max_groups} *
                             ceil_div(job.gathered.width, kGradientCluster * kGradientTile.m) *
                             ceil_div(job.sorted_width, kGradientTile.n);
  return dim3(kGradientCluster * std::min<std::int64_t>(units, sms / kGradientCluster));
}

/// The groups that a job takes, as a warp finds them: 32 of the Layout's at a time.
class GradientGroups {
 public:
  __device__ explicit GradientGroups(const WeightGradientJob& job) : job_(job) {}

  [[nodiscard]] __device__ int count() const {
    int own = 0;
#pragma unroll 4
    for (int index = ptx::lane_index(); index < job_.layout.max_groups; index += ptx::kWarpSize)
      own += takes(index) ? 1 : 0;
    return __reduce_add_sync(ptx::kAllLanes, own);
  }

  /// Where in the Layout the one of this number lies. Numbers must not descend from call to call.
  __device__ int find(int number) {
    while (number >= before_ + __popc(taken_)) {
      before_ += __popc(taken_);
      first_ += ptx::kWarpSize;
      const int index = first_ + ptx::lane_index();
      taken_ = __ballot_sync(ptx::kAllLanes, index < job_.layout.max_groups && takes(index));
    }
    const int up_to_lane = __popc(taken_ << (ptx::kWarpSize - 1 - ptx::lane_index()));
    return first_ + __popc(__ballot_sync(ptx::kAllLanes, before_ + up_to_lane <= number));
  }

 private:
  [[nodiscard]] __device__ bool takes(int index) const {
    const Group group = job_.layout.groups[index];
    return group.rows > 0 && group.source == job_.out.source &&
           (job_.parts == nullptr || job_.parts[group.weight_index] == job_.part);
  }

  const WeightGradientJob& job_;
  int first_ = -ptx::kWarpSize;
  int before_ = 0;
  unsigned taken_ = 0;
};

/// The scheduling warp: queues this block's tiles, then one that does not exist.
__device__ inline void schedule_gradient_tiles(const WeightGradientJob& job, GradientQueue& queue) {
  // Clusters that share sorted columns, and so in turn gathered ones, in L2.
  constexpr int kBand = 8;
  const Layout& layout = job.layout;
  GradientGroups groups(job);
  const int down = ceil_div(job.gathered.width, kGradientCluster * kGradientTile.m);
  const int across = ceil_div(job.sorted_width, kGradientTile.n);
  const int units = groups.count() * down * across;
  ptx::RingCursor<kQueuedGradientTiles> cursor;
  Arrivals arrivals(job.overlap);
  for (int unit = ptx::block_index() / kGradientCluster; unit < units; cursor.advance()) {
    const int index = groups.find(unit / (down * across));
    const Group group = layout.groups[index];
    const int local = unit % (down * across);
    const int band = local / (kBand * across) * kBand;
    const int height = min(kBand, down - band);
    const int in_band = local - (band * across);
    arrivals.wait_for(group.first_row + group.rows);
    queue.push(
        {.first_row = group.first_row,
         .rows = group.rows,
         .first_block = layout.first_block(index, kFp8Block),
         .is_fp32 = job.out.is_fp32(group.weight_index),
         .corner = {.expert = group.weight_index,
                    .i = (((band + (in_band % height)) * kGradientCluster) + rank_in_cluster()) *
                         kGradientTile.m,
                    .j = in_band / height * kGradientTile.n}},
        cursor);
    unit = queue.claim(layout.claims, units, kGradientCluster, cursor);
  }
  queue.push({}, cursor);
  if (job.overlap.with_transfer) ptx::wait_for_predecessor();
}

}  // namespace evenmoe::detail::sm90
