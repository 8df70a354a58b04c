// The Hopper kernels' tiles, as (weight channels, most rows, depth). Kernel choice reads them too,
// also in builds without CUDA.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>

#include "core/jobs/forward.hpp"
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

/// The rows have the output's 16-bit type, but where they are said to be fp8.
enum class Operands : std::uint8_t {
  kPlain,
  kFp8Weights,  ///< e4m3 weights in blocks of 128, whose scales multiply each step's sums.
  kFp8,         ///< e4m3 weights, and rows in Format::kFp8Row.
  // All the others are expanded in registers. These lie in the standard layout:
  kFp8Channel,  ///< Or with one scale a matrix.
  kInt8Channel,
  kScaledFp8,  ///< e4m3 in blocks of 32 or 64, whose scales multiply the elements.
  // And these in the fast one:
  kMxfp4,
  kNvfp4,
  kInt4,
  kInt4Symmetric,  ///< With bfloat16 rows and scales, and no zero points.
  kInt4Mixed,      ///< With scales of the other 16-bit type than the rows.
  // These take MatmulJob::input_interleaved, and have only a wide tile:
  kMxfp4ByFp8,
  kInt4ByFp8,  ///< Groups of 128, without zero points.
};

EVENMOE_HOST_DEVICE constexpr bool is_packed(Operands operands) {
  return operands >= Operands::kMxfp4;
}
EVENMOE_HOST_DEVICE constexpr bool is_int4(Operands operands) {
  return operands >= Operands::kInt4 && operands <= Operands::kInt4Mixed;
}
/// Quantised rows come to these as their values, in 16 bits.
EVENMOE_HOST_DEVICE constexpr bool takes_rounded_rows(Operands operands) {
  return operands >= Operands::kInt8Channel && operands <= Operands::kInt4Mixed;
}
EVENMOE_HOST_DEVICE constexpr bool is_interleaved(Operands operands) {
  return operands >= Operands::kMxfp4ByFp8;
}

/// Of a job that the Hopper kernels take.
constexpr Operands operands_of(const MatmulJob& job) {
  const Encoding& encoding = job.weights.encoding;
  if (encoding.format == Format::kNone) return Operands::kPlain;
  if (job.input_interleaved)
    return encoding.traits.mx ? Operands::kMxfp4ByFp8 : Operands::kInt4ByFp8;
  if (encoding.format == Format::kMxfp4) return Operands::kMxfp4;
  if (encoding.traits.nvfp4) return Operands::kNvfp4;
  if (encoding.traits.int4) {
    if (encoding.scales.dtype != job.output_dtype) return Operands::kInt4Mixed;
    return job.output_dtype == DType::kBFloat16 && encoding.packed.zero_bytes == 0
               ? Operands::kInt4Symmetric
               : Operands::kInt4;
  }
  if (encoding.format == Format::kInt8Channel) return Operands::kInt8Channel;
  if (encoding.traits.mx || encoding.traits.rounds_values) return Operands::kScaledFp8;
  if (size_of(job.input.dtype) == 1 || job.picks.quantizes) return Operands::kFp8;
  return encoding.format == Format::kFp8Block ? Operands::kFp8Weights : Operands::kFp8Channel;
}

/// The most that a packed tile takes. Only int4's differ: by group size, and with zero points.
EVENMOE_HOST_DEVICE constexpr int max_tile_bytes(Operands operands) {
  if (operands == Operands::kNvfp4 || operands == Operands::kInt4Symmetric)
    return packed::tile_bytes(4);
  return packed::tile_bytes(is_int4(operands) ? 6 : 2);
}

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

/// The rows that a tile should hold. The host knows only a group's mean, so this allows for skew.
inline double likely_rows(const MatmulJob& job, double skew = 1.5) {
  return (skew * job.expected_group_rows) + std::sqrt(job.expected_group_rows);
}

/// For 4-bit weights, in the medium tile's place where groups would outgrow that.
inline constexpr TileConfig kTallMedium{{256, 96, 128}, 4, 16, 6};
/// For plain weights, in the wide tile's place where the depth is a few steps. It borrows one stage
/// and not two, so the next tile waits less for this one's stores.
inline constexpr TileConfig kShallowWide{{256, 128, 64}, 4, 16, 4, 2};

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
  if (takes_tall_medium(job, kernel)) return kTallMedium;
  return takes_shallow_wide(job, kernel) ? kShallowWide : tile_config(operands_of(job), kernel);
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
  const std::int64_t units = max_units(job.layout, job.max_rows, cluster * config.tile.n,
                                       ceil_div(job.channels(), config.tile.m));
  return {
      .blocks = std::min<std::int64_t>(working * (fills ? config.resident : 1) / cluster, units) *
                cluster,
      .cluster = cluster};
}

}  // namespace evenmoe::detail::sm90
