// One warp's share of a tile: on tensor cores for 16-bit types, and in true fp32 on the ordinary
// cores, with the accumulators laid out alike. TF32 is for those who ask.
#pragma once

#include <cstdint>

#include "cuda/ptx/async_copy.cuh"
#include "cuda/ptx/fragments.cuh"
#include "cuda/sm80/general/config.cuh"

namespace evenmoe::detail::portable {

template <class C>
class WarpMma {
 public:
  __device__ explicit WarpMma(int warp)
      : first_row_(warp / C::kWarps.n * C::kWarpTile.m),
        first_column_(warp % C::kWarps.n * C::kWarpTile.n) {}

  /// `Step` is a Stage or a StageView.
  template <class Step>
  __device__ __forceinline__ void add(const Step& stage, int rows, bool tf32 = false) {
    if (first_row_ >= rows) return;
    if constexpr (C::kType != DType::kFloat32) {
#pragma unroll(C::kTile.k / kShape.k())
      for (int depth = 0; depth < stage.depth(); depth += kShape.k()) add_mma(stage, depth);
    } else if (tf32) {
#pragma unroll 1
      for (int depth = 0; depth < stage.depth(); depth += ptx::kTf32Depth) add_tf32(stage, depth);
    } else {
#pragma unroll 2
      for (int depth = 0; depth < stage.depth(); ++depth) add_fp32(stage, depth);
    }
  }

  /// Adds another's accumulators, times the scales of their rows and columns, and zeroes them.
  __device__ __forceinline__ void promote(WarpMma& block, const float* row_scales,
                                          const float* column_scales) {
    for_each_pair([&](int m, int n, int half) {
#pragma unroll
      for (int side = 0; side < 2; ++side) {
        float& part = block.accumulators_[m][n][(2 * half) + side];
        float& accumulator = accumulators_[m][n][(2 * half) + side];
        accumulator = fmaf(part * row_scales[row_of(m, half)], column_scales[column_of(n) + side],
                           accumulator);
        part = 0;
      }
    });
  }

  /// Calls visit(row, even column, two adjacent accumulators) for this lane's share of the tile.
  template <class Visit>
  __device__ __forceinline__ void for_each_accumulator(Visit visit) const {
    for_each_pair([&](int m, int n, int half) {
      visit(row_of(m, half), column_of(n),
            float2{accumulators_[m][n][2 * half], accumulators_[m][n][(2 * half) + 1]});
    });
  }

 private:
  static constexpr mma::Shape kShape = ptx::kMmaSync;
  static constexpr mma::Tile kCount = C::kWarpTile / kShape.tile();

  /// A lane holds two neighbouring columns in each half of an instruction's rows.
  template <class Visit>
  static __device__ __forceinline__ void for_each_pair(Visit visit) {
#pragma unroll
    for (int n = 0; n < kCount.n; ++n) {
#pragma unroll
      for (int row = 0; row < 2 * kCount.m; ++row) visit(row / 2, n, row % 2);
    }
  }
  [[nodiscard]] __device__ int row_of(int m, int half) const {
    return first_row_ + (m * kShape.m()) + (8 * half) + (ptx::lane_index() / 4);
  }
  [[nodiscard]] __device__ int column_of(int n) const {
    return first_column_ + (n * kShape.n()) + (2 * (ptx::lane_index() % 4));
  }

  template <class Step>
  __device__ __forceinline__ void add_fp32(const Step& stage, int depth) {
    for_each_pair([&](int m, int n, int half) {
#pragma unroll
      for (int side = 0; side < 2; ++side) {
        float& accumulator = accumulators_[m][n][(2 * half) + side];
        accumulator = fmaf(stage.input(row_of(m, half), depth),
                           stage.weight(column_of(n) + side, depth), accumulator);
      }
    });
  }

  template <class Step>
  __device__ __forceinline__ void add_tf32(const Step& stage, int depth) {
    const int low = depth + (ptx::lane_index() % 4);
    const int high = low + 4;
    std::uint32_t a[kCount.m][4];
#pragma unroll
    for (int m = 0; m < kCount.m; ++m) {
#pragma unroll
      for (int part = 0; part < 4; ++part) {
        a[m][part] = ptx::to_tf32(stage.input(row_of(m, part % 2), part < 2 ? low : high));
      }
    }
#pragma unroll
    for (int n = 0; n < kCount.n; ++n) {
      const int column = first_column_ + (n * kShape.n()) + (ptx::lane_index() / 4);
      const std::uint32_t b_low = ptx::to_tf32(stage.weight(column, low));
      const std::uint32_t b_high = ptx::to_tf32(stage.weight(column, high));
#pragma unroll
      for (int m = 0; m < kCount.m; ++m)
        ptx::mma_sync_tf32(accumulators_[m][n], a[m], b_low, b_high);
    }
  }

  template <class Step>
  __device__ __forceinline__ void add_mma(const Step& stage, int depth) {
    const int lane = ptx::lane_index();
    std::uint32_t a[kCount.m][4];
#pragma unroll
    for (int m = 0; m < kCount.m; ++m) {
      const int row = first_row_ + (m * kShape.m()) + (lane / 8 % 2 * 8) +
                      (Step::kRowsTransposed ? 0 : lane % 8);
      const int row_depth = depth + (lane / 16 * 8) + (Step::kRowsTransposed ? lane % 8 : 0);
      ptx::load_matrices<Step::kRowsTransposed>(a[m],
                                                ptx::shared_address(&stage.input(row, row_depth)));
    }
    // One ldmatrix serves two instructions' columns: (n, low depth), (n, high), (n + 1, low), ...
    const int column = first_column_ + (lane / 16 * 8) + (Step::kTransposed ? 0 : lane % 8);
    const int lane_depth = depth + (lane / 8 % 2 * 8) + (Step::kTransposed ? lane % 8 : 0);
#pragma unroll
    for (int n = 0; n < kCount.n; n += 2) {
      std::uint32_t b[4];
      ptx::load_matrices<Step::kTransposed>(
          b, ptx::shared_address(&stage.weight(column + (n * kShape.n()), lane_depth)));
#pragma unroll
      for (int m = 0; m < kCount.m; ++m) {
        ptx::mma_sync<C::kType>(accumulators_[m][n], a[m], b[0], b[1]);
        ptx::mma_sync<C::kType>(accumulators_[m][n + 1], a[m], b[2], b[3]);
      }
    }
  }

  int first_row_;
  int first_column_;
  float accumulators_[kCount.m][kCount.n][kShape.output_per_thread()] = {};
};

/// The whole block calls load(stage, step), which starts a step's copies, and stages - 1 steps
/// later multiply(stage, step). One block barrier a step says both that the step's copies have
/// landed and that the stage of the step before is free for the next. There is one before the first
/// load, and one after the last product.
template <class Load, class Multiply>
__device__ __forceinline__ void run_steps(int stages, int steps, Load load, Multiply multiply) {
  static_assert(kMaxStages == 4);
  // The first steps only load.
#pragma unroll 1
  for (int step = 1 - stages; step < steps; ++step) {
    if (stages == 2) ptx::wait_for_copies<0>();
    if (stages == 3) ptx::wait_for_copies<1>();
    if (stages == 4) ptx::wait_for_copies<2>();
    __syncthreads();
    const int ahead = step + stages - 1;
    if (ahead < steps) load(ahead % stages, ahead);
    ptx::commit_copies();
    if (step >= 0) multiply(step % stages, step);
  }
  __syncthreads();
}

/// The whole block multiplies one plain tile into shared.accumulators. load(stage, first depth)
/// starts a stage's copies.
template <class C, class Load>
__device__ __forceinline__ void multiply_tile(Shared<C>& shared, int rows, int depth, Load load) {
  WarpMma<C> product(ptx::warp_index());
  run_steps(
      C::kStages, ceil_div(depth, C::kTile.k),
      [&](int stage, int step) { load(shared.stages[stage], step * C::kTile.k); },
      [&](int stage, int /*step*/) { product.add(shared.stages[stage], rows); });
  product.for_each_accumulator([&](int row, int column, float2 accumulators) {
    *reinterpret_cast<float2*>(&shared.accumulators[row][column]) = accumulators;
  });
  __syncthreads();
}

}  // namespace evenmoe::detail::portable
