// A parameter's gradient from fp8 operands, which RoundColumnsJob has laid out as CodeTiles.
//
// Layout. The tiles are those of gradient_tiles.cuh. A stage holds a block of 128 rows: one
// CodeTile of the gathered factor and two of the sorted one, each a single run of bytes that wgmma
// reads as it lies. Each block of the cluster brings one of the latter to both. A block of rows is
// multiplied apart, then scaled and added in fp32, as in mainloop/fp8.cuh. That sets the pace, and
// takes one instruction for each sum where the sorted columns have a common scale, or else two.
//
// Warps. 0 loads, and 1 queues tiles. Each further warpgroup is a consumer with 64 gathered
// columns. While one adds or stores, the other multiplies.
//
// Barriers.
//   full  The three CodeTiles have landed.
//   free  Every consumer warp of the cluster is done with the stage.
// Those of the queue are as in matmul.cuh, and so are the blocks' meetings at the start and the
// end.
#include <cstddef>
#include <cstdint>

#include "cuda/ptx/wgmma.cuh"
#include "cuda/sm90/gradient_tiles.cuh"
#include "cuda/sm90/launch.hpp"
#include "cuda/sm90/tensor_maps.hpp"

namespace evenmoe::detail::sm90 {
namespace {

constexpr mma::Shape kShape{mma::Arch::kHopper, 64, kFp8Block, 32};
constexpr int kConsumers = kGradientTile.m / kShape.m();
constexpr int kHalves = kGradientTile.n / kShape.n();
constexpr int kPartial = kShape.output_per_thread();
constexpr int kThreads = (kConsumers + 1) * ptx::kWarpgroupSize;
constexpr int kStages = 3;
static_assert(kGradientTile.m == kFp8Block && kHalves == kGradientCluster);

using Held = HeldBoxes<DType::kBFloat16, kHalves * kPartial>;
using Cursor = ptx::RingCursor<kStages>;

struct Fp8GradientArguments {
  CUtensorMap out;
  WeightGradientJob job;
};

struct Stage {
  CodeTile gathered;
  CodeTile sorted[kHalves];
};

struct alignas(kSwizzlePeriod) Fp8GradientShared {
  std::byte boxes[kConsumers][kHalves][Held::kBoxes][kBoxBytes];
  Stage stages[kStages];
  ptx::Mbarrier full[kStages];
  ptx::Mbarrier free[kStages];
  GradientQueue queue;
};

__device__ void load(const WeightGradientJob& job, Fp8GradientShared& shared) {
  constexpr std::uint16_t kBothBlocks = 0b11;
  const int gathered_tiles = ceil_div(job.gathered.width, kFp8Block);
  const int sorted_tiles = ceil_div(job.sorted_width, kFp8Block);
  Cursor cursor;
  for_each_tile(shared.queue, [&](const GradientTile tile) {
    // Past the last columns any will do, since those sums are never stored.
    const auto first_of = [&](const void* data, int tiles, int index) {
      return static_cast<const CodeTile*>(data) + (std::int64_t{tile.first_block} * tiles) +
             min(index, tiles - 1);
    };
    const CodeTile* gathered =
        first_of(job.gathered.matrix.data, gathered_tiles, tile.corner.i / kFp8Block);
    const CodeTile* sorted =
        first_of(job.sorted.data, sorted_tiles, (tile.corner.j / kFp8Block) + rank_in_cluster());
    const int steps = ceil_div(tile.rows, kFp8Block);
#pragma unroll 1
    for (int step = 0; step < steps;
         ++step, cursor.advance(), gathered += gathered_tiles, sorted += sorted_tiles) {
      shared.free[cursor.index].wait(cursor.phase ^ 1U);
      if (!ptx::elect_lane()) continue;
      if (step == max(0, steps - kStepsToFindTile)) shared.queue.tile_wanted.arrive();
      Stage& stage = shared.stages[cursor.index];
      ptx::Mbarrier& full = shared.full[cursor.index];
      full.arrive_expecting(sizeof stage);
      ptx::multicast_bytes(&stage.sorted[rank_in_cluster()], sorted, sizeof(CodeTile), full,
                           kBothBlocks);
      ptx::load_bytes(&stage.gathered, gathered, sizeof(CodeTile), full);
    }
  });
}

/// Without a swizzle: eight columns' runs are a core matrix, and a slice is two runs.
__device__ __forceinline__ std::uint64_t describe(const CodeTile& tile, int column) {
  return mma::SharedDescriptor{.address = ptx::shared_address(tile.codes[0][column]),
                               .leading_offset = sizeof tile.codes[0],
                               .stride = 8 * CodeTile::kRun}
      .encode();
}

/// One half of a consumer's sums, for one step. `row` is the lane's first gathered column.
template <int kHalf>
__device__ __forceinline__ void add_block(float (&accumulators)[kHalves * kPartial],
                                          const Stage& stage, int consumer, int row) {
  constexpr int kSliceStride = kShape.k() * kFp8Block / mma::kCoreMatrixBytes;
  const std::uint64_t gathered = describe(stage.gathered, consumer * kShape.m());
  const std::uint64_t sorted = describe(stage.sorted[kHalf], 0);
  float partial[kPartial];
  ptx::begin_wgmma();
#pragma unroll
  for (int slice = 0; slice < kFp8Block / kShape.k(); ++slice) {
    ptx::wgmma<kShape.code(), DType::kFloat8E4M3, mma::Layout::kTN>(
        partial, gathered + (slice * kSliceStride), sorted + (slice * kSliceStride), slice > 0);
  }
  ptx::commit_wgmma();
  const float* of_rows = &stage.gathered.scales[CodeTile::scale_index(row)];
  const float rows[] = {of_rows[0], of_rows[CodeTile::scale_index(8)]};
  const float common = stage.sorted[kHalf].common_scale;
  ptx::wait_for_wgmma<0>();
#pragma unroll
  for (float& sum : partial) ptx::pin(sum);
  float* const sums = &accumulators[kHalf * kPartial];
  if (common != 0) {
    const float factors[] = {rows[0] * common, rows[1] * common};
#pragma unroll
    for (int at = 0; at < kPartial; ++at)
      sums[at] = fmaf(partial[at], factors[at / 2 % 2], sums[at]);
  } else {
    const auto* of_columns =
        reinterpret_cast<const gpu::Vector<float, 4>*>(stage.sorted[kHalf].scales) +
        (ptx::lane_index() % 4);
#pragma unroll
    for (int run = 0; run < kPartial / 8; ++run) {
      const gpu::Vector<float, 4> columns = of_columns[4 * run];
#pragma unroll
      for (int at = 8 * run; at < 8 * (run + 1); ++at) {
        sums[at] =
            fmaf(partial[at] * rows[at / 2 % 2], columns.at[(at / 4 % 2 * 2) + (at % 2)], sums[at]);
      }
    }
  }
#pragma unroll
  for (int index = 0; index < kPartial; ++index) ptx::pin(accumulators[(kHalf * kPartial) + index]);
}

__device__ __forceinline__ void consume(const Fp8GradientArguments& arguments,
                                        Fp8GradientShared& shared, int warp) {
  const int consumer = warp / 4;
  const int row = (16 * warp) + (ptx::lane_index() / 4);
  Cursor cursor;
  for_each_tile(shared.queue, [&](const GradientTile& tile) __attribute__((always_inline)) {
    float accumulators[kHalves * kPartial] = {};
#pragma unroll 1
    for (int left = tile.rows; left > 0; left -= kFp8Block, cursor.advance()) {
      shared.full[cursor.index].wait(cursor.phase);
      add_block<0>(accumulators, shared.stages[cursor.index], consumer, row);
      add_block<1>(accumulators, shared.stages[cursor.index], consumer, row);
      __syncwarp();
      ptx::Mbarrier& free = shared.free[cursor.index];
      if (ptx::lane_index() < kGradientCluster) free.arrive_on(ptx::lane_index());
      ptx::arrive_for_racecheck(free);
    }

    GradientCorner corner = tile.corner;
    corner.i += consumer * kShape.m();
    if (tile.is_fp32) return store_fp32(accumulators, arguments.job, corner, warp % 4);
    Held held(arguments.job, arguments.out, consumer, warp % 4);
    held.take(accumulators, corner, /*is_fp32=*/false);
    held.store<0, 1>(shared.boxes[consumer][0]);
    held.store<1, 1>(shared.boxes[consumer][1]);
  });
  ptx::wait_for_stores();
}

__global__ void __launch_bounds__(kThreads, 1)
    fp8_gradient_kernel(const __grid_constant__ Fp8GradientArguments arguments) {
  extern __shared__ __align__(kSwizzlePeriod) std::byte memory[];
  auto& shared = *reinterpret_cast<Fp8GradientShared*>(memory);
  const int warp = ptx::warp_index();
  if (ptx::thread_index() == 0) {
    for (int stage = 0; stage < kStages; ++stage) {
      shared.full[stage].init(1);
      shared.free[stage].init(4 * kConsumers * (kGradientCluster + ptx::kRacecheckArrivals));
    }
    shared.queue.init(1 + (4 * kConsumers));
    ptx::publish_mbarriers();
  }
  ptx::sync_cluster();
  ptx::release_successor();
  wait_for_inputs(arguments.job.overlap);
  if (warp < 4) {
    ptx::shrink_registers<40>();
    if (warp == 0) load(arguments.job, shared);
    if (warp == 1) schedule_gradient_tiles(arguments.job, shared.queue);
    ptx::sync_cluster();
  } else {
    ptx::grow_registers<232>();
    consume(arguments, shared, warp - 4);
    ptx::sync_cluster();
  }
}

}  // namespace

void fp8_weight_gradient(const WeightGradientJob& job, const gpu::Queue& queue) {
  gpu::launch(fp8_gradient_kernel,
              {.grid = gradient_grid(job, queue.sms),
               .threads = kThreads,
               .shared_bytes = sizeof(Fp8GradientShared),
               .cluster = kGradientCluster},
              queue, Fp8GradientArguments{.out = gradient_map(job), .job = job});
}

}  // namespace evenmoe::detail::sm90
