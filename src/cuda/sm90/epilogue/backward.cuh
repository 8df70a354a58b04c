// The activation's backward, fused into the down projection's. Once a consumer has staged its tile
// in subtiles, they hold rows, and its accumulators' registers are free. Sixteen threads then take
// a row, each eight columns, so every access to global memory is a whole line.
#pragma once

#include <cstddef>

#include "core/jobs/backward.hpp"
#include "cuda/common/derivative.cuh"
#include "cuda/ptx/tma.cuh"
#include "cuda/sm90/epilogue/transpose.cuh"

namespace evenmoe::detail::sm90 {

template <class M>
class BackwardEpilogue {
  static constexpr int kColumns = mma::kCoreMatrixBytes / size_of(M::kType);
  static constexpr int kPieces = kAtomChannels / kColumns;
  static constexpr int kRowThreads = M::kAtoms * kPieces;
  static constexpr int kRowsAtOnce = ptx::kWarpgroupSize / kRowThreads;
  static constexpr int kBatch = M::kTile.n / kRowsAtOnce < 4 ? 2 : 4;
  static_assert(dot_parts(M::kAtoms* kAtomChannels + 1) == 2, "a consumer has one part of a dot");
  using Derivative = gpu::Derivative<M::kType, kColumns>;

 public:
  struct Arguments {
    DownBackwardJob job;

    __device__ void prefetch() const {}
  };
  using Storage = typename Staging<M>::Storage;
  static constexpr bool kBorrowsStages = Staging<M>::kBorrows;
  static constexpr bool kForward = false;

  static Arguments prepare(const DownBackwardJob& job) { return {job}; }

  __device__ BackwardEpilogue(const Staging<M>& staging, const Arguments& arguments)
      : staging_(staging), job_(arguments.job), tile_(staging.tile) {}

  [[nodiscard]] __device__ int stages_needed() const { return staging_.stages_needed(M::kAtoms); }

  __device__ __forceinline__ void store(const Accumulators<M>& accumulators) const {
    const int first_column = staging_.first_atom() * kAtomChannels;
    prefetch(first_column);
    stage(accumulators);
    ptx::sync_warpgroup(1 + staging_.consumer);
    differentiate(first_column);
  }

 private:
  static constexpr int kRows = Staging<M>::kRows;

  __device__ __forceinline__ void stage(const Accumulators<M>& accumulators) const {
    const int rows = tile_.rows;
    staging_.acquire();
#pragma unroll
    for (int chunk = 0; chunk < Staging<M>::kChunks; ++chunk) {
      if (chunk * kRows >= rows) break;
      typename Transposer<M>::Values values;
      Transposer<M>::take_chunk(values, accumulators, {.factors = {1, 1, 1, 1}}, chunk);
#pragma unroll
      for (int atom = 0; atom < M::kAtoms; ++atom) {
        std::byte* const subtile = staging_.subtile((chunk * M::kAtoms) + atom);
        const int lane = staging_.lane();
        Transposer<M>::stage(values[atom], subtile, lane, (2 * staging_.warp) + (lane / 8 % 2));
      }
    }
  }

  /// Brings the pre-activation to L2 while the tile is being staged.
  __device__ __forceinline__ void prefetch(int first_column) const {
    const int lines = M::kAtoms * (job_.activation.gated ? 2 : 1);
#pragma unroll 1
    for (int line = thread(); line < tile_.rows * lines; line += ptx::kWarpgroupSize) {
      const int column = first_column + (line % M::kAtoms * kAtomChannels);
      if (column >= job_.matmul.width) continue;
      const std::int64_t at = Derivative::row_start(job_, tile_.first_row + (line / lines)) +
                              column + (line % lines / M::kAtoms * job_.matmul.width);
      asm volatile("prefetch.global.L2 [%0];" ::"l"(
          static_cast<const std::uint16_t*>(job_.pre_activation) + at));
    }
  }

  __device__ __forceinline__ void differentiate(int first_column) const {
    const int width = job_.matmul.width;
    const int piece = thread() % kRowThreads;
    const int column = first_column + (piece * kColumns);
#pragma unroll 1
    for (int first = 0; first < tile_.rows && first_column < width; first += kBatch * kRowsAtOnce) {
      const auto row_at = [&](int iteration) {
        return first + (iteration * kRowsAtOnce) + (thread() / kRowThreads);
      };
      // Threads past the edges load the last row and columns, so no branch parts the loads.
      Derivative derivatives[kBatch];
#pragma unroll
      for (int iteration = 0; iteration < kBatch; ++iteration) {
        derivatives[iteration].load(job_, tile_.first_row + min(row_at(iteration), tile_.rows - 1),
                                    min(column, width - kColumns));
      }
#pragma unroll
      for (int iteration = 0; iteration < kBatch; ++iteration) {
        const int row = row_at(iteration);
        float dot = 0;
        if (row < tile_.rows && column < width) {
          const std::byte* line = staging_.subtile((row / kRows * M::kAtoms) + (piece / kPieces)) +
                                  (row % kRows * kLineBytes);
          dot =
              derivatives[iteration].finish(job_, tile_.first_row + row, column,
                                            reinterpret_cast<const typename Derivative::Elements*>(
                                                line)[(piece ^ row) % kPieces]);
        }
        dot = ptx::sum_over_lanes<kRowThreads>(dot);
        if (row < tile_.rows && piece == 0) {
          job_.dots[(std::int64_t{tile_.first_row + row} * dot_parts(width)) +
                    dot_parts(first_column)] = dot;
        }
      }
    }
    // The loaders will write over what was just read.
    ptx::fence_shared_for_async();
  }

  static __device__ int thread() { return ptx::thread_index() % ptx::kWarpgroupSize; }

  const Staging<M>& staging_;
  const DownBackwardJob& job_;
  const WorkTile& tile_;
};

}  // namespace evenmoe::detail::sm90
