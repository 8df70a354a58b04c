// The grouped matmul on Hopper: persistent and warp-specialised, on wgmma and TMA.
//
// It is made of three policies. The mainloop (mainloop/) says how a kind of weights lies in shared
// memory and multiplies it; the epilogue (epilogue/) stores a tile; and the schedule
// (cooperative.cuh) deals the tiles to the consumers. The first two each declare their shared
// memory.
//
// Layout. A and B are swapped, but in the tallest fp8 tile: weights take wgmma's fixed m of 64, and
// a group's rows take its n, which each tile picks for itself. So a ragged group wastes less than a
// granule of work, gate and up meet in one thread, and one kernel serves one token or thousands. A
// stage holds one step of depth: a swizzled 128-byte line of each row (two in the lower 4-bit
// tiles), and MMA atoms of 64 weight channels. An adapter adds a few steps (update.cuh).
//
// Warps. 0 loads weights. 1 walks the Layout and queues tiles. 2 and 3 load scales and rows,
// gathering them if asked to. Each further warpgroup is a consumer: it multiplies its atoms by the
// rows, and stores. If the epilogue has warps of its own, they are the last warpgroup, and finish
// each tile after it is stored.
//
// Barriers.
//   tile_full   The scheduler has written a tile.
//   tile_free   Every other warp is done with it.
//   tile_wanted The weight loader nears the end of its tile, so the scheduler claims the next.
//   claim_full  The cluster's first block has sent the second the unit that it claimed.
//   stage_full  The boxes' bytes have landed, and all threads' copies of rows and scales.
//   stage_free  Every consumer warp in the cluster is done with the stage; see ring.cuh.
//   tile_stored Every consumer warp's stores of a tile are complete. Only for epilogue warps.
// The blocks of a cluster meet at the start, so that the barriers exist, and at the end, so that
// none leaves while the other still signals it.
//
// Overlap with the kernel before. The row loaders always wait for it. The scheduler does unless it
// is a matmul on the same Layout, and all other warps follow the scheduler's tiles. The kernel
// after is released only by a warp that has waited, which makes the exception sound. Beside a
// transfer between ranks (core/overlap.hpp), only the scheduler waits for that, after its last
// tile.
#pragma once

#include <algorithm>
#include <cstddef>

#include "cuda/sm90/cooperative.cuh"
#include "cuda/sm90/epilogue/backward.cuh"
#include "cuda/sm90/epilogue/forward.cuh"
#include "cuda/sm90/epilogue/unswapped.cuh"
#include "cuda/sm90/gather.cuh"
#include "cuda/sm90/launch.hpp"
#include "cuda/sm90/loaders.cuh"
#include "cuda/sm90/mainloop/expanding.cuh"
#include "cuda/sm90/mainloop/fp8.cuh"
#include "cuda/sm90/mainloop/packed_by_fp8.cuh"
#include "cuda/sm90/mainloop/packed_reader.cuh"
#include "cuda/sm90/mainloop/plain.cuh"

namespace evenmoe::detail::sm90 {

template <class Epilogue>
struct KernelArguments {
  Arguments common;
  typename Epilogue::Arguments epilogue;
};

template <class M, class Epilogue>
struct alignas(kSwizzlePeriod) Shared {
  Ring<M> ring;
  TileQueue<M::kTile.n == 16 && Epilogue::kForward && !M::kRowScales> queue;
  alignas(kSwizzlePeriod) typename Epilogue::Storage epilogue;
};

template <class M, class Epilogue>
struct Warpgroups {
  static constexpr int kOfEpilogue = kHasOwnWarps<Epilogue> ? 1 : 0;
  static constexpr int kCount = 1 + M::kConsumers + kOfEpilogue;
  static constexpr int kThreads = kCount * ptx::kWarpgroupSize;

  // The gather's pointers against the accumulators, out of what each warpgroup is launched with.
  static constexpr bool kMoveRegisters = M::kTile.n > 16 || M::kBlocksPerSm > 2;
  static constexpr int kLaunchRegisters = 65536 / (kThreads * M::kBlocksPerSm) / 8 * 8;
  static constexpr int kProducerRegisters = !kMayGather<M> ? 24 : M::kTile.n > 16 ? 56 : 40;
  static constexpr int kEpilogueRegisters = 72;
  static constexpr int kConsumerRegisters =
      ((kCount * kLaunchRegisters) - kProducerRegisters - (kOfEpilogue * kEpilogueRegisters)) /
      M::kConsumers / 8 * 8;
};

template <class Work, class Job, class Shared>
__device__ __forceinline__ void finish_tiles(const Job& job, Shared& shared) {
  ptx::RingCursor<kQueuedTiles> cursor;
  for_each_tile(shared.queue, [&](const WorkTile& tile) {
    const Work work(job, tile);
    shared.ring.tile_stored[cursor.index].wait(cursor.phase);
    cursor.advance();
    work.run();
  });
}

template <class M, class Queue>
__device__ __forceinline__ void produce(const Arguments& arguments, Ring<M>& ring, Queue& queue,
                                        int warp) {
  if (warp == 0) {
    load_weights(arguments, ring, queue);
  } else if (warp == 1) {
    const bool leads = !arguments.job.follows_matmul;
    if (leads) wait_for_inputs(arguments.job.overlap);
    schedule_tiles<M>(arguments, queue);
    if (arguments.job.overlap.with_transfer) ptx::wait_for_predecessor();
    // Not before the last loads: the next matmul's weights would only take their bandwidth.
    if (leads) ptx::release_successor();
  } else {
    wait_for_inputs(arguments.job.overlap);
    if (arguments.job.follows_matmul) ptx::release_successor();
    if (kMayGather<M> && arguments.gathers()) {
      gather_rows(arguments, ring, queue);
    } else {
      load_rows(arguments, ring, queue, warp == 3);
    }
    ptx::commit_copies();
    ptx::wait_for_copies<0>();
  }
}

template <class M, class Epilogue, class Schedule>
__global__ void __launch_bounds__(Warpgroups<M, Epilogue>::kThreads, M::kBlocksPerSm)
    matmul_kernel(const __grid_constant__ KernelArguments<Epilogue> all) {
  using Roles = Warpgroups<M, Epilogue>;
  extern __shared__ __align__(kSwizzlePeriod) std::byte memory[];
  auto& shared = *reinterpret_cast<Shared<M, Epilogue>*>(memory);
  const Arguments& arguments = all.common;
  const int warp = ptx::warp_index();
  if (ptx::thread_index() == 0) {
    constexpr int kReaders = Schedule::template kReaders<M>;
    constexpr int kLoaders = 3;
    shared.ring.init(arguments, kReaders);
    shared.queue.init(kReaders + kLoaders + (4 * Roles::kOfEpilogue));
    ptx::publish_mbarriers();
  }
  if (ptx::thread_index() == ptx::kWarpSize) {
    ptx::prefetch_tensor_map(arguments.weights);
    all.epilogue.prefetch();
    if (!arguments.gathers()) ptx::prefetch_tensor_map(arguments.input);
  }
  __syncthreads();
  if (arguments.cluster > 1) ptx::sync_cluster();

  if (warp < 4) {
    if constexpr (Roles::kMoveRegisters) ptx::shrink_registers<Roles::kProducerRegisters>();
    produce(arguments, shared.ring, shared.queue, warp);
    if (arguments.cluster > 1) ptx::sync_cluster();
  } else if (!kHasOwnWarps<Epilogue> || warp < 4 * (1 + M::kConsumers)) {
    if constexpr (Roles::kMoveRegisters) ptx::grow_registers<Roles::kConsumerRegisters>();
    Schedule::template consume<M, Epilogue>(arguments, all.epilogue, shared, warp - 4);
    if (arguments.cluster > 1) ptx::sync_cluster();
  } else if constexpr (kHasOwnWarps<Epilogue>) {
    if constexpr (Roles::kMoveRegisters) ptx::shrink_registers<Roles::kEpilogueRegisters>();
    finish_tiles<typename Epilogue::OwnWarps>(all.epilogue.job, shared);
    if (arguments.cluster > 1) ptx::sync_cluster();
  }
}

/// `whole` is the job as the epilogue takes it.
template <class M, template <class> class EpilogueOf, class Job>
void launch(const MatmulJob& job, const Job& whole, const gpu::Queue& queue) {
  using Epilogue = EpilogueOf<M>;
  const Grid grid = grid_of(job, M::kConfig, queue.sms);
  // A tile needs stages to lend; and with one a tile, a block could outrun its partner's claims.
  const int least_steps = M::kConfig.borrows() || grid.cluster > 1 ? kMaxHeldStages : 1;
  KernelArguments<Epilogue> all{
      .common = {.weights = weights_map(job, WeightSource::kParameters, M::kTile.k),
                 .job = job,
                 .pairing = pairing_of(job),
                 .steps = std::max(ceil_div(job.depth, M::kTile.k), least_steps),
                 .update_steps = ceil_div(job.update.rank, kUpdateDepth),
                 .channel_tiles = channel_tiles(job, M::kConfig),
                 .cluster = grid.cluster,
                 .streams_weights = streams_weights(job, M::kTile.n, queue.device->l2_bytes)},
      .epilogue = Epilogue::prepare(whole)};
  if (job.pool.data != nullptr) all.common.pool = weights_map(job, WeightSource::kPool, M::kTile.k);
  if (job.slots_per_input == 0)
    all.common.input = ragged_map(job.input, job.max_rows, job.depth, M::kTile.n);
  if (job.update.rank > 0) {
    const Matrix rows{
        .data = job.update.rows, .row_stride = job.update.rank, .dtype = job.output_dtype};
    all.common.update_rows = ragged_map(rows, job.max_rows, job.update.rank, M::kTile.n);
    all.common.factor = factor_map(job, WeightSource::kParameters);
    if (job.update.pool != nullptr) all.common.pool_factor = factor_map(job, WeightSource::kPool);
  }
  static_assert(Columns::kUnit % M::kTile.m == 0);
  static_assert(sizeof(Shared<M, Epilogue>) <= ((228 / M::kBlocksPerSm) - 1) * 1024);
  gpu::launch(matmul_kernel<M, Epilogue, Cooperative>,
              {.grid = dim3(grid.blocks),
               .threads = Warpgroups<M, Epilogue>::kThreads,
               .shared_bytes = sizeof(Shared<M, Epilogue>),
               .cluster = grid.cluster},
              queue, all);
}

template <DType kType, TileConfig kConfig, template <class> class Epilogue, class Job>
void launch_plain(const MatmulJob& job, const Job& whole, const gpu::Queue& queue) {
  if (is_transposed(job.weights))
    return launch<PlainMainloop<kType, mma::Layout::kNN, kConfig>, Epilogue>(job, whole, queue);
  launch<PlainMainloop<kType, mma::Layout::kTN, kConfig>, Epilogue>(job, whole, queue);
}

/// Calls visit<config>() for a tile that is known only at run time.
template <Operands kOperands, class Visit>
void with_tile(Kernel kernel, Visit visit) {
  if constexpr (!is_interleaved(kOperands)) {
    if (kernel == Kernel::kHopperNarrow)
      return visit.template operator()<tile_config(kOperands, Kernel::kHopperNarrow)>();
    if (kernel == Kernel::kHopperMedium)
      return visit.template operator()<tile_config(kOperands, Kernel::kHopperMedium)>();
  }
  visit.template operator()<tile_config(kOperands, Kernel::kHopperWide)>();
}

template <DType kType, Operands kOperands>
void matmul(const MatmulJob& job, Kernel kernel, const gpu::Queue& queue) {
  const auto launch_tile = [&]<TileConfig kConfig>() {
    if constexpr (kOperands == Operands::kPlain) {
      launch_plain<kType, kConfig, ForwardEpilogue>(job, job, queue);
    } else if constexpr (kOperands == Operands::kMxfp4ByFp8) {
      launch<ExpandingMainloop<Mxfp4ByFp8Reader<kType, kConfig>>, ForwardEpilogue>(job, job, queue);
    } else if constexpr (kOperands == Operands::kInt4ByFp8) {
      launch<Int4ByFp8Mainloop<kType, kConfig>, ForwardEpilogue>(job, job, queue);
    } else if constexpr (is_packed(kOperands)) {
      using Reader = PackedReader<kOperands, kType, kConfig>;
      launch<ExpandingMainloop<Reader>, ForwardEpilogue>(job, job, queue);
    } else if constexpr (kOperands != Operands::kFp8 && kOperands != Operands::kFp8Weights) {
      if constexpr (kOperands == Operands::kScaledFp8) {
        using MxReader = ByteReader<kOperands, kType, kConfig, /*kMx=*/true>;
        if (job.weights.encoding.traits.mx)
          return launch<ExpandingMainloop<MxReader>, ForwardEpilogue>(job, job, queue);
      }
      using Reader = ByteReader<kOperands, kType, kConfig>;
      launch<ExpandingMainloop<Reader>, ForwardEpilogue>(job, job, queue);
    } else if constexpr (kConfig.unswapped()) {
      if (job.update.rank > 0)
        return launch<UnswappedFp8Mainloop<kType, kConfig, true>, UnswappedEpilogue>(job, job,
                                                                                     queue);
      launch<UnswappedFp8Mainloop<kType, kConfig, false>, UnswappedEpilogue>(job, job, queue);
    } else {
      constexpr DType kRows = kOperands == Operands::kFp8 ? DType::kFloat8E4M3 : kType;
      launch<Fp8Mainloop<kType, kRows, kConfig>, ForwardEpilogue>(job, job, queue);
    }
  };
  if constexpr (kOperands == Operands::kPlain) {
    if (takes_shallow_wide(job, kernel)) return launch_tile.template operator()<kShallowWide>();
  } else if constexpr (is_packed(kOperands) && !is_interleaved(kOperands)) {
    if (takes_tall_medium(job, kernel)) return launch_tile.template operator()<kTallMedium>();
  }
  with_tile<kOperands>(kernel, launch_tile);
}

template <DType kType>
void down_backward(const DownBackwardJob& job, Kernel kernel, const gpu::Queue& queue) {
  with_tile<Operands::kPlain>(kernel, [&]<TileConfig kConfig>() {
    launch_plain<kType, kConfig, BackwardEpilogue>(job.matmul, job, queue);
  });
}

}  // namespace evenmoe::detail::sm90
