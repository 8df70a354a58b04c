// The mainloop's shared memory, a ring of stages, and a consumer warpgroup's end of it.
#pragma once

#include <cstddef>
#include <cstdint>
#include <tuple>
#include <type_traits>

#include "cuda/ptx/mbarrier.cuh"
#include "cuda/ptx/sanitizer.cuh"
#include "cuda/ptx/tma.cuh"
#include "cuda/ptx/wgmma.cuh"
#include "cuda/sm90/arguments.cuh"
#include "cuda/sm90/tile_queue.cuh"
#include "cuda/sm90/tile_shape.cuh"

namespace evenmoe::detail::sm90 {

inline constexpr int kGatherThreads = 64;
inline constexpr int kGatherLines = 8;  ///< Copied at once, by eight threads each.

template <class M>
inline constexpr bool kMayGather = !is_interleaved(M::kOperands);
template <class M>
inline constexpr bool kCopiesScales = M::kWeightScales || M::kTileTerms;

/// A stage's fp32 scales.
template <class M>
struct alignas(16) StageScales {
  float atoms[4];
  float rows[M::kRowScales ? M::kTile.n : 4];  ///< In the order of M::scale_index().
};

/// It must start on a period of the swizzle.
template <class M>
struct Ring {
  std::byte rows[M::kStages][M::kLines][M::kRowBytes];
  std::byte weights[M::kStages][M::kConsumers * M::kAtoms][M::kAtomBytes];
  StageScales<M> scales[M::kWeightScales ? M::kStages : 1];
  /// By the tile's place in the queue.
  [[no_unique_address]] std::conditional_t<M::kTileTerms, TileTerms<M::kTile.n>[kQueuedTiles],
                                           std::tuple<>> terms;
  [[no_unique_address]] typename M::Scratch scratch;
  alignas(16) typename M::RowOffset gathered_rows[kGatherLines][M::kTile.n / kGatherLines];
  ptx::Mbarrier stage_full[M::kStages];
  ptx::Mbarrier stage_free[M::kStages];
  ptx::Mbarrier tile_stored[kQueuedTiles];

  /// By one thread. So many warps of each block read a stage.
  __device__ void init(const Arguments& arguments, int readers) {
    const int boxes = arguments.gathers() ? 1 : 2;
    const int copiers = arguments.gathers() || kCopiesScales<M> ? kGatherThreads : 0;
    for (int stage = 0; stage < M::kStages; ++stage) {
      stage_full[stage].init(boxes + copiers);
      stage_free[stage].init(readers * (arguments.cluster + ptx::kRacecheckArrivals));
    }
    for (ptx::Mbarrier& stored : tile_stored) stored.init(readers);
  }
};

/// The first kCount of an atom's accumulators.
template <int kCount, int kAccumulators>
__device__ __forceinline__ void pin(float (&accumulators)[kAccumulators]) {
#pragma unroll
  for (int index = 0; index < kCount; ++index) ptx::pin(accumulators[index]);
}

/// A descriptor's address counts core matrices, and one instruction takes two of a line.
inline constexpr int kSliceStride = 2;

__device__ __forceinline__ std::uint64_t describe(const void* lines) {
  return mma::SharedDescriptor{
      .address = ptx::shared_address(lines), .stride = kSwizzlePeriod, .swizzle = kSwizzle}
      .encode();
}

/// A tile's last few stages may be held for the epilogue to write over. They stay this warpgroup's
/// until the first step of the next tile, which hides the wait for the stores that read them.
template <class M>
class Stages {
  static constexpr bool kLends = M::kConfig.borrows();

 public:
  __device__ Stages(const Arguments& arguments, Ring<M>& ring, int consumer)
      : arguments_(arguments), ring_(ring), consumer_(consumer), hold_(-update_steps()) {}

  /// Waits until the current stage is full.
  __device__ __forceinline__ void acquire() {
    ring_.stage_full[cursor_.index].wait(cursor_.phase);
    if (kMayGather<M> && gathers_) ptx::fence_shared_for_async();
  }

  __device__ __forceinline__ void advance() {
    previous_ = cursor_.index;
    cursor_.advance();
  }

  /// Begins a tile, whose last `hold` stages are not released.
  __device__ __forceinline__ void begin(const WorkTile& tile, int hold) {
    const int zero = M::kConfig.unswapped() ? 0 : tile.zero();  // It has no register to spare.
    steps_ = arguments_.steps | zero;
    gathers_ = (arguments_.job.slots_per_input | zero) > 0;
    held_ = hold_ + update_steps();
    hold_ = hold - update_steps();
  }

  [[nodiscard]] __device__ int steps() const { return steps_; }
  [[nodiscard]] __device__ int update_steps() const {
    return M::kMayUpdate ? arguments_.update_steps : 0;
  }
  [[nodiscard]] __device__ int consumer() const { return consumer_; }
  [[nodiscard]] __device__ const std::byte* weights() const {
    return ring_.weights[cursor_.index][consumer_ * M::kAtoms];
  }
  [[nodiscard]] __device__ const std::byte* row_lines() const {
    return ring_.rows[cursor_.index][0];
  }
  [[nodiscard]] __device__ std::uint64_t rows() const { return describe(row_lines()); }
  [[nodiscard]] __device__ const StageScales<M>& scales() const {
    return ring_.scales[cursor_.index];
  }

  /// After a tile: this consumer's weights in a held stage, counting back from the last.
  [[nodiscard]] __device__ std::byte* held_weights(int stage) const {
    return ring_.weights[cursor_.behind(stage + 1)][consumer_ * M::kAtoms];
  }

  /// Frees the stage before the current one, which served this step, unless it is to be held.
  /// One lane signals for the warp, so one whose lanes load from the stage must __syncwarp() first.
  __device__ __forceinline__ void release(int step) {
    if (!kLends || step < steps() - hold_) signal(previous_);
  }

  /// In a tile's first step.
  __device__ __forceinline__ void release_held() {
    if constexpr (kLends) {
      ptx::wait_for_store_reads();
      __syncwarp();
      if (held_ > 1) signal(cursor_.behind(2));
      if (held_ > 0) signal(previous_);
    }
  }

 protected:
  [[nodiscard]] __device__ Ring<M>& ring() const { return ring_; }

 private:
  /// Both blocks of a cluster write into a stage, so both are told.
  __device__ __forceinline__ void signal(int stage) {
    ptx::Mbarrier& free = ring_.stage_free[stage];
    if constexpr (M::kConfig.cluster == 1) {
      if (ptx::elect_lane()) free.arrive();
    } else {
      if (ptx::lane_index() < arguments_.cluster) free.arrive_on(ptx::lane_index());
    }
    ptx::arrive_for_racecheck(free);
  }

  const Arguments& arguments_;
  Ring<M>& ring_;
  int consumer_;
  ptx::RingCursor<M::kStages> cursor_;
  // In registers, since a load of a kernel's argument queues behind the tensor cores' operands.
  int steps_ = 0;
  bool gathers_ = false;
  int previous_ = 0;
  int held_ = 0;  ///< Of the tile before.
  int hold_;      ///< Less the steps of the update, which come last.
};

/// For an epilogue with warps of its own. A tile is reported as stored after the first step of the
/// next, by when that costs no wait.
template <class M>
class ReportingStages : public Stages<M> {
 public:
  using Stages<M>::Stages;

  __device__ __forceinline__ void release(int step) {
    Stages<M>::release(step);
    if (step == 0) report();
  }

  /// Also after the last tile.
  __device__ __forceinline__ void report() {
    ptx::wait_for_stores();
    if (tiles_ > 0 && ptx::elect_lane())
      this->ring().tile_stored[(tiles_ - 1) % kQueuedTiles].arrive();
    ++tiles_;
  }

 private:
  unsigned tiles_ = 0;
};

}  // namespace evenmoe::detail::sm90
