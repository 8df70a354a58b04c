// For kernels whose thread blocks each take one of the Layout's blocks of rows.
#pragma once

#include "core/layout.hpp"
#include "core/math.hpp"
#include "cuda/ptx/grid.cuh"

namespace evenmoe::detail::gpu {

/// Layout::block(), by a warp. Each round of loads leaves a 32nd of the groups.
__device__ __forceinline__ Group find_block(const Layout& layout, int index, int height) {
  int first = 0;
  for (int count = layout.max_groups; count > 1;) {
    const int stride = ceil_div(count, ptx::kWarpSize);
    const int further = (ptx::lane_index() + 1) * stride;
    const bool starts = further < count && layout.first_block(first + further, height) <= index;
    const int skipped = __popc(__ballot_sync(ptx::kAllLanes, starts)) * stride;
    first += skipped;
    count = min(stride, count - skipped);
  }
  return layout.block_in(first, index, height);
}

}  // namespace evenmoe::detail::gpu
