// TMA. One thread issues each copy.
#pragma once

#include <cuda.h>

#include <cuda/ptx>

#include <cstdint>

#include "cuda/ptx/cache.cuh"
#include "cuda/ptx/mbarrier.cuh"

namespace evenmoe::detail::ptx {

__device__ __forceinline__ void prefetch_tensor_map(const CUtensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

template <int kRank>
__device__ __forceinline__ void load_box(void* destination, const CUtensorMap& map,
                                         const std::int32_t (&corner)[kRank], Mbarrier& landed) {
  cuda::ptx::cp_async_bulk_tensor(cuda::ptx::space_cluster, cuda::ptx::space_global, destination,
                                  &map, corner, landed.handle());
}

/// Delivers the box, and signals the barrier, at the same addresses in each block of the mask.
template <int kRank>
__device__ __forceinline__ void multicast_box(void* destination, const CUtensorMap& map,
                                              const std::int32_t (&corner)[kRank], Mbarrier& landed,
                                              std::uint16_t blocks) {
  cuda::ptx::cp_async_bulk_tensor(cuda::ptx::space_cluster, cuda::ptx::space_global, destination,
                                  &map, corner, landed.handle(), blocks);
}

// cuda::ptx has no form with a cache policy.
#define EVENMOE_STREAM_BOX(RANK, COORDINATES)                                              \
  asm volatile("cp.async.bulk.tensor." RANK                                                \
               ".shared::cluster.global.mbarrier::complete_tx::bytes"                      \
               ".L2::cache_hint [%0], [%1, {" COORDINATES "}], [%2], %3;"                  \
               :                                                                           \
               : "r"(shared_address(destination)), "l"(&map),                              \
                 "r"(shared_address(landed.handle())), "l"(evict_first()), "r"(corner[0]), \
                 "r"(corner[1]), "r"(corner[2]), "r"(corner[3]), "r"(corner[kRank - 1])    \
               : "memory")

/// As load_box(), for a box that is read once.
template <int kRank>
__device__ __forceinline__ void stream_box(void* destination, const CUtensorMap& map,
                                           const std::int32_t (&corner)[kRank], Mbarrier& landed) {
  static_assert(kRank == 4 || kRank == 5);
  if constexpr (kRank == 4) EVENMOE_STREAM_BOX("4d", "%4, %5, %6, %7");
  if constexpr (kRank == 5) EVENMOE_STREAM_BOX("5d", "%4, %5, %6, %7, %8");
}

#undef EVENMOE_STREAM_BOX

template <int kRank>
__device__ __forceinline__ void store_box(const CUtensorMap& map,
                                          const std::int32_t (&corner)[kRank], const void* source) {
  cuda::ptx::cp_async_bulk_tensor(cuda::ptx::space_global, cuda::ptx::space_shared, &map, corner,
                                  source);
}

/// A run of bytes. Both addresses and the size are multiples of 16. (With the cluster's space as
/// its target, sm_120 would call into the driver.)
__device__ __forceinline__ void load_bytes(void* destination, const void* source,
                                           std::uint32_t bytes, Mbarrier& landed) {
  asm volatile("cp.async.bulk.shared::cta.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
               :
               : "r"(shared_address(destination)), "l"(__cvta_generic_to_global(source)),
                 "r"(bytes), "r"(shared_address(landed.handle()))
               : "memory");
}

/// As multicast_box().
__device__ __forceinline__ void multicast_bytes(void* destination, const void* source,
                                                std::uint32_t bytes, Mbarrier& landed,
                                                std::uint16_t blocks) {
  cuda::ptx::cp_async_bulk(cuda::ptx::space_cluster, cuda::ptx::space_global, destination, source,
                           bytes, landed.handle(), blocks);
}

__device__ __forceinline__ void store_bytes(void* destination, const void* source,
                                            std::uint32_t bytes) {
  cuda::ptx::cp_async_bulk(cuda::ptx::space_global, cuda::ptx::space_shared, destination, source,
                           bytes);
}

__device__ __forceinline__ void commit_stores() { cuda::ptx::cp_async_bulk_commit_group(); }

/// Until this thread's committed stores, but for the last kPending, have read their shared memory.
template <int kPending = 0>
__device__ __forceinline__ void wait_for_store_reads() {
  cuda::ptx::cp_async_bulk_wait_group_read(cuda::ptx::n32_t<kPending>{});
}

/// Until this thread's committed stores are complete.
__device__ __forceinline__ void wait_for_stores() {
  cuda::ptx::cp_async_bulk_wait_group(cuda::ptx::n32_t<0>{});
}

/// Orders ordinary accesses to shared memory with those of TMA and of wgmma.
__device__ __forceinline__ void fence_shared_for_async() {
  cuda::ptx::fence_proxy_async(cuda::ptx::space_shared);
}

/// The same for global memory.
__device__ __forceinline__ void fence_global_for_async() {
  cuda::ptx::fence_proxy_async(cuda::ptx::space_global);
}

}  // namespace evenmoe::detail::ptx
