// The grouped matmul on Hopper: persistent and warp-specialised, on wgmma and the copy engine.
//
// Layout. The product is computed transposed. Weights take wgmma's fixed side of 64, and a group's
// rows take its n, which each tile picks for itself. So a ragged group wastes less than a granule
// of work, gate and up meet in one thread, and one kernel serves one token or thousands. A stage
// holds 64 of depth: panels of 64 weight channels, then the rows, all in swizzled 128-byte lines.
//
// Warps. 0 loads weights. 1 walks the Layout and queues tiles. 2 and 3 load rows, gathering them if
// asked to. Each further warpgroup is a consumer: it multiplies its panels by the rows, and stores.
//
// Barriers.
//   tile_full   The scheduler has written a tile.
//   tile_free   Every other warp has read it.
//   tile_wanted The weight loader nears the end of its tile, so the scheduler claims the next.
//   claim_full  The cluster's first block has sent the second the unit that it claimed.
//   stage_full  The weights' bytes have landed, and the rows' bytes or all gathering threads'
//   copies. stage_free  Every consumer warp in the cluster is done with the stage; see
//   MainLoop::multiply.
// The blocks of a cluster meet at the start, so that the barriers exist, and at the end, so that
// none leaves while the other still signals it.
//
// Overlap with the kernel before. The row loaders always wait for it. The scheduler does unless it
// is a matmul on the same Layout, and all other warps follow the scheduler's tiles. The kernel
// after is released once the scheduler is past that point, which makes the exception sound.
#pragma once

#include <algorithm>
#include <cstddef>

#include "cuda/kernels.hpp"
#include "cuda/sm90/epilogue.cuh"
#include "cuda/sm90/loaders.cuh"

namespace evenmoe::detail::sm90 {

// With two consumers: the gather's pointers against the sums, out of 3 * 168.
inline constexpr int kProducerRegisters = 56;
inline constexpr int kConsumerRegisters = 224;

template <class C>
__device__ __forceinline__ void produce(const Arguments& arguments, Shared<C>& shared, int warp) {
  if (warp == 0) {
    load_weights(arguments, shared);
  } else if (warp == 1) {
    if (!arguments.job.follows_matmul) ptx::wait_for_predecessor();
    ptx::release_successor();
    schedule_tiles(arguments, shared);
  } else {
    ptx::wait_for_predecessor();
    if (arguments.gathers()) {
      gather_rows(arguments, shared);
    } else {
      load_rows(arguments, shared, warp == 3);
    }
  }
}

template <class C>
__device__ __forceinline__ void consume(const Arguments& arguments, Shared<C>& shared, int warp) {
  const int consumer = warp / 4;
  MainLoop<C> loop(arguments, shared, consumer);
  for_each_tile(shared, [&](const WorkTile& tile) {
    const Epilogue<C> epilogue(arguments, tile, consumer, warp % 4);
    // Zeroed, not carried over and ignored, so that the epilogue's last step may use their
    // registers.
    Sums<C> sums = {};
#pragma unroll
    for (auto& panel : sums) {
#pragma unroll
      for (float& sum : panel) ptx::pin(sum);
    }
    loop.multiply(sums, tile.rows, epilogue.stages_needed());
    epilogue.store(sums, shared, loop);
  });
  ptx::wait_for_stores();
}

template <class C>
__global__ void __launch_bounds__(C::kThreads, C::kBlocksPerProcessor)
    matmul_kernel(const __grid_constant__ Arguments arguments) {
  extern __shared__ __align__(kSwizzlePeriod) std::byte memory[];
  auto& shared = *reinterpret_cast<Shared<C>*>(memory);
  const int warp = ptx::warp_index();
  if (ptx::thread_index() == 0) shared.init(arguments);
  if (ptx::thread_index() == ptx::kWarpSize) {
    ptx::prefetch_tensor_map(arguments.weights);
    ptx::prefetch_tensor_map(arguments.output);
    if (!arguments.gathers()) ptx::prefetch_tensor_map(arguments.input);
  }
  __syncthreads();
  if (arguments.cluster > 1) ptx::sync_cluster();

  if (warp < 4) {
    if constexpr (C::kConsumers > 1) ptx::shrink_registers<kProducerRegisters>();
    produce(arguments, shared, warp);
    if (arguments.cluster > 1) ptx::sync_cluster();
  } else {
    if constexpr (C::kConsumers > 1) ptx::grow_registers<kConsumerRegisters>();
    consume(arguments, shared, warp - 4);
    if (arguments.cluster > 1) ptx::sync_cluster();
  }
}

template <class C>
void launch(const DownBackwardJob& both, int cluster, const gpu::Queue& queue) {
  const MatmulJob& job = both.matmul;
  const Matrix output{.data = job.output, .row_stride = job.width};
  Arguments arguments{.weights = weights_map(job, WeightSource::kParameters),
                      .output = ragged_map(output, job.max_rows, job.width, C::kSlabRows),
                      .job = job,
                      .backward = both,
                      .pairing = pairing_of(job),
                      .steps = std::max(ceil_div(job.depth, C::kTile.k), kMostHeldStages),
                      .channel_tiles = ceil_div(job.channels(), C::kTile.m),
                      .cluster = cluster};
  if (job.pool.data != nullptr) arguments.pool = weights_map(job, WeightSource::kPool);
  for (int half = 0; job.pre_activation != nullptr && half < job.channels() / job.width; ++half) {
    const Matrix kept{.data = static_cast<std::uint16_t*>(job.pre_activation) + (half * job.width),
                      .row_stride = job.channels()};
    arguments.pre_activation[half] = ragged_map(kept, job.max_rows, job.width, C::kSlabRows);
  }
  if (job.slots_per_input == 0) {
    arguments.input = ragged_map(job.input, job.max_rows, job.depth, C::kTile.n);
  }
  const auto clusters = std::min<std::int64_t>(
      queue.processors / cluster,
      gpu::most_units(job.layout, job.max_rows, cluster * C::kTile.n, arguments.channel_tiles));
  gpu::launch(matmul_kernel<C>,
              {.grid = dim3(clusters * cluster),
               .threads = C::kThreads,
               .shared_bytes = sizeof(Shared<C>),
               .cluster = cluster},
              queue, arguments);
}

template <DType kType, Schedule kSchedule>
void launch_for_layout(const DownBackwardJob& job, int cluster, const gpu::Queue& queue) {
  if (is_transposed(job.matmul.weights)) {
    launch<Config<kType, mma::Layout::kNN, kSchedule>>(job, cluster, queue);
  } else {
    launch<Config<kType, mma::Layout::kTN, kSchedule>>(job, cluster, queue);
  }
}

template <DType kType>
void matmul(const DownBackwardJob& job, Kernel kernel, const gpu::Queue& queue) {
  if (kernel != Kernel::kHopperNarrow) {
    launch_for_layout<kType, kWide>(job, kernel == Kernel::kHopperPaired ? 2 : 1, queue);
  } else {
    launch_for_layout<kType, kNarrow>(job, 1, queue);
  }
}

}  // namespace evenmoe::detail::sm90
