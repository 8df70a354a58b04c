// Synchronisation between kernels, and among the blocks and warps of one.
#pragma once

#include <cstdint>

namespace evenmoe::detail::ptx {

inline constexpr int kWarpSize = 32;
inline constexpr int kWarpgroupSize = 128;
inline constexpr unsigned kAllLanes = 0xFFFFFFFFU;

__device__ __forceinline__ int thread_index() { return static_cast<int>(threadIdx.x); }
__device__ __forceinline__ int block_index() { return static_cast<int>(blockIdx.x); }
__device__ __forceinline__ int block_count() { return static_cast<int>(gridDim.x); }
__device__ __forceinline__ int lane_index() { return thread_index() % kWarpSize; }

/// The shuffle shows the compiler that the value is uniform, so it can use uniform registers.
__device__ __forceinline__ int warp_index() {
  return __shfl_sync(kAllLanes, thread_index() / kWarpSize, 0);
}

/// The lanes that hold the same value, which is below `limit`. A vote for each bit takes a
/// fixed time, where match.any slows down with every distinct value.
__device__ __forceinline__ unsigned matching_lanes(int value, int limit) {
  unsigned lanes = kAllLanes;
#pragma unroll
  for (int bit = 1; bit < limit; bit *= 2) {
    const bool set = (value & bit) != 0;
    lanes &= __ballot_sync(kAllLanes, set) ^ (set ? 0 : kAllLanes);
  }
  return lanes;
}

/// Over each aligned run of kLanes lanes, in a fixed order.
template <int kLanes = kWarpSize>
__device__ __forceinline__ float sum_over_lanes(float value) {
#pragma unroll
  for (int distance = kLanes / 2; distance > 0; distance /= 2) {
    value += __shfl_xor_sync(kAllLanes, value, distance);
  }
  return value;
}

/// True in one lane, always the same. Unlike a test of the lane index, it shows the compiler that
/// a single thread follows.
__device__ __forceinline__ bool elect_lane() {
  std::uint32_t elected = 0;
  asm volatile("{\n.reg .pred one;\nelect.sync _|one, 0xFFFFFFFF;\nselp.u32 %0, 1, 0, one;\n}"
               : "=r"(elected));
  return elected != 0;
}

/// Returns once the kernel before this one has ended and its writes are visible.
__device__ __forceinline__ void wait_for_predecessor() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

/// Empties L1, for a kernel that reads before it waits.
__device__ __forceinline__ void forget_cached_reads() {
#if __CUDA_ARCH__ >= 900
  asm volatile("fence.acquire.gpu;" ::: "memory");
#endif
}

/// Lets the next kernel start once every block of this one has said so.
__device__ __forceinline__ void release_successor() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

/// A barrier among so many warps; `name` is from 1 to 15.
__device__ __forceinline__ void sync_warps(int name, int warps) {
  asm volatile("bar.sync %0, %1;" ::"r"(name), "r"(warps * kWarpSize) : "memory");
}

/// The same among so many threads, which learn for how many of them `holds`.
__device__ __forceinline__ int count_among(int name, int threads, bool holds) {
  int count = 0;
  asm volatile(
      "{\n.reg .pred holds;\nsetp.ne.b32 holds, %3, 0;\n"
      "barrier.red.popc.u32 %0, %1, %2, holds;\n}"
      : "=r"(count)
      : "r"(name), "r"(threads), "r"(holds ? 1 : 0)
      : "memory");
  return count;
}

/// Unlike __syncthreads(), it lets the warps wait at different places in the code.
__device__ __forceinline__ void sync_block() { asm volatile("barrier.sync 0;" ::: "memory"); }

__device__ __forceinline__ void sync_warpgroup(int name) {
  sync_warps(name, kWarpgroupSize / kWarpSize);
}

__device__ __forceinline__ void sync_cluster() {
  asm volatile("barrier.cluster.arrive;\nbarrier.cluster.wait;" ::: "memory");
}

template <int kRegisters>
__device__ __forceinline__ void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

template <int kRegisters>
__device__ __forceinline__ void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

__device__ __forceinline__ std::uint32_t shared_address(const void* pointer) {
  return static_cast<std::uint32_t>(__cvta_generic_to_shared(pointer));
}

}  // namespace evenmoe::detail::ptx
