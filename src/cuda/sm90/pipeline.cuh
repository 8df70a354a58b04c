// What the warps of a Hopper matmul share: its arguments, shared memory and the queue of tiles.
#pragma once

#include <cuda.h>

#include <cstddef>
#include <cstdint>
#include <type_traits>

#include "core/jobs/backward.hpp"
#include "cuda/common/tile_scheduler.cuh"
#include "cuda/ptx/mbarrier.cuh"
#include "cuda/ptx/sanitizer.cuh"
#include "cuda/sm90/config.cuh"
#include "cuda/sm90/tensor_maps.hpp"

namespace evenmoe::detail::sm90 {

using gpu::WorkTile;

struct Arguments {
  CUtensorMap weights;
  CUtensorMap pool;   ///< Unused on one device.
  CUtensorMap input;  ///< Unused when the rows are gathered.
  CUtensorMap output;
  CUtensorMap pre_activation[2];  ///< Its gates and its ups, if it is kept.
  DownBackwardJob backward;       ///< In the forward pass, only its matmul is filled.
  Pairing pairing;
  int steps;  ///< Of depth, for each tile.
  int channel_tiles;
  int cluster;

  [[nodiscard]] __device__ const MatmulJob& job() const { return backward.matmul; }

  /// The first of the weights' channels that a tile's panel takes, or of its output columns if the
  /// panels are gates and ups.
  template <class C>
  [[nodiscard]] __device__ int panel_start(const WorkTile& tile, int panel) const {
    const int index = (tile.channel_tile * C::kConsumers * C::kPanels) + panel;
    return (pairing == Pairing::kPanels ? index / 2 : index) * kPanelChannels;
  }
  /// The weights' channel behind an output column's gate (half 0) or up.
  [[nodiscard]] __device__ int channel_of(int column, int half) const {
    return job().activation.interleaved ? (2 * column) + half : column + (half * job().width);
  }
  [[nodiscard]] __device__ bool gathers() const { return job().slots_per_input > 0; }
  [[nodiscard]] __device__ int rank_in_cluster() const {
    return ptx::block_index() & (cluster - 1);
  }
};

inline constexpr int kGatherThreads = 64;
inline constexpr int kGatherLines = 8;  ///< Copied at once, by eight threads each.
inline constexpr int kQueuedTiles = 4;
/// The next tile is claimed this many steps before the loaders need it: enough to hide the claim.
inline constexpr int kStepsToFindTile = 3;

/// A stage's fp32 scales.
template <class C>
struct alignas(16) StageScales {
  float panels[4];
  /// The four that a lane needs at one time are together.
  float rows[C::kOperands == Operands::kFp8 ? C::kTile.n : 4];

  static __device__ int place_of(int row) {
    if (C::kUpright) return (row % 64 / 16 * 32) + (row % 8 * 4) + (row / 64 * 2) + (row / 8 % 2);
    return (row / 16 * 16) + (row % 8 / 2 * 4) + (row / 8 % 2 * 2) + (row % 2);
  }
};

template <class C>
struct alignas(kSwizzlePeriod) Shared {
  std::byte rows[C::kStages][C::kLines][C::kRowBytes];
  std::byte slabs[C::kConsumers][C::kOwnSlabs][C::kSlabBytes];
  std::byte panels[C::kStages][C::kConsumers * C::kPanels][C::kPanelBytes];
  StageScales<C> scales[C::kScaled ? C::kStages : 1];
  /// Byte offsets into the input. The upright tile leaves no room for 64 bits.
  alignas(
      16) std::conditional_t<C::kUpright, std::uint32_t,
                             std::uint64_t> gathered_rows[kGatherLines][C::kTile.n / kGatherLines];
  WorkTile tiles[kQueuedTiles];
  ptx::Mbarrier stage_full[C::kStages];
  ptx::Mbarrier stage_free[C::kStages];
  ptx::Mbarrier tile_full[kQueuedTiles];
  ptx::Mbarrier tile_free[kQueuedTiles];
  ptx::Mbarrier tile_wanted;
  ptx::Mbarrier claim_full[kQueuedTiles];
  std::uint8_t row_slot[C::kSorts ? kMaxPicks : 1];  ///< If the block sorts for itself.
  int claims[kQueuedTiles];  ///< The units that the cluster's first block has claimed for both.

  [[nodiscard]] __device__ int slot_of(const MatmulJob& job, int row) const {
    return C::kSorts && job.picks.top_k > 0 ? row_slot[row] : job.layout.row_slot[row];
  }

  /// By one thread.
  __device__ void init(const Arguments& arguments) {
    constexpr int kWarps = C::kThreads / ptx::kWarpSize;
    const int boxes = arguments.gathers() ? 1 : 2;
    const int copiers = arguments.gathers() || C::kScaled ? kGatherThreads : 0;
    for (int stage = 0; stage < C::kStages; ++stage) {
      stage_full[stage].init(boxes + copiers);
      stage_free[stage].init(4 * C::kConsumers * (arguments.cluster + ptx::kWitnesses));
    }
    for (int slot = 0; slot < kQueuedTiles; ++slot) {
      tile_full[slot].init(1 + ptx::kWitnesses);
      tile_free[slot].init((kWarps - 1) * (1 + ptx::kWitnesses));
      claim_full[slot].init(1);
    }
    tile_wanted.init(1);
    ptx::publish_mbarriers();
  }
};

/// A ticket for the units past each cluster's first. Every unit that is run is followed by one
/// claim, so the last claim of a launch takes the counter back to 0.
template <class C>
__device__ int claim_unit(const Arguments& arguments, Shared<C>& shared, int units,
                          ptx::RingCursor<kQueuedTiles> cursor) {
  int& mailbox = shared.claims[cursor.index];
  ptx::Mbarrier& delivered = shared.claim_full[cursor.index];
  if (arguments.rank_in_cluster() != 0) {
    // The first block cannot lap this one, since their stages fill together.
    if (ptx::lane_index() == 0) delivered.arrive_expecting(sizeof mailbox);
    delivered.wait(cursor.lap);
    return mailbox;
  }
  int claim = 0;
  if (ptx::lane_index() == 0) {
    std::uint32_t* counter = &arguments.job().layout.claims[arguments.job().follows_matmul ? 1 : 0];
    claim = static_cast<int>(atomicInc(counter, units - 1));
    if (arguments.cluster > 1) delivered.send(1, mailbox, claim);
  }
  return __shfl_sync(ptx::kAllLanes, claim, 0);
}

/// The stable sort, for a slot a lane. Returns the group whose first row is this lane's, if any.
template <class C>
__device__ Group sort_picks(const MatmulJob& job, Shared<C>& shared) {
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
  if (live) shared.row_slot[row] = slot;
  if (slot < job.max_rows && ptx::block_index() == 0 && !job.follows_matmul)
    job.layout.slot_row[slot] = live ? row : -1;
  __syncwarp();
  return {
      .first_row = row, .rows = live && row == lower ? __popc(alike) : 0, .weight_index = expert};
}

/// The scheduling warp: queues this block's tiles, then one that does not exist. Units are claimed
/// just in time, so they start in order however their heights differ, and those that share an
/// operand find it in L2.
template <class C>
__device__ void schedule_tiles(const Arguments& arguments, Shared<C>& shared) {
  using Scheduler = gpu::TileScheduler<C::kTile.n, C::kGranule>;
  const MatmulJob& job = arguments.job();
  const bool sorts = C::kSorts && job.picks.top_k > 0;
  Scheduler scheduler(job.layout, arguments.channel_tiles, arguments.cluster,
                      sorts ? sort_picks(job, shared) : Scheduler::read(job.layout, 0));
  const int clusters = ptx::block_count() / arguments.cluster;
  int unit = ptx::block_index() / arguments.cluster;
  int units = 0;
  for (ptx::RingCursor<kQueuedTiles> cursor;; cursor.advance()) {
    const WorkTile tile = scheduler.find(unit, arguments.rank_in_cluster());
    shared.tile_free[cursor.index].wait(cursor.lap ^ 1U);
    if (ptx::lane_index() == 0) {
      shared.tiles[cursor.index] = tile;
      shared.tile_full[cursor.index].arrive();
    }
    ptx::witness(shared.tile_full[cursor.index]);
    if (!tile.exists()) return;
    if (units == 0 && !sorts) units = scheduler.count_units();
    shared.tile_wanted.wait(cursor.index % 2);
    // Without a sort, nothing has zeroed the counters.
    unit = sorts ? unit + clusters : clusters + claim_unit(arguments, shared, units, cursor);
  }
}

/// Every other warp calls `work` for each queued tile, with all its lanes. The tile stays in the
/// queue meanwhile, so it need not take registers.
template <class C, class Work>
__device__ __forceinline__ void for_each_tile(Shared<C>& shared, Work work) {
  for (unsigned count = 0;; ++count) {  // One register, where a RingCursor takes two.
    const unsigned index = count % kQueuedTiles;
    shared.tile_full[index].wait(count / kQueuedTiles % 2);
    if (!shared.tiles[index].exists()) return;
    work(shared.tiles[index]);
    __syncwarp();
    if (ptx::lane_index() == 0) shared.tile_free[index].arrive();
    ptx::witness(shared.tile_free[index]);
  }
}

}  // namespace evenmoe::detail::sm90
