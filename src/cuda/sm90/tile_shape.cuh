// What follows from a tile's size. Each mainloop derives from this, and adds:
//
//   kAtomBytes                The shared memory of an MMA atom's weights, for one step of depth.
//   multiply<kRows>(accumulators, stages)   One tile's product, over kRows of its rows.
//
// It hides those defaults below that do not fit it.
#pragma once

#include <cstddef>
#include <cstdint>

#include "cuda/ptx/grid.cuh"
#include "cuda/sm90/arguments.cuh"
#include "cuda/sm90/tiles.hpp"
#include "evenmoe/mma.hpp"
#include "evenmoe/tensor.hpp"

namespace evenmoe::detail::sm90 {

/// A TMA box's coordinates.
template <int kRank>
struct Corner {
  std::int32_t at[kRank];
};

/// What holds for a tile's whole depth.
template <int kRows>
struct alignas(16) TileTerms {
  float row_scales[kRows];
  std::uint8_t max_scales[2 * kConsumerChannels];  ///< MXFP4's, for each row of each atom.
};

/// A lane of a consumer, at work on a tile.
struct ConsumerLane {
  const Arguments& arguments;
  const WorkTile& tile;
  int consumer;
  int warp;  ///< In the warpgroup.
  int lane;
  const std::uint8_t* max_scales;  ///< Of its warpgroup's atoms, if the tile has terms.
  void* scratch;                   ///< The mainloop's Scratch.
};

template <DType kOutputType, DType kInputType, TileConfig kTileConfig>
struct TileShape {
  static constexpr DType kType = kOutputType;
  static constexpr DType kRowType = kInputType;
  static constexpr TileConfig kConfig = kTileConfig;
  static constexpr mma::Tile kTile = kConfig.tile;
  static constexpr int kStages = kConfig.stages;
  static constexpr int kGranule = kConfig.granule;
  static constexpr int kConsumers = kConfig.consumers();
  static constexpr int kBlocksPerSm = kConfig.resident;

  /// The widest instruction. A consumer issues kAtoms of them for each slice of a step.
  static constexpr mma::Shape kShape{mma::Arch::kHopper, kAtomChannels, kTile.n,
                                     32 / size_of(kRowType)};
  static constexpr int kAtoms = kConsumerChannels / kShape.m();
  static constexpr int kSlices = kTile.k / kShape.k();
  static constexpr int kAccumulators = kShape.output_per_thread();

  /// A step is so many lines deep.
  static constexpr int kLineDepth = kLineBytes / size_of(kRowType);
  static constexpr int kLines = kTile.k / kLineDepth;
  static constexpr int kRowBytes = kTile.n * kLineBytes;  ///< Of one line of each.

  static_assert(kAtoms == 2, "a thread holds a gate and its up");
  static_assert(kTile.n % kGranule == 0);

  // The defaults.
  static constexpr Operands kOperands = Operands::kPlain;
  static constexpr bool kTransposed = false;    ///< The weights are contiguous along the channels.
  static constexpr bool kPacked = false;        ///< They are in the packed layout.
  static constexpr bool kWeightScales = false;  ///< Stages bring an fp32 scale for each atom,
  static constexpr bool kRowScales = false;     ///< and for each row.
  static constexpr bool kTileTerms = false;     ///< A tile's first stage brings its TileTerms.
  static constexpr DType kFragmentType = kOutputType;    ///< Of weights in registers.
  static constexpr bool kStartsFromZero = false;         ///< multiply() adds to the accumulators.
  static constexpr bool kMayUpdate = kRowType == kType;  ///< See update.cuh.
  using RowOffset = std::uint64_t;                       ///< Of a gathered row, in bytes.
  struct Scratch {};                                     ///< Shared memory beside the stages.

  /// Made for each tile, by each lane of a consumer.
  __device__ explicit TileShape(const ConsumerLane& /*own*/) {}

  /// Called by the warp that loads a tile's weights.
  static __device__ void prefetch(const Arguments& /*arguments*/, const WorkTile& /*tile*/) {}

  /// Of its warpgroup's, the one behind half of a lane's accumulators of an atom.
  static __device__ int channel_of(const ConsumerLane& own, int atom, int half) {
    return (atom * kAtomChannels) + (own.warp * 16) + (half * 8) + (own.lane / 4);
  }

  /// Of an atom's weights, in weights_map().
  static __device__ Corner<4> corner_of(int channel, int depth, int half, int expert) {
    return {{depth, channel, half, expert}};
  }
};

/// Calls visit<multiple>() for the least multiple of kUnit that covers `count`, up to kMultiple.
template <int kUnit, int kMultiple, class Visit>
__device__ __forceinline__ void with_multiple(int count, Visit visit) {
  if constexpr (kMultiple > kUnit) {
    if (count <= kMultiple - kUnit) return with_multiple<kUnit, kMultiple - kUnit>(count, visit);
  }
  visit.template operator()<kMultiple>();
}

/// The same for the counts of rows that have a mainloop.
template <class M, int kRows = M::kTile.n, int kFewer = kRows - M::kGranule, class Visit>
__device__ __forceinline__ void with_height(int rows, Visit visit) {
  if constexpr (kFewer > 0 && !M::kConfig.has_loop(kFewer)) {
    with_height<M, kRows, kFewer - M::kGranule>(rows, visit);
  } else {
    if constexpr (kFewer > 0) {
      if (rows <= kFewer) return with_height<M, kFewer>(rows, visit);
    }
    visit.template operator()<kRows>();
  }
}

template <class M>
using Accumulators = float[M::kAtoms][M::kAccumulators];

}  // namespace evenmoe::detail::sm90
