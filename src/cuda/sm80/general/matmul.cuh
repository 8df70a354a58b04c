// The last resort: the grouped matmul for any type, format, stride and width. Plain jobs
// have kernels compiled for their whole launch; the general kernel takes the others. The two share
// the scheduler, the steps, the product and the epilogue, and tiles.hpp chooses between them.
//
// Layout. A stage holds a tile's rows and weights for one step of depth, in padded lines; the
// weights keep the orientation that they have in memory. A narrow operand is staged as it is
// stored, and widened one step at a time into lines of its own. The accumulators pass through
// shared memory on their way out, over the stages, so the epilogue is free to pair any two columns.
//
// Warps. All load, widen, multiply and store, and each finds the block's tiles for itself.
//
// Barriers. Block-wide alone: those of run_steps, one in a step between widening and the product,
// one after a subtile's accumulators are written, and one before the next subtile's are.
#pragma once

#include <cstddef>
#include <cstdint>
#include <variant>

#include "cuda/kernels.hpp"
#include "cuda/sm80/general/general_tile.cuh"
#include "evenmoe/error.hpp"

namespace evenmoe::detail::portable {

template <class C>
__global__ void __launch_bounds__(C::kThreads, blocks_per_sm(false, C::kTile.m))
    matmul_kernel(const __grid_constant__ Arguments arguments) {
  using Element = typename C::Element;
  extern __shared__ __align__(kChunkBytes) std::byte memory[];
  auto& shared = *reinterpret_cast<Shared<C>*>(memory);
  const MatmulJob& job = arguments.job;
  ptx::wait_for_predecessor();
  ptx::release_successor();

  gpu::TileScheduler<C::kTile.m, C::kWarpTile.m> scheduler(job.layout,
                                                           arguments.launch.channel_tiles, 1);
  for (int unit = ptx::block_index();; unit += ptx::block_count()) {
    const gpu::WorkTile tile = scheduler.find(unit, 0);
    if (!tile.exists()) return;
    const Loader<C> loader(arguments, shared, tile);
    multiply_tile(shared, tile.rows, job.depth,
                  [&](Stage<C>& stage, int depth) { loader.load(stage, depth); });
    const SubtileColumn<C> own(
        job, tile,
        {.accumulators = &shared.accumulators[0][0], .channels = C::kTile.n, .index = 0});
    if (!own.exists()) continue;
    own.store_values([&](std::int64_t row, int column, float value, bool live) {
      if (live)
        static_cast<Element*>(job.output)[(row * job.width) + column] = static_cast<Element>(value);
    });
  }
}

template <class C>
__global__ void __launch_bounds__(C::kThreads, blocks_per_sm(true, C::kTile.m))
    general_kernel(const __grid_constant__ Arguments arguments) {
  extern __shared__ __align__(kChunkBytes) std::byte memory[];
  const MatmulJob& job = arguments.job;
  ptx::wait_for_predecessor();
  ptx::release_successor();

  const int splits = job.partials != nullptr ? job.splits : 1;
  gpu::Encoder encoder(job.encoder,
                       {.data = job.output, .dtype = job.output_dtype, .width = job.width});
  gpu::TileScheduler<C::kTile.m, C::kWarpTile.m> scheduler(job.layout,
                                                           arguments.launch.channel_tiles, 1);
  for (std::int64_t unit = ptx::block_index();; unit += ptx::block_count()) {
    const gpu::WorkTile tile = scheduler.find(static_cast<int>(unit / splits), 0);
    if (!tile.exists()) break;
    GeneralTile<C>(arguments, memory, tile).run(static_cast<int>(unit % splits), splits, encoder);
  }
  encoder.report();
}

template <class C>
void start(const Arguments& arguments, const gpu::Queue& queue) {
  gpu::LaunchShape shape{.grid = dim3(arguments.launch.grid), .threads = C::kThreads};
  if constexpr (C::kGeneral) {
    shape.shared_bytes = arguments.launch.shared_bytes;
    gpu::launch(general_kernel<C>, shape, queue, arguments);
  } else {
    static_assert(sizeof(Shared<C>) <= kMaxSharedBytes && C::kTile.n == kTileChannels);
    shape.shared_bytes = sizeof(Shared<C>);
    gpu::launch(matmul_kernel<C>, shape, queue, arguments);
  }
}

template <DType kType, mma::TilePair kTiles>
void start_plain(const Arguments& arguments, const gpu::Queue& queue) {
  if (arguments.launch.transposed) {
    start<Config<kType, mma::Layout::kTT, kTiles>>(arguments, queue);
  } else {
    start<Config<kType, mma::Layout::kTN, kTiles>>(arguments, queue);
  }
}

// The other types' files may hand a job to this one, and must not compile it again.
extern template void matmul<DType::kFloat32>(const MatmulJob&, const gpu::Queue&);

template <DType kType>
void matmul(const MatmulJob& job, const gpu::Queue& queue) {
  const auto plan = plan_launch(job, queue.sms);
  // The operations refuse first, but a green context has fewer SMs than its device.
  if (const auto* refusal = std::get_if<BadSetting>(&plan)) {
    throw Error(ErrorCode::kInapplicable, concat("grouped_matmul: ", refusal->setting, " must ",
                                                 refusal->expected, ", got ", refusal->actual));
  }
  const Arguments arguments{.job = job, .launch = std::get<Launch>(plan)};
  const Launch& launch = arguments.launch;
  if constexpr (kType != DType::kFloat32) {
    if (launch.type == DType::kFloat32) return matmul<DType::kFloat32>(job, queue);
  }
  if (launch.grid == 0) return;
  if (!launch.general) {
    return launch.tile.m == kFewRows.cta.m ? start_plain<kType, kFewRows>(arguments, queue)
                                           : start_plain<kType, kManyRows>(arguments, queue);
  }
  switch (launch.tile.m) {
    case 16: return start<GeneralConfig<kType, 16>>(arguments, queue);
    case 32: return start<GeneralConfig<kType, 32>>(arguments, queue);
    case 64: return start<GeneralConfig<kType, 64>>(arguments, queue);
    default: return start<GeneralConfig<kType, kMaxTileRows>>(arguments, queue);
  }
}

}  // namespace evenmoe::detail::portable
