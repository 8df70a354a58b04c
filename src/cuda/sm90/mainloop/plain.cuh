// The mainloop for 16-bit operands: both are read from shared memory, and a step's instructions
// run while the next step's are issued.
#pragma once

#include <cstdint>

#include "cuda/sm90/ring.cuh"

namespace evenmoe::detail::sm90 {

template <DType kOutputType, mma::Layout kLayout, TileConfig kTileConfig>
struct PlainMainloop : TileShape<kOutputType, kOutputType, kTileConfig> {
  using Base = TileShape<kOutputType, kOutputType, kTileConfig>;
  using Base::Base;

  static constexpr int kAtomBytes = kAtomChannels * kLineBytes;
  static constexpr bool kTransposed = innermost(kLayout, mma::Operand::kA) == mma::Innermost::kMOrN;
  static_assert(Base::kLines == 1, "an atom is one box of lines");

  static __device__ Corner<4> corner_of(int channel, int depth, int half, int expert) {
    return {{kTransposed ? channel : depth, kTransposed ? depth : channel, half, expert}};
  }

  template <int kRows, class Stages>
  __device__ __forceinline__ void multiply(Accumulators<Base>& accumulators, Stages& stages) const {
    constexpr mma::Shape kMma{mma::Arch::kHopper, Base::kShape.m(), kRows, Base::kShape.k()};
    constexpr int kAtomStride = kAtomBytes / mma::kCoreMatrixBytes;
    // In transposed weights the depth runs from line to line.
    constexpr int kWeightStride =
        kTransposed ? kMma.k() * kLineBytes / mma::kCoreMatrixBytes : kSliceStride;
#pragma unroll 1
    for (int step = 0; step < stages.steps(); ++step, stages.advance()) {
      stages.acquire();
      const std::uint64_t weights = describe(stages.weights());
      const std::uint64_t rows = stages.rows();
      ptx::begin_wgmma();
#pragma unroll
      for (int slice = 0; slice < Base::kSlices; ++slice) {
#pragma unroll
        for (int atom = 0; atom < Base::kAtoms; ++atom) {
          ptx::wgmma<kMma.code(), Base::kType, kLayout>(
              accumulators[atom], weights + ((atom * kAtomStride) + (slice * kWeightStride)),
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
    pin<kRows / 2>(accumulators[0]);
    pin<kRows / 2>(accumulators[1]);
    stages.release(stages.steps() - 1);
  }
};

}  // namespace evenmoe::detail::sm90
