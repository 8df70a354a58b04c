// Hints to the caches.
#pragma once

#include <cstdint>

namespace evenmoe::detail::ptx {

__device__ __forceinline__ void prefetch_to_l2(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

inline constexpr int kCacheLineBytes = 128;

/// Spares a line that was written its way to memory. It may then hold anything.
__device__ __forceinline__ void discard_from_l2(const void* line) {
  asm volatile("discard.global.L2 [%0], 128;" ::"l"(line) : "memory");
}

/// The cache policy for lines that will not be wanted again. Other loads should have none: with
/// evict_normal, weights appear to be read about 3% more slowly.
__device__ __forceinline__ std::uint64_t evict_first() {
  std::uint64_t policy = 0;
  asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
  return policy;
}

/// Sixteen bytes that are read once; or, unless it `reads`, zeros. A branch would keep the
/// compiler from having several in flight.
__device__ __forceinline__ uint4 load_streaming(const void* address, bool reads) {
  uint4 bits{};
  asm volatile(
      "{\n.reg .pred reads;\nsetp.ne.b32 reads, %6, 0;\n"
      "@reads ld.global.L1::no_allocate.L2::cache_hint.v4.b32 {%0, %1, %2, %3}, [%4], %5;\n}"
      : "+r"(bits.x), "+r"(bits.y), "+r"(bits.z), "+r"(bits.w)
      : "l"(address), "l"(evict_first()), "r"(reads ? 1 : 0)
      : "memory");
  return bits;
}

__device__ __forceinline__ void prefetch_to_l1(const void* address) {
  asm volatile("prefetch.global.L1 [%0];" ::"l"(address));
}

}  // namespace evenmoe::detail::ptx
