// An epilogue's shared memory, and a consumer's use of it for one tile.
//
// Output leaves through subtiles of a few rows by 64 channels. Each consumer has some of its own.
// Where they are fewer than a tile needs, the epilogue borrows the consumer's weights in the tile's
// last stages, so a whole tile leaves without waiting for memory and the ring keeps its depth.
//
// An epilogue has:
//   Storage                   Its shared memory.
//   kForward                  Whether it is of the forward pass.
//   OwnWarps                  What a further warpgroup does with a stored tile; or void.
//   Arguments, prepare(job)   What it takes from the host.
//   A constructor             It runs before the tile is multiplied, which hides its loads.
//   apply_factors(accumulators)   Before an update joins them: whatever store() would multiply by.
//   stages_needed(), store(accumulators)
#pragma once

#include <cstddef>
#include <cstdint>
#include <type_traits>

#include "cuda/sm90/ring.cuh"

namespace evenmoe::detail::sm90 {

template <class Epilogue>
inline constexpr bool kHasOwnWarps = !std::is_void_v<typename Epilogue::OwnWarps>;

template <class M>
struct Staging {
  /// A chunk is the rows of one subtile.
  static constexpr int kRows = M::kConfig.subtile_rows();
  static constexpr int kChunks = M::kTile.n / kRows;
  static constexpr int kBytes = kRows * kLineBytes;
  static constexpr int kOwn = M::kConfig.own_subtiles;
  static constexpr int kPerStage = M::kAtoms * M::kAtomBytes / kBytes;
  static constexpr bool kBorrows = M::kConfig.borrows();
  static_assert(M::kTile.n % kRows == 0 &&
                kChunks * M::kAtoms <= kOwn + (kMaxHeldStages * kPerStage));
  static_assert(!kBorrows || M::kAtomBytes % kSwizzlePeriod == 0);
  static_assert(M::kStages > kMaxHeldStages, "the next tile's first step needs a stage");

  struct Storage {
    std::byte subtiles[M::kConsumers][kOwn][kBytes];
  };

  const Arguments& arguments;
  const WorkTile& tile;
  Storage& storage;
  const Stages<M>& stages;
  int consumer;
  int warp;                 ///< In the warpgroup.
  const float* row_scales;  ///< If the tile has terms.

  /// Otherwise the addresses that follow from it are formed once and spilled, and every tile waits
  /// for them to come back from L2.
  [[nodiscard]] __device__ int lane() const {
    return (ptx::thread_index() | tile.zero()) & (ptx::kWarpSize - 1);
  }

  [[nodiscard]] __device__ int first_atom() const {
    return ((tile.channel_tile * M::kConsumers) + consumer) * M::kAtoms;
  }

  [[nodiscard]] __device__ int stages_needed(int subtiles_per_chunk) const {
    if constexpr (!kBorrows) return 0;
    const int subtiles = ceil_div(tile.rows, kRows) * subtiles_per_chunk;
    return ceil_div(max(subtiles - kOwn, 0), kPerStage);
  }

  [[nodiscard]] __device__ std::byte* subtile(int index) const {
    if (!kBorrows || index < kOwn) return storage.subtiles[consumer][index];
    const unsigned held = index - kOwn;
    return stages.held_weights(held / kPerStage) + (held % kPerStage * kBytes);
  }

  /// Until every warp is done with the weights that subtiles lie over, and earlier stores with the
  /// subtiles.
  __device__ __forceinline__ void acquire() const {
    ptx::wait_for_store_reads();
    ptx::sync_warpgroup(1 + consumer);
  }
};

}  // namespace evenmoe::detail::sm90
