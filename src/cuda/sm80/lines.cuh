// Operands in shared memory. They lie in lines, whose chunks are swizzled so that the eight lines
// of an ldmatrix fall into different banks. A line is a step of one row or channel; or, transposed,
// 128 bytes of channels at one depth, and then the step's lines for those channels form a panel.
#pragma once

#include <cstddef>
#include <cstdint>

#include "cuda/ptx/async_copy.cuh"
#include "cuda/ptx/fragments.cuh"
#include "cuda/ptx/grid.cuh"
#include "cuda/sm80/tiles.hpp"

namespace evenmoe::detail::sm80 {

inline constexpr int kSliceDepth = 16;  ///< Of 16-bit operands.
inline constexpr int kPanelLines = kSlices * kSliceDepth;
inline constexpr int kPanelBytes = kPanelLines * kLineBytes;

/// Hides where a value comes from, so that a loop keeps it in a register, and does not work it out
/// again in every step.
template <class Value>
__device__ __forceinline__ Value kept(Value value) {
  if constexpr (sizeof(Value) == 8) {
    asm volatile("" : "+l"(value));
  } else {
    asm volatile("" : "+r"(value));
  }
  return value;
}

template <int kBytes = kLineBytes>
__device__ __forceinline__ int chunk_place(int line, int chunk) {
  constexpr unsigned kChunks = kBytes / kChunkBytes;
  const unsigned phase = static_cast<unsigned>(line) / (kLineBytes / kBytes) % kChunks;
  return (line * kBytes) + static_cast<int>((chunk ^ phase) * kChunkBytes);
}

/// A thread's share of kLines lines: the same chunk of every kPitch-th.
template <int kLines, int kThreads, int kBytes = kLineBytes>
struct LineShare {
  static constexpr int kChunks = kBytes / kChunkBytes;
  static constexpr int kPitch = kThreads / kChunks;
  static constexpr int kCount = kLines / kPitch;
  static_assert(kLines % kPitch == 0 && kPitch % 8 == 0);

  static __device__ int line(int index) {
    return static_cast<int>(threadIdx.x / kChunks) + (index * kPitch);
  }
  static __device__ int chunk() { return static_cast<int>(threadIdx.x % kChunks); }
  static __device__ int byte() { return chunk() * kChunkBytes; }

  __device__ __forceinline__ void copy(bool copies, std::uint32_t lines, int index,
                                       const std::byte* source, bool reads) const {
    ptx::copy_async_if(copies, lines + place + (index * kPitch * kBytes), source, reads);
  }

  int place = kept(chunk_place<kBytes>(line(0), chunk()));
};

/// Both factors have 32 bits, so that this is one instruction.
__device__ __forceinline__ const std::byte* line_at(const std::byte* first, int line, int stride) {
  return first + (std::int64_t{line} * stride);
}

/// A slice of 16 channels, as mma.sync's A, or of 16 rows, as two of its B; or of only 8 rows.
template <mma::Operand kOperand, bool kTransposed, bool kHalf = false>
__device__ __forceinline__ void load_fragments(std::uint32_t (&to)[4], std::uint32_t lines,
                                               int first, int slice) {
  const int lane = static_cast<int>(threadIdx.x % ptx::kWarpSize);
  const int across = kOperand == mma::Operand::kA ? lane / 8 % 2 : lane / 16;
  const int along = kOperand == mma::Operand::kA ? lane / 16 : lane / 8 % 2;
  int place = 0;
  if constexpr (kTransposed) {
    constexpr unsigned kPanelWidth = kLineBytes / 2;
    place =
        static_cast<int>(first / kPanelWidth * kPanelBytes) + (slice * kSliceDepth * kLineBytes) +
        chunk_place((8 * along) + (lane % 8), static_cast<int>(first % kPanelWidth / 8) + across);
  } else {
    place = (first * kLineBytes) + chunk_place((8 * across) + (lane % 8), (2 * slice) + along);
  }
  if constexpr (kHalf && !kTransposed) {
    ptx::load_two_matrices(to, lines + place);
  } else {
    ptx::load_matrices<kTransposed>(to, lines + place);
  }
}

}  // namespace evenmoe::detail::sm80
