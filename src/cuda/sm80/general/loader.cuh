// Fills a stage, chunk by chunk: with cp.async where the memory allows, else an element at a time.
// What lies past the rows, the channels or the depth becomes zero.
#pragma once

#include <cstdint>

#include "cuda/common/tile_scheduler.cuh"
#include "cuda/ptx/async_copy.cuh"
#include "cuda/sm80/general/config.cuh"

namespace evenmoe::detail::portable {

/// `count` elements exist from source[offset] on, `stride` apart.
template <class Element>
struct ChunkSource {
  const Element* source;
  std::int64_t offset;
  std::int64_t stride;
  int count;
};

template <class Element>
__device__ __forceinline__ void copy_chunk(Element* to, const ChunkSource<Element>& from,
                                           bool vectorized) {
  constexpr int kSize = sizeof(Element);
  constexpr int kChunk = kChunkBytes / kSize;
  const int count = max(0, min(from.count, kChunk));
  if (vectorized) {
    ptx::copy_async(ptx::shared_address(to), from.source + (count > 0 ? from.offset : 0),
                    count * kSize);
    return;
  }
  Element values[kChunk];
#pragma unroll
  for (int index = 0; index < kChunk; ++index) {
    values[index] = index < count ? from.source[from.offset + (index * from.stride)] : Element{};
  }
#pragma unroll
  for (int index = 0; index < kChunk; ++index) to[index] = values[index];
}

/// The input row behind a row of a tile; past the tile's last, that of its first.
__device__ __forceinline__ int input_row(const MatmulJob& job, const gpu::WorkTile& tile, int row) {
  const int sorted = row < tile.rows ? tile.first_row + row : tile.first_row;
  return job.slots_per_input > 0 ? job.layout.row_slot[sorted] / job.slots_per_input : sorted;
}

/// Calls visit(line, first element) for this thread's chunks of a lines-by-length array.
template <class C, int kLines, int kLength, bool kUnrolled, class Visit>
__device__ __forceinline__ void for_each_chunk(Visit visit) {
  constexpr int kPerLine = kLength / C::kChunk;
  constexpr int kLinesAtOnce = C::kThreads / kPerLine;
#pragma unroll(kUnrolled ? kLines : 1)
  for (int line = 0; line < kLines; line += kLinesAtOnce) {
    visit(line + (ptx::thread_index() / kPerLine), ptx::thread_index() % kPerLine * C::kChunk);
  }
}

/// For plain jobs.
template <class C>
class Loader {
  using Element = typename C::Element;

 public:
  /// A block barrier must come before load().
  __device__ Loader(const Arguments& arguments, Shared<C>& shared, const gpu::WorkTile& tile)
      : arguments_(arguments),
        shared_(shared),
        columns_(Span::of_channels(arguments.job, tile.channel_tile)),
        weights_(
            static_cast<const Element*>(arguments.job.matrix_of(tile.source, tile.weight_index))),
        rows_(tile.rows) {
    const MatmulJob& job = arguments.job;
    for (int row = ptx::thread_index(); row < C::kTile.m; row += C::kThreads) {
      shared.row_offsets[row] = input_row(job, tile, row) * job.input.row_stride;
    }
  }

  __device__ __forceinline__ void load(Stage<C>& stage, int first_depth) const {
    if (arguments_.launch.input.vectorized && arguments_.launch.weights.vectorized) {
      load_stage<true>(stage, first_depth);
    } else {
      load_stage<false>(stage, first_depth);
    }
  }

 private:
  template <bool kVectorized>
  __device__ __forceinline__ void load_stage(Stage<C>& stage, int first_depth) const {
    const MatmulJob& job = arguments_.job;
    const ExpertWeights& weights = job.weights;
    const int depth_left = job.depth - first_depth;
    for_each_chunk<C, C::kTile.m, C::kTile.k, kVectorized>([&](int row, int depth) {
      const std::int64_t stride = kVectorized ? 1 : job.input.column_stride;
      copy_chunk(&stage.rows[row][depth],
                 {.source = static_cast<const Element*>(job.input.data),
                  .offset = shared_.row_offsets[row] + ((first_depth + depth) * stride),
                  .stride = stride,
                  .count = row < rows_ ? depth_left - depth : 0},
                 kVectorized || arguments_.launch.input.vectorized);
    });
    const auto copy_weights = [&](Element* to, int column, int depth, std::int64_t stride,
                                  int count) {
      copy_chunk(to,
                 {.source = weights_,
                  .offset = (columns_.index(column) * weights.channel_stride) +
                            ((first_depth + depth) * weights.depth_stride),
                  .stride = stride,
                  .count = count},
                 kVectorized || arguments_.launch.weights.vectorized);
    };
    if constexpr (C::kTransposed) {
      for_each_chunk<C, C::kTile.k, C::kTile.n, kVectorized>([&](int depth, int column) {
        copy_weights(&stage.weights[depth][column], column, depth, weights.channel_stride,
                     depth < depth_left ? columns_.remaining(column) : 0);
      });
    } else {
      for_each_chunk<C, C::kTile.n, C::kTile.k, kVectorized>([&](int column, int depth) {
        copy_weights(&stage.weights[column][depth], column, depth, weights.depth_stride,
                     columns_.remaining(column) > 0 ? depth_left - depth : 0);
      });
    }
  }

  const Arguments& arguments_;
  Shared<C>& shared_;
  Span columns_;
  const Element* weights_;
  int rows_;
};

}  // namespace evenmoe::detail::portable
