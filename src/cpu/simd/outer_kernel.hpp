// The micro-kernel of a weight gradient: the panel kernel's register tile, on two operands that are
// both staged step by step, so neither is transposed.
//
// An expert with a few dozen rows spends as long writing its gradient as computing it. So the last
// k-block goes from each register tile straight to the output, along its rows, and meanwhile
// requests the lines of the tile below.
#pragma once

#include <algorithm>

#include "core/math.hpp"
#include "cpu/routines.hpp"
#include "cpu/simd/panel_kernel.hpp"
#include "cpu/simd/vector.hpp"

namespace evenmoe::detail::cpu::simd {

template <class Arithmetic>
class OuterKernel {
  using Isa = typename Arithmetic::Isa;
  using Floats = typename Isa::Floats;
  using V = Vector<Isa>;
  static constexpr int kLanes = Isa::kLanes;
  static constexpr int kRows = Isa::kRows;
  static constexpr int kVectors = Isa::kVectors;
  static constexpr int kMicroPanelWidth = kVectors * kLanes;
  using Tile = typename PanelKernel<Arithmetic>::template RegisterTile<kRows>;
  static_assert(kRows <= step_pitch(0), "A last, partial tile reads the padding");

 public:
  [[gnu::flatten]] static void multiply(const OuterProduct& product) {
    if (product.wide) {
      sweep<float>(product);
    } else {
      sweep<typename Arithmetic::Element>(product);
    }
  }

 private:
  template <class T>
  static void sweep(const OuterProduct product) {
    for (int row = 0; row < product.rows; row += kRows) {
      for (int column = 0; column < product.columns; column += kMicroPanelWidth) {
        Tile tile;
        register_tile(product, row, column, tile);
        for (int index = 0; index < std::min(kRows, product.rows - row); ++index) {
          finish<T>(product, row + index, column, tile[index]);
        }
      }
    }
  }

  static void register_tile(const OuterProduct& product, int row, int column, Tile& result) {
    const float* outer = product.outer + row;
    const float* inner = product.inner + column;
    Tile tile{};
#pragma GCC unroll 1
    for (int k = 0; k < product.depth; k += Arithmetic::kStepDepth) {
      PanelKernel<Arithmetic>::template add_step<kRows>(tile, inner, outer, 1);
      outer += step_pitch(product.rows);
      inner += step_pitch(product.columns);
    }
    // Only a copy may be indexed by a variable, or the tile would not stay in registers.
#pragma GCC unroll 8
    for (int index = 0; index < kRows; ++index) {
#pragma GCC unroll 4
      for (int n = 0; n < kVectors; ++n) result[index][n] = tile[index][n];
    }
  }

  template <class T>
  static void finish(const OuterProduct& product, std::int64_t row, int column,
                     const std::array<Floats, kVectors>& tile_row) {
    float* accumulators = product.accumulators + (row * step_pitch(product.columns)) + column;
    T* output = static_cast<T*>(product.output) + (row * product.output_stride) + column;
    const std::int64_t below = row + kRows < product.rows ? kRows * product.output_stride : 0;
#pragma GCC unroll 4
    for (int n = 0; n < kMicroPanelWidth; n += kLanes) {
      const int count = product.columns - column - n;
      if (count <= 0) break;
      Floats sum = tile_row[n / kLanes];
      if (!product.first) sum += V::load(accumulators + n);
      if (!product.last) {
        V::store(sum, accumulators + n);
        continue;
      }
      if (n * sizeof(T) % kCacheLine == 0) __builtin_prefetch(output + below + n, 1, 2);
      if constexpr (std::is_same_v<T, float>) {
        if (product.accumulate) sum += Edge<Widened<Isa, T>>::along_depth(output + n, 1, count);
      }
      V::store_some(sum, output + n, count);
    }
  }
};

}  // namespace evenmoe::detail::cpu::simd
