// Fills a stage, piece by piece: with cp.async where the memory allows, else an element at a time.
// What lies past the rows, the channels or the depth becomes zero.
#pragma once

#include <cstdint>

#include "cuda/portable/config.cuh"
#include "cuda/ptx/async_copy.cuh"
#include "cuda/tile_scheduler.cuh"

namespace evenmoe::detail::portable {

/// Whether cp.async can take a matrix's rows.
template <class C>
bool has_whole_pieces(const Matrix& matrix) {
  return matrix.column_stride == 1 && matrix.row_stride % C::kPiece == 0 &&
         is_aligned(matrix.data, mma::kCoreMatrixBytes);
}

/// `count` elements exist from source[offset] on, `stride` apart.
template <class Element>
struct Run {
  const Element* source;
  std::int64_t offset;
  std::int64_t stride;
  int count;
};

template <class C>
__device__ __forceinline__ void copy_piece(typename C::Element* to,
                                           const Run<typename C::Element>& run, bool whole) {
  using Element = typename C::Element;
  const int count = max(0, min(run.count, C::kPiece));
  if (whole) {
    ptx::copy_async(ptx::shared_address(to), run.source + (count > 0 ? run.offset : 0),
                    count * size_of(C::kType));
    return;
  }
  Element values[C::kPiece];
#pragma unroll
  for (int index = 0; index < C::kPiece; ++index) {
    values[index] = index < count ? run.source[run.offset + (index * run.stride)] : Element{};
  }
#pragma unroll
  for (int index = 0; index < C::kPiece; ++index) to[index] = values[index];
}

/// Calls visit(line, first element) for this thread's pieces of a lines-by-length array.
template <class C, int kLines, int kLength, bool kUnrolled, class Visit>
__device__ __forceinline__ void for_each_piece(Visit visit) {
  constexpr int kPerLine = kLength / C::kPiece;
  constexpr int kLinesAtOnce = C::kThreads / kPerLine;
#pragma unroll(kUnrolled ? kLines : 1)
  for (int line = 0; line < kLines; line += kLinesAtOnce) {
    visit(line + (ptx::thread_index() / kPerLine), ptx::thread_index() % kPerLine * C::kPiece);
  }
}

template <class C>
class Loader {
  using Element = typename C::Element;

 public:
  /// A block barrier must come before load().
  __device__ Loader(const Arguments& arguments, Shared<C>& shared, const gpu::WorkTile& tile)
      : arguments_(arguments),
        shared_(shared),
        columns_(arguments.job, tile.channel_tile),
        weights_(
            static_cast<const Element*>(arguments.job.matrix_of(tile.source, tile.weight_index))),
        rows_(tile.rows) {
    const MatmulJob& job = arguments.job;
    for (int row = ptx::thread_index(); row < C::kTile.m; row += C::kThreads) {
      int source = row < tile.rows ? tile.first_row + row : tile.first_row;
      if (job.slots_per_input > 0) source = job.layout.row_slot[source] / job.slots_per_input;
      shared.row_offsets[row] = source * job.input.row_stride;
    }
  }

  __device__ __forceinline__ void load(Stage<C>& stage, int first_depth) const {
    if (arguments_.input_in_pieces && arguments_.weights_in_pieces) {
      load_stage<true>(stage, first_depth);
    } else {
      load_stage<false>(stage, first_depth);
    }
  }

 private:
  template <bool kAllInPieces>
  __device__ __forceinline__ void load_stage(Stage<C>& stage, int first_depth) const {
    const MatmulJob& job = arguments_.job;
    const ExpertWeights& weights = job.weights;
    const int depth_left = job.depth - first_depth;
    for_each_piece<C, C::kTile.m, C::kTile.k, kAllInPieces>([&](int row, int depth) {
      const std::int64_t stride = kAllInPieces ? 1 : job.input.column_stride;
      copy_piece<C>(&stage.rows[row][depth],
                    {.source = static_cast<const Element*>(job.input.data),
                     .offset = shared_.row_offsets[row] + ((first_depth + depth) * stride),
                     .stride = stride,
                     .count = row < rows_ ? depth_left - depth : 0},
                    kAllInPieces || arguments_.input_in_pieces);
    });
    const auto copy_weights = [&](Element* to, int column, int depth, std::int64_t stride,
                                  int count) {
      copy_piece<C>(to,
                    {.source = weights_,
                     .offset = (columns_.channel(column) * weights.channel_stride) +
                               ((first_depth + depth) * weights.depth_stride),
                     .stride = stride,
                     .count = count},
                    kAllInPieces || arguments_.weights_in_pieces);
    };
    if constexpr (C::kTransposed) {
      for_each_piece<C, C::kTile.k, C::kTile.n, kAllInPieces>([&](int depth, int column) {
        copy_weights(&stage.weights[depth][column], column, depth, weights.channel_stride,
                     depth < depth_left ? columns_.remaining(column) : 0);
      });
    } else {
      for_each_piece<C, C::kTile.n, C::kTile.k, kAllInPieces>([&](int column, int depth) {
        copy_weights(&stage.weights[column][depth], column, depth, weights.depth_stride,
                     columns_.remaining(column) > 0 ? depth_left - depth : 0);
      });
    }
  }

  const Arguments& arguments_;
  Shared<C>& shared_;
  Columns<C> columns_;
  const Element* weights_;
  int rows_;
};

}  // namespace evenmoe::detail::portable
