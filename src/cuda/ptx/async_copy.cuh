// cp.async: up to sixteen bytes a thread, from global to shared memory.
#pragma once

#include <cstdint>

namespace evenmoe::detail::ptx {

/// Reads `bytes` (0 to 16) and writes zeros for the rest.
__device__ __forceinline__ void copy_async(std::uint32_t destination, const void* source,
                                           int bytes) {
  asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(destination),
               "l"(source), "r"(bytes)
               : "memory");
}

/// All sixteen, or zeros: one instruction, where a count takes several.
__device__ __forceinline__ void copy_or_zero_async(std::uint32_t destination, const void* source,
                                                   bool reads) {
  asm volatile(
      "{\n.reg .pred zero;\nsetp.eq.b32 zero, %2, 0;\n"
      "cp.async.cg.shared.global.L2::128B [%0], [%1], 16, zero;\n}" ::"r"(destination),
      "l"(source), "r"(reads ? 1 : 0)
      : "memory");
}

/// The same if it `copies`, and otherwise nothing. A branch would keep the compiler from moving
/// copies in among other work. L2 also fetches what the next step will read: memory is about 4%
/// faster in runs of 256 bytes.
__device__ __forceinline__ void copy_async_if(bool copies, std::uint32_t destination,
                                              const void* source, bool reads) {
  asm volatile(
      "{\n.reg .pred zero, copies;\nsetp.eq.b32 zero, %2, 0;\nsetp.ne.b32 copies, %3, 0;\n"
      "@copies cp.async.cg.shared.global.L2::256B [%0], [%1], 16, zero;\n}" ::"r"(destination),
      "l"(source), "r"(reads ? 1 : 0), "r"(copies ? 1 : 0)
      : "memory");
}

/// Four bytes, through L1, where the word after it will then be.
__device__ __forceinline__ void copy_word_async(std::uint32_t destination, const void* source) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(destination), "l"(source)
               : "memory");
}

/// Reads `bytes` (0 to 4) of the word, and writes zeros for the rest.
__device__ __forceinline__ void copy_word_async(std::uint32_t destination, const void* source,
                                                int bytes) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;" ::"r"(destination), "l"(source),
               "r"(bytes)
               : "memory");
}

__device__ __forceinline__ void copy_word_async_if(bool copies, std::uint32_t destination,
                                                   const void* source, int bytes = 4) {
  asm volatile(
      "{\n.reg .pred copies;\nsetp.ne.b32 copies, %3, 0;\n"
      "@copies cp.async.ca.shared.global [%0], [%1], 4, %2;\n}" ::"r"(destination),
      "l"(source), "r"(bytes), "r"(copies ? 1 : 0)
      : "memory");
}

__device__ __forceinline__ void commit_copies() {
  asm volatile("cp.async.commit_group;" ::: "memory");
}

template <int kPending>
__device__ __forceinline__ void wait_for_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

}  // namespace evenmoe::detail::ptx
