// The activation's backward, fused into the down projection's. Once a consumer has staged its tile
// in slabs, they hold rows, and its sums' registers are free. Sixteen threads then take a row, each
// eight columns, so every access to global memory is a whole line.
#pragma once

#include <cstddef>

#include "cuda/common/derivative.cuh"
#include "cuda/ptx/tma.cuh"
#include "cuda/sm90/pipeline.cuh"

namespace evenmoe::detail::sm90 {

template <class C>
class BackwardEpilogue {
  static constexpr int kColumns = mma::kCoreMatrixBytes / size_of(C::kType);
  static constexpr int kPieces = kPanelChannels / kColumns;
  static constexpr int kRowThreads = C::kPanels * kPieces;
  static constexpr int kRowsAtOnce = ptx::kWarpgroupSize / kRowThreads;
  static constexpr int kBatch = C::kTile.n / kRowsAtOnce < 4 ? 2 : 4;
  static_assert(dot_parts(C::kPanels* kPanelChannels + 1) == 2, "a consumer has one part of a dot");
  using Derivative = gpu::Derivative<C::kType, kColumns>;

 public:
  __device__ BackwardEpilogue(const DownBackwardJob& job, const WorkTile& tile, int first_column)
      : job_(job), tile_(tile), first_column_(first_column) {}

  /// Brings the pre-activation to L2 while the tile is being staged.
  __device__ __forceinline__ void prefetch() const {
    const int lines = C::kPanels * (job_.activation.gated ? 2 : 1);
#pragma unroll 1
    for (int line = thread(); line < tile_.rows * lines; line += ptx::kWarpgroupSize) {
      const int column = first_column_ + (line % C::kPanels * kPanelChannels);
      if (column >= job_.matmul.width) continue;
      const std::int64_t at = Derivative::row_start(job_, tile_.first_row + (line / lines)) +
                              column + (line % lines / C::kPanels * job_.matmul.width);
      asm volatile("prefetch.global.L2 [%0];" ::"l"(
          static_cast<const std::uint16_t*>(job_.pre_activation) + at));
    }
  }

  template <class SlabAt>
  __device__ __forceinline__ void run(SlabAt slab_at) const {
    const int width = job_.matmul.width;
    const int piece = thread() % kRowThreads;
    const int column = first_column_ + (piece * kColumns);
#pragma unroll 1
    for (int first = 0; first < tile_.rows && first_column_ < width;
         first += kBatch * kRowsAtOnce) {
      const auto row_at = [&](int turn) {
        return first + (turn * kRowsAtOnce) + (thread() / kRowThreads);
      };
      // Threads past the edges load the last row and columns, so no branch parts the loads.
      Derivative derivatives[kBatch];
#pragma unroll
      for (int turn = 0; turn < kBatch; ++turn) {
        derivatives[turn].load(job_, tile_.first_row + min(row_at(turn), tile_.rows - 1),
                               min(column, width - kColumns));
      }
#pragma unroll
      for (int turn = 0; turn < kBatch; ++turn) {
        const int row = row_at(turn);
        float dot = 0;
        if (row < tile_.rows && column < width) {
          const std::byte* line = slab_at((row / C::kSlabRows * C::kPanels) + (piece / kPieces)) +
                                  (row % C::kSlabRows * kLineBytes);
          dot = derivatives[turn].finish(job_, tile_.first_row + row, column,
                                         reinterpret_cast<const typename Derivative::Elements*>(
                                             line)[(piece ^ row) % kPieces]);
        }
        dot = ptx::sum_over_lanes<kRowThreads>(dot);
        if (row < tile_.rows && piece == 0) {
          job_.dots[(std::int64_t{tile_.first_row + row} * dot_parts(width)) +
                    dot_parts(first_column_)] = dot;
        }
      }
    }
    // The loaders will write over what was just read.
    ptx::fence_shared_for_async();
  }

 private:
  static __device__ int thread() { return ptx::thread_index() % ptx::kWarpgroupSize; }

  const DownBackwardJob& job_;
  const WorkTile& tile_;
  int first_column_;
};

}  // namespace evenmoe::detail::sm90
