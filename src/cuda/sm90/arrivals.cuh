// A persistent kernel's side of core/overlap.hpp.
#pragma once

#include <cuda/atomic>

#include "core/overlap.hpp"
#include "cuda/ptx/grid.cuh"
#include "cuda/ptx/tma.cuh"

namespace evenmoe::detail::sm90 {

/// Before a warp first reads what earlier kernels have written.
__device__ __forceinline__ void wait_for_inputs(const Overlap& overlap) {
  if (overlap.with_transfer) return ptx::forget_cached_reads();
  ptx::wait_for_predecessor();
}

/// The scheduling warp holds a tile back until its rows are there. The queue's barrier then orders
/// the other warps' loads after that.
class Arrivals {
 public:
  __device__ explicit Arrivals(const Overlap& overlap)
      : overlap_(overlap), known_(overlap.arrived_rows == nullptr ? Overlap::kAllRows : 0) {}

  __device__ __forceinline__ void wait_for(int rows) {
    if (rows <= known_) return;
    const cuda::atomic_ref<std::int32_t, cuda::thread_scope_device> count(
        *const_cast<std::int32_t*>(overlap_.arrived_rows));
    // An acquire empties L1, which the block's other tiles are using.
    while (count.load(cuda::memory_order_relaxed) < rows) __nanosleep(kPollNanoseconds);
    known_ = __reduce_min_sync(ptx::kAllLanes, count.load(cuda::memory_order_acquire));
    ptx::fence_global_for_async();
    __syncwarp();
  }

 private:
  static constexpr unsigned kPollNanoseconds = 200;

  const Overlap& overlap_;
  int known_;
};

}  // namespace evenmoe::detail::sm90
