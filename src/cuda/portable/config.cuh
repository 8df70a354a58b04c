#pragma once

#include <cstdint>
#include <type_traits>

#include "core/jobs.hpp"
#include "cuda/numeric.cuh"
#include "cuda/ptx/grid.cuh"
#include "evenmoe/mma.hpp"

namespace evenmoe::detail::portable {

/// Tiles are (rows, weight channels, depth), for 16-bit elements; fp32 takes half the depth.
inline constexpr mma::TilePair kManyRows{};
inline constexpr mma::TilePair kFewRows{.cta = {32, 128, 64}, .warp = {32, 32, 64}};

/// Everything that a portable matmul is compiled for. The rows are mma's A, the weights its B.
template <DType kElementType, mma::Layout kLayout, mma::TilePair kTiles>
struct Config {
  using Element = gpu::Element<kElementType>;
  static constexpr DType kType = kElementType;
  static constexpr bool kTransposed = innermost(kLayout, mma::Operand::kB) == mma::Innermost::kMOrN;
  static constexpr bool kRowsTransposed =
      innermost(kLayout, mma::Operand::kA) == mma::Innermost::kMOrN;

  static constexpr mma::Tile kTile = kTiles.cta / mma::Tile{1, 1, size_of(kType) / 2};
  static constexpr mma::Tile kWarpTile = kTiles.warp;
  static constexpr mma::Tile kWarps = kTiles.cta / kTiles.warp;
  static constexpr int kThreads = kWarps.m * kWarps.n * ptx::kWarpSize;
  static constexpr int kStages = 4;
  /// Elements in one copy. Lines are padded by one too, which keeps ldmatrix free of conflicts.
  static constexpr int kPiece = mma::kCoreMatrixBytes / size_of(kType);
};

struct Arguments {
  MatmulJob job;
  int channel_tiles;
  bool input_in_pieces;  ///< Contiguous and aligned enough for cp.async.
  bool weights_in_pieces;
};

template <class C>
struct alignas(mma::kCoreMatrixBytes) Stage {
  using Element = typename C::Element;
  std::conditional_t<C::kRowsTransposed, Element[C::kTile.k][C::kTile.m + C::kPiece],
                     Element[C::kTile.m][C::kTile.k + C::kPiece]>
      rows;
  std::conditional_t<C::kTransposed, Element[C::kTile.k][C::kTile.n + C::kPiece],
                     Element[C::kTile.n][C::kTile.k + C::kPiece]>
      weights;
};

template <class C>
struct Shared {
  union {
    Stage<C> stages[C::kStages];
    float sums[C::kTile.m][C::kTile.n + 8];
  };
  std::int64_t row_offsets[C::kTile.m];  ///< Into the input.
};

/// The weight channels behind a tile's columns. With gates first, a tile takes a run of them in
/// its first half and the matching ups in its second.
template <class C>
class Columns {
 public:
  static constexpr int kHalf = C::kTile.n / 2;

  __device__ Columns(const MatmulJob& job, int channel_tile)
      : halves_(job.activation.gated && !job.activation.interleaved),
        first_(channel_tile * (halves_ ? kHalf : C::kTile.n)),
        end_(halves_ ? job.width : job.channels()) {}

  [[nodiscard]] __device__ int channel(int column) const {
    return halves_ && column >= kHalf ? end_ + first_ + column - kHalf : first_ + column;
  }

  /// How many channels of its kind exist from this column on; not positive past the end.
  [[nodiscard]] __device__ int remaining(int column) const {
    return end_ - first_ - (halves_ ? column % kHalf : column);
  }

 private:
  bool halves_;
  int first_;
  int end_;
};

}  // namespace evenmoe::detail::portable
