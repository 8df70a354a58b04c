// A tile's product for 16-bit operands: both are read from shared memory, and a step's instructions
// run while the next step's are issued.
#pragma once

#include <cstdint>

#include "cuda/sm90/stages.cuh"

namespace evenmoe::detail::sm90 {

template <class C, int kRows>
__device__ __forceinline__ void multiply_plain(Sums<C>& sums, Stages<C>& stages) {
  constexpr mma::Shape kShape{mma::Arch::kHopper, C::kShape.m(), kRows, C::kShape.k()};
  constexpr int kPanelStride = C::kPanelBytes / mma::kCoreMatrixBytes;
  // In transposed weights the depth runs from line to line.
  constexpr int kWeightStride =
      C::kTransposed ? kShape.k() * kLineBytes / mma::kCoreMatrixBytes : kSliceStride;
#pragma unroll 1
  for (int step = 0; step < stages.steps(); ++step, stages.advance()) {
    stages.acquire();
    const std::uint64_t weights = describe(stages.panels());
    const std::uint64_t rows = stages.rows();
    ptx::begin_wgmma();
#pragma unroll
    for (int slice = 0; slice < C::kSlices; ++slice) {
#pragma unroll
      for (int panel = 0; panel < C::kPanels; ++panel) {
        ptx::wgmma<kShape.code(), C::kType, C::kLayout>(
            sums[panel], weights + ((panel * kPanelStride) + (slice * kWeightStride)),
            rows + (slice * kSliceStride), step > 0 || slice > 0);
      }
    }
    ptx::commit_wgmma();
    if (step == 0) {
      stages.release_held();
    } else {
      ptx::wait_for_wgmma<1>();
      stages.release(step - 1);
    }
  }
  ptx::wait_for_wgmma<0>();
  pin<kRows / 2>(sums[0]);
  pin<kRows / 2>(sums[1]);
  stages.release(stages.steps() - 1);
}

}  // namespace evenmoe::detail::sm90
