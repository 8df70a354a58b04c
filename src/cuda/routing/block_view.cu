// align_block_size's outputs from a Layout, and the Layout of its batched form. A warp takes a
// group at a time; nothing is shared and there are no barriers but the scan's.
#include <algorithm>
#include <cstdint>

#include "cuda/kernels.hpp"
#include "cuda/routing/group_writer.cuh"

namespace evenmoe::detail::gpu {
namespace {

constexpr int kThreads = 256;
constexpr int kWarps = kThreads / ptx::kWarpSize;

template <class Visit>
__device__ __forceinline__ void for_each_group(const Layout& layout, Visit visit) {
  for (int index = (ptx::block_index() * kWarps) + ptx::warp_index(); index < layout.max_groups;
       index += ptx::block_count() * kWarps) {
    visit(Group{layout.groups[index]});
  }
}

/// By the threads numbered `thread` of `threads`.
__device__ void fill(std::int32_t* array, int begin, int end, int value, int thread, int threads) {
  for (int index = begin + thread; index < end; index += threads) array[index] = value;
}

__global__ void __launch_bounds__(kThreads) block_view_kernel(const BlockViewJob job) {
  ptx::release_successor();
  ptx::wait_for_predecessor();
  const Layout& layout = job.layout;
  const auto padded_end = [&](const Group& group) {
    return group.first_row + static_cast<int>(round_up<std::uint32_t>(group.rows, layout.padding));
  };
  const auto label = [&](int expert) {
    return job.expert_map.data == nullptr ? expert
                                          : static_cast<int>(job.expert_map.integer(expert));
  };
  const int total = layout.max_groups == 0 ? 0 : padded_end(layout.groups[layout.max_groups - 1]);

  for_each_group(layout, [&](const Group& group) {
    const int end = padded_end(group);
    fill(layout.row_slot, group.first_row + group.rows, end, job.sentinel, ptx::lane_index(),
         ptx::kWarpSize);
    fill(job.expert_ids, group.first_row / layout.padding, end / layout.padding,
         label(group.weight_index), ptx::lane_index(), ptx::kWarpSize);
  });

  const int thread = (ptx::block_index() * kThreads) + ptx::thread_index();
  const int threads = ptx::block_count() * kThreads;
  fill(layout.row_slot, total, job.rows, job.sentinel, thread, threads);
  fill(job.expert_ids, total / layout.padding, job.blocks, job.mark_unused ? -1 : label(0), thread,
       threads);
  if (thread == 0) *job.total = total;
  if (layout.slot_row == nullptr) return;
  // This is scatter_idx, where a pick that has a row names itself. The sentinel counts the picks.
  for (int slot = thread; slot < job.sentinel; slot += threads) {
    if (layout.slot_row[slot] >= 0) layout.slot_row[slot] = slot;
  }
}

__global__ void __launch_bounds__(kThreads)
    batch_groups_kernel(const __grid_constant__ BatchJob job) {
  __shared__ GroupWriter<kThreads>::Storage storage;
  ptx::release_successor();
  ptx::wait_for_predecessor();
  GroupWriter<kThreads> groups(job.layout, storage, true);
  for (int window = 0; window < job.experts; window += kThreads) {
    const int expert = window + ptx::thread_index();
    const std::int64_t count = expert < job.experts ? job.counts.integer(expert) : 0;
    groups.append(expert,
                  static_cast<int>(max(std::int64_t{0}, min(count, std::int64_t{job.capacity}))));
    __syncthreads();
  }
  groups.finish();
}

__global__ void __launch_bounds__(kThreads) batch_slots_kernel(const BatchJob job) {
  ptx::release_successor();
  ptx::wait_for_predecessor();
  for_each_group(job.layout, [&](const Group& group) {
    for (int row = ptx::lane_index(); row < group.rows; row += ptx::kWarpSize) {
      job.layout.row_slot[group.first_row + row] = (group.weight_index * job.capacity) + row;
    }
  });
}

LaunchShape shape_for(int warps, const Queue& queue) {
  return {.grid = dim3(std::clamp(ceil_div(warps, kWarps), 1, queue.sms)), .threads = kThreads};
}

}  // namespace

void run(const BatchJob& job, const Queue& queue) {
  launch(batch_groups_kernel, {.threads = kThreads}, queue, job);
  launch(batch_slots_kernel, shape_for(job.experts, queue), queue, job);
}

void run(const BlockViewJob& job, const Queue& queue) {
  constexpr int kRowsPerWarp = 4 * ptx::kWarpSize;
  launch(block_view_kernel,
         shape_for(std::max(job.layout.max_groups, job.rows / kRowsPerWarp), queue), queue, job);
}

}  // namespace evenmoe::detail::gpu
