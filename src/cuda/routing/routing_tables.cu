// routing()'s view of a Layout, in one launch.
//
// Layout. Each row of the grid fills one table, and one more row gathers the weights. Every block
// of a table scans the groups for itself, a window of one a thread at a time, into shared memory.
// The row's threads then share out the entries that the window settles, and search it for each.
// Warps have no roles, and the only barriers are block-wide.
#include <algorithm>
#include <cstdint>
#include <cub/block/block_scan.cuh>

#include "core/math.hpp"
#include "cuda/common/numeric.cuh"
#include "cuda/kernels.hpp"
#include "cuda/ptx/grid.cuh"

namespace evenmoe::detail::gpu {
namespace {

constexpr int kThreads = 256;
using Scan = cub::BlockScan<int, kThreads, cub::BLOCK_SCAN_WARP_SCANS>;

/// Calls visit(index) for this thread's share of [begin, end), among its row of the grid.
template <class Visit>
__device__ __forceinline__ void for_each_entry(int begin, int end, Visit visit) {
  for (int index = begin + (ptx::block_index() * kThreads) + ptx::thread_index(); index < end;
       index += ptx::block_count() * kThreads) {
    visit(index);
  }
}

/// Of a window's ascending values, the last that is at most `value`, or else the first.
__device__ int last_up_to(const int (&values)[kThreads], int value) {
  int at = 0;
#pragma unroll
  for (int step = kThreads / 2; step > 0; step /= 2) at += values[at + step] <= value ? step : 0;
  return at;
}

__device__ void fill_table(const RoutingTablesJob& job, const TileTable& table) {
  __shared__ Scan::TempStorage storage;
  __shared__ int experts[kThreads];
  __shared__ int tiles[kThreads];
  __shared__ int starts[kThreads];
  const int thread = ptx::thread_index();
  int total = 0;
  // An empty group stands for the expert after the last, whose offset is the last entry.
  for (int window = 0, next_expert = 0; next_expert <= job.experts; window += kThreads) {
    const int index = window + thread;
    const Group group = index < job.layout.max_groups ? job.layout.groups[index] : Group{};
    const int own = ceil_div(group.rows, table.height);
    int before = 0;
    int in_window = 0;
    Scan(storage).ExclusiveSum(own, before, in_window);
    experts[thread] = group.rows > 0 ? group.weight_index : job.experts;
    tiles[thread] = own;
    starts[thread] = total + before;
    __syncthreads();

    const int end_expert = experts[kThreads - 1] + 1;
    for_each_entry(next_expert, end_expert, [&](int expert) {
      const int at = last_up_to(experts, expert);
      table.offsets[expert] = starts[at] + (experts[at] < expert ? tiles[at] : 0);
      if (table.counts != nullptr && expert < job.experts) {
        table.counts[expert] = experts[at] == expert ? tiles[at] : 0;
      }
    });
    if (table.map != nullptr) {
      for_each_entry(total, total + in_window, [&](int tile) {
        const int at = last_up_to(starts, tile);
        table.map[tile] = tile_entry(tile - starts[at], experts[at]);
      });
    }
    next_expert = end_expert;
    total += in_window;
    __syncthreads();
  }
  if (table.map != nullptr)
    for_each_entry(total, job.tiles, [&](int tile) { table.map[tile] = -1; });
}

__device__ void gather_weights(const RoutingTablesJob& job) {
  const int rows = job.rows();
  for_each_entry(0, job.slots, [&](int row) {
    std::int32_t& slot = job.layout.row_slot[row];
    if (row >= rows) slot = -1;
    store_float(job.row_weights.data, job.row_weights.dtype, row,
                row < rows ? job.slot_weights[slot] : 0.0F);
  });
}

__global__ void __launch_bounds__(kThreads)
    routing_tables_kernel(const __grid_constant__ RoutingTablesJob job) {
  ptx::wait_for_predecessor();
  ptx::release_successor();
  if (blockIdx.y == 0) {
    gather_weights(job);
  } else if (ptx::block_index() * kThreads <= max(job.tiles, job.experts)) {
    fill_table(job, job.tables[blockIdx.y - 1]);
  }
}

}  // namespace

void run(const RoutingTablesJob& job, const Queue& queue) {
  constexpr int kMaxColumns = 256;
  const int columns = std::min(ceil_div(std::max(job.slots, job.experts), kThreads), kMaxColumns);
  launch(routing_tables_kernel,
         {.grid = dim3(columns, 1 + RoutingTablesJob::kTables), .threads = kThreads}, queue, job);
}

}  // namespace evenmoe::detail::gpu
