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
  static constexpr int kCount = ceil_div(kEntries, S::kThreads);
  /// An MX scale is one byte of its word, so a second word says which.
  static constexpr int kEntryBytes = kSmallBlocks ? 8 : 4;

 public:
  __device__ ScaleTable(const MatmulJob& job, const gpu::WorkTile& tile) : job_(job) {
    const Sides<S> sides(job, tile.channel_tile);
    const auto* scales = job.stored_weights(tile.source, tile.weight_index).scale_at(0, 0);
#pragma unroll
    for (int index = 0; index < kCount; ++index) {
      const int channel = channel_of(index);
      lines_[index] = scales + offset(sides.index(channel), /*down=*/!S::kTransposed);
      if (S::kOperands == Operands::kFp8 && has_channel_scales(job))
        lines_[index] = reinterpret_cast<const std::uint8_t*>(&kUnitScale);
      if (entry_of(index) >= kEntries || !sides.exists(channel)) lines_[index] = nullptr;
      lines_[index] = kept(lines_[index]);
    }
  }

  /// `left` is the depth from this step on.
  __device__ __forceinline__ void copy(std::uint32_t stage, int left) const {
#pragma unroll
    for (int index = 0; index < kCount; ++index) {
      const bool copies = left > 0 && lines_[index] != nullptr;
      const std::uint32_t entry = stage + S::kScales + (entry_of(index) * kEntryBytes);
      const int depth = depth_of(index);
      const std::uint8_t* from = lines_[index] + offset(job_.depth - left + depth, S::kTransposed);
      if constexpr (S::kPromotes) {
        ptx::copy_word_async_if(copies, entry, from);
        continue;
      }
      const int byte =
          kSmallBlocks ? static_cast<int>(reinterpret_cast<std::uintptr_t>(from) % 4) : 0;
      const int bytes = is_mx() ? byte + 1 : 4;
      ptx::copy_word_async_if(copies, entry, from - byte, left > depth ? bytes : 0);
      if (kSmallBlocks && copies) static_cast<int*>(__cvta_shared_to_generic(entry))[1] = 8 * byte;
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
  // This thread's entries, and where they lie in the tile and in the step.
  static __device__ int entry_of(int index) { return (index * S::kThreads) + ptx::thread_index(); }
  static __device__ int channel_of(int index) {
    const unsigned entry = entry_of(index);
    if (S::kPromotes) return static_cast<int>(entry % kRows * kAtomChannels);
    return static_cast<int>(S::kTransposed ? entry / kRows * kMxBlock : entry % kRows);
  }
  static __device__ int depth_of(int index) {
    const unsigned entry = entry_of(index);
    if (S::kPromotes) return 0;
    return static_cast<int>(S::kTransposed ? entry % kRows : entry / kRows * kMxBlock);
  }

  [[nodiscard]] __device__ bool is_mx() const {
    return kSmallBlocks && job_.weights.encoding.traits.mx;
  }

  /// In bytes, of a stored row or else column. check_tuned() keeps it within 32 bits.
  [[nodiscard]] __device__ unsigned offset(int index, bool down) const {
    const Encoding& encoding = job_.weights.encoding;
    const int shift = down ? encoding.traits.row_shift : encoding.traits.column_shift;
    const std::int64_t stride = down ? encoding.scales.row_stride : encoding.scales.column_stride;
    return static_cast<unsigned>(index >> shift) * static_cast<unsigned>(stride) *
           (is_mx() ? 1 : 4);
  }

  const MatmulJob& job_;
  /// Each entry's channel's first scale, or null.
  const std::uint8_t* lines_[kCount > 0 ? kCount : 1];
};

}  // namespace evenmoe::detail::sm80
