// What the products of an adapter share. One operand is as wide as a layer and the other as wide as
// a rank, so all that counts is how fast the first is read: small blocks, several to an SM, each
// with a ring of stages that cp.async fills.
#pragma once

#include <cstddef>
#include <cstdint>

#include "cuda/common/runtime.hpp"
#include "cuda/ptx/async_copy.cuh"
#include "cuda/ptx/fragments.cuh"
#include "cuda/ptx/grid.cuh"

namespace evenmoe::detail::thin {

inline constexpr int kWarps = 4;
inline constexpr int kThreads = kWarps * ptx::kWarpSize;
inline constexpr int kStages = 4;
inline constexpr int kChunk = 8;  ///< The elements of one cp.async, or of one row of an ldmatrix.
/// A kernel is compiled for each. Above the second, the ordinary ones are as good.
inline constexpr int kLowRank = 16;
inline constexpr int kHighRank = 64;

/// Lines of 16-bit elements in shared memory. Their chunks are swizzled so that the eight lines of
/// an ldmatrix fall into different banks.
template <int kHeight, int kWidth>
struct Box {
  static constexpr int kChunks = kWidth / kChunk;
  static constexpr int kBytes = 2 * kHeight * kWidth;

  static __device__ std::uint32_t place(unsigned line, unsigned chunk) {
    const unsigned phase = kChunks < 8 ? line * kChunks / 8 % kChunks : line % 8;
    return 2 * kChunk * ((line * kChunks) + (chunk ^ phase));
  }

  /// By the block, from a matrix with so many lines and columns left. Past those it writes zeros.
  static __device__ __forceinline__ void copy(std::uint32_t to, const std::uint16_t* from,
                                              std::int64_t stride, int lines, int columns) {
    const int column = static_cast<int>(threadIdx.x % kChunks) * kChunk;
#pragma unroll
    for (int first = 0; first < kHeight; first += kThreads / kChunks) {
      const int line = first + static_cast<int>(threadIdx.x / kChunks);
      ptx::copy_async_if(line < kHeight, to + place(line, column / kChunk),
                         from + (line * stride) + column, line < lines && column < columns);
    }
  }

  /// The four 8 x 8 matrices from a line and a chunk on. The second lies `down` from the first, or
  /// else beside it.
  template <bool kTransposed>
  static __device__ __forceinline__ void load(std::uint32_t (&to)[4], std::uint32_t box, int line,
                                              int chunk, bool down) {
    const unsigned lane = threadIdx.x % ptx::kWarpSize;
    const unsigned lower = down ? lane / 8 % 2 : lane / 16;
    const unsigned right = down ? lane / 16 : lane / 8 % 2;
    ptx::load_matrices<kTransposed>(to,
                                    box + place(line + (8 * lower) + (lane % 8), chunk + right));
  }
};

/// Calls copy(stage, step) for each step in turn, and multiply(stage) once that has landed.
/// One barrier a step says so, and that the stage before has been read.
template <int kStageBytes, class Copy, class Multiply>
__device__ __forceinline__ void run_steps(int steps, Copy copy, Multiply multiply) {
  extern __shared__ __align__(128) std::byte memory[];
  const auto stage = [](unsigned step) {
    return ptx::shared_address(memory) + (step % kStages * kStageBytes);
  };
#pragma unroll 1
  for (int step = 1 - kStages; step < steps; ++step) {
    if (step >= 0) {
      ptx::wait_for_copies<kStages - 2>();
      __syncthreads();
    }
    const int ahead = step + kStages - 1;
    if (ahead < steps) copy(stage(ahead), ahead);
    ptx::commit_copies();
    if (step >= 0) multiply(stage(step));
  }
}

/// Calls visit<type, rank>() for a 16-bit type and a rank of at most kHighRank.
template <class Visit>
void with_rank(DType dtype, int rank, Visit visit) {
  const auto with_type = [&]<int kRank>() {
    if (dtype == DType::kBFloat16) return visit.template operator()<DType::kBFloat16, kRank>();
    visit.template operator()<DType::kFloat16, kRank>();
  };
  if (rank <= kLowRank) return with_type.template operator()<kLowRank>();
  with_type.template operator()<kHighRank>();
}

}  // namespace evenmoe::detail::thin
