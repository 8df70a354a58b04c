// A consumer warpgroup's walk along the depth of its tiles.
#pragma once

#include <cstdint>

#include "cuda/ptx/tma.cuh"
#include "cuda/ptx/wgmma.cuh"
#include "cuda/sm90/pipeline.cuh"

namespace evenmoe::detail::sm90 {

template <class C>
using Sums = float[C::kPanels][C::kSums];

template <class C>
class MainLoop {
 public:
  __device__ MainLoop(const Arguments& arguments, Shared<C>& shared, int consumer)
      : arguments_(arguments), shared_(shared), consumer_(consumer) {}

  /// Multiplies one tile with the narrowest instruction that covers its rows. The last `hold`
  /// stages stay this warpgroup's until the next call, whose first step hides the wait for the
  /// stores that read them.
  template <int kRows = C::kTile.n>
  __device__ __forceinline__ void multiply(Sums<C>& sums, int rows, int hold) {
    if constexpr (kRows > C::kGranule) {
      if (rows <= kRows - C::kGranule) return multiply<kRows - C::kGranule>(sums, rows, hold);
    }
    const int steps = arguments_.steps;
#pragma unroll 1
    for (int step = 0; step < steps; ++step, cursor_.advance()) {
      shared_.stage_full[cursor_.index].wait(cursor_.lap);
      if (arguments_.gathers()) ptx::fence_shared_for_async();
      issue<kRows>(sums, step > 0);
      if (step == 0) {
        release_held();
      } else if (step <= steps - hold) {
        ptx::wait_for_wgmma<1>();
        release(1);
      }
    }
    ptx::wait_for_wgmma<0>();
#pragma unroll
    for (auto& panel : sums) {
#pragma unroll
      for (int sum = 0; sum < kRows / 2; ++sum) ptx::pin(panel[sum]);
    }
    if (hold == 0) release(1);
    held_ = hold;
  }

  /// This warpgroup's panels in a held stage, counting back from the last.
  [[nodiscard]] __device__ std::byte* held_panels(int stage) const {
    return shared_.stages[cursor_.behind(stage + 1)].panels[consumer_ * C::kPanels];
  }

 private:
  static __device__ std::uint64_t describe(const void* operand) {
    return mma::SharedDescriptor{
        .address = ptx::shared_address(operand), .stride = kSwizzlePeriod, .swizzle = kSwizzle}
        .encode();
  }

  template <int kRows>
  __device__ __forceinline__ void issue(Sums<C>& sums, bool accumulate) {
    constexpr mma::Shape kShape{mma::Arch::kHopper, C::kShape.m(), kRows, C::kShape.k()};
    // A descriptor's address counts core matrices. Depth runs along a line, or, in transposed
    // weights, from line to line.
    constexpr int kPanelStride = C::kPanelBytes / mma::kCoreMatrixBytes;
    constexpr int kAlongLine = kShape.k() * size_of(C::kType) / mma::kCoreMatrixBytes;
    constexpr int kAcrossLines = kShape.k() * kLineBytes / mma::kCoreMatrixBytes;
    constexpr int kWeightStride = C::kTransposed ? kAcrossLines : kAlongLine;
    const auto& stage = shared_.stages[cursor_.index];
    const std::uint64_t weights = describe(stage.panels[consumer_ * C::kPanels]);
    const std::uint64_t rows = describe(stage.rows);
    ptx::begin_wgmma();
#pragma unroll
    for (int slice = 0; slice < C::kTile.k / kShape.k(); ++slice) {
#pragma unroll
      for (int panel = 0; panel < C::kPanels; ++panel) {
        ptx::wgmma<kShape.code(), C::kType, C::kLayout>(
            sums[panel], weights + ((panel * kPanelStride) + (slice * kWeightStride)),
            rows + (slice * kAlongLine), accumulate || slice > 0);
      }
    }
    ptx::commit_wgmma();
  }

  /// Both blocks of a cluster write into a stage, so both are told.
  __device__ __forceinline__ void release(int steps_ago) {
    if (ptx::lane_index() < arguments_.cluster) {
      shared_.stage_free[cursor_.behind(steps_ago)].arrive_on(ptx::lane_index());
    }
  }

  __device__ __forceinline__ void release_held() {
    ptx::wait_for_store_reads();
    __syncwarp();
    if (held_ > 1) release(2);
    if (held_ > 0) release(1);
  }

  const Arguments& arguments_;
  Shared<C>& shared_;
  int consumer_;
  ptx::RingCursor<C::kStages> cursor_;
  int held_ = 0;
};

}  // namespace evenmoe::detail::sm90
