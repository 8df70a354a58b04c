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
  __device__ ElementCopier(const MatmulJob& job, const gpu::WorkTile& tile)
      : job_(job), sides_(job, tile.channel_tile) {
    const auto* matrix =
        static_cast<const std::byte*>(job.matrix_of(tile.source, tile.weight_index));
    first_ = S::kTransposed ? matrix + (sides_.first * kElementBytes)
                            : line_at(matrix, sides_.first + Share::line(0), stride());
    first_ += Share::byte();
  }

  __device__ __forceinline__ void copy(std::byte* stage, int step) const {
    const int depth = step * S::kDepth;
    const bool live = depth < job_.depth;
    const int along = Share::byte() / kElementBytes;
    if constexpr (S::kTransposed) {
#pragma unroll
      for (int index = 0; index < Share::kCount; ++index) {
        const int line = depth + Share::line(index);
        const std::byte* from = line_at(first_, line, stride());
#pragma unroll
        for (int panel = 0; panel < S::kChannels / kPanelWidth; ++panel) {
          const int channel = panel * kPanelWidth;
          Share::copy(live && sides_.exists(channel + along),
                      stage + S::kWeights + (panel * kPanelBytes), index,
                      from + ((sides_.index(channel) - sides_.first) * kElementBytes),
                      line < job_.depth);
        }
      }
    } else {
      const std::byte* from = first_ + (depth * kElementBytes);
#pragma unroll
      for (int index = 0; index < Share::kCount; ++index) {
        const int side = index / (Share::kCount / 2);
        const int line = index % (Share::kCount / 2) * Share::kPitch;
        Share::copy(live && line < sides_.left[side] - Share::line(0), stage + S::kWeights, index,
                    line_at(from, line + (side * sides_.gap), stride()),
                    depth + along < job_.depth);
      }
    }
  }

 private:
  [[nodiscard]] __device__ int stride() const {
    const ExpertWeights& weights = job_.weights;
    return static_cast<int>(S::kTransposed ? weights.depth_stride : weights.channel_stride) *
           kElementBytes;
  }

  const MatmulJob& job_;
  Sides<S> sides_;
  const std::byte* first_;
};

}  // namespace evenmoe::detail::sm80
