// The micro-kernels for a few rows, which are bound by memory: weights go from where they lie
// straight into registers, once, while the same place in the next few rows is prefetched.
//
// Contiguous depth:    lanes run along the depth; four channels' dot products at a time.
// Contiguous channels: lanes run across channels; a few steps are accumulated at a time.
#pragma once

#include <algorithm>

#include "cpu/routines.hpp"
#include "cpu/simd/vector.hpp"

namespace evenmoe::detail::cpu::simd {

template <class Arithmetic>
class StreamKernel {
  using Isa = typename Arithmetic::Isa;
  using Element = typename Arithmetic::Element;
  using Floats = typename Isa::Floats;
  using V = Vector<Isa>;
  static constexpr int kLanes = Isa::kLanes;
  static constexpr int kStepDepth = Arithmetic::kStepDepth;
  static constexpr int kVectorDepth = kLanes * kStepDepth;
  static constexpr int kDotChannels = 4;
  static constexpr int kSweepDepth = 8;
  /// Dot products take half of the registers.
  static constexpr int kDotRows = Isa::kVectors;

 public:
  [[gnu::flatten]] static void multiply(const WeightBlock& block, const Rows& rows) {
    if (block.depth_stride == 1) {
      dot_products(block, rows);
    } else {
      sweeps(block, rows);
    }
  }

 private:
  static void dot_products(const WeightBlock block, const Rows rows) {
    const auto* data = static_cast<const Element*>(block.data);
    const int last = block.channels - 1;
    for (int n = 0; n <= last; n += kDotChannels) {
      // Past the edge the last channel is repeated, into accumulators that nobody uses.
      std::array<const Element*, kDotChannels> channels{};
      for (int i = 0; i < kDotChannels; ++i) {
        channels[i] = data + (std::min(n + i, last) * block.channel_stride);
      }
      const std::int64_t ahead =
          n + (2 * kDotChannels) <= block.channels ? kDotChannels * block.channel_stride : 0;
      for (std::int64_t row = 0; row < rows.count; row += kDotRows) {
        with_constant<kDotRows>(static_cast<int>(rows.count - row), [&](auto count) {
          dot_tile<count()>(channels, ahead, block.depth, rows.inputs + (row * kStreamSteps),
                            rows.accumulators + (row * rows.accumulator_stride) + n,
                            rows.accumulator_stride);
        });
      }
    }
  }

  template <int kRows>
  static void dot_tile(const std::array<const Element*, kDotChannels>& channels, std::int64_t ahead,
                       int depth, const float* inputs, float* accumulators,
                       std::int64_t accumulator_stride) {
    std::array<std::array<Floats, kDotChannels>, kRows> tile{};
    const auto add = [&](int n, Floats weights) {
#pragma GCC unroll 4
      for (std::int64_t row = 0; row < kRows; ++row) {
        tile[row][n] =
            Arithmetic::multiply_add(weights, V::load(inputs + (row * kStreamSteps)), tile[row][n]);
      }
    };
    int k = 0;
    for (; k + kVectorDepth <= depth; k += kVectorDepth, inputs += kLanes) {
#pragma GCC unroll 4
      for (int n = 0; n < kDotChannels; ++n) {
        __builtin_prefetch(channels[n] + ahead + k);
        add(n, Arithmetic::along_depth(channels[n] + k));
      }
    }
#pragma GCC unroll 4
    for (int n = 0; n < kDotChannels; ++n) {
      if (k < depth) add(n, Edge<Arithmetic>::along_depth(channels[n] + k, 1, depth - k));
#pragma GCC unroll 4
      for (int row = 0; row < kRows; ++row)
        accumulators[(row * accumulator_stride) + n] += V::sum(tile[row][n]);
    }
  }

  static void sweeps(const WeightBlock block, const Rows rows) {
    const std::int64_t stride = block.depth_stride;
    for (int k = 0; k < block.depth; k += kSweepDepth) {
      const Element* from = static_cast<const Element*>(block.data) + (k * stride);
      const int depth = block.depth - k;
      const std::int64_t ahead = depth >= 2 * kSweepDepth ? kSweepDepth * stride : 0;
      int n = 0;
      for (; depth >= kSweepDepth && n + kLanes <= block.channels; n += kLanes) {
#pragma GCC unroll 8
        for (int i = 0; i < kSweepDepth; ++i) __builtin_prefetch(from + ahead + (i * stride) + n);
        add_steps<kSweepDepth / kStepDepth>(rows, k, n, [&](int offset) {
          return Arithmetic::across_channels(from + (offset * stride) + n, stride);
        });
      }
      for (; n < block.channels; n += kLanes) {
        for (int i = 0; i < std::min(depth, kSweepDepth); i += kStepDepth) {
          add_steps<1>(rows, k + i, n, [&](int /*offset*/) {
            return Edge<Arithmetic>::across_channels(from + (i * stride) + n, stride,
                                                     block.channels - n, depth - i);
          });
        }
      }
    }
  }

  /// Adds kSteps steps from depth k on to one vector of every row's accumulators.
  template <int kSteps, class Load>
  static void add_steps(const Rows& rows, int k, int channel, const Load& load) {
    std::array<Floats, kSteps> weights{};
#pragma GCC unroll 8
    for (int step = 0; step < kSteps; ++step) weights[step] = load(step * kStepDepth);
    for (std::int64_t row = 0; row < rows.count; ++row) {
      const float* inputs = rows.inputs + (row * kStreamSteps) + (k / kStepDepth);
      float* at = rows.accumulators + (row * rows.accumulator_stride) + channel;
      Floats sum = V::load(at);
#pragma GCC unroll 8
      for (int step = 0; step < kSteps; ++step) {
        sum = Arithmetic::multiply_add(weights[step], V::splat(inputs[step]), sum);
      }
      V::store(sum, at);
    }
  }
};

}  // namespace evenmoe::detail::cpu::simd
