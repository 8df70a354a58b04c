// Which of a tile's channels and rows a warp takes.
//
// A tile has two sides, each a range of channels: gates and the matching ups, or else simply its
// two halves. A warp takes the same atoms of both, so the epilogue needs no other warp's sums. The
// granules of rows are dealt out in turn, so two warps that share a scheduler share a short tile.
#pragma once

#include <cstddef>

#include "cuda/sm80/lines.cuh"

namespace evenmoe::detail::sm80 {

template <DType kElementType, Operands kKind, bool kWeightsTransposed, Height kHeight>
struct Shape {
  static constexpr DType kType = kElementType;
  static constexpr TileConfig kConfig{kKind, kWeightsTransposed, kHeight};
  static constexpr Operands kOperands = kConfig.operands;
  static constexpr bool kTransposed = kConfig.transposed;
  static constexpr bool kPromotes = kConfig.promotes();
  static constexpr bool kSplits = kConfig.splits();
  /// Of the products. float16 has too little range to split.
  static constexpr DType kProductType = kSplits ? DType::kBFloat16 : kType;
  static constexpr int kAtoms = kConfig.atoms();
  static constexpr int kGranules = kConfig.granules();
  static constexpr int kRowWarps = kConfig.row_warps();
  static constexpr int kChannels = kConfig.channels();
  static constexpr int kSide = kChannels / 2;
  static constexpr int kRows = kConfig.rows();
  static constexpr int kDepth = kConfig.depth();
  static constexpr int kThreads = kConfig.threads();
  // Offsets into a stage.
  static constexpr int kWeights = kConfig.row_bytes();
  static constexpr int kScales = kWeights + kConfig.weight_bytes();
  static constexpr int kStageBytes = kConfig.stage_bytes();

  static __device__ constexpr bool has_loop(int fragments) { return kConfig.has_loop(fragments); }

  /// By atom, by 8 rows, and then as mma.sync has them.
  using Sums = float[kAtoms][2 * kGranules][4];

  static __device__ int warp() { return static_cast<int>(threadIdx.x / ptx::kWarpSize); }
  static __device__ int channel_warp() {
    return static_cast<int>(threadIdx.x / ptx::kWarpSize % kChannelWarps);
  }
  static __device__ int row_warp() {
    return kRowWarps == 1 ? 0 : static_cast<int>(threadIdx.x / ptx::kWarpSize / kChannelWarps);
  }

  // Within the tile.
  static __device__ int first_channel(int atom) {
    return (channel_warp() * kAtoms / 2 * kAtomChannels) + atom_offset(atom);
  }
  static __device__ int first_row(int granule) {
    return (row_warp() * kGranule) + granule_offset(granule);
  }
  // From the warp's first.
  static __device__ int atom_offset(int atom) {
    return (atom / (kAtoms / 2) * kSide) + (atom % (kAtoms / 2) * kAtomChannels);
  }
  static __device__ int granule_offset(int granule) { return granule * kRowWarps * kGranule; }

  /// This warp's, of a tile with so many rows. The shuffle shows the compiler that all lanes take
  /// the same loop, which can then keep the stages' addresses in uniform registers.
  static __device__ int fragments_of(int rows) {
    // Of each round of the deal, this warp has up to a granule.
    constexpr int kRound = kRowWarps * kGranule;
    const int last = min(max((rows % kRound) - first_row(0), 0), kGranule);
    const int fragments = kRowWarps == 1 ? ceil_div(rows, kFragmentRows)
                                         : (2 * (rows / kRound)) + ceil_div(last, kFragmentRows);
    return __shfl_sync(ptx::kAllLanes, fragments, 0);
  }
};

/// A lane's row and pair of columns in a fragment of an 8 x 8 matrix.
__device__ __forceinline__ int fragment_row() { return static_cast<int>(threadIdx.x % 32 / 4); }
__device__ __forceinline__ int fragment_pair() { return static_cast<int>(threadIdx.x % 4); }

/// Calls visit<count>() for the least count from 1 to kMost that is at least this one.
template <int kMost, class Visit>
__device__ __forceinline__ void with_count(int count, Visit visit) {
  if constexpr (kMost > 1) {
    if (count < kMost) return with_count<kMost - 1>(count, visit);
  }
  visit.template operator()<kMost>();
}

/// The same for the counts of fragments that have a loop.
template <class S, int kMost = 2 * S::kGranules, class Visit>
__device__ __forceinline__ void with_fragments(int count, Visit visit) {
  constexpr int kFewer = S::has_loop(kMost - 1) ? kMost - 1 : kMost - 2;
  if constexpr (kFewer > 0) {
    if (count <= kFewer) return with_fragments<S, kFewer>(count, visit);
  }
  visit.template operator()<kMost>();
}

/// Where a tile's sides lie among the matrix's channels.
template <class S>
struct Sides {
  int first;
  int gap;      ///< From the first side to the second.
  int left[2];  ///< The channels that exist from each side's start on.

  __device__ Sides(const MatmulJob& job, int channel_tile) {
    const bool halves = job.in_halves();
    first = channel_tile * (halves ? S::kSide : S::kChannels);
    gap = halves ? job.width : S::kSide;
    left[0] = (halves ? job.width : job.channels()) - first;
    left[1] = left[0] - (halves ? 0 : S::kSide);
  }

  /// Of one of the tile's channels.
  [[nodiscard]] __device__ int index(int channel) const {
    return first + (channel < S::kSide ? channel : channel - S::kSide + gap);
  }
  [[nodiscard]] __device__ bool exists(int channel) const {
    return channel < S::kSide ? channel < left[0] : channel - S::kSide < left[1];
  }
};

}  // namespace evenmoe::detail::sm80
