// A Layout from the caller's tables. Every block scans the experts' ends, a window of one expert a
// thread at a time, since it needs the last; the first block writes the groups, and all of them
// share the copying of the two row tables. Block barriers part the scans.
#include <algorithm>
#include <cstdint>
#include <cub/block/block_scan.cuh>

#include "cuda/kernels.hpp"
#include "cuda/routing/group_writer.cuh"

namespace evenmoe::detail::gpu {
namespace {

constexpr int kThreads = 512;

using EndScan = cub::BlockScan<int, kThreads, cub::BLOCK_SCAN_WARP_SCANS>;

struct Larger {
  __device__ int operator()(int a, int b) const { return max(a, b); }
};

__device__ int clamped(std::int64_t value, int most) {
  return static_cast<int>(max(std::int64_t{0}, min(value, std::int64_t{most})));
}

/// Not yet clamped to the ends before it; 0 past the last expert.
__device__ int end_of(const GroupsJob& job, int expert) {
  if (expert >= job.experts) return 0;
  if (job.ends.data == nullptr) return (expert + 1) * (job.max_rows / job.experts);
  return clamped(job.ends.integer(expert), job.max_rows);
}

__global__ void __launch_bounds__(kThreads) groups_kernel(const __grid_constant__ GroupsJob job) {
  __shared__ GroupWriter<kThreads>::Storage writer_storage;
  __shared__ EndScan::TempStorage scan_storage;
  ptx::wait_for_predecessor();
  ptx::release_successor();
  const Layout& layout = job.layout;

  GroupWriter<kThreads> writer(layout, writer_storage, ptx::block_index() == 0);
  int rows = 0;
  for (int window = 0; window < job.experts; window += kThreads) {
    const int expert = window + ptx::thread_index();
    const int end = end_of(job, expert);
    int begin = 0;
    int last = 0;
    EndScan(scan_storage).ExclusiveScan(end, begin, rows, Larger{}, last);
    rows = max(rows, last);
    writer.append(expert, max(end - begin, 0));
    __syncthreads();
  }
  writer.finish();

  const std::int64_t first = (std::int64_t{ptx::block_index()} * kThreads) + ptx::thread_index();
  const std::int64_t step = std::int64_t{ptx::block_count()} * kThreads;
  if (job.row_slot.data != nullptr) {
    for (std::int64_t row = first; row < job.max_rows; row += step) {
      layout.row_slot[row] = clamped(job.row_slot.integer(row), job.slots - 1);
    }
  }
  if (layout.slot_row != nullptr) {
    for (std::int64_t slot = first; slot < job.slots; slot += step) {
      const std::int64_t row = job.slot_row.data != nullptr ? job.slot_row.integer(slot) : slot;
      layout.slot_row[slot] = row >= 0 && row < rows ? static_cast<int>(row) : -1;
    }
  }
}

}  // namespace

void run(const GroupsJob& job, const Queue& queue) {
  const int copied = std::max(job.row_slot.data != nullptr ? job.max_rows : 0,
                              job.layout.slot_row != nullptr ? job.slots : 0);
  launch(groups_kernel,
         {.grid = dim3(std::clamp(ceil_div(copied, kThreads), 1, queue.sms)), .threads = kThreads},
         queue, job);
}

}  // namespace evenmoe::detail::gpu
