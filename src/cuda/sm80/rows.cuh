// Gathers a tile's rows while it copies them. Rows past the tile's last are not copied: what lies
// in their place reaches only their own sums, which are never stored.
#pragma once

#include <cstddef>

#include "cuda/common/tile_scheduler.cuh"
#include "cuda/sm80/divisor.hpp"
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

  __device__ RowCopier(const MatmulJob& job, const Divisor& divisor, const Slots& slots)
      : job_(job), from_(static_cast<const std::byte*>(job.input.data) + Share::byte()) {
#pragma unroll
    for (int index = 0; index < kCount; ++index)
      rows_[index] = kept(divisor.quotient(slots.of[index]));
    if (Share::kCount == 1) from_ = line_at(from_, rows_[0], stride());
    if constexpr (kScaled) {
      const Matrix& scales = job.input_encoding.scales;
      scale_ = static_cast<const float*>(scales.data) + (rows_[kCount - 1] * scales.row_stride);
    }
  }

  /// `left` is the depth from this step on.
  __device__ __forceinline__ void copy(std::uint32_t stage, int left) {
#pragma unroll
    for (int index = 0; index < Share::kCount; ++index) {
      share_.copy(left > 0 && rows_[index] >= 0, stage, index,
                  Share::kCount == 1 ? from_ : line_at(from_, rows_[index], stride()),
                  left > Share::byte() / kElementBytes);
    }
    from_ = kept(from_ + kLineBytes);
    if constexpr (kScaled) {
      const int entry = (S::kChannels / kAtomChannels) + ptx::thread_index();
      ptx::copy_word_async_if(left > 0 && rows_[kCount - 1] >= 0, stage + S::kScales + (4 * entry),
                              scale_++);
    }
  }

 private:
  [[nodiscard]] __device__ int stride() const {
    return static_cast<int>(job_.input.row_stride) * kElementBytes;
  }

  const MatmulJob& job_;
  Share share_;
  const std::byte* from_;
  const float* scale_ = nullptr;
  int rows_[kCount];
};

}  // namespace evenmoe::detail::sm80
