// One warp's share of a tile: on tensor cores for 16-bit types, and in true fp32 on the ordinary
// cores, with the sums laid out alike.
#pragma once

#include <cstdint>

#include "cuda/portable/config.cuh"
#include "cuda/ptx/async_copy.cuh"
#include "cuda/ptx/fragments.cuh"

namespace evenmoe::detail::portable {

template <class C>
class WarpProduct {
 public:
  __device__ explicit WarpProduct(int warp)
      : first_row_(warp / C::kWarps.n * C::kWarpTile.m),
        first_column_(warp % C::kWarps.n * C::kWarpTile.n) {}

  __device__ __forceinline__ void add(const Stage<C>& stage, int rows) {
    if (first_row_ >= rows) return;
    if constexpr (C::kType == DType::kFloat32) {
#pragma unroll 2
      for (int depth = 0; depth < C::kTile.k; ++depth) add_fp32(stage, depth);
    } else {
#pragma unroll
      for (int depth = 0; depth < C::kTile.k; depth += kShape.k()) add_mma(stage, depth);
    }
  }

  __device__ __forceinline__ void spill(Shared<C>& shared) const {
    for_each_pair([&](int m, int n, int half) {
      *reinterpret_cast<float2*>(&shared.sums[row_of(m, half)][column_of(n)]) = {
          sums_[m][n][2 * half], sums_[m][n][(2 * half) + 1]};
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

  static __device__ const auto& input(const Stage<C>& stage, int row, int depth) {
    return C::kRowsTransposed ? stage.rows[depth][row] : stage.rows[row][depth];
  }
  static __device__ const auto& weight(const Stage<C>& stage, int column, int depth) {
    return C::kTransposed ? stage.weights[depth][column] : stage.weights[column][depth];
  }

  __device__ __forceinline__ void add_fp32(const Stage<C>& stage, int depth) {
    for_each_pair([&](int m, int n, int half) {
#pragma unroll
      for (int side = 0; side < 2; ++side) {
        float& sum = sums_[m][n][(2 * half) + side];
        sum = fmaf(input(stage, row_of(m, half), depth), weight(stage, column_of(n) + side, depth),
                   sum);
      }
    });
  }

  __device__ __forceinline__ void add_mma(const Stage<C>& stage, int depth) {
    const int lane = ptx::lane_index();
    std::uint32_t a[kCount.m][4];
#pragma unroll
    for (int m = 0; m < kCount.m; ++m) {
      const int row =
          first_row_ + (m * kShape.m()) + (lane / 8 % 2 * 8) + (C::kRowsTransposed ? 0 : lane % 8);
      const int row_depth = depth + (lane / 16 * 8) + (C::kRowsTransposed ? lane % 8 : 0);
      ptx::load_matrices<C::kRowsTransposed>(a[m],
                                             ptx::shared_address(&input(stage, row, row_depth)));
    }
    // One ldmatrix serves two instructions' columns: (n, low depth), (n, high), (n + 1, low), ...
    const int column = first_column_ + (lane / 16 * 8) + (C::kTransposed ? 0 : lane % 8);
    const int lane_depth = depth + (lane / 8 % 2 * 8) + (C::kTransposed ? lane % 8 : 0);
#pragma unroll
    for (int n = 0; n < kCount.n; n += 2) {
      std::uint32_t b[4];
      ptx::load_matrices<C::kTransposed>(
          b, ptx::shared_address(&weight(stage, column + (n * kShape.n()), lane_depth)));
#pragma unroll
      for (int m = 0; m < kCount.m; ++m) {
        ptx::mma_sync<C::kType>(sums_[m][n], a[m], b[0], b[1]);
        ptx::mma_sync<C::kType>(sums_[m][n + 1], a[m], b[2], b[3]);
      }
    }
  }

  int first_row_;
  int first_column_;
  float sums_[kCount.m][kCount.n][kShape.output_per_thread()] = {};
};

/// The whole block multiplies one tile into shared.sums. load(stage, first depth) starts a stage's
/// copies. One block barrier a step says both that the step's have landed and that the stage of the
/// step before is free for the next.
template <class C, class Load>
__device__ __forceinline__ void multiply_tile(Shared<C>& shared, int rows, int depth, Load load) {
  WarpProduct<C> product(ptx::warp_index());
  // The first steps only load.
#pragma unroll 1
  for (int step = 1 - C::kStages; step * C::kTile.k < depth; ++step) {
    ptx::wait_for_copies<C::kStages - 2>();
    __syncthreads();
    const int ahead = step + C::kStages - 1;
    if (ahead * C::kTile.k < depth) load(shared.stages[ahead % C::kStages], ahead * C::kTile.k);
    ptx::commit_copies();
    if (step >= 0) product.add(shared.stages[step % C::kStages], rows);
  }
  __syncthreads();
  product.spill(shared);
  __syncthreads();
}

}  // namespace evenmoe::detail::portable
