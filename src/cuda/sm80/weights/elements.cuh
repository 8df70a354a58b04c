// Copies a step of a tile's weights from the standard layout, whatever their elements are.
//
// Channels that do not exist are not copied: what lies in their place reaches only their own sums,
// which are never stored. Depth that does not exist becomes zeros.
#pragma once

#include <cstddef>
#include <type_traits>

#include "cuda/common/tile_scheduler.cuh"
#include "cuda/sm80/shape.cuh"

namespace evenmoe::detail::sm80 {

template <class S>
class ElementCopier {
  static constexpr int kElementBytes = S::kOperands == Operands::kPlain ? 2 : 1;
  static constexpr int kPanelWidth = kLineBytes / kElementBytes;
  using Share = std::conditional_t<S::kTransposed, LineShare<kPanelLines, S::kThreads>,
                                   LineShare<S::kChannels, S::kThreads, S::kDepth * kElementBytes>>;

 public:
  __device__ ElementCopier(const MatmulJob& job, const gpu::WorkTile& tile) : job_(job) {
    const Sides<S> sides(job, tile.channel_tile);
    const auto* matrix =
        static_cast<const std::byte*>(job.matrix_of(tile.source, tile.weight_index));
    const int line = Share::line(0) + (S::kTransposed ? 0 : sides.first);
    from_ = line_at(matrix, line, stride()) + Share::byte() +
            (S::kTransposed ? sides.first * kElementBytes : 0);
    gap_ = sides.gap;
    const int channel = S::kTransposed ? along() : Share::line(0);
#pragma unroll
    for (int side = 0; side < 2; ++side) channels_[side] = kept(sides.left[side] - channel);
    // A panel of bytes in a tile of 128 channels spans both sides, which no gate then parts.
    static_assert(!S::kTransposed || S::kSide % kPanelWidth == 0 || kElementBytes == 1);
  }

  /// `left` is the depth from this step on.
  __device__ __forceinline__ void copy(std::uint32_t stage, int left, int part) {
    constexpr int kEach = Share::kCount / 2;
    if constexpr (S::kTransposed) {
#pragma unroll
      for (int index = part * kEach; index < (part + 1) * kEach; ++index) {
        const std::byte* from = line_at(from_, index * Share::kPitch, stride());
#pragma unroll
        for (int first = 0; first < S::kChannels; first += kPanelWidth) {
          const int side = first / S::kSide;
          const int channel = first % S::kSide;
          const bool copies = left > 0 && channel < channels_[side];
          share_.copy(copies, stage + S::kWeights + (first / kPanelWidth * kPanelBytes), index,
                      line_at(from, side * gap_, kElementBytes) + (channel * kElementBytes),
                      left - (index * Share::kPitch) > Share::line(0));
        }
      }
      if (part == 1) from_ = kept(line_at(from_, S::kDepth, stride()));
    } else {
      const std::byte* from = part == 0 ? from_ : kept(line_at(from_, gap_, stride()));
#pragma unroll
      for (int index = 0; index < kEach; ++index) {
        const int line = index * Share::kPitch;
        const bool copies = left > 0 && line < channels_[part];
        share_.copy(copies, stage + S::kWeights, (part * kEach) + index,
                    line_at(from, line, stride()), left > along());
      }
      if (part == 1) from_ = kept(from_ + (S::kDepth * kElementBytes));
    }
  }

 private:
  static __device__ int along() { return Share::byte() / kElementBytes; }
  [[nodiscard]] __device__ int stride() const {
    const ExpertWeights& weights = job_.weights;
    return static_cast<int>(S::kTransposed ? weights.depth_stride : weights.channel_stride) *
           kElementBytes;
  }

  const MatmulJob& job_;
  Share share_;
  const std::byte* from_;
  int gap_;
  int channels_[2];  ///< Of each side, from this thread's first on.
};

}  // namespace evenmoe::detail::sm80
