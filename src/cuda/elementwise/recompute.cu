// Mends the fp16 sums that overflowed on their way. A block takes a token, and nearly always ends
// once it has read that token's sums. The barriers are those of core/recompute.hpp.
#include <cstdint>

#include "core/recompute.hpp"
#include "cuda/common/activation.cuh"
#include "cuda/common/numeric.cuh"
#include "cuda/kernels.hpp"
#include "cuda/ptx/grid.cuh"

namespace evenmoe::detail::gpu {
namespace {

constexpr int kThreads = 128;

struct Block {
  static __device__ int rank() { return ptx::thread_index(); }
  static __device__ int size() { return kThreads; }
  static __device__ bool all(bool flag) { return __syncthreads_and(flag) != 0; }

  static __device__ float activate(const Activation& activation, float gate, float up) {
    float value[] = {gate};
    gpu::activate(activation, value);
    const float ups[] = {up};
    if (activation.gated) multiply_by_ups(activation, value, ups);
    return value[0];
  }
};

__global__ void __launch_bounds__(kThreads, 7)
    recompute_kernel(const __grid_constant__ RecomputeJob job) {
  __shared__ Recomputation<Block>::Scratch scratch;
  ptx::release_successor();
  ptx::wait_for_predecessor();
  const Block block;
  Recomputation<Block>(job, blockIdx.x, block, scratch).run([](float value) {
    return __half_as_ushort(__float2half(value));
  });
}

}  // namespace

void run(const RecomputeJob& job, const Queue& queue) {
  launch(recompute_kernel, {.grid = dim3(job.tokens), .threads = kThreads}, queue, job);
}

}  // namespace evenmoe::detail::gpu
