// An adapter's update, added to a warp's sums before the epilogue. Both operands are so small that
// each lane reads its fragments straight from memory.
#pragma once

#include <cstdint>

#include "cuda/common/tile_scheduler.cuh"
#include "cuda/sm80/staging.cuh"

namespace evenmoe::detail::sm80 {

/// What is computed from the result stays inside the loop that calls this.
__device__ __forceinline__ int in_this_round(int value) {
  asm volatile("" : "+r"(value));
  return value;
}

/// index(atom, half) is the matrix's channel behind that half of the lane's sums.
template <class S, class Index>
__device__ __forceinline__ void add_update(typename S::Sums& sums, const LowRankUpdate& update,
                                           const gpu::WorkTile& tile, Index index) {
  const std::uint16_t* const factor = update.factor_of(tile.source, tile.weight_index);
  const auto* const rows =
      static_cast<const std::uint16_t*>(update.rows) + (std::int64_t{tile.first_row} * update.rank);
#pragma unroll 1
  for (int first = 0; first < update.rank; first += kSliceDepth) {
    // A rank is a multiple of half a slice. A second half that is missing reads the first again.
    const bool whole = first + kSliceDepth <= update.rank;
    const int depths[] = {first + (2 * fragment_pair()),
                          first + (2 * fragment_pair()) + (whole ? kSliceDepth / 2 : 0)};
    std::uint32_t a[S::kAtoms][4];
#pragma unroll
    for (int at = 0; at < 4 * S::kAtoms; ++at) {
      // Or the compiler keeps every address from one slice to the next, and the main loop spills.
      const int channel = in_this_round(index(at / 4, at % 2));
      const std::uint16_t* pair =
          factor + (channel * update.channel_stride) + (depths[at / 2 % 2] * update.rank_stride);
      const std::uint32_t both = pair[0] | (std::uint32_t{pair[update.rank_stride]} << 16);
      a[at / 4][at % 4] = whole || at % 4 < 2 ? both : 0;
    }
#pragma unroll
    for (int n = 0; n < 2 * S::kGranules; ++n) {
      const int row = S::first_row(n / 2) + (n % 2 * kFragmentRows) + fragment_row();
      const std::uint16_t* line =
          rows + (std::int64_t{in_this_round(min(row, tile.rows - 1))} * update.rank);
      const auto low = *reinterpret_cast<const std::uint32_t*>(line + depths[0]);
      const auto high = *reinterpret_cast<const std::uint32_t*>(line + depths[1]);
#pragma unroll
      for (int atom = 0; atom < S::kAtoms; ++atom)
        ptx::mma_sync<S::kType>(sums[atom][n], a[atom], low, whole ? high : 0);
    }
  }
}

}  // namespace evenmoe::detail::sm80
