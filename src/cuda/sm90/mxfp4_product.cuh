// A tile's product for MXFP4 weights, which never exist in memory in any wider form.
//
// A lane loads one piece of a packed tile for each panel and line: its 32 weights, already in
// fragment order (core/formats/packed_layout.hpp). It expands one panel's block of 32 of depth at a
// time, at 13 instructions for 8 weights, while the tensor cores multiply the blocks before it.
#pragma once

#include <cstdint>

#include "core/formats/packed_layout.hpp"
#include "cuda/sm90/stages.cuh"
#include "cuda/sm90/widen.cuh"

namespace evenmoe::detail::sm90 {

/// Where a lane's weights lie in its warpgroup's panels. Epilogue::piece_of() agrees with it.
template <class C>
struct PackedOffsets {
  int pieces[2];
  int scales[2];

  __device__ PackedOffsets(Pairing pairing, int warp, int lane) {
#pragma unroll
    for (int panel = 0; panel < 2; ++panel) {
      const bool alternate = pairing == Pairing::kAlternateRows;
      const int tile = alternate ? warp : (2 * panel) + (warp / 2);
      const int pair = alternate ? (lane / 4 * 2) + panel : (warp % 2 * 8) + (lane / 4);
      const int start = (tile / 2 * C::kPanelBytes) + (tile % 2 * packed::kBytes);
      pieces[panel] = start + packed::piece_offset(pair, lane % 4);
      scales[panel] = start + packed::scales_offset(pair);
    }
  }
};

template <class C, int kRows>
__device__ __forceinline__ void multiply_mxfp4(Sums<C>& sums, Stages<C>& stages,
                                               const PackedOffsets<C>& places) {
  static_assert(!C::kHoldsStages && C::kLineDepth == packed::kColumns);
  // Short instructions are over too soon to hide an expansion, and leave registers for more.
  constexpr int kInFlight = C::kTile.n <= 128 ? 4 : 2;
  uint4 pieces[C::kLines][C::kPanels];
  std::uint32_t scales[C::kLines][C::kPanels];
  const auto load = [&] {
    stages.acquire();
#pragma unroll
    for (int line = 0; line < C::kLines; ++line) {
      const std::byte* panels = stages.panels() + (line * C::kPanelBytes / C::kLines);
#pragma unroll
      for (int panel = 0; panel < C::kPanels; ++panel) {
        pieces[line][panel] = *reinterpret_cast<const uint4*>(panels + places.pieces[panel]);
        scales[line][panel] =
            *reinterpret_cast<const std::uint32_t*>(panels + places.scales[panel]);
      }
    }
  };
  load();
#pragma unroll 1
  for (int step = 0; step < stages.steps(); ++step) {
    const std::uint64_t rows = stages.rows();
#pragma unroll
    for (int turn = 0; turn < C::kLines * 2 * C::kPanels; ++turn) {
      const int line = turn / (2 * C::kPanels);
      const int block = turn / C::kPanels % 2;
      const int panel = turn % C::kPanels;
      if (turn >= kInFlight) ptx::wait_for_wgmma<kInFlight - 1>();
      std::uint32_t fragments[2][4];
      expand_block(fragments, pieces[line][panel], scales[line][panel], block);
      ptx::begin_wgmma();
#pragma unroll
      for (int slice = 0; slice < 2; ++slice) {
        ptx::wgmma<kRows>(sums[panel], fragments[slice],
                          rows + ((line * C::kRowBytes / mma::kCoreMatrixBytes) +
                                  (((2 * block) + slice) * kSliceStride)),
                          step > 0 || turn >= C::kPanels || slice > 0);
      }
      ptx::commit_wgmma();
    }
    // A fragment in flight from one turn of the loop to the next would get registers for the whole
    // kernel, in each of its heights. So a step drains, behind the next one's loads.
    stages.advance();
    if (step + 1 < stages.steps()) load();
    ptx::wait_for_wgmma<0>();
    __syncwarp();
    stages.release(step);
  }
  pin<kRows / 2>(sums[0]);
  pin<kRows / 2>(sums[1]);
}

}  // namespace evenmoe::detail::sm90
