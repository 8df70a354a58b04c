// Planning on the device.
//
// balance_kernel  One block runs ep/planner/planner.hpp, in shared memory if that is large enough.
//                 It waits for the peers between sending its counts and reading theirs.
// assign_kernel   A lane takes a pick and a warp whole tokens, so a match finds the duplicates.
// collect_kernel  A block takes a run of rows. It counts the duplicate groups before the run for
//                 itself, at one byte a row, so no block waits for another.
#include <algorithm>
#include <cstdint>
#include <cub/block/block_scan.cuh>

#include "ep/cuda/barrier.cuh"
#include "ep/cuda/jobs.hpp"
#include "ep/planner/placement.hpp"
#include "ep/planner/planner.hpp"

namespace evenmoe::detail::gpu {
namespace {

constexpr int kThreads = 512;
constexpr int kWarps = kThreads / ptx::kWarpSize;
constexpr int kAssignThreads = 256;
static_assert(kThreads >= comm::kMaxRanks);

/// See ep/planner/balancer.hpp.
struct CudaBlock {
  static __device__ int lane() { return ptx::lane_index(); }
  static constexpr int lanes() { return ptx::kWarpSize; }
  static __device__ int warp() { return ptx::thread_index() / ptx::kWarpSize; }
  static constexpr int warps() { return kWarps; }
  static __device__ int thread() { return ptx::thread_index(); }
  static constexpr int threads() { return kThreads; }
  static __device__ void sync() { __syncthreads(); }
  static __device__ void sync_warp() { __syncwarp(); }
  static __device__ int sum(int own) { return __reduce_add_sync(ptx::kAllLanes, own); }

  static __device__ Choice best(Choice own) {
    const int value = __reduce_max_sync(ptx::kAllLanes, own.value);
    return {.value = value,
            .index = __reduce_min_sync(ptx::kAllLanes, own.value == value ? own.index : INT_MAX)};
  }

  static __device__ std::uint64_t running_sum(std::uint64_t own) {
    if (!__any_sync(ptx::kAllLanes, own != 0)) return 0;
#pragma unroll
    for (int distance = 1; distance < ptx::kWarpSize; distance *= 2) {
      const std::uint64_t lower = __shfl_up_sync(ptx::kAllLanes, own, distance);
      if (lane() >= distance) own += lower;
    }
    return own;
  }

  static __device__ std::uint64_t last_lane(std::uint64_t own) {
    return __shfl_sync(ptx::kAllLanes, own, ptx::kWarpSize - 1);
  }
};

template <bool kSharedScratch>
__global__ void __launch_bounds__(kThreads, 1)
    balance_kernel(const __grid_constant__ BalanceJob job) {
  extern __shared__ std::int32_t scratch[];
  const CudaBlock block;
  const Planner planner(block, job, kSharedScratch ? scratch : job.scratch);
  ptx::wait_for_predecessor();
  planner.send_counts(job.peers.failed());
  if (job.part == BalanceJob::Part::kCounting) return;
  if (job.part == BalanceJob::Part::kSharing) block.sync();
  const bool arrived =
      job.part == BalanceJob::Part::kWhole ? arrive_and_wait(job.peers) : !job.peers.failed();
  ptx::release_successor();
  if (block.thread() == 0) job.stamp(arrived);
  planner.plan(arrived);
}

__global__ void __launch_bounds__(kAssignThreads, 8)
    assign_kernel(const __grid_constant__ AssignJob job) {
  ptx::release_successor();
  ptx::wait_for_predecessor();
  const Geometry& geometry = job.peers.geometry;
  const PlanArrays& plan = job.request.plan;
  const int lane = ptx::lane_index();
  const int warps = ptx::block_count() * (kAssignThreads / ptx::kWarpSize);
  const int warp = (ptx::block_index() * (kAssignThreads / ptx::kWarpSize)) + ptx::warp_index();
  const int live = job.peers.failed() ? 0 : job.sort.slots;
  const int picks_at_once = ptx::kWarpSize / geometry.top_k * geometry.top_k;
  const unsigned token_lanes = ptx::kAllLanes >> (ptx::kWarpSize - geometry.top_k)
                                                     << (lane / geometry.top_k * geometry.top_k);

  for (int first = warp * picks_at_once; first < geometry.picks; first += warps * picks_at_once) {
    const int slot = lane < picks_at_once ? first + lane : geometry.picks;
    Destination own = slot < live ? place(job, slot) : Destination{};
    const unsigned together = token_lanes & ptx::matching_lanes(own.rank + 1, geometry.ranks + 1);
    const unsigned later = together & (~1U << lane);
    const int next_row = __shfl_sync(ptx::kAllLanes, own.row, __ffs(static_cast<int>(later)) - 1);
    const int primary = __ffs(static_cast<int>(together)) - 1;
    own.primary = primary == lane;
    name_primary(job, own, __shfl_sync(ptx::kAllLanes, own.row, primary));
    if (slot < geometry.picks) plan.dst[slot] = own.encode(geometry);
    link_row(job, own, __popc(later), next_row);
  }
}

/// Duplicate groups in the high half, and their duplicates in the low.
__device__ std::uint64_t tally(std::uint32_t four_rows) {
  return static_cast<std::uint64_t>(__popc(__vcmpne4(four_rows, 0)) / 8) << 32 |
         __dp4a(four_rows, 0x01010101U, 0U);
}

__device__ int groups_in(std::uint64_t tallied) { return static_cast<int>(tallied >> 32); }

constexpr int kCollectThreads = 1024;
/// At most every other row is a primary with duplicates, on average, so a thread lists one group.
constexpr int kCollectedRows = 2 * kCollectThreads;

__global__ void __launch_bounds__(kCollectThreads, 2)
    collect_kernel(const __grid_constant__ CollectJob job) {
  using Scan = cub::BlockScan<std::uint64_t, kCollectThreads, cub::BLOCK_SCAN_WARP_SCANS>;
  __shared__ Scan::TempStorage storage[2];
  ptx::release_successor();
  ptx::wait_for_predecessor();
  const PlanArrays& plan = job.request.plan;
  const int thread = ptx::thread_index();
  const int used_rows = *plan.used_rows(job.peers.geometry);
  const int rows = job.peers.failed() ? 0 : used_rows;
  const int run = round_up(ceil_div(max(rows, 1), ptx::block_count()), kCollectedRows);
  const int begin = ptx::block_index() * run;
  if (begin >= max(rows, 1)) return;

  std::uint64_t earlier = 0;
  for (int index = thread; index < begin / int{sizeof(uint4)}; index += kCollectThreads) {
    const uint4 counts = reinterpret_cast<const uint4*>(job.fanout)[index];
    earlier += tally(counts.x) + tally(counts.y) + tally(counts.z) + tally(counts.w);
  }
  std::uint64_t listed = 0;
  Scan(storage[0]).ExclusiveSum(earlier, earlier, listed);

  const int end = min(rows, begin + run);
  for (int first = begin; first < end; first += kCollectedRows) {
    const int row = first + (2 * thread);
    const int counts[] = {row < end ? job.fanout[row] : 0, row + 1 < end ? job.fanout[row + 1] : 0};
    std::uint64_t before[] = {tally(counts[0]), tally(counts[1])};
    std::uint64_t found = 0;
    Scan(storage[1]).ExclusiveSum(before, before, found);
#pragma unroll
    for (int side = 0; side < 2; ++side) {
      if (counts[side] == 0) continue;
      const std::uint64_t at = listed + before[side];
      plan.set_duplicates(
          groups_in(at),
          {.primary = row + side, .start = static_cast<int>(at), .count = counts[side]});
    }
    __syncthreads();
    for (int index = thread; index < groups_in(found); index += kCollectThreads) {
      list_duplicates(job, plan.duplicates(groups_in(listed) + index));
    }
    listed += found;
  }
  if (thread != 0 || end != rows) return;
  plan.dup_counts[0] = groups_in(listed);
  plan.dup_counts[1] = static_cast<int>(listed);
}

}  // namespace

void run(const BalanceJob& job, const ExchangeQueue& queue) {
  constexpr std::size_t kMaxSharedBytes = std::size_t{47} * 1024;
  const std::size_t bytes = planner_scratch_size(job.peers.geometry) * sizeof(std::int32_t);
  const bool fits = bytes <= kMaxSharedBytes;
  launch(fits ? balance_kernel<true> : balance_kernel<false>,
         {.threads = kThreads, .shared_bytes = fits ? bytes : 0}, queue, job);
}

void run(const AssignJob& job, const ExchangeQueue& queue) {
  const int blocks = std::min(ceil_div(job.peers.geometry.picks, kAssignThreads), 8 * queue.sms);
  launch(assign_kernel, {.grid = dim3(blocks), .threads = kAssignThreads}, queue, job);
}

void run(const CollectJob& job, const ExchangeQueue& queue) {
  constexpr int kMaxBlocks = 256;  // Each reads the counts of all rows before its own.
  const int blocks = std::min(ceil_div(job.peers.geometry.capacity, kCollectedRows), kMaxBlocks);
  launch(collect_kernel, {.grid = dim3(blocks), .threads = kCollectThreads}, queue, job);
}

}  // namespace evenmoe::detail::gpu
