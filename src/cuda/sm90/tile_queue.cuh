// How a Hopper matmul finds its tiles.
#pragma once

#include <cstdint>

#include "cuda/sm90/arguments.cuh"
#include "cuda/sm90/arrivals.cuh"
#include "cuda/sm90/work_queue.cuh"

namespace evenmoe::detail::sm90 {

inline constexpr int kQueuedTiles = 4;

/// With kMaySort, the block sorts MatmulJob::picks for itself if it gets them.
template <bool kMaySort>
struct TileQueue : WorkQueue<WorkTile, kQueuedTiles> {
  static constexpr bool kSorts = kMaySort;

  std::uint8_t row_slot[kSorts ? kMaxPicks : 1];

  [[nodiscard]] __device__ int slot_of(const MatmulJob& job, int row) const {
    return kSorts && job.picks.top_k > 0 ? row_slot[row] : job.layout.row_slot[row];
  }
};

/// The stable sort, for a slot a lane. Returns the group whose first row is this lane's, if any.
template <class Queue>
__device__ Group sort_picks(const MatmulJob& job, Queue& queue) {
  const int slot = ptx::lane_index();
  const Matrix& ids = job.picks.ids;
  std::int64_t id = -1;
  if (slot < job.max_rows) {
    // Through L2, as for a Layout.
    const std::int64_t at = ids.offset(slot / job.picks.top_k, slot % job.picks.top_k);
    id = ids.dtype == DType::kInt64 ? __ldcg(static_cast<const long long*>(ids.data) + at)
                                    : __ldcg(static_cast<const int*>(ids.data) + at);
  }
  const bool live = id >= 0 && id < job.weights.experts;
  const int expert = live ? static_cast<int>(id) : kMaxExperts;
  int lower = 0;
  unsigned alike = 0;
#pragma unroll 8
  for (int other = 0; other < job.max_rows; ++other) {
    const int theirs = __shfl_sync(ptx::kAllLanes, expert, other);
    lower += theirs < expert ? 1 : 0;
    alike |= (theirs == expert ? 1U : 0U) << other;
  }
  const int row = lower + __popc(alike & ((1U << slot) - 1));
  if (live) queue.row_slot[row] = slot;
  if (slot < job.max_rows && ptx::block_index() == 0 && !job.follows_matmul)
    job.layout.slot_row[slot] = live ? row : -1;
  __syncwarp();
  return {
      .first_row = row, .rows = live && row == lower ? __popc(alike) : 0, .weight_index = expert};
}

/// The scheduling warp: queues this block's tiles, then one that does not exist.
template <class M, class Queue>
__device__ void schedule_tiles(const Arguments& arguments, Queue& queue) {
  using Scheduler = gpu::TileScheduler<M::kTile.n, M::kGranule>;
  const MatmulJob& job = arguments.job;
  const bool sorts = Queue::kSorts && job.picks.top_k > 0;
  Scheduler scheduler(job.layout, arguments.channel_tiles, arguments.cluster,
                      sorts ? sort_picks(job, queue) : Scheduler::read(job.layout, 0));
  const int clusters = ptx::block_count() / arguments.cluster;
  int unit = ptx::block_index() / arguments.cluster;
  int units = 0;
  Arrivals arrivals(job.overlap);
  for (ptx::RingCursor<kQueuedTiles> cursor;; cursor.advance()) {
    WorkTile tile = scheduler.find(unit, arguments.rank_in_cluster());
    if (tile.exists()) {
      tile.channel_tile += job.columns.begin / M::kTile.m;
      arrivals.wait_for(tile.first_row + tile.rows);
    }
    queue.push(tile, cursor);
    if (!tile.exists()) return;
    if (sorts) {  // Nothing has zeroed the counters.
      queue.tile_wanted.wait(cursor.index % 2);
      unit += clusters;
    } else {
      if (units == 0) units = scheduler.count_units();
      unit = queue.claim(&job.layout.claims[job.follows_matmul ? 1 : 0], units, arguments.cluster,
                         cursor);
    }
  }
}

}  // namespace evenmoe::detail::sm90
