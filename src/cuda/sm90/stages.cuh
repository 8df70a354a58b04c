// A consumer warpgroup's end of the ring of stages.
#pragma once

#include <cstdint>

#include "cuda/ptx/tma.cuh"
#include "cuda/ptx/wgmma.cuh"
#include "cuda/sm90/pipeline.cuh"

namespace evenmoe::detail::sm90 {

template <class C>
using Sums = float[C::kPanels][C::kSums];

/// The first kCount of a panel's sums.
template <int kCount, int kSums>
__device__ __forceinline__ void pin(float (&sums)[kSums]) {
#pragma unroll
  for (int sum = 0; sum < kCount; ++sum) ptx::pin(sums[sum]);
}

/// A descriptor's address counts core matrices, and one instruction takes two of a line.
inline constexpr int kSliceStride = 2;

__device__ __forceinline__ std::uint64_t describe(const void* lines) {
  return mma::SharedDescriptor{
      .address = ptx::shared_address(lines), .stride = kSwizzlePeriod, .swizzle = kSwizzle}
      .encode();
}

/// A tile's last few stages may be held, for its output. They stay this warpgroup's until the first
/// step of the next tile, which hides the wait for the stores that read them.
template <class C>
class Stages {
 public:
  __device__ Stages(const Arguments& arguments, Shared<C>& shared, int consumer)
      : arguments_(arguments), shared_(shared), consumer_(consumer) {}

  /// Waits until the current stage is full.
  __device__ __forceinline__ void acquire() {
    shared_.stage_full[cursor_.index].wait(cursor_.lap);
    if (arguments_.gathers()) ptx::fence_shared_for_async();
  }

  __device__ __forceinline__ void advance() { cursor_.advance(); }

  /// Begins a tile, whose last `hold` stages are not released.
  __device__ __forceinline__ void begin(int hold) {
    held_ = hold_;
    hold_ = hold;
  }

  [[nodiscard]] __device__ int steps() const { return arguments_.steps; }
  [[nodiscard]] __device__ int consumer() const { return consumer_; }
  [[nodiscard]] __device__ const std::byte* panels() const {
    return shared_.panels[cursor_.index][consumer_ * C::kPanels];
  }
  [[nodiscard]] __device__ std::uint64_t rows() const {
    return describe(shared_.rows[cursor_.index]);
  }
  [[nodiscard]] __device__ const StageScales<C>& scales() const {
    return shared_.scales[cursor_.index];
  }

  /// After a tile: this consumer's panels in a held stage, counting back from the last.
  [[nodiscard]] __device__ std::byte* held_panels(int stage) const {
    return shared_.panels[cursor_.behind(stage + 1)][consumer_ * C::kPanels];
  }

  /// Frees the stage before the current one, which served this step, unless it is to be held.
  /// One lane signals for the warp, so one whose lanes load from the stage must __syncwarp() first.
  __device__ __forceinline__ void release(int step) {
    if (!C::kHoldsStages || step < steps() - hold_) signal(1);
  }

  /// In a tile's first step.
  __device__ __forceinline__ void release_held() {
    if constexpr (C::kHoldsStages) {
      ptx::wait_for_store_reads();
      __syncwarp();
      if (held_ > 1) signal(2);
      if (held_ > 0) signal(1);
    }
  }

 private:
  /// Both blocks of a cluster write into a stage, so both are told.
  __device__ __forceinline__ void signal(int behind) {
    if (ptx::lane_index() < arguments_.cluster) {
      shared_.stage_free[cursor_.behind(behind)].arrive_on(ptx::lane_index());
    }
    ptx::witness(shared_.stage_free[cursor_.behind(behind)]);
  }

  const Arguments& arguments_;
  Shared<C>& shared_;
  int consumer_;
  ptx::RingCursor<C::kStages> cursor_;
  int held_ = 0;  ///< Of the tile before.
  int hold_ = 0;
};

}  // namespace evenmoe::detail::sm90
