// A RecomputeJob that is not fused. A block takes a token, and nearly always only copies its sums.
// The barriers are those of core/recompute.hpp.
#include "cuda/common/recompute.cuh"
#include "cuda/kernels.hpp"

namespace evenmoe::detail::gpu {
namespace {

constexpr int kThreads = 128;

__global__ void __launch_bounds__(kThreads, 7)
    recompute_kernel(const __grid_constant__ RecomputeJob job) {
  __shared__ RecomputeScratch scratch;
  ptx::release_successor();
  ptx::wait_for_predecessor();
  const RecomputingBlock block;
  Recomputation<RecomputingBlock>(job, blockIdx.x, block, scratch).run(block);
}

}  // namespace

void recompute_unless_fused(const RecomputeJob* job, const Queue& queue) {
  if (job == nullptr || is_fused(job)) return;
  launch(recompute_kernel, {.grid = dim3(job->tokens), .threads = kThreads}, queue, *job);
}

}  // namespace evenmoe::detail::gpu
