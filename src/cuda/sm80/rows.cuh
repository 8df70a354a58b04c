// Gathers a tile's rows while it copies them. Rows past the tile's last are not copied: what lies
// in their place reaches only their own sums, which are never stored.
#pragma once

#include <cstddef>

#include "cuda/common/tile_scheduler.cuh"
#include "cuda/sm80/shape.cuh"

namespace evenmoe::detail::sm80 {

template <class S>
class RowCopier {
  using Share = LineShare<S::kRows, S::kThreads>;
  static constexpr bool kScaled = S::kOperands == Operands::kFp8;
  static constexpr int kElementBytes = kLineBytes / S::kDepth;
  /// This thread's lines, and then the row whose scale it copies.
  static constexpr int kCount = Share::kCount + (kScaled ? 1 : 0);

 public:
  /// Loading is apart from the division, so that nothing waits for it. -1 where there is no row.
  struct Slots {
    int of[kCount];

    __device__ __forceinline__ void load(const MatmulJob& job, const gpu::WorkTile& tile) {
#pragma unroll
      for (int index = 0; index < kCount; ++index) {
        const int line = index < Share::kCount ? Share::line(index) : ptx::thread_index();
        of[index] = line < tile.rows ? tile.first_row + line : -1;
        if (line < tile.rows && job.slots_per_input > 0) of[index] = job.layout.row_slot[of[index]];
      }
    }
  };

  __device__ RowCopier(const MatmulJob& job, const Slots& slots) : job_(job) {
    const unsigned slots_per_input = max(job.slots_per_input, 1);
#pragma unroll
    for (int index = 0; index < kCount; ++index) {
      const int slot = slots.of[index];
      rows_[index] = slot < 0 ? -1 : static_cast<int>(slot / slots_per_input);
    }
  }

  __device__ __forceinline__ void copy(std::byte* stage, int step) const {
    const bool live = step * S::kDepth < job_.depth;
    const int byte = (step * kLineBytes) + Share::byte();
    const std::byte* from = static_cast<const std::byte*>(job_.input.data) + byte;
    const int stride = static_cast<int>(job_.input.row_stride) * kElementBytes;
#pragma unroll
    for (int index = 0; index < Share::kCount; ++index) {
      Share::copy(live && rows_[index] >= 0, stage, index, line_at(from, rows_[index], stride),
                  byte < job_.depth * kElementBytes);
    }
    if (const int row = rows_[kCount - 1]; kScaled && live && row >= 0) {
      const Matrix& scales = job_.input_encoding.scales;
      const int entry = (S::kChannels / kAtomChannels) + ptx::thread_index();
      ptx::copy_word_async(
          ptx::shared_address(stage + S::kScales) + (4 * entry),
          static_cast<const float*>(scales.data) + (row * scales.row_stride) + step);
    }
  }

 private:
  const MatmulJob& job_;
  int rows_[kCount];
};

}  // namespace evenmoe::detail::sm80
