// The mainloop for narrow weights that are expanded in registers, and never exist in memory in any
// wider form. A warp expands one atom's block of two slices at a time, while the tensor cores
// multiply the blocks before it.
//
// A reader (packed_reader.cuh, byte_reader.cuh) is a TileShape that adds:
//
//   load(atoms, step)                     Called when a stage is full, before the last has drained.
//   expand(fragments, line, atom, block)  Of that stage.
#pragma once

#include <cstdint>

#include "cuda/sm90/decoders.cuh"
#include "cuda/sm90/ring.cuh"

namespace evenmoe::detail::sm90 {

template <class Reader>
struct ExpandingMainloop : Reader {
  using Reader::kAtoms;
  using Reader::kLines;
  using Reader::Reader;

  template <int kRows, class Stages>
  __device__ __forceinline__ void multiply(Accumulators<Reader>& accumulators,
                                           Stages& stages) const {
    // Short instructions are over too soon to hide an expansion, and leave registers for more.
    constexpr int kInFlight = Reader::kTile.n < 128 ? 4 : 2;
    Reader reader = *this;
    stages.acquire();
    if constexpr (Reader::kTileTerms) reader.begin();
    reader.load(stages.weights(), 0);
#pragma unroll 1
    for (int step = 0; step < stages.steps(); ++step) {
      const std::uint64_t rows = stages.rows();
#pragma unroll
      for (int iteration = 0; iteration < kLines * 2 * kAtoms; ++iteration) {
        const int line = iteration / (2 * kAtoms);
        const int block = iteration / kAtoms % 2;
        const int atom = iteration % kAtoms;
        if (iteration >= kInFlight) ptx::wait_for_wgmma<kInFlight - 1>();
        Fragments fragments;
        reader.expand(fragments, line, atom, block);
#pragma unroll
        for (int index = 0; index < 8; ++index) ptx::pin(fragments[index / 4][index % 4]);
        ptx::begin_wgmma();
#pragma unroll
        for (int slice = 0; slice < 2; ++slice) {
          ptx::wgmma<kRows, Reader::kFragmentType>(
              accumulators[atom], fragments[slice],
              rows + ((line * Reader::kRowBytes / mma::kCoreMatrixBytes) +
                      (((2 * block) + slice) * kSliceStride)),
              step > 0 || iteration >= kAtoms || slice > 0);
        }
        ptx::commit_wgmma();
        if (iteration == 0 && step == 0) stages.release_held();
      }
      // A fragment in flight from one pass of the loop to the next would get registers for the
      // whole kernel, in each of its heights. So a step drains, behind the next one's loads.
      stages.advance();
      if (step + 1 < stages.steps()) {
        stages.acquire();
        reader.load(stages.weights(), step + 1);
      }
      ptx::wait_for_wgmma<0>();
      __syncwarp();
      stages.release(step);
    }
    pin<kRows / 2>(accumulators[0]);
    pin<kRows / 2>(accumulators[1]);
  }
};

}  // namespace evenmoe::detail::sm90
