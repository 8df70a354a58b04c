// The micro-kernel for a few rows and narrow weights whose depth is contiguous. As in
// stream_kernel.hpp, lanes run along the depth, for a few channels' dot products at a time. A block
// of weights is decoded and scaled in registers, once for up to four rows, and never stored.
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
  /// Dot products take half of the registers.
  static constexpr int kDotProducts = 4 * Isa::kVectors;
  static constexpr int kMaxChannels = 4;
  /// These stay in the cache between one pass over the rows and the next.
  static constexpr int kCachedChannels = 16;
  /// Prefetches run this far ahead, to cover the memory's latency.
  static constexpr int kLeadBytes = 4096;

 public:
  [[gnu::flatten]] static void arrange(DType weights, int depth, float* words) {
    int k = 0;
    with_narrow_type<Isa>(weights, [&]<class Elements>(Elements) {
      for (; k < depth; k += kLanes)
        V::store(Elements::in_lane_order(V::load(words + k)), words + k);
    });
    for (; k % kMxBlock != 0; k += kLanes) V::store(Floats{}, words + k);
  }

  [[gnu::flatten]] static void multiply(const StoredBlock& block, const Rows& rows, int pitch) {
    with_narrow_type<Isa>(block.matrix->elements.dtype, [&]<class Elements>(Elements) {
      constexpr int kMaxRows = Elements::kCommon ? 4 : 2;
      for (int first_channel = 0; first_channel < block.rows; first_channel += kCachedChannels) {
        for (std::int64_t row = 0; row < rows.count; row += kMaxRows) {
          with_constant<kMaxRows>(static_cast<int>(rows.count - row), [&](auto count) {
            dot_products<Elements, count()>(
                block, first_channel,
                {.inputs = rows.inputs + (row * pitch),
                 .accumulators = rows.accumulators + (row * rows.accumulator_stride),
                 .accumulator_stride = rows.accumulator_stride},
                pitch);
          });
        }
      }
    });
  }

 private:
  /// Where a channel's weights start, and its scales.
  struct Channel {
    const std::uint8_t* bytes;
    const std::uint8_t* scales;
  };

  template <class Elements, int kRows>
  static void dot_products(const StoredBlock block, int first_channel, const Rows rows,
                           std::int64_t pitch) {
    constexpr int kChannels =
        kRows * kMaxChannels <= kDotProducts ? kMaxChannels : kMaxChannels / 2;
    constexpr int kPerByte = 8 / Elements::kBits;
    const Matrix elements = block.matrix->elements;
    const Scales<Isa> scales(block.matrix->encoding);
    const int lead = std::max(kChannels, ceil_div(kLeadBytes * kPerByte, block.columns));
    const int whole = block.columns / kMxBlock * kMxBlock;
    for (int first = first_channel; first < std::min(first_channel + kCachedChannels, block.rows);
         first += kChannels) {
      // Past the edge the last channel is repeated, into accumulators that nobody uses.
      std::array<Channel, kChannels> channels{};
#pragma GCC unroll 4
      for (int n = 0; n < kChannels; ++n) {
        const int row = block.row + std::min(first + n, block.rows - 1);
        channels[n] = {.bytes = static_cast<const std::uint8_t*>(elements.data) +
                                elements.offset(row, block.column / kPerByte),
                       .scales = scales.row(row)};
      }
      const int ahead = std::clamp(block.rows - first - kChannels, 0, lead);
      __builtin_prefetch(scales.row(block.row + first + ahead) + scales.offset(block.column));

      // A last, short block takes a second pass through the same code, from a padded copy.
      std::array<PaddedBlock<Elements>, kChannels> copies;
      Pass pass{.depth = whole, .ahead = ahead * elements.row_stride};
#pragma GCC unroll 1
      for (int k = 0; k < block.columns; k += pass.depth) {
        if (k == whole) {
          pass = {.depth = kMxBlock};
#pragma GCC unroll 4
          for (int n = 0; n < kChannels; ++n) {
            copies[n] =
                padded_block<Elements>(channels[n].bytes + (k / kPerByte), 1, block.columns - k);
            channels[n].bytes = copies[n].data();
          }
        }
        dot_tile<Elements, kRows>(channels, scales, block.column + k, pass,
                                  {.inputs = rows.inputs + k,
                                   .accumulators = rows.accumulators + first,
                                   .accumulator_stride = rows.accumulator_stride},
                                  pitch);
      }
    }
  }

  struct Pass {
    int depth = 0;           ///< Whole blocks.
    std::int64_t ahead = 0;  ///< From the bytes that are read to those that are prefetched.
  };

  template <class Elements, int kRows, std::size_t kChannels>
  static void dot_tile(const std::array<Channel, kChannels>& channels, const Scales<Isa>& scales,
                       int column, Pass pass, const Rows& rows, std::int64_t pitch) {
    constexpr int kPerByte = 8 / Elements::kBits;
    std::array<std::array<Floats, kChannels>, kRows> tile{};
    std::array<typename Elements::Scale, kChannels> scale{};
    std::int64_t next_scale = scales.offset(column);
    const float* inputs = rows.inputs;
    for (std::int64_t byte = 0; byte < pass.depth / kPerByte; byte += kMxBlock / kPerByte) {
      if (byte % kCacheLine == 0) {
#pragma GCC unroll 4
        for (const Channel& channel : channels) {
          __builtin_prefetch(channel.bytes + pass.ahead + byte);
        }
      }
      if (kPerByte == 2 || byte == 0 || scales.starts_block(column + byte)) {
#pragma GCC unroll 4
        for (std::size_t n = 0; n < kChannels; ++n) {
          scale[n] = Elements::scale(scales, channels[n].scales + next_scale);
        }
        next_scale += scales.column_stride();
      }
#pragma GCC unroll 2
      for (int k = 0; k < kMxBlock; k += 2 * kLanes, inputs += 2 * kLanes) {
#pragma GCC unroll 4
        for (std::size_t n = 0; n < kChannels; ++n) {
          const auto [low, high] =
              Elements::pair(channels[n].bytes + byte + (k / kPerByte), scale[n]);
#pragma GCC unroll 4
          for (int row = 0; row < kRows; ++row) {
            tile[row][n] = Isa::fma(low, V::load(inputs + (row * pitch)), tile[row][n]);
            tile[row][n] = Isa::fma(high, V::load(inputs + (row * pitch) + kLanes), tile[row][n]);
          }
        }
      }
    }
#pragma GCC unroll 4
    for (int row = 0; row < kRows; ++row) {
#pragma GCC unroll 4
      for (std::size_t n = 0; n < kChannels; ++n) {
        rows.accumulators[(row * rows.accumulator_stride) + n] +=
            V::sum(tile[row][n]) * Elements::kFactor;
      }
    }
  }
};

}  // namespace evenmoe::detail::cpu::simd
