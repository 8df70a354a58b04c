// The grouped matmul on Hopper: persistent and warp-specialised, on wgmma and TMA.
//
// Layout. The product is computed transposed, but for the tallest fp8 tile. Weights take wgmma's
// fixed side of 64, and a group's rows take its n, which each tile picks for itself. So a ragged
// group wastes less than a granule of work, gate and up meet in one thread, and one kernel serves
// one token or thousands. A stage holds one step of depth: a swizzled 128-byte line of each row
// (two in MXFP4's lower tiles), and panels of 64 weight channels. The kinds of Operands differ in
// the panels and in the *_product.cuh that multiplies them.
//
// Warps. 0 loads weights. 1 walks the Layout and queues tiles. 2 and 3 load scales and rows,
// gathering them if asked to. Each further warpgroup is a consumer: it multiplies its panels by the
// rows, and stores.
//
// Barriers.
//   tile_full   The scheduler has written a tile.
//   tile_free   Every other warp is done with it.
//   tile_wanted The weight loader nears the end of its tile, so the scheduler claims the next.
//   claim_full  The cluster's first block has sent the second the unit that it claimed.
//   stage_full  The boxes' bytes have landed, and all threads' copies of rows and scales.
//   stage_free  Every consumer warp in the cluster is done with the stage; see stages.cuh.
// The blocks of a cluster meet at the start, so that the barriers exist, and at the end, so that
// none leaves while the other still signals it.
//
// Overlap with the kernel before. The row loaders always wait for it. The scheduler does unless it
// is a matmul on the same Layout, and all other warps follow the scheduler's tiles. The kernel
// after is released only by a warp that has waited, which makes the exception sound.
#pragma once

#include <algorithm>
#include <cstddef>
#include <type_traits>

#include "cuda/sm90/epilogue.cuh"
#include "cuda/sm90/fp8_product.cuh"
#include "cuda/sm90/launch.hpp"
#include "cuda/sm90/loaders.cuh"
#include "cuda/sm90/mxfp4_product.cuh"
#include "cuda/sm90/plain_product.cuh"
#include "cuda/sm90/upright_epilogue.cuh"

namespace evenmoe::detail::sm90 {

// The gather's pointers against the sums, out of what each warpgroup is launched with.
template <class C>
inline constexpr int kProducerRegisters = C::kTile.n > 16 ? 56 : 40;
template <class C>
inline constexpr int kLaunchRegisters = 65536 / (C::kThreads * C::kBlocksPerSm) / 8 * 8;
template <class C>
inline constexpr int kConsumerRegisters =
    kLaunchRegisters<C> + ((kLaunchRegisters<C> - kProducerRegisters<C>) / C::kConsumers / 8 * 8);

template <class C>
__device__ __forceinline__ void produce(const Arguments& arguments, Shared<C>& shared, int warp) {
  if (warp == 0) {
    load_weights(arguments, shared);
  } else if (warp == 1) {
    const bool leads = !arguments.job().follows_matmul;
    if (leads) ptx::wait_for_predecessor();
    schedule_tiles(arguments, shared);
    // Not before the last loads: the next matmul's weights would only take their bandwidth.
    if (leads) ptx::release_successor();
  } else {
    ptx::wait_for_predecessor();
    if (arguments.job().follows_matmul) ptx::release_successor();
    if (arguments.gathers()) {
      gather_rows(arguments, shared);
    } else {
      load_rows(arguments, shared, warp == 3);
    }
    ptx::commit_copies();
    ptx::wait_for_copies<0>();
  }
}

/// Multiplies one tile with the narrowest instruction that covers its rows.
template <class C, int kRows = C::kTile.n>
__device__ __forceinline__ void multiply(Sums<C>& sums, Stages<C>& stages, int rows,
                                         const PackedOffsets<C>& places) {
  if constexpr (kRows > C::kGranule) {
    if (rows <= kRows - C::kGranule)
      return multiply<C, kRows - C::kGranule>(sums, stages, rows, places);
  }
  if constexpr (C::kUpright) {
    multiply_fp8_upright<C, kRows>(sums, stages);
  } else if constexpr (C::kScaled) {
    multiply_fp8<C, kRows>(sums, stages);
  } else if constexpr (C::kPacked) {
    multiply_mxfp4<C, kRows>(sums, stages, places);
  } else {
    multiply_plain<C, kRows>(sums, stages);
  }
}

template <class C>
__device__ __forceinline__ void consume(const Arguments& arguments, Shared<C>& shared, int warp) {
  const int consumer = warp / 4;
  Stages<C> stages(arguments, shared, consumer);
  Sums<C> sums = {};
  for_each_tile(shared, [&](const WorkTile& tile) {
    const TileOutput<C> out{arguments, tile, shared, stages, consumer, warp % 4};
    const std::conditional_t<C::kUpright, UprightEpilogue<C>, Epilogue<C>> epilogue(out);
    // The backward epilogue needs the sums' registers, so there too they must not be carried over.
    if constexpr ((C::kScaled && !C::kUpright) || C::kBackward) {
#pragma unroll
      for (auto& panel : sums) {
#pragma unroll
        for (float& sum : panel) sum = 0;
        pin<C::kSums>(panel);
      }
    }
    stages.begin(out.stages_needed());
    multiply<C>(sums, stages, tile.rows, PackedOffsets<C>(arguments.pairing, warp % 4, out.lane()));
    epilogue.store(sums);
  });
  ptx::wait_for_stores();
}

template <class C>
__global__ void __launch_bounds__(C::kThreads, C::kBlocksPerSm)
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
    if constexpr (C::kTile.n > 16 || C::kPacked) ptx::shrink_registers<kProducerRegisters<C>>();
    produce(arguments, shared, warp);
    if (arguments.cluster > 1) ptx::sync_cluster();
  } else {
    if constexpr (C::kTile.n > 16 || C::kPacked) ptx::grow_registers<kConsumerRegisters<C>>();
    consume(arguments, shared, warp - 4);
    if (arguments.cluster > 1) ptx::sync_cluster();
  }
}

template <class C>
void launch(const DownBackwardJob& both, Grid grid, const gpu::Queue& queue) {
  const MatmulJob& job = both.matmul;
  const Matrix output{.data = job.output, .row_stride = job.width, .dtype = C::kType};
  // A tile needs stages to hold; and with one a tile, a block could lap its partner's claims.
  const int least_steps = C::kHoldsStages || grid.cluster > 1 ? kMaxHeldStages : 1;
  Arguments arguments{.weights = weights_map(job, WeightSource::kParameters, C::kTile.k),
                      .output = ragged_map(output, job.max_rows, job.width, C::kSlabRows),
                      .backward = both,
                      .pairing = pairing_of(job),
                      .steps = std::max(ceil_div(job.depth, C::kTile.k), least_steps),
                      .channel_tiles = ceil_div(job.channels(), C::kTile.m),
                      .cluster = grid.cluster};
  if (job.pool.data != nullptr) arguments.pool = weights_map(job, WeightSource::kPool, C::kTile.k);
  for (int half = 0; job.pre_activation != nullptr && half < job.channels() / job.width; ++half) {
    const Matrix kept{.data = static_cast<std::uint16_t*>(job.pre_activation) + (half * job.width),
                      .row_stride = job.channels(),
                      .dtype = C::kType};
    arguments.pre_activation[half] = ragged_map(kept, job.max_rows, job.width, C::kSlabRows);
  }
  if (job.slots_per_input == 0) {
    arguments.input = ragged_map(job.input, job.max_rows, job.depth, C::kTile.n);
  }
  static_assert(sizeof(Shared<C>) <= ((228 / C::kBlocksPerSm) - 1) * 1024);
  gpu::launch(matmul_kernel<C>,
              {.grid = dim3(grid.blocks),
               .threads = C::kThreads,
               .shared_bytes = sizeof(Shared<C>),
               .cluster = grid.cluster},
              queue, arguments);
}

template <Problem kProblem, Kernel kKernel>
void launch_for_layout(const DownBackwardJob& job, const gpu::Queue& queue) {
  constexpr Schedule kSchedule = schedule_of(kProblem.operands, kKernel);
  const Grid grid = grid_of(job.matmul, kSchedule, queue.sms);
  if constexpr (kProblem.operands == Operands::kPlain) {
    if (is_transposed(job.matmul.weights))
      return launch<Config<kProblem, mma::Layout::kNN, kSchedule>>(job, grid, queue);
  }
  launch<Config<kProblem, mma::Layout::kTN, kSchedule>>(job, grid, queue);
}

template <Problem kProblem>
void matmul(const DownBackwardJob& job, Kernel kernel, const gpu::Queue& queue) {
  switch (kernel) {
    case Kernel::kHopperNarrow:
      return launch_for_layout<kProblem, Kernel::kHopperNarrow>(job, queue);
    case Kernel::kHopperMedium:
      return launch_for_layout<kProblem, Kernel::kHopperMedium>(job, queue);
    default: return launch_for_layout<kProblem, Kernel::kHopperWide>(job, queue);
  }
}

}  // namespace evenmoe::detail::sm90
