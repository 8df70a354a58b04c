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
/// Of a step's copies: the weights take two, and the rows the last.
inline constexpr int kCopyParts = 3;

/// Hides where a value comes from, so that a loop keeps it in a register, and does not work it out
/// again in every step.
template <class Value>
__device__ __forceinline__ Value kept(Value value) {
  if constexpr (sizeof(Value) == 8) {
    asm volatile("" : "+l"(value));
  } else {
    asm("" : "+r"(value));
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

/// A warp's way to a slice of 16 channels, as mma.sync's A, or of 16 rows, as two of its B. Lines
/// start on multiples of their size, so the swizzle can be applied to the whole address.
template <mma::Operand kOperand, bool kTransposed>
class FragmentLoader {
 public:
  /// `first` is the warp's first channel or row.
  __device__ explicit FragmentLoader(int first) {
    const int lane = static_cast<int>(threadIdx.x % ptx::kWarpSize);
    const int across = kOperand == mma::Operand::kA ? lane / 8 % 2 : lane / 16;
    const int along = kOperand == mma::Operand::kA ? lane / 16 : lane / 8 % 2;
    const int line = (8 * (kTransposed ? along : across)) + (lane % 8);
    place_ = kept(line_offset(first, 0) +
                  chunk_place(line, chunk_of(first, 0) + (kTransposed ? across : along)));
  }

  /// So many channels or rows further, which shares no bit with `first`. With kHalf, only 8 rows.
  template <bool kHalf = false>
  __device__ __forceinline__ void load(std::uint32_t (&to)[4], std::uint32_t lines, int further,
                                       int slice) const {
    const std::uint32_t address =
        ((lines + place_) ^ (chunk_of(further, slice) * kChunkBytes)) + line_offset(further, slice);
    if constexpr (kHalf && !kTransposed) {
      ptx::load_two_matrices(to, address);
    } else {
      ptx::load_matrices<kTransposed>(to, address);
    }
  }

 private:
  static constexpr unsigned kPanelWidth = kLineBytes / 2;

  static __device__ int line_offset(int first, int slice) {
    if (!kTransposed) return first * kLineBytes;
    return static_cast<int>(first / kPanelWidth * kPanelBytes) + (slice * kSliceDepth * kLineBytes);
  }
  static __device__ int chunk_of(int first, int slice) {
    return kTransposed ? static_cast<int>(first % kPanelWidth / 8) : 2 * slice;
  }

  int place_;
};

}  // namespace evenmoe::detail::sm80
