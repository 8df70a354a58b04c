// A few lanes take a row of each of a LiveRowsJob's matrices. Nothing is shared.
#include <cstdint>

#include "cuda/common/derivative.cuh"
#include "cuda/kernels.hpp"
#include "cuda/ptx/grid.cuh"

namespace evenmoe::detail::gpu {
namespace {

constexpr int kThreads = 256;
constexpr int kRowLanes = 4;
constexpr int kRows = kThreads / kRowLanes;

template <DType kType>
__global__ void __launch_bounds__(kThreads)
    live_rows_kernel(const __grid_constant__ LiveRowsJob job) {
  using T = Element<kType>;
  // In this order, since a kernel that follows may count on all before this one being over.
  ptx::wait_for_predecessor();
  ptx::release_successor();
  const int row = (ptx::block_index() * kRows) + (ptx::thread_index() / kRowLanes);
  if (job.layout.group_of(row) == nullptr) return;
  const bool live = job.live_slots[row] >= 0;
  const float weight = load_weight(job.weights, job.layout, row);
#pragma unroll
  for (const LiveRowsJob::Copy& copy : job.copies) {
    const std::int64_t start = std::int64_t{row} * copy.width;
#pragma unroll 4
    for (int column = ptx::thread_index() % kRowLanes; column < copy.width; column += kRowLanes) {
      const auto value = static_cast<float>(static_cast<const T*>(copy.from)[start + column]);
      static_cast<T*>(copy.to)[start + column] = live ? value * (copy.weighs ? weight : 1) : 0;
    }
  }
}

}  // namespace

void run(const LiveRowsJob& job, const Queue& queue) {
  with_float_type(job.dtype, [&]<DType kType>() {
    launch(live_rows_kernel<kType>,
           {.grid = dim3(ceil_div(job.max_rows, kRows)), .threads = kThreads}, queue, job);
  });
}

}  // namespace evenmoe::detail::gpu
