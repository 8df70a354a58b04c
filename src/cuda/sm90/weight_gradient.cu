// A parameter's gradient on Hopper: a persistent matmul whose depth is a group's rows.
//
// Layout. A tile is 128 columns of the gathered factor by 256 of the sorted one. A stage holds 64
// rows of both, a row to a swizzled line, in boxes of 64 columns; wgmma reads both transposed.
// Dead rows, and those past the group's end, are zeros. The two blocks of a cluster take
// neighbouring tiles and share the sorted factor by multicast.
//
// Warps. 0 loads the sorted factor, 1 queues tiles, and 2 and 3 gather the other factor. Each
// further warpgroup is a consumer with one gathered box. It stores a tile while it multiplies the
// next.
//
// Barriers.
//   full  The sorted bytes have landed, and all gathering threads' copies.
//   free  Every consumer warp of the cluster is done with the stage.
// Those of the queue are as in matmul.cuh, and so are the blocks' meetings at the start and the
// end.
#include <algorithm>
#include <cstddef>
#include <cstdint>

#include "cuda/ptx/async_copy.cuh"
#include "cuda/ptx/wgmma.cuh"
#include "cuda/sm90/gradient_store.cuh"
#include "cuda/sm90/gradient_tiles.cuh"
#include "cuda/sm90/launch.hpp"
#include "cuda/sm90/tensor_maps.hpp"

namespace evenmoe::detail::sm90 {
namespace {

constexpr mma::Tile kTile = kGradientTile;
constexpr mma::Shape kShape{mma::Arch::kHopper, 64, kTile.n, 16};
constexpr int kConsumers = kTile.m / kShape.m();
constexpr int kSortedBoxes = kTile.n / kLineElements;
constexpr int kThreads = (kConsumers + 1) * ptx::kWarpgroupSize;
constexpr int kGatherers = 2 * ptx::kWarpSize;
constexpr int kStages = 4;
constexpr int kCluster = kGradientCluster;

struct GradientArguments {
  CUtensorMap sorted;
  CUtensorMap out;  ///< Unused for fp32.
  WeightGradientJob job;
};

struct alignas(kSwizzlePeriod) GradientShared {
  struct Stage {
    std::byte gathered[kConsumers][kBoxBytes];
    std::byte sorted[kSortedBoxes][kBoxBytes];
  };

  Stage stages[kStages];
  std::byte boxes[kConsumers][2][kBoxBytes];
  ptx::Mbarrier full[kStages];
  ptx::Mbarrier free[kStages];
  GradientQueue queue;
};

using Cursor = ptx::RingCursor<kStages>;

__device__ void load_sorted(const GradientArguments& arguments, GradientShared& shared) {
  constexpr std::uint16_t kBothBlocks = 0b11;
  Cursor cursor;
  for_each_tile(shared.queue, [&](const GradientTile tile) {
    const int ask_at = max(0, ceil_div(tile.rows, kTile.k) - kStepsToFindTile) * kTile.k;
#pragma unroll 1
    for (int done = 0; done < tile.rows; done += kTile.k, cursor.advance()) {
      shared.free[cursor.index].wait(cursor.phase ^ 1U);
      if (!ptx::elect_lane()) continue;
      if (done == ask_at) shared.queue.tile_wanted.arrive();
      ptx::Mbarrier& full = shared.full[cursor.index];
      full.arrive_expecting(kSortedBoxes * kBoxBytes);
#pragma unroll
      for (int first = 0; first < kSortedBoxes; first += kCluster) {
        const int box = first + rank_in_cluster();
        const RaggedCorner at(tile.corner.j + (box * kLineElements), tile.first_row + done,
                              min(tile.rows - done, kTile.k));
        ptx::multicast_box(shared.stages[cursor.index].sorted[box], arguments.sorted, at.at, full,
                           kBothBlocks);
      }
    }
  });
}

/// Eight threads copy a line, and eight lines a stage. Each looks up one line's row, a step ahead.
__device__ void gather(const WeightGradientJob& job, GradientShared& shared) {
  constexpr int kIterations = 8;
  const int thread = ptx::thread_index() % kGatherers;
  const int line = thread / kIterations;
  const int piece = thread % kIterations;
  const int offset = (line * kLineBytes) + ((piece ^ line) * mma::kCoreMatrixBytes);
  const Matrix& matrix = job.gathered.matrix;
  Cursor cursor;
  for_each_tile(shared.queue, [&](const GradientTile tile) {
    const int column = tile.corner.i + (piece * (kLineElements / kIterations));
    const auto* const base = static_cast<const std::uint16_t*>(matrix.data) + column;
    const auto slot_at = [&](int done) {
      const int row = tile.first_row + min(done + (piece * kIterations) + line, tile.rows - 1);
      return job.gathered.slots_per_row == 0 ? row : job.layout.row_slot[row];
    };
    int slot = slot_at(0);
#pragma unroll 1
    for (int done = 0; done < tile.rows; done += kTile.k, cursor.advance()) {
      const int own = slot / max(job.gathered.slots_per_row, 1);
      const bool live = own >= 0 && done + (piece * kIterations) + line < tile.rows;
      const unsigned live_rows = __ballot_sync(ptx::kAllLanes, live) >> (ptx::lane_index() - piece);
      slot = slot_at(done + kTile.k);
      // Before the wait, for the reason that gather_rows gives.
      const std::uint16_t* sources[kIterations];
#pragma unroll
      for (int iteration = 0; iteration < kIterations; ++iteration) {
        sources[iteration] =
            base +
            (__shfl_sync(ptx::kAllLanes, max(own, 0), iteration, kIterations) * matrix.row_stride);
        asm volatile("" : "+l"(sources[iteration]));
      }
      shared.free[cursor.index].wait(cursor.phase ^ 1U);
      const std::uint32_t destination =
          ptx::shared_address(shared.stages[cursor.index].gathered) + offset;
#pragma unroll
      for (int copy = 0; copy < kIterations * kConsumers; ++copy) {
        const int iteration = copy / kConsumers;
        const int across = copy % kConsumers * kLineElements;
        const bool exists =
            (live_rows >> iteration & 1U) != 0 && column + across < job.gathered.width;
        ptx::copy_async(
            destination + (copy % kConsumers * kBoxBytes) + (iteration * kSwizzlePeriod),
            sources[iteration] + across, exists ? mma::kCoreMatrixBytes : 0);
      }
      shared.full[cursor.index].arrive_after_copies();
    }
  });
  ptx::commit_copies();
  ptx::wait_for_copies<0>();
}

template <DType kType>
__device__ __forceinline__ void consume(const GradientArguments& arguments, GradientShared& shared,
                                        int warp) {
  constexpr int kSliceStride = kShape.k() * kLineBytes / mma::kCoreMatrixBytes;
  const int consumer = warp / 4;
  const auto describe = [](const void* boxes) {
    return mma::SharedDescriptor{.address = ptx::shared_address(boxes),
                                 .leading_offset = kBoxBytes,
                                 .stride = kSwizzlePeriod,
                                 .swizzle = kSwizzle}
        .encode();
  };
  Cursor cursor;
  const auto release_last = [&] {
    if (ptx::lane_index() < kCluster) shared.free[cursor.behind(1)].arrive_on(ptx::lane_index());
  };
  float accumulators[kShape.output_per_thread()] = {};  // Or nvcc 12.8 serialises the wgmmas.
  HeldBoxes<kType, kShape.output_per_thread()> held(arguments.job, arguments.out, consumer,
                                                    warp % 4);
  auto& boxes = shared.boxes[consumer];
  for_each_tile(shared.queue, [&](const GradientTile& queued) {
    const int rows = queued.rows;
    // By then the first half has left shared memory.
    const int second_half_at = min(2, (rows - 1) / kTile.k) * kTile.k;
#pragma unroll 1
    for (int done = 0; done < rows; done += kTile.k, cursor.advance()) {
      shared.full[cursor.index].wait(cursor.phase);
      ptx::fence_shared_for_async();
      const std::uint64_t gathered = describe(shared.stages[cursor.index].gathered[consumer]);
      const std::uint64_t sorted = describe(shared.stages[cursor.index].sorted);
      ptx::begin_wgmma();
#pragma unroll
      for (int slice = 0; slice < kTile.k / kShape.k(); ++slice) {
        ptx::wgmma<kShape.code(), kType, mma::Layout::kNT>(
            accumulators, gathered + (slice * kSliceStride), sorted + (slice * kSliceStride),
            done > 0 || slice > 0);
      }
      ptx::commit_wgmma();
      ptx::wait_for_wgmma<1>();
      if (done > 0) release_last();
      if (done == 0) held.template store<0>(boxes);
      if (done == second_half_at) held.template store<1>(boxes);
    }
    ptx::wait_for_wgmma<0>();
#pragma unroll
    for (float& sum : accumulators) ptx::pin(sum);
    release_last();

    GradientCorner corner = queued.corner;
    corner.i += consumer * kShape.m();
    if (queued.is_fp32) store_fp32(accumulators, arguments.job, corner, warp % 4);
    held.take(accumulators, corner, queued.is_fp32);
  });
  held.template store<0>(boxes);
  held.template store<1>(boxes);
  ptx::wait_for_stores();
}

template <DType kType>
__global__ void __launch_bounds__(kThreads, 1)
    gradient_kernel(const __grid_constant__ GradientArguments arguments) {
  extern __shared__ __align__(kSwizzlePeriod) std::byte memory[];
  auto& shared = *reinterpret_cast<GradientShared*>(memory);
  const int warp = ptx::warp_index();
  if (ptx::thread_index() == 0) {
    for (int stage = 0; stage < kStages; ++stage) {
      shared.full[stage].init(1 + kGatherers);
      shared.free[stage].init(4 * kConsumers * kCluster);
    }
    shared.queue.init(3 + (4 * kConsumers));
    ptx::publish_mbarriers();
  }
  ptx::sync_cluster();
  ptx::release_successor();
  wait_for_inputs(arguments.job.overlap);
  if (warp < 4) {
    ptx::shrink_registers<56>();
    if (warp == 0) load_sorted(arguments, shared);
    if (warp == 1) schedule_gradient_tiles(arguments.job, shared.queue);
    if (warp >= 2) gather(arguments.job, shared);
    ptx::sync_cluster();
  } else {
    ptx::grow_registers<224>();
    consume<kType>(arguments, shared, warp - 4);
    ptx::sync_cluster();
  }
}

}  // namespace

template <DType kType>
void weight_gradient(const WeightGradientJob& job, const gpu::Queue& queue) {
  const GradientArguments arguments{
      .sorted = ragged_map(job.sorted, job.max_rows, job.sorted_width, kTile.k),
      .out = gradient_map(job),
      .job = job};
  gpu::launch(gradient_kernel<kType>,
              {.grid = gradient_grid(job, queue.sms),
               .threads = kThreads,
               .shared_bytes = sizeof(GradientShared),
               .cluster = kCluster},
              queue, arguments);
}

template void weight_gradient<DType::kFloat16>(const WeightGradientJob&, const gpu::Queue&);
template void weight_gradient<DType::kBFloat16>(const WeightGradientJob&, const gpu::Queue&);

}  // namespace evenmoe::detail::sm90
