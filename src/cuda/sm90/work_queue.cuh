// One warp of a persistent Hopper kernel finds the block's tiles, and queues them for the others.
#pragma once

#include <cstdint>

#include "cuda/ptx/mbarrier.cuh"
#include "cuda/ptx/sanitizer.cuh"

namespace evenmoe::detail::sm90 {

/// In shared memory. A Tile has exists(). The barriers are those of matmul.cuh.
template <class Tile, int kSize>
struct WorkQueue {
  static_assert(kSize % 2 == 0, "a place's parity is that of tile_wanted");

  Tile tiles[kSize];
  ptx::Mbarrier tile_full[kSize];
  ptx::Mbarrier tile_free[kSize];
  ptx::Mbarrier tile_wanted;
  ptx::Mbarrier claim_full[kSize];
  int claims[kSize];  ///< The units that the cluster's first block has claimed for both.

  /// Of a tile as for_each_tile() gives it.
  [[nodiscard]] __device__ int place_of(const Tile& tile) const {
    return static_cast<int>(&tile - tiles);
  }

  /// By one thread. So many warps call for_each_tile().
  __device__ void init(int readers) {
    for (int slot = 0; slot < kSize; ++slot) {
      tile_full[slot].init(1 + ptx::kRacecheckArrivals);
      tile_free[slot].init(readers * (1 + ptx::kRacecheckArrivals));
      claim_full[slot].init(1);
    }
    tile_wanted.init(1);
  }

  /// By the scheduling warp.
  __device__ __forceinline__ void push(const Tile& tile, ptx::RingCursor<kSize> cursor) {
    tile_free[cursor.index].wait(cursor.phase ^ 1U);
    if (ptx::lane_index() == 0) {
      tiles[cursor.index] = tile;
      tile_full[cursor.index].arrive();
    }
    ptx::arrive_for_racecheck(tile_full[cursor.index]);
  }

  /// The unit after the one at the cursor. It is claimed just in time, so units start in order
  /// however long each takes, and those that share an operand find it in L2.
  ///
  /// Each cluster's first unit has its own number. Every unit that is run is followed by one claim,
  /// so the last claim of a launch takes the counter back to 0.
  __device__ __forceinline__ int claim(std::uint32_t* counter, int units, int cluster,
                                       ptx::RingCursor<kSize> cursor) {
    tile_wanted.wait(cursor.index % 2);
    int& mailbox = claims[cursor.index];
    ptx::Mbarrier& delivered = claim_full[cursor.index];
    if ((ptx::block_index() & (cluster - 1)) != 0) {
      // The first block cannot get a phase ahead of this one, as long as kSize tiles have well
      // over a ring's steps: their stages fill together.
      if (ptx::lane_index() == 0) delivered.arrive_expecting(sizeof mailbox);
      delivered.wait(cursor.phase);
      return mailbox;
    }
    int unit = 0;
    if (ptx::lane_index() == 0) {
      unit =
          (ptx::block_count() >> (cluster - 1)) + static_cast<int>(atomicInc(counter, units - 1));
      if (cluster > 1) delivered.send(1, mailbox, unit);
    }
    return __shfl_sync(ptx::kAllLanes, unit, 0);
  }
};

/// The next tile is claimed this many steps before the loaders need it: enough to hide the claim.
inline constexpr int kStepsToFindTile = 3;

/// Every other warp calls `work` for each queued tile, with all its lanes. The tile stays in the
/// queue meanwhile, so it need not take registers.
template <class Tile, int kSize, class Work>
__device__ __forceinline__ void for_each_tile(WorkQueue<Tile, kSize>& queue, Work work) {
  for (unsigned count = 0;; ++count) {  // One register, where a RingCursor takes two.
    const unsigned index = count % kSize;
    queue.tile_full[index].wait(count / kSize % 2);
    if (!queue.tiles[index].exists()) return;
    work(queue.tiles[index]);
    __syncwarp();
    if (ptx::lane_index() == 0) queue.tile_free[index].arrive();
    ptx::arrive_for_racecheck(queue.tile_free[index]);
  }
}

}  // namespace evenmoe::detail::sm90
