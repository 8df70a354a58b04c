// The micro-kernel for a few rows and narrow weights whose depth is contiguous. As in
// stream_kernel.hpp, lanes run along the depth, for four channels' dot products at a time. A block
// of weights is decoded and scaled in registers, and never stored.
#pragma once

#include <algorithm>

#include "cpu/routines.hpp"
#include "cpu/simd/narrow.hpp"

namespace evenmoe::detail::cpu::simd {

template <class Isa>
class NarrowStreamKernel {
  using Floats = typename Isa::Floats;
  using V = Vector<Isa>;
  static constexpr int kLanes = Isa::kLanes;
  static constexpr int kDotChannels = 4;
  static constexpr int kDotRows = Isa::kVectors;

 public:
  [[gnu::flatten]] static void arrange(DType weights, int depth, float* words) {
    int k = 0;
    for (; k < depth; k += kLanes) {
      if (!is_fp8(weights)) V::store(Fp4<Isa>::in_lane_order(V::load(words + k)), words + k);
    }
    for (; k % kMxBlock != 0; k += kLanes) V::store(Floats{}, words + k);
  }

  [[gnu::flatten]] static void multiply(const StoredBlock& block, const Rows& rows, int pitch) {
    with_narrow_type<Isa>(block.matrix->elements.dtype, [&]<class Elements>(Elements) {
      for (int n = 0; n < block.rows; n += kDotChannels) {
        for (std::int64_t row = 0; row < rows.count; row += kDotRows) {
          with_constant<kDotRows>(static_cast<int>(rows.count - row), [&](auto count) {
            dot_tile<Elements, count()>(block, n, rows.inputs + (row * pitch), pitch,
                                        rows.sums + (row * rows.sum_stride) + n, rows.sum_stride);
          });
        }
      }
    });
  }

 private:
  template <class Elements, int kRows>
  static void dot_tile(const StoredBlock& block, int first, const float* inputs, std::int64_t pitch,
                       float* sums, std::int64_t sum_stride) {
    constexpr int kPerByte = 8 / Elements::kBits;
    constexpr int kBlockBytes = kMxBlock / kPerByte;
    constexpr int kLines = kDotChannels * kBlockBytes / kCacheLine;
    const Matrix& elements = block.matrix->elements;
    const Scales<Isa> scales(block.matrix->encoding);
    // Past the edge the last channel is repeated, into sums that nobody uses.
    std::array<const std::uint8_t*, kDotChannels> channels{};
    std::array<const std::uint8_t*, kDotChannels> channel_scales{};
#pragma GCC unroll 4
    for (int n = 0; n < kDotChannels; ++n) {
      const int row = block.row + std::min(first + n, block.rows - 1);
      channels[n] = block.matrix->bytes() + elements.offset(row, block.column / kPerByte);
      channel_scales[n] = scales.row(row);
    }
    const std::int64_t stride = first + (2 * kDotChannels) <= block.rows ? elements.row_stride : 0;
    const std::uint8_t* next = channels[0] + (kDotChannels * stride);

    std::array<std::array<Floats, kDotChannels>, kRows> tile{};
    const auto add = [&](int n, const std::uint8_t* from, std::int64_t scale_offset) {
      const auto scale = Elements::scale(scales, channel_scales[n] + scale_offset);
#pragma GCC unroll 4
      for (int k = 0; k < kMxBlock; k += 2 * kLanes) {
        const auto [low, high] = Elements::pair(from + (k / kPerByte), scale);
#pragma GCC unroll 4
        for (int row = 0; row < kRows; ++row) {
          const float* input = inputs + (row * pitch) + k;
          tile[row][n] = Isa::fma(low, V::load(input), tile[row][n]);
          tile[row][n] = Isa::fma(high, V::load(input + kLanes), tile[row][n]);
        }
      }
    };
    const int blocks = block.columns / kMxBlock;
    const auto scale_offset = [&](int index) {
      return scales.offset(block.column + (index * kMxBlock));
    };
    for (int index = 0; index < blocks; ++index, inputs += kMxBlock) {
      const std::int64_t byte = std::int64_t{index} * kBlockBytes;
      // The next channels take turns, so that each of their lines is requested once.
#pragma GCC unroll 2
      for (int line = 0; line < kLines; ++line) {
        __builtin_prefetch(next + ((((index * kLines) + line) % kDotChannels) * stride) + byte);
      }
#pragma GCC unroll 4
      for (int n = 0; n < kDotChannels; ++n) add(n, channels[n] + byte, scale_offset(index));
    }
    const int rest = block.columns % kMxBlock;
#pragma GCC unroll 4
    for (int n = 0; n < kDotChannels; ++n) {
      if (rest > 0) {
        add(n, padded_block<Elements>(channels[n] + (blocks * kBlockBytes), 1, rest).data(),
            scale_offset(blocks));
      }
#pragma GCC unroll 4
      for (int row = 0; row < kRows; ++row) {
        sums[(row * sum_stride) + n] += V::sum(tile[row][n]) * Elements::kFactor;
      }
    }
  }
};

}  // namespace evenmoe::detail::cpu::simd
