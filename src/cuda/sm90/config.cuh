#pragma once

#include <cstddef>

#include "cuda/ptx/grid.cuh"
#include "cuda/sm90/tiles.hpp"
#include "evenmoe/mma.hpp"
#include "evenmoe/tensor.hpp"

namespace evenmoe::detail::sm90 {

/// Everything that a Hopper matmul is compiled for. The weights are wgmma's A, the rows its B.
template <DType kElementType, mma::Layout kOperandLayout, Schedule kSchedule>
struct Config {
  static constexpr DType kType = kElementType;
  static constexpr mma::Layout kLayout = kOperandLayout;
  static constexpr bool kTransposed = innermost(kLayout, mma::Operand::kA) == mma::Innermost::kMOrN;

  static constexpr mma::Tile kTile = kSchedule.tiles.cta;
  static constexpr int kStages = kSchedule.stages;
  static constexpr int kGranule = kSchedule.granule;
  static constexpr int kConsumers = (kTile / kSchedule.tiles.warp).m;
  static constexpr int kThreads = (kConsumers + 1) * ptx::kWarpgroupSize;
  static constexpr int kBlocksPerProcessor = kConsumers == 1 ? 2 : 1;

  /// The widest instruction. A consumer issues kPanels of them for each 16 of depth.
  static constexpr mma::Shape kShape{mma::Arch::kHopper, kPanelChannels, kTile.n, 16};
  static constexpr int kPanels = kSchedule.tiles.warp.m / kShape.m();
  static constexpr int kSums = kShape.output_per_thread();

  static constexpr int kPanelBytes = kPanelChannels * kLineBytes;
  static constexpr int kWeightBytes = kConsumers * kPanels * kPanelBytes;
  static constexpr int kRowBytes = kTile.n * kLineBytes;

  /// The output leaves in slabs of kPanelChannels by kSlabRows.
  static constexpr int kSlabRows = kSchedule.slab_rows();
  static constexpr int kSlabBytes = kSlabRows * kLineBytes;
  static constexpr int kOwnSlabs = 2;
  static constexpr int kSlabsPerStage = kPanels * kPanelBytes / kSlabBytes;

  static_assert(kPanels == 2, "a thread holds a gate and its up");
  static_assert(kTile.k * size_of(kType) == kLineBytes, "a line is one step of depth");
  static_assert(kTile.n % kGranule == 0 && kTile.n % kSlabRows == 0);
  static_assert(kTile.n / kSlabRows * kPanels <= kOwnSlabs + (kMostHeldStages * kSlabsPerStage));
  static_assert(kStages > kMostHeldStages, "the next tile's first step needs a stage");
};

}  // namespace evenmoe::detail::sm90
