// The shuffles: one block lists the runs, and a plain copy, whose launch overlaps that, moves them.
//
// Layout. The copy cuts the packed order into equal pieces, one for each of many small blocks, so
// the card fills evenly whatever the counts and the width. A thread finds its run by bisection and
// has all its loads in flight before it stores. The rows bypass L1, which keeps the runs.
// Warps have no roles; only the listing has barriers, which are block-wide.
#include <cstdint>
#include <cub/block/block_scan.cuh>

#include "core/math.hpp"
#include "cuda/kernels.hpp"
#include "cuda/ptx/grid.cuh"

namespace evenmoe::detail::gpu {
namespace {

constexpr int kListThreads = 512;
constexpr int kCopyThreads = 128;
constexpr int kBatch = 4;  // Loads that a thread has in flight.

using Scan = cub::BlockScan<std::int64_t, kListThreads, cub::BLOCK_SCAN_WARP_SCANS>;

/// By the block: calls store(index, the sum of value() before it) for every index up to `count`,
/// that one too. What is stored is visible to the block on return.
template <class Value, class Store>
__device__ __forceinline__ void scan(int count, Scan::TempStorage& storage, Value value,
                                     Store store) {
  std::int64_t total = 0;
  for (int window = 0; window <= count; window += kListThreads * kBatch) {
    const int first = window + (ptx::thread_index() * kBatch);
    std::int64_t sums[kBatch];
#pragma unroll
    for (int item = 0; item < kBatch; ++item) sums[item] = value(min(first + item, count - 1));
    // The repeats of the last value come after every sum that is stored, so they change none.
    std::int64_t in_window = 0;
    Scan(storage).ExclusiveSum(sums, sums, in_window);
#pragma unroll
    for (int item = 0; item < kBatch; ++item) {
      if (first + item <= count) store(first + item, total + sums[item]);
    }
    total += in_window;
    __syncthreads();
  }
}

__global__ void __launch_bounds__(kListThreads)
    list_kernel(const __grid_constant__ ShuffleJob job) {
  __shared__ Scan::TempStorage storage;
  ptx::wait_for_predecessor();
  ptx::release_successor();
  scan(
      job.ranks * job.experts, storage, [&](int chunk) { return job.count(chunk); },
      [&](int chunk, std::int64_t sum) { job.sums[chunk] = sum; });
  scan(
      job.run_count(), storage,
      [&](int run) {
        const ShuffleJob::Span span = job.span(run);
        return span.end - span.begin;
      },
      [&](int run, std::int64_t sum) {
        job.runs[run] = {.packed = static_cast<std::int32_t>(sum),
                         .rank_major = run < job.run_count() ? job.span(run).begin : 0};
      });
  if (job.totals == nullptr) return;
  for (int entry = ptx::thread_index(); entry <= job.end_expert - job.first_expert;
       entry += kListThreads) {
    job.write_total(entry);
  }
}

template <class Unit>
__global__ void __launch_bounds__(kCopyThreads)
    copy_kernel(const __grid_constant__ ShuffleJob job) {
  ptx::wait_for_predecessor();
  ptx::release_successor();
  const int per_row = job.row_bytes / int{sizeof(Unit)};
  const std::int64_t first = (std::int64_t{blockIdx.x} * kCopyThreads * kBatch) + threadIdx.x;
  const std::int64_t end = std::int64_t{job.moved_rows()} * per_row;

  std::int64_t run_end = 0;
  std::int64_t shift = 0;  // From the packed order to rank-major.
  bool gap = false;
  Unit values[kBatch] = {};
  std::int64_t targets[kBatch] = {};
#pragma unroll
  for (int item = 0; item < kBatch; ++item) {
    const std::int64_t packed = first + (item * kCopyThreads);
    if (packed >= end) break;
    if (packed >= run_end) {
      const int index = job.run_of(packed, per_row);
      const Run run = job.runs[index];
      run_end = std::int64_t{job.runs[index + 1].packed} * per_row;
      shift = std::int64_t{run.rank_major - run.packed} * per_row;
      gap = index >= job.chunk_count();
    }
    targets[item] = job.splits ? packed + shift : packed;
    const std::int64_t source = job.splits ? packed : packed + shift;
    if (!gap) values[item] = __ldcg(reinterpret_cast<const Unit*>(job.input) + source);
  }
#pragma unroll
  for (int item = 0; item < kBatch; ++item) {
    if (first + (item * kCopyThreads) >= end) break;
    reinterpret_cast<Unit*>(job.out)[targets[item]] = values[item];
  }
}

/// In the first of the units that the rows and both tensors are aligned to.
template <class Unit, class... Smaller>
void copy(const ShuffleJob& job, const Queue& queue) {
  constexpr int kBytes = sizeof(Unit);
  if constexpr (sizeof...(Smaller) > 0) {
    if (job.row_bytes % kBytes != 0 || !is_aligned(job.input, kBytes) ||
        !is_aligned(job.out, kBytes)) {
      return copy<Smaller...>(job, queue);
    }
  }
  const std::int64_t units = std::int64_t{job.rows} * (job.row_bytes / kBytes);
  launch(
      copy_kernel<Unit>,
      {.grid = dim3(ceil_div(units, std::int64_t{kCopyThreads} * kBatch)), .threads = kCopyThreads},
      queue, job);
}

}  // namespace

void run(const ShuffleJob& job, const Queue& queue) {
  launch(list_kernel, {.threads = kListThreads}, queue, job);
  if (job.rows == 0 || job.row_bytes == 0) return;
  copy<uint4, uint2, std::uint32_t, std::uint16_t, std::uint8_t>(job, queue);
}

}  // namespace evenmoe::detail::gpu
