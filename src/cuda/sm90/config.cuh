#pragma once

#include <cstddef>

#include "cuda/ptx/grid.cuh"
#include "cuda/sm90/launch.hpp"
#include "evenmoe/mma.hpp"
#include "evenmoe/tensor.hpp"

namespace evenmoe::detail::sm90 {

/// Everything that a Hopper matmul is compiled for.
template <Problem kProblem, mma::Layout kOperandLayout, Schedule kSchedule>
struct Config {
  static constexpr DType kType = kProblem.type;
  static constexpr Operands kOperands = kProblem.operands;
  static constexpr bool kBackward = kProblem.backward;
  static constexpr DType kRowType = kOperands == Operands::kFp8 ? DType::kFloat8E4M3 : kType;
  static constexpr bool kPacked = kOperands == Operands::kMxfp4;
  /// Stages bring fp32 scales too.
  static constexpr bool kScaled = kOperands == Operands::kFp8 || kOperands == Operands::kFp8Weights;
  static constexpr mma::Layout kLayout = kOperandLayout;
  static constexpr bool kTransposed = innermost(kLayout, mma::Operand::kA) == mma::Innermost::kMOrN;

  static constexpr mma::Tile kTile = kSchedule.tile;
  static constexpr int kStages = kSchedule.stages;
  static constexpr int kGranule = kSchedule.granule;
  static constexpr bool kUpright = kSchedule.upright();
  static constexpr int kConsumers = kSchedule.consumers();
  static constexpr int kThreads = (kConsumers + 1) * ptx::kWarpgroupSize;
  static constexpr int kBlocksPerSm = kSchedule.resident;
  /// See MatmulJob::picks.
  static constexpr bool kSorts = kTile.n == 16 && !kBackward && kOperands != Operands::kFp8;

  /// The widest instruction. A consumer issues kPanels of them for each slice of a step.
  static constexpr mma::Shape kShape{mma::Arch::kHopper, kPanelChannels, kTile.n,
                                     32 / size_of(kRowType)};
  static constexpr int kPanels = kConsumerChannels / kShape.m();
  static constexpr int kSlices = kTile.k / kShape.k();
  static constexpr int kSums = kShape.output_per_thread();

  /// A step is so many lines deep.
  static constexpr int kLineDepth = kLineBytes / size_of(kRowType);
  static constexpr int kLines = kTile.k / kLineDepth;

  static constexpr int kPanelBytes =
      kPacked ? kLines * kPanelChannels / packed::kRows * packed::kBytes
              : kPanelChannels * kTile.k * (kScaled ? 1 : size_of(kType));
  static constexpr int kWeightBytes = kConsumers * kPanels * kPanelBytes;
  static constexpr int kRowBytes = kTile.n * kLineBytes;  ///< Of one line of each.

  /// The output leaves in slabs of kPanelChannels by kSlabRows.
  static constexpr int kSlabRows = kSchedule.slab_rows();
  static constexpr int kSlabBytes = kSlabRows * kLineBytes;
  static constexpr int kOwnSlabs = kSchedule.own_slabs;
  static constexpr int kMaxSlabs = kTile.n / kSlabRows * kPanels;
  static constexpr int kSlabsPerStage = kPanels * kPanelBytes / kSlabBytes;
  static constexpr bool kHoldsStages = kMaxSlabs > kOwnSlabs;

  static_assert(kPanels == 2, "a thread holds a gate and its up");
  static_assert(kLines == 1 || kPacked, "other panels are one box of lines");
  static_assert(!kUpright || kOperands == Operands::kFp8);
  static_assert(kTile.n % kGranule == 0 && kTile.n % kSlabRows == 0);
  static_assert(kMaxSlabs <= kOwnSlabs + (kMaxHeldStages * kSlabsPerStage));
  static_assert(!kHoldsStages || kPanelBytes % kSwizzlePeriod == 0);
  static_assert(kStages > kMaxHeldStages, "the next tile's first step needs a stage");
};

}  // namespace evenmoe::detail::sm90
