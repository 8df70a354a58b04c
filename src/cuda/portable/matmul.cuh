// The grouped matmul for any GPU from sm_80, and for any type, stride and width.
//
// Layout. A stage holds a tile's rows and weights for one step of depth, in padded lines; the
// weights keep the orientation that they have in memory. The sums pass through shared memory on
// their way out, over the stages, so the epilogue is free to pair any two columns.
//
// Warps. All four load, multiply and store, and each finds the block's tiles for itself.
//
// Barriers. Block-wide alone; see multiply_tile.
#pragma once

#include <algorithm>
#include <cstddef>

#include "cuda/kernels.hpp"
#include "cuda/portable/epilogue.cuh"
#include "cuda/portable/loader.cuh"
#include "cuda/portable/warp_product.cuh"

namespace evenmoe::detail::portable {

template <class C>
__global__ void __launch_bounds__(C::kThreads, 2)
    matmul_kernel(const __grid_constant__ Arguments arguments) {
  extern __shared__ __align__(mma::kCoreMatrixBytes) std::byte memory[];
  auto& shared = *reinterpret_cast<Shared<C>*>(memory);
  const MatmulJob& job = arguments.job;
  ptx::wait_for_predecessor();
  ptx::release_successor();

  gpu::TileScheduler<C::kTile.m, C::kWarpTile.m> scheduler(job.layout, arguments.channel_tiles, 1);
  for (int unit = ptx::block_index();; unit += ptx::block_count()) {
    const gpu::WorkTile tile = scheduler.find(unit, 0);
    if (!tile.exists()) return;
    const Loader<C> loader(arguments, shared, tile);
    multiply_tile(shared, tile.rows, job.depth,
                  [&](Stage<C>& stage, int depth) { loader.load(stage, depth); });
    store_tile(job, shared, tile);
  }
}

template <class C>
void launch(const MatmulJob& job, const gpu::Queue& queue) {
  const auto whole_pieces = [](std::int64_t elements) { return elements % C::kPiece == 0; };
  const ExpertWeights& weights = job.weights;
  const bool halves = job.activation.gated && !job.activation.interleaved;
  const bool weight_lines =
      C::kTransposed ? whole_pieces(weights.depth_stride) && (!halves || whole_pieces(job.width))
                     : weights.depth_stride == 1 && whole_pieces(weights.channel_stride);
  const Arguments arguments{.job = job,
                            .channel_tiles = ceil_div(job.channels(), C::kTile.n),
                            .input_in_pieces = has_whole_pieces<C>(job.input),
                            .weights_in_pieces = weight_lines &&
                                                 whole_pieces(weights.expert_stride) &&
                                                 is_aligned(weights.data, mma::kCoreMatrixBytes)};
  const auto blocks = std::min<std::int64_t>(
      2 * std::int64_t{queue.processors},
      gpu::most_units(job.layout, job.max_rows, C::kTile.m, arguments.channel_tiles));
  gpu::launch(matmul_kernel<C>,
              {.grid = dim3(blocks), .threads = C::kThreads, .shared_bytes = sizeof(Shared<C>)},
              queue, arguments);
}

template <DType kType, mma::TilePair kTiles>
void launch_for_layout(const MatmulJob& job, const gpu::Queue& queue) {
  static_assert(sizeof(Shared<Config<kType, mma::Layout::kTN, kTiles>>) <= 99 * 1024,
                "sm_86 gives a block no more shared memory");
  if (job.weights.channel_stride == 1 && job.weights.depth_stride != 1) {
    launch<Config<kType, mma::Layout::kTT, kTiles>>(job, queue);
  } else {
    launch<Config<kType, mma::Layout::kTN, kTiles>>(job, queue);
  }
}

template <DType kType>
void matmul(const MatmulJob& job, const gpu::Queue& queue) {
  if (job.max_rows / job.layout.max_groups < kFewRows.cta.m) {
    launch_for_layout<kType, kFewRows>(job, queue);
  } else {
    launch_for_layout<kType, kManyRows>(job, queue);
  }
}

}  // namespace evenmoe::detail::portable
