#pragma once

#include <cstdint>
#include <type_traits>

#include "core/jobs/forward.hpp"
#include "cuda/common/numeric.cuh"
#include "cuda/ptx/grid.cuh"
#include "cuda/sm80/general/tiles.hpp"
#include "evenmoe/mma.hpp"

namespace evenmoe::detail::portable {

/// A plain job's kernel is compiled for its whole launch. The rows are mma's A, the weights its B.
template <DType kElementType, mma::Layout kLayout, mma::TilePair kTiles>
struct Config {
  using Element = gpu::Element<kElementType>;
  static constexpr DType kType = kElementType;
  static constexpr bool kGeneral = false;
  static constexpr bool kTransposed = innermost(kLayout, mma::Operand::kB) == mma::Innermost::kMOrN;
  static constexpr bool kRowsTransposed =
      innermost(kLayout, mma::Operand::kA) == mma::Innermost::kMOrN;

  static constexpr mma::Tile kTile = kTiles.cta / mma::Tile{1, 1, size_of(kType) / 2};
  static constexpr mma::Tile kWarpTile = kTiles.warp;
  static constexpr mma::Tile kWarps = kTiles.cta / kTiles.warp;
  static constexpr int kThreads = kWarps.m * kWarps.n * ptx::kWarpSize;
  static constexpr int kStages = kMaxStages;
  static constexpr int kChunk = kChunkBytes / size_of(kType);
};

/// The general kernel is compiled for a tile's rows alone, and reads the rest from its Launch.
/// Eight warps leave each the registers for two sets of accumulators.
template <DType kElementType, int kRows>
struct GeneralConfig {
  using Element = gpu::Element<kElementType>;
  static constexpr DType kType = kElementType;
  static constexpr bool kGeneral = true;

  static constexpr mma::Tile kTile{kRows, kTileChannels, kMxBlock};  ///< At its least depth.
  static constexpr mma::Tile kWarps = kRows > 32 ? mma::Tile{2, 4, 1} : mma::Tile{1, 8, 1};
  static constexpr mma::Tile kWarpTile = kTile / kWarps;
  static constexpr int kThreads = kWarps.m * kWarps.n * ptx::kWarpSize;
  static constexpr int kChunk = kChunkBytes / size_of(kType);
};

struct Arguments {
  MatmulJob job;
  Launch launch;
};

/// One step's operands, as WarpMma takes them.
template <class C>
struct alignas(kChunkBytes) Stage {
  using Element = typename C::Element;
  static constexpr bool kRowsTransposed = C::kRowsTransposed;
  static constexpr bool kTransposed = C::kTransposed;

  std::conditional_t<C::kRowsTransposed, Element[C::kTile.k][C::kTile.m + C::kChunk],
                     Element[C::kTile.m][C::kTile.k + C::kChunk]>
      rows;
  std::conditional_t<C::kTransposed, Element[C::kTile.k][C::kTile.n + C::kChunk],
                     Element[C::kTile.n][C::kTile.k + C::kChunk]>
      weights;

  [[nodiscard]] __device__ constexpr int depth() const { return C::kTile.k; }
  [[nodiscard]] __device__ const Element& input(int row, int at) const {
    return kRowsTransposed ? rows[at][row] : rows[row][at];
  }
  [[nodiscard]] __device__ const Element& weight(int column, int at) const {
    return kTransposed ? weights[at][column] : weights[column][at];
  }
};

/// The same lines, where their place and depth are known only at run time.
template <class C, bool kWeightsTransposed>
struct StageView {
  using Element = typename C::Element;
  static constexpr bool kRowsTransposed = false;
  static constexpr bool kTransposed = kWeightsTransposed;

  const Element* rows;
  const Element* weights;
  int step_depth;

  [[nodiscard]] __device__ int depth() const { return step_depth; }
  [[nodiscard]] __device__ const Element& input(int row, int at) const {
    return rows[(row * (step_depth + C::kChunk)) + at];
  }
  [[nodiscard]] __device__ const Element& weight(int column, int at) const {
    return weights[kTransposed ? (at * (C::kTile.n + C::kChunk)) + column
                               : (column * (step_depth + C::kChunk)) + at];
  }
};

template <class C>
struct Shared {
  union {
    Stage<C> stages[C::kStages];
    float accumulators[C::kTile.m][C::kTile.n + kAccumulatorPadding];
  };
  std::int64_t row_offsets[C::kTile.m];  ///< Into the input.
};

/// The rows, depths or channels behind one side of a tile.
class Span {
 public:
  static constexpr int kHalf = kTileChannels / 2;

  __device__ Span(int first, int end) : first_(first), end_(end) {}

  /// With gates first, a tile takes a range of them in its first half and the matching ups in its
  /// second.
  static __device__ Span of_channels(const MatmulJob& job, int channel_tile) {
    const bool halves = job.in_halves();
    Span span(channel_tile * (halves ? kHalf : kTileChannels), halves ? job.width : job.channels());
    span.halves_ = halves;
    return span;
  }

  [[nodiscard]] __device__ int index(int place) const {
    return halves_ && place >= kHalf ? end_ + first_ + place - kHalf : first_ + place;
  }

  /// How many of its kind exist from this place on; not positive past the end.
  [[nodiscard]] __device__ int remaining(int place) const {
    return end_ - first_ - (halves_ ? place % kHalf : place);
  }

 private:
  int first_;
  int end_;
  bool halves_ = false;
};

}  // namespace evenmoe::detail::portable
