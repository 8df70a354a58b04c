// The Hopper kernels' block tiles, as (weight channels, most rows, depth). Kernel choice reads
// them too, in builds without CUDA as well.
#pragma once

#include "evenmoe/mma.hpp"

namespace evenmoe::detail::sm90 {

inline constexpr mma::Tile kNarrowTile{.m = 128, .n = 16, .k = 64};
inline constexpr mma::Tile kWideTile{.m = 256, .n = 160, .k = 64};

}  // namespace evenmoe::detail::sm90
