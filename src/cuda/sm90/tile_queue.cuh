// One warp of a Hopper matmul finds the block's tiles, and queues them for the others.
#pragma once

#include <cstdint>

#include "cuda/ptx/mbarrier.cuh"
#include "cuda/ptx/sanitizer.cuh"
#include "cuda/sm90/arguments.cuh"

namespace evenmoe::detail::sm90 {

inline constexpr int kQueuedTiles = 4;

/// In shared memory. With kMaySort, the block sorts MatmulJob::picks for itself if it gets them.
template <bool kMaySort>
struct TileQueue {
  static constexpr bool kSorts = kMaySort;

  WorkTile tiles[kQueuedTiles];
  ptx::Mbarrier tile_full[kQueuedTiles];
  ptx::Mbarrier tile_free[kQueuedTiles];
  ptx::Mbarrier tile_wanted;
  ptx::Mbarrier claim_full[kQueuedTiles];
  std::uint8_t row_slot[kSorts ? kMaxPicks : 1];
  int claims[kQueuedTiles];  ///< The units that the cluster's first block has claimed for both.

  [[nodiscard]] __device__ int slot_of(const MatmulJob& job, int row) const {
    return kSorts && job.picks.top_k > 0 ? row_slot[row] : job.layout.row_slot[row];
  }

  /// Of a tile as for_each_tile() gives it.
  [[nodiscard]] __device__ int place_of(const WorkTile& tile) const {
    return static_cast<int>(&tile - tiles);
  }

  /// By one thread. So many warps call for_each_tile().
  __device__ void init(int readers) {
    for (int slot = 0; slot < kQueuedTiles; ++slot) {
      tile_full[slot].init(1 + ptx::kRacecheckArrivals);
      tile_free[slot].init(readers * (1 + ptx::kRacecheckArrivals));
      claim_full[slot].init(1);
    }
    tile_wanted.init(1);
  }
};

/// A ticket for the units past each cluster's first. Every unit that is run is followed by one
/// claim, so the last claim of a launch takes the counter back to 0.
template <class Queue>
__device__ int claim_unit(const Arguments& arguments, Queue& queue, int units,
                          ptx::RingCursor<kQueuedTiles> cursor) {
  int& mailbox = queue.claims[cursor.index];
  ptx::Mbarrier& delivered = queue.claim_full[cursor.index];
  if (arguments.rank_in_cluster() != 0) {
    // The first block cannot get a phase ahead of this one, since their stages fill together.
    if (ptx::lane_index() == 0) delivered.arrive_expecting(sizeof mailbox);
    delivered.wait(cursor.phase);
    return mailbox;
  }
  int claim = 0;
  if (ptx::lane_index() == 0) {
    std::uint32_t* counter = &arguments.job.layout.claims[arguments.job.follows_matmul ? 1 : 0];
    claim = static_cast<int>(atomicInc(counter, units - 1));
    if (arguments.cluster > 1) delivered.send(1, mailbox, claim);
  }
  return __shfl_sync(ptx::kAllLanes, claim, 0);
}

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

/// The scheduling warp: queues this block's tiles, then one that does not exist. Units are claimed
/// just in time, so they start in order however their heights differ, and those that share an
/// operand find it in L2.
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
  for (ptx::RingCursor<kQueuedTiles> cursor;; cursor.advance()) {
    const WorkTile tile = scheduler.find(unit, arguments.rank_in_cluster());
    queue.tile_free[cursor.index].wait(cursor.phase ^ 1U);
    if (ptx::lane_index() == 0) {
      queue.tiles[cursor.index] = tile;
      queue.tile_full[cursor.index].arrive();
    }
    ptx::arrive_for_racecheck(queue.tile_full[cursor.index]);
    if (!tile.exists()) return;
    if (units == 0 && !sorts) units = scheduler.count_units();
    queue.tile_wanted.wait(cursor.index % 2);
    // Without a sort, nothing has zeroed the counters.
    unit = sorts ? unit + clusters : clusters + claim_unit(arguments, queue, units, cursor);
  }
}

/// Every other warp calls `work` for each queued tile, with all its lanes. The tile stays in the
/// queue meanwhile, so it need not take registers.
template <class Queue, class Work>
__device__ __forceinline__ void for_each_tile(Queue& queue, Work work) {
  for (unsigned count = 0;; ++count) {  // One register, where a RingCursor takes two.
    const unsigned index = count % kQueuedTiles;
    queue.tile_full[index].wait(count / kQueuedTiles % 2);
    if (!queue.tiles[index].exists()) return;
    work(queue.tiles[index]);
    __syncwarp();
    if (ptx::lane_index() == 0) queue.tile_free[index].arrive();
    ptx::arrive_for_racecheck(queue.tile_free[index]);
  }
}

}  // namespace evenmoe::detail::sm90
