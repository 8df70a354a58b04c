// The mainloop for MXFP4 weights, which never exist in memory in any wider form.
//
// A lane loads one piece of a packed tile for each atom and line: its 32 weights, already in
// fragment order (core/formats/packed_layout.hpp). It expands one atom's block of 32 of depth at a
// time, at 13 instructions for 8 weights, while the tensor cores multiply the blocks before it.
#pragma once

#include <cstdint>

#include "core/formats/packed_layout.hpp"
#include "cuda/sm90/ring.cuh"
#include "cuda/sm90/widen.cuh"

namespace evenmoe::detail::sm90 {

template <TileConfig kTileConfig>
class Mxfp4Mainloop : public TileShape<DType::kBFloat16, DType::kBFloat16, kTileConfig> {
  using Base = TileShape<DType::kBFloat16, DType::kBFloat16, kTileConfig>;
  static_assert(Base::kLineDepth == packed::kColumns);

 public:
  static constexpr int kAtomBytes = Base::kLines * kAtomChannels / packed::kRows * packed::kBytes;
  static constexpr bool kPacked = true;

  /// The forward epilogue's piece_of() agrees with this order of channels.
  __device__ Mxfp4Mainloop(Pairing pairing, int warp, int lane) : Base(pairing, warp, lane) {
#pragma unroll
    for (int atom = 0; atom < 2; ++atom) {
      const bool alternate = pairing == Pairing::kAlternateRows;
      const int tile = alternate ? warp : (2 * atom) + (warp / 2);
      const int pair = alternate ? (lane / 4 * 2) + atom : (warp % 2 * 8) + (lane / 4);
      const int start = (tile / 2 * kAtomBytes) + (tile % 2 * packed::kBytes);
      pieces_[atom] = start + packed::chunk_offset(pair, lane % 4);
      scales_[atom] = start + packed::scales_offset(pair);
    }
  }

  static __device__ Corner<5> corner_of(int channel, int depth, int half, int expert) {
    return {{0, channel / packed::kRows, half, depth / packed::kColumns, expert}};
  }

  template <int kRows>
  __device__ __forceinline__ void multiply(Accumulators<Base>& accumulators,
                                           Stages<Mxfp4Mainloop, false>& stages) const {
    // Short instructions are over too soon to hide an expansion, and leave registers for more.
    constexpr int kInFlight = Base::kTile.n <= 128 ? 4 : 2;
    uint4 pieces[Base::kLines][Base::kAtoms];
    std::uint32_t scales[Base::kLines][Base::kAtoms];
    const auto load = [&] {
      stages.acquire();
#pragma unroll
      for (int line = 0; line < Base::kLines; ++line) {
        const std::byte* atoms = stages.weights() + (line * kAtomBytes / Base::kLines);
#pragma unroll
        for (int atom = 0; atom < Base::kAtoms; ++atom) {
          pieces[line][atom] = *reinterpret_cast<const uint4*>(atoms + pieces_[atom]);
          scales[line][atom] = *reinterpret_cast<const std::uint32_t*>(atoms + scales_[atom]);
        }
      }
    };
    load();
#pragma unroll 1
    for (int step = 0; step < stages.steps(); ++step) {
      const std::uint64_t rows = stages.rows();
#pragma unroll
      for (int iteration = 0; iteration < Base::kLines * 2 * Base::kAtoms; ++iteration) {
        const int line = iteration / (2 * Base::kAtoms);
        const int block = iteration / Base::kAtoms % 2;
        const int atom = iteration % Base::kAtoms;
        if (iteration >= kInFlight) ptx::wait_for_wgmma<kInFlight - 1>();
        std::uint32_t fragments[2][4];
        expand_block(fragments, pieces[line][atom], scales[line][atom], block);
        ptx::begin_wgmma();
#pragma unroll
        for (int slice = 0; slice < 2; ++slice) {
          ptx::wgmma<kRows>(accumulators[atom], fragments[slice],
                            rows + ((line * Base::kRowBytes / mma::kCoreMatrixBytes) +
                                    (((2 * block) + slice) * kSliceStride)),
                            step > 0 || iteration >= Base::kAtoms || slice > 0);
        }
        ptx::commit_wgmma();
      }
      // A fragment in flight from one pass of the loop to the next would get registers for the
      // whole kernel, in each of its heights. So a step drains, behind the next one's loads.
      stages.advance();
      if (step + 1 < stages.steps()) load();
      ptx::wait_for_wgmma<0>();
      __syncwarp();
      stages.release(step);
    }
    pin<kRows / 2>(accumulators[0]);
    pin<kRows / 2>(accumulators[1]);
  }

 private:
  // Where this lane's weights lie in its warpgroup's atoms.
  int pieces_[2];
  int scales_[2];
};

}  // namespace evenmoe::detail::sm90
