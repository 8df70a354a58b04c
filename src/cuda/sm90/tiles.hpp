// The Hopper kernels' tiles, as (weight channels, most rows, depth). Kernel choice reads them too,
// also in builds without CUDA.
#pragma once

#include <algorithm>

#include "evenmoe/mma.hpp"

namespace evenmoe::detail::sm90 {

/// Operands and output lie in shared memory as swizzled lines of 64 elements.
inline constexpr mma::Swizzle kSwizzle = mma::Swizzle::k128B;
inline constexpr int kLineBytes = swizzle_bytes(kSwizzle);
inline constexpr int kLineElements = kLineBytes / 2;
/// The swizzle repeats every eight lines, and is a function of the address.
inline constexpr int kSwizzlePeriod = 8 * kLineBytes;
/// A panel is the weights of one instruction: one box of the copy engine.
inline constexpr int kPanelChannels = 64;
/// The stages that the epilogue may keep from the loaders, to write its output over.
inline constexpr int kMostHeldStages = 2;

struct Schedule {
  mma::TilePair tiles;
  int stages;
  int granule;  ///< A tile multiplies its rows rounded up to a multiple of this.

  [[nodiscard]] constexpr int slab_rows() const { return std::min(tiles.cta.n, 32); }
};

/// Half a multiprocessor, so that the next matmul loads its weights while this one ends.
inline constexpr Schedule kNarrow{
    .tiles = {.cta = {128, 16, 64}, .warp = {128, 16, 64}}, .stages = 6, .granule = 16};

/// The most rows for which four stages fit shared memory.
inline constexpr Schedule kWide{
    .tiles = {.cta = {256, 160, 64}, .warp = {128, 160, 64}}, .stages = 4, .granule = 8};

}  // namespace evenmoe::detail::sm90
