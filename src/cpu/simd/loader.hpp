// Stages inputs and weights of the wide types as words. Only the loaders, in the panel path, know
// how operands are stored.
//
// A panel is [micro-panel][step][channel], where a micro-panel is as wide as the register tile, so
// the micro-kernel reads it in order. Channels are padded with zeros to whole micro-panels, and
// steps to whole vectors.
#pragma once

#include <algorithm>

#include "core/math.hpp"
#include "cpu/routines.hpp"
#include "cpu/simd/vector.hpp"

namespace evenmoe::detail::cpu::simd {

template <class Arithmetic>
class Loader {
  using Isa = typename Arithmetic::Isa;
  using Element = typename Arithmetic::Element;
  using Floats = typename Isa::Floats;
  using V = Vector<Isa>;
  static constexpr int kLanes = Isa::kLanes;
  static constexpr int kMicroPanelWidth = Isa::kVectors * kLanes;
  static constexpr int kStepDepth = Arithmetic::kStepDepth;
  static constexpr int kVectorDepth = kLanes * kStepDepth;
  static_assert(kPanelChannels % kMicroPanelWidth == 0 && kPanelSteps % kLanes == 0);

 public:
  [[gnu::flatten]] static void input(const void* row, std::int64_t stride, int depth,
                                     float* words) {
    const auto* from = static_cast<const Element*>(row);
    for (int k = 0; k < depth; k += kVectorDepth, words += kLanes) {
      V::store(Edge<Arithmetic>::along_depth(from + (k * stride), stride, depth - k), words);
    }
  }

  [[gnu::flatten]] static void panel(const WeightBlock& block, float* panel) {
    if (block.channel_stride == 1 && block.depth_stride != 1) {
      copy_steps(block, panel);
    } else {
      transpose_channels(block, panel);
    }
  }

  [[gnu::flatten]] static void rows(const RowBlock& source, float* words) {
    const RowBlock block = source;
    const int pitch = step_pitch(block.columns);
    for (int row = 0; row < block.rows; row += kStepDepth, words += pitch) {
      const int depth = std::min(kStepDepth, block.rows - row);
      const auto* from = static_cast<const Element*>(block.data) + block.row_offsets[row];
      const std::int64_t apart = block.row_offsets[row + depth - 1] - block.row_offsets[row];
      int n = 0;
      for (; n < block.columns; n += kLanes) {
        V::store(Edge<Arithmetic>::across_channels(from + (n * block.column_stride), apart,
                                                   block.columns - n, depth, block.column_stride),
                 words + n);
      }
      for (; n < pitch; n += kLanes) V::store(Floats{}, words + n);
    }
  }

  static float* word(float* panel, std::int64_t channel, std::int64_t step) {
    return panel + (((channel / kMicroPanelWidth * kPanelSteps) + step) * kMicroPanelWidth) +
           (channel % kMicroPanelWidth);
  }

  static void store_transposed(std::array<Floats, kLanes>& square, float* to) {
    V::transpose(square);
#pragma GCC unroll 16
    for (int step = 0; step < kLanes; ++step, to += kMicroPanelWidth) V::store(square[step], to);
  }

 private:
  /// Contiguous channels are in the panel's order already.
  static void copy_steps(const WeightBlock block, float* panel) {
    const int steps = ceil_div(block.depth, kVectorDepth) * kLanes;
    const int whole_steps = block.channels == kPanelChannels ? block.depth / kStepDepth : 0;
    const auto* data = static_cast<const Element*>(block.data);
    const std::int64_t step_stride = kStepDepth * block.depth_stride;
    for (int step = 0; step < whole_steps; ++step) {
#pragma GCC unroll 16
      for (int n = 0; n < kPanelChannels; n += kLanes) {
        V::store(Arithmetic::across_channels(data + (step * step_stride) + n, block.depth_stride),
                 word(panel, n, step));
      }
    }
    for (int step = whole_steps; step < steps; ++step) {
      const int depth = block.depth - (step * kStepDepth);
      for (int n = 0; n < round_up(block.channels, kMicroPanelWidth); n += kLanes) {
        Floats words{};
        if (depth > 0 && n < block.channels) {
          words = Edge<Arithmetic>::across_channels(data + (step * step_stride) + n,
                                                    block.depth_stride, block.channels - n, depth);
        }
        V::store(words, word(panel, n, step));
      }
    }
  }

  /// Any other strides: squares of kLanes channels by kLanes steps are transposed in registers.
  static void transpose_channels(const WeightBlock block, float* panel) {
    const auto* data = static_cast<const Element*>(block.data);
    for (int n = 0; n < round_up(block.channels, kMicroPanelWidth); n += kLanes) {
      int k = 0;
      if (block.depth_stride == 1 && n + kLanes <= block.channels) {
        for (; k + kVectorDepth <= block.depth; k += kVectorDepth) {
          std::array<Floats, kLanes> square{};
          const Element* from = data + (n * block.channel_stride) + k;
#pragma GCC unroll 16
          for (int row = 0; row < kLanes; ++row) {
            square[row] = Arithmetic::along_depth(from + (row * block.channel_stride));
          }
          store_transposed(square, word(panel, n, k / kStepDepth));
        }
      }
      for (; k < block.depth; k += kVectorDepth) {
        std::array<Floats, kLanes> square{};
        for (int row = 0; row < std::min(kLanes, block.channels - n); ++row) {
          square[row] = Edge<Arithmetic>::along_depth(
              data + ((n + row) * block.channel_stride) + (k * block.depth_stride),
              block.depth_stride, block.depth - k);
        }
        store_transposed(square, word(panel, n, k / kStepDepth));
      }
    }
  }
};

}  // namespace evenmoe::detail::cpu::simd
