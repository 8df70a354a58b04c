// The mainloop for narrow weights that are expanded in registers, and never exist in memory in any
// wider form. A warp expands one atom's block of two slices at a time, while the tensor cores
// multiply the blocks before it.
//
// A reader (packed_reader.cuh, byte_reader.cuh) is a TileShape that adds:
//
//   load(atoms, step)                     Called on a copy of the reader, when a stage is full.
//   expand(fragments, line, atom, block)  Of that stage.
//   kLoadAhead                            The blocks of a step that are multiplied after the next
//                                         step's load(), and so hide it. With 0, the reader itself
//                                         loads, and nothing is expanded ahead either.
#pragma once

#include <cstdint>

#include "cuda/operands/decoders.cuh"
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
    constexpr int kIterations = kLines * 2 * kAtoms;
    constexpr int kAhead = Reader::kLoadAhead;
    Fragments fragments;
    const auto expand = [&](Reader& from, int iteration) {
      from.expand(fragments, iteration / (2 * kAtoms), iteration % kAtoms, iteration / kAtoms % 2);
#pragma unroll
      for (int index = 0; index < 8; ++index) ptx::pin(fragments[index / 4][index % 4]);
    };
    Reader reader = *this;
    stages.acquire();
    if constexpr (Reader::kTileTerms) reader.begin();
    reader.load(stages.weights(), 0);
    if (kAhead > 0) expand(reader, 0);
#pragma unroll 1
    for (int step = 0; step < stages.steps(); ++step) {
      const std::uint64_t rows = stages.rows();
      const std::byte* atoms = stages.weights();
      const bool goes_on = step + 1 < stages.steps();
      Reader next = reader;
#pragma unroll
      for (int iteration = 0; iteration < kIterations; ++iteration) {
        if (iteration >= kInFlight) ptx::wait_for_wgmma<kInFlight - 1>();
        if (iteration > 0 || kAhead == 0) expand(reader, iteration);
        if (iteration == kIterations - kAhead) {
          stages.advance();
          if (goes_on) stages.acquire();
          next.load(goes_on ? stages.weights() : atoms, step + 1);
        }
        ptx::begin_wgmma();
#pragma unroll
        for (int slice = 0; slice < 2; ++slice) {
          const int line = iteration / (2 * kAtoms);
          const int block = iteration / kAtoms % 2;
          ptx::wgmma<kRows, Reader::kFragmentType>(
              accumulators[iteration % kAtoms], fragments[slice],
              rows + ((line * Reader::kRowBytes / mma::kCoreMatrixBytes) +
                      (((2 * block) + slice) * kSliceStride)),
              step > 0 || iteration >= kAtoms || slice > 0);
        }
        ptx::commit_wgmma();
        if (iteration == 0 && step == 0) stages.release_held();
      }
      // A fragment in flight from one pass of the loop to the next would get registers for the
      // whole kernel, in each of its heights. So a step drains, behind work for the next.
      if constexpr (kAhead > 0) {
        ptx::wait_for_wgmma<kInFlight - 1>();
        reader = next;
        expand(reader, 0);
      } else {
        stages.advance();
        if (goes_on) stages.acquire();
        if (goes_on) reader.load(stages.weights(), step + 1);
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
