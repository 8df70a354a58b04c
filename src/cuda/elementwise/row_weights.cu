// The routing weights in the Layout's order. A thread takes a row, and nothing is shared.
#include "cuda/common/derivative.cuh"
#include "cuda/kernels.hpp"
#include "cuda/ptx/grid.cuh"

namespace evenmoe::detail::gpu {
namespace {

constexpr int kThreads = 256;

__global__ void __launch_bounds__(kThreads)
    row_weights_kernel(const __grid_constant__ RowWeightsJob job) {
  ptx::wait_for_predecessor();
  ptx::release_successor();
  const int row = (ptx::block_index() * kThreads) + ptx::thread_index();
  if (group_with_row(job.layout, row).rows > 0)
    job.out[row] = load_weight(job.weights, job.layout, row);
}

}  // namespace

void run(const RowWeightsJob& job, const Queue& queue) {
  launch(row_weights_kernel, {.grid = dim3(ceil_div(job.max_rows, kThreads)), .threads = kThreads},
         queue, job);
}

}  // namespace evenmoe::detail::gpu
