// The Hopper kernels' tiles, as (weight channels, most rows, depth). Kernel choice reads them too,
// also in builds without CUDA.
#pragma once

#include <algorithm>
#include <cstdint>

#include "core/jobs/forward.hpp"
#include "cuda/operands/operands.hpp"
#include "evenmoe/kernel.hpp"
#include "evenmoe/mma.hpp"

namespace evenmoe::detail::sm90 {

/// Operands and output lie in shared memory as swizzled lines: 64 elements of 16 bits.
inline constexpr mma::Swizzle kSwizzle = mma::Swizzle::k128B;
inline constexpr int kLineBytes = swizzle_bytes(kSwizzle);
inline constexpr int kLineElements = kLineBytes / 2;
/// The swizzle repeats every eight lines, and is a function of the address.
inline constexpr int kSwizzlePeriod = 8 * kLineBytes;
/// An MMA atom is the weights of one wgmma, which are also one TMA box.
inline constexpr int kAtomChannels = 64;
/// The stages that the epilogue may keep from the loaders, to write its output over.
inline constexpr int kMaxHeldStages = 2;

/// A step of an adapter's update takes so much of its rank, which any stage has room for.
inline constexpr int kUpdateDepth = 16;

/// Each consumer warpgroup takes this many of a tile's channels.
inline constexpr int kConsumerChannels = 2 * kAtomChannels;

struct TileConfig {
  mma::Tile tile;
  int stages;
  int granule;       ///< A tile multiplies its rows rounded up to a multiple of this.
  int own_subtiles;  ///< Of output, for each consumer; see epilogue/staging.cuh.
  int cluster = 1;   ///< Two blocks share each tile of weights.
  int resident = tile.m == kConsumerChannels ? 2 : 1;  ///< Blocks that fit an SM.

  [[nodiscard]] constexpr int consumers() const { return tile.m / kConsumerChannels; }
  /// The rows are wgmma's A. Every other tile swaps A and B; see mainloop/fp8.cuh.
  [[nodiscard]] constexpr bool unswapped() const { return granule == 64; }
  /// Whether a tile's output may need more subtiles than a consumer has.
  [[nodiscard]] constexpr bool borrows() const {
    return tile.n / subtile_rows() * 2 > own_subtiles;
  }
  /// Whether there is a mainloop for so many rows. With few, a tall tile waits for its weights.
  [[nodiscard]] constexpr bool has_loop(int rows) const {
    return rows % granule == 0 && (tile.n < 128 || rows >= 80 || rows % 32 == 0);
  }
  [[nodiscard]] constexpr int subtile_rows() const {
    return unswapped() ? 64 : tile.n % 32 == 0 ? 32 : 16;
  }
};

/// A block with one consumer takes half an SM or less, so that the next matmul loads its
/// weights while this one ends. A wide tile has the most rows that the registers hold.
constexpr TileConfig tile_config(Operands operands, Kernel kernel) {
  // clang-format off
  constexpr TileConfig kConfigs[][3] = {
      // In the order of Operands.
      {{{128, 16, 64}, 6, 16, 2},       {{128, 64, 64}, 4, 16, 4},  {{256, 160, 64}, 4, 8, 2, 2}},
      {{{128, 16, 64}, 10, 8, 2},       {{128, 64, 64}, 5, 16, 4},  {{256, 128, 64}, 4, 16, 8, 2}},
      {{{128, 16, 128}, 6, 8, 2},       {{128, 64, 128}, 4, 16, 2}, {{256, 128, 128}, 4, 64, 2, 2}},
      {{{128, 16, 64}, 10, 8, 2},       {{128, 64, 64}, 5, 16, 4},  {{256, 160, 64}, 4, 16, 10}},
      {{{128, 16, 64}, 10, 8, 2},       {{128, 64, 64}, 5, 16, 4},  {{256, 160, 64}, 4, 16, 10}},
      {{{128, 16, 64}, 6, 8, 2, 1, 3},  {{128, 64, 64}, 5, 16, 4},  {{256, 160, 64}, 4, 32, 10}},
      {{{128, 16, 128}, 5, 8, 2, 1, 3}, {{256, 64, 128}, 5, 8, 4},  {{256, 160, 64}, 5, 8, 10}},
      {{{128, 16, 128}, 5, 8, 2, 1, 3}, {{256, 64, 128}, 5, 8, 4},  {{256, 160, 64}, 5, 8, 10}},
      {{{128, 16, 128}, 5, 8, 2, 1, 3}, {{256, 64, 128}, 5, 8, 4},  {{256, 160, 64}, 4, 8, 10}},
      {{{128, 16, 128}, 5, 8, 2, 1, 3}, {{256, 64, 128}, 5, 8, 4},  {{256, 160, 64}, 5, 8, 10}},
      {{{128, 16, 128}, 5, 8, 2, 1, 3}, {{256, 64, 128}, 5, 8, 4},  {{256, 160, 64}, 4, 16, 10}},
      {{{}, 0, 0, 0},                   {{}, 0, 0, 0},              {{256, 192, 128}, 3, 16, 12}},
      {{{}, 0, 0, 0},                   {{}, 0, 0, 0},              {{256, 128, 128}, 4, 16, 8}}};
  // clang-format on
  const auto& [narrow, medium, wide] = kConfigs[static_cast<int>(operands)];
  if (kernel == Kernel::kHopperNarrow) return narrow;
  return kernel == Kernel::kHopperMedium ? medium : wide;
}

/// For 4-bit weights, in the medium tile's place where groups would outgrow that.
inline constexpr TileConfig kTallMedium{{256, 96, 128}, 4, 16, 6};
/// For plain weights, in the wide tile's place where the depth is a few steps. It borrows one stage
/// and not two, so the next tile waits less for this one's stores.
inline constexpr TileConfig kShallowWide{{256, 128, 64}, 4, 16, 4, 2};

/// The only tile of a backward pass through quantised weights.
constexpr TileConfig transposed_tile(Operands operands) {
  return {{256, 160, 64}, 4, 16, is_packed(operands) ? 10 : 8, 1, 1};
}

inline bool takes_transposed(const MatmulJob& job) {
  return job.weights.rows_are_depth && job.weights.encoding.format != Format::kNone;
}

inline bool takes_tall_medium(const MatmulJob& job, Kernel kernel) {
  constexpr int kMinRows = 80;
  return kernel == Kernel::kHopperMedium && is_packed(operands_of(job)) && !job.input_interleaved &&
         likely_rows(job) > kMinRows;
}

inline bool takes_shallow_wide(const MatmulJob& job, Kernel kernel) {
  constexpr int kMaxDepth = 384;
  return kernel == Kernel::kHopperWide && operands_of(job) == Operands::kPlain &&
         !job.activation.gated && job.depth <= kMaxDepth;
}

inline TileConfig tile_config(const MatmulJob& job, Kernel kernel) {
  if (takes_transposed(job)) return transposed_tile(operands_of(job));
  if (takes_tall_medium(job, kernel)) return kTallMedium;
  return takes_shallow_wide(job, kernel) ? kShallowWide : tile_config(operands_of(job), kernel);
}

inline int channel_tiles(const MatmulJob& job, const TileConfig& config) {
  return ceil_div(std::min(job.channels(), job.columns.end) - job.columns.begin, config.tile.m);
}

struct Grid {
  std::int64_t blocks;
  int cluster;
};

inline Grid grid_of(const MatmulJob& job, const TileConfig& config, int sms) {
  const int working = std::max(sms - job.tuning.idle_sms, 1);
  const int cluster = std::min(config.cluster, working);
  // Streaming plain weights leaves the second place to the next matmul. All else needs the warps.
  const bool fills = job.tuning.idle_sms == 0 && !job.tuning.persistent.has_value() &&
                     (operands_of(job) != Operands::kPlain || config.tile.n > 16);
  const std::int64_t units =
      max_units(job.layout, job.max_rows, cluster * config.tile.n, channel_tiles(job, config));
  return {
      .blocks = std::min<std::int64_t>(working * (fills ? config.resident : 1) / cluster, units) *
                cluster,
      .cluster = cluster};
}

}  // namespace evenmoe::detail::sm90
