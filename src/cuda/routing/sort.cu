// The stable counting sort that builds a Layout.
//
// Layout. Blocks own consecutive runs of slots, and so do the warps of a block. A slot's row is its
// expert's first row, plus that expert's slots in earlier blocks, in earlier warps and earlier in
// its own warp. Experts are taken a window at a time, one a thread, so shared memory does not grow
// with their number.
//
// With several blocks, count_kernel first stores each one's histogram, and every block of
// place_kernel adds those up for itself. No block waits for another. Warps have no roles, and the
// only barriers are block-wide.
#include <algorithm>
#include <cstdint>

#include "cuda/kernels.hpp"
#include "cuda/routing/group_writer.cuh"

namespace evenmoe::detail::gpu {
namespace {

constexpr int kThreads = 512;
constexpr int kWarps = kThreads / ptx::kWarpSize;
constexpr int kWindow = kThreads;
constexpr int kBatch = 4;  // Loads that a lane has in flight.

struct Arguments {
  SortJob job;
  int slots_per_warp;
};

/// Calls visit(slot, expert) in order of the warp's slots, all lanes together. The expert is -1
/// for a skipped id, and both are -1 past the end.
template <class Visit>
__device__ __forceinline__ void walk_slots(const Arguments& arguments, Visit visit) {
  const std::int64_t warp = (ptx::block_index() * kWarps) + ptx::warp_index();
  const SortJob& job = arguments.job;
  const std::int64_t slots = job.slots;
  const auto begin = static_cast<int>(min(slots, warp * arguments.slots_per_warp));
  const auto end = static_cast<int>(min(slots, (warp + 1) * arguments.slots_per_warp));
  for (int first = begin; first < end; first += kBatch * ptx::kWarpSize) {
    const auto slot_at = [&](int item) {
      return first + (item * ptx::kWarpSize) + ptx::lane_index();
    };
    // No branch comes between the loads, so they are in flight together.
    std::int64_t ids[kBatch];
#pragma unroll
    for (int item = 0; item < kBatch; ++item)
      ids[item] = job.offset_of(min(slot_at(item), end - 1));
    const auto load = [&](const auto* data) {
#pragma unroll
      for (std::int64_t& id : ids) id = data[id];
    };
    if (job.ids.dtype == DType::kInt64) {
      load(static_cast<const std::int64_t*>(job.ids.data));
    } else {
      load(static_cast<const std::int32_t*>(job.ids.data));
    }
#pragma unroll
    for (int item = 0; item < kBatch; ++item) {
      if (first + (item * ptx::kWarpSize) >= end) break;
      const bool exists = slot_at(item) < end;
      visit(exists ? slot_at(item) : -1, exists ? job.expert_for(ids[item]) : -1);
    }
  }
}

__device__ __forceinline__ bool in_window(int expert, int window) {
  return expert >= window && expert < window + kWindow;
}

__device__ __forceinline__ void count_slots(const Arguments& arguments, int window, int* counts) {
  walk_slots(arguments, [&](int /*slot*/, int expert) {
    if (in_window(expert, window)) atomicAdd(&counts[expert - window], 1);
  });
}

__global__ void __launch_bounds__(kThreads) count_kernel(const Arguments arguments) {
  __shared__ int counts[kWindow];
  const SortJob& job = arguments.job;
  const int thread = ptx::thread_index();
  ptx::release_successor();
  ptx::wait_for_predecessor();
  for (int window = 0; window < job.experts; window += kWindow) {
    counts[thread] = 0;
    __syncthreads();
    count_slots(arguments, window, counts);
    __syncthreads();
    if (window + thread < job.experts) {
      job.scratch[(ptx::block_index() * job.experts) + window + thread] = counts[thread];
    }
  }
}

struct ExpertCount {
  int all = 0;
  int earlier_blocks = 0;
};

__device__ ExpertCount add_histograms(const SortJob& job, int expert) {
  ExpertCount count;
  if (expert >= job.experts) return count;
  constexpr int kAtOnce = 16;
  for (int first = 0; first < ptx::block_count(); first += kAtOnce) {
#pragma unroll
    for (int block = first; block < first + kAtOnce; ++block) {
      const int slots =
          block < ptx::block_count() ? job.scratch[(block * job.experts) + expert] : 0;
      count.all += slots;
      count.earlier_blocks += block < ptx::block_index() ? slots : 0;
    }
  }
  return count;
}

/// `next_row` is this warp's, for each expert of the window.
__device__ void place_slots(const Arguments& arguments, int window, int* next_row) {
  const Layout& layout = arguments.job.layout;
  const unsigned lower_lanes = (1U << ptx::lane_index()) - 1;
  walk_slots(arguments, [&](int slot, int expert) {
    const bool placed = in_window(expert, window);
    const unsigned alike = ptx::matching_lanes(placed ? expert - window : kWindow, kWindow + 1);
    const int row = placed ? next_row[expert - window] + __popc(alike & lower_lanes) : -1;
    __syncwarp();
    if (placed && (alike & lower_lanes) == 0) next_row[expert - window] = row + __popc(alike);
    __syncwarp();
    if (placed && layout.row_slot != nullptr) layout.row_slot[row] = slot;
    const bool skipped = slot >= 0 && expert < 0 && window == 0;
    if (layout.slot_row != nullptr && (placed || skipped)) layout.slot_row[slot] = row;
  });
}

__global__ void __launch_bounds__(kThreads, 1)
    place_kernel(const __grid_constant__ Arguments arguments) {
  __shared__ int cursors[kWarps][kWindow];  // First each warp's counts, then its next rows.
  __shared__ GroupWriter<kThreads>::Storage storage;
  const SortJob& job = arguments.job;
  const int thread = ptx::thread_index();
  int* const own = cursors[ptx::warp_index()];
  GroupWriter<kThreads> groups(job.layout, storage, ptx::block_index() == 0);
  for (int window = 0; window < job.experts; window += kWindow) {
    for (int expert = ptx::lane_index(); expert < kWindow; expert += ptx::kWarpSize)
      own[expert] = 0;
    __syncwarp();
    ptx::wait_for_predecessor();
    ptx::release_successor();
    count_slots(arguments, window, own);
    ExpertCount count;
    if (ptx::block_count() > 1) count = add_histograms(job, window + thread);
    __syncthreads();

    int earlier_warps[kWarps];
    int in_block = 0;
#pragma unroll
    for (int warp = 0; warp < kWarps; ++warp) {
      earlier_warps[warp] = in_block;
      in_block += cursors[warp][thread];
    }
    const int first_row = groups.append(window + thread, max(count.all, in_block));
#pragma unroll
    for (int warp = 0; warp < kWarps; ++warp) {
      cursors[warp][thread] = first_row + count.earlier_blocks + earlier_warps[warp];
    }
    __syncthreads();
    place_slots(arguments, window, own);
  }
  groups.finish();
}

}  // namespace

void run(const SortJob& job, const Queue& queue) {
  // One block, which saves a launch, takes up to two batches a lane.
  constexpr int kBatchSlots = kThreads * kBatch;
  const int max_blocks = static_cast<int>(sort_scratch_size(job.experts)) / job.experts;
  const int blocks =
      job.slots <= 2 * kBatchSlots ? 1 : std::min(ceil_div(job.slots, kBatchSlots), max_blocks);
  const Arguments arguments{
      .job = job, .slots_per_warp = round_up(ceil_div(job.slots, blocks * kWarps), ptx::kWarpSize)};
  const LaunchShape shape{.grid = dim3(blocks), .threads = kThreads};
  if (blocks > 1) launch(count_kernel, shape, queue, arguments);
  launch(place_kernel, shape, queue, arguments);
}

}  // namespace evenmoe::detail::gpu
