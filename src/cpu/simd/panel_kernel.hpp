// The micro-kernel for many rows: accumulators += staged inputs x a staged panel.
//
// A register tile is up to kRows rows by kVectors vectors of channels. Each step loads the
// channels' words, broadcasts one word of each row and accumulates the outer product. An expert
// with a few dozen rows spends as long fetching its weights as multiplying them, so the next
// block's cache lines are requested at an even pace between the steps.
#pragma once

#include <algorithm>

#include "core/math.hpp"
#include "cpu/routines.hpp"
#include "cpu/simd/vector.hpp"

namespace evenmoe::detail::cpu::simd {

/// Walks the cache lines of a region in a given number of equal batches.
template <class Isa>
class Prefetcher {
 public:
  Prefetcher(const PrefetchRegion& region, int batches)
      : row_(static_cast<const std::byte*>(region.data)),
        row_stride_(region.stride),
        last_(region.bytes - 1),
        rows_(region.count) {
    const bool aligned = is_aligned(row_, kCacheLine) && row_stride_ % kCacheLine == 0;
    end_ = aligned ? last_ + 1 : last_ + kCacheLine;
    quota_ = ceil_div(rows_ * static_cast<int>(ceil_div<std::int64_t>(end_, kCacheLine)), batches);
  }

  void advance() {
    for (int line = 0; line < quota_ && rows_ > 0; ++line) {
      __builtin_prefetch(row_ + std::min(offset_, last_), 0, 2);
      offset_ += kCacheLine;
      if (offset_ < end_) continue;
      offset_ = 0;
      if (--rows_ > 0) row_ += row_stride_;
    }
  }

 private:
  const std::byte* row_;
  std::int64_t row_stride_ = 0;
  std::int64_t offset_ = 0;
  std::int64_t last_ = 0;
  std::int64_t end_ = 0;  ///< Past last_ where a row may straddle one more line.
  int rows_ = 0;
  int quota_ = 0;
};

template <class Arithmetic>
class PanelKernel {
  using Isa = typename Arithmetic::Isa;
  using Floats = typename Isa::Floats;
  using V = Vector<Isa>;
  static constexpr std::int64_t kLanes = Isa::kLanes;
  static constexpr int kVectors = Isa::kVectors;
  static constexpr int kMicroPanelWidth = kVectors * kLanes;
  /// Steps between two batches. The loader's padding covers a last, partial round.
  static constexpr int kRound = 4;
  static_assert(kLanes % kRound == 0);

 public:
  [[gnu::flatten]] static void multiply(const float* panel, int channels, int depth,
                                        const Rows& rows, const PrefetchRegion& next) {
    const int rounds = ceil_div(depth, kRound * Arithmetic::kStepDepth);
    const int micro_panels = ceil_div(channels, kMicroPanelWidth);
    const int tiles = ceil_div(rows.count, Isa::kRows);
    Prefetcher<Isa> prefetcher(next, micro_panels * tiles * rounds);
    for (std::int64_t micro_panel = 0; micro_panel < micro_panels; ++micro_panel) {
      std::int64_t row = 0;
      for (int tile = 0; tile < tiles; ++tile) {
        // Even shares, because a last tile of one row would wait on the multiplier's latency.
        const int count = (rows.count + tile) / tiles;
        with_constant<Isa::kRows>(count, [&](auto constant) {
          register_tile<constant()>(panel + (micro_panel * kMicroPanelWidth * kPanelSteps),
                                    rows.inputs + (row * kPanelSteps), rounds,
                                    rows.accumulators + (row * rows.accumulator_stride) +
                                        (micro_panel * kMicroPanelWidth),
                                    rows.accumulator_stride, prefetcher);
        });
        row += count;
      }
    }
  }

  template <int kRows>
  using RegisterTile = std::array<std::array<Floats, kVectors>, kRows>;

  /// Adds the outer product of one word of each row with one step of a micro-panel.
  template <int kRows>
  static void add_step(RegisterTile<kRows>& tile, const float* weights, const float* inputs,
                       std::int64_t input_stride) {
#pragma GCC unroll 8
    for (int row = 0; row < kRows; ++row) {
      const Floats input = V::splat(inputs[row * input_stride]);
#pragma GCC unroll 4
      for (int n = 0; n < kVectors; ++n) {
        tile[row][n] =
            Arithmetic::multiply_add(V::load(weights + (n * kLanes)), input, tile[row][n]);
      }
    }
  }

 private:
  template <int kRows>
  static void register_tile(const float* weights, const float* inputs, int rounds,
                            float* accumulators, std::int64_t accumulator_stride,
                            Prefetcher<Isa>& prefetcher) {
    RegisterTile<kRows> tile{};
    for (int round = 0; round < rounds; ++round) {
      prefetcher.advance();
#pragma GCC unroll 1
      for (int step = 0; step < kRound; ++step, weights += kMicroPanelWidth, ++inputs) {
        add_step<kRows>(tile, weights, inputs, kPanelSteps);
      }
    }
#pragma GCC unroll 8
    for (int row = 0; row < kRows; ++row) {
#pragma GCC unroll 4
      for (int n = 0; n < kVectors; ++n) {
        float* at = accumulators + (row * accumulator_stride) + (n * kLanes);
        V::store(V::load(at) + tile[row][n], at);
      }
    }
  }
};

}  // namespace evenmoe::detail::cpu::simd
