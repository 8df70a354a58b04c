// The scales of 8-bit weights. They lie apart from the elements, at any stride, so they travel a
// word at a time into a table at the end of the stage. It has an entry
//
//   for each atom                          where the tile promotes,
//   for each stored row and 32 columns     in small blocks, and
//   for each depth                         in a backward pass through channel scales.
//
// In a forward pass, channel scales are left to the epilogue. Past the depth a scale is 0.
#pragma once

#include <cstddef>
#include <cstdint>

#include "cuda/common/tile_scheduler.cuh"
#include "cuda/operands/channel_factor.cuh"
#include "cuda/sm80/shape.cuh"

namespace evenmoe::detail::sm80 {

template <class S>
class ScaleTable {
  static constexpr bool kSmallBlocks = S::kOperands == Operands::kScaledFp8;
  /// Of a stored row in the step.
  static constexpr int kBlocks =
      !kSmallBlocks ? 1 : (S::kTransposed ? S::kChannels : S::kDepth) / kMxBlock;
  static constexpr int kRows = S::kPromotes     ? S::kChannels / kAtomChannels
                               : S::kTransposed ? S::kDepth
                                                : S::kChannels;
  static constexpr int kEntries = S::kConfig.scale_bytes() > 0 ? kRows * kBlocks : 0;
  /// An MX scale is one byte of its word, so a second word says which.
  static constexpr int kEntryBytes = kSmallBlocks ? 8 : 4;

 public:
  __device__ ScaleTable(const MatmulJob& job, const gpu::WorkTile& tile)
      : job_(job),
        sides_(job, tile.channel_tile),
        scales_(job.stored_weights(tile.source, tile.weight_index).scale_at(0, 0)) {}

  __device__ __forceinline__ void copy(std::byte* stage, int step) const {
#pragma unroll
    for (int first = 0; first < kEntries; first += S::kThreads) {
      const int entry = first + ptx::thread_index();
      const int row = entry % kRows;
      const int block = entry / kRows * kMxBlock;
      const int channel = S::kPromotes ? row * kAtomChannels : S::kTransposed ? block : row;
      const int depth = (step * S::kDepth) + (S::kPromotes ? 0 : S::kTransposed ? row : block);
      if (entry < kEntries && step * S::kDepth < job_.depth && sides_.exists(channel))
        copy_entry(stage + S::kScales + (entry * kEntryBytes), sides_.index(channel), depth);
    }
  }

  /// `row` and `block` count within the step.
  static __device__ __forceinline__ float at(const MatmulJob& job, const std::byte* stage, int row,
                                             int block = 0) {
    const std::byte* entry = stage + S::kScales + (((block * kRows) + row) * kEntryBytes);
    if constexpr (!kSmallBlocks) return *reinterpret_cast<const float*>(entry);
    const uint2 both = *reinterpret_cast<const uint2*>(entry);
    return job.weights.encoding.traits.mx ? decode_mx_scale((both.x >> both.y) & 0xFFU)
                                          : from_bits(both.x);
  }

 private:
  __device__ __forceinline__ void copy_entry(std::byte* entry, int channel, int depth) const {
    const Encoding& encoding = job_.weights.encoding;
    const bool mx = kSmallBlocks && encoding.traits.mx;
    // check_tuned() keeps these within 32 bits.
    const auto blocks = [](int index, int shift, std::int64_t stride) {
      return static_cast<unsigned>(index >> shift) * static_cast<unsigned>(stride);
    };
    const unsigned index = blocks(S::kTransposed ? depth : channel, encoding.traits.row_shift,
                                  encoding.scales.row_stride) +
                           blocks(S::kTransposed ? channel : depth, encoding.traits.column_shift,
                                  encoding.scales.column_stride);
    const std::uint8_t* from = scales_ + (mx ? index : 4 * index);
    if (S::kOperands == Operands::kFp8 && has_channel_scales(job_))
      from = reinterpret_cast<const std::uint8_t*>(&kUnitScale);
    const int byte =
        kSmallBlocks ? static_cast<int>(reinterpret_cast<std::uintptr_t>(from) % 4) : 0;
    const int bytes = mx ? byte + 1 : 4;
    ptx::copy_word_async(ptx::shared_address(entry), from - byte, depth < job_.depth ? bytes : 0);
    if (kSmallBlocks) reinterpret_cast<int*>(entry)[1] = 8 * byte;
  }

  const MatmulJob& job_;
  Sides<S> sides_;
  const std::uint8_t* scales_;
};

}  // namespace evenmoe::detail::sm80
