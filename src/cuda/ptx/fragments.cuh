// Warp-wide matrix instructions. In a fragment of an 8 x 8 matrix, lane l holds row l / 4 and
// columns 2 * (l % 4) and the next. Lanes 8i to 8i + 7 give the row addresses of matrix i.
#pragma once

#include <cstdint>

#include "evenmoe/mma.hpp"
#include "evenmoe/tensor.hpp"

namespace evenmoe::detail::ptx {

template <bool kTransposed>
__device__ __forceinline__ void load_matrices(std::uint32_t (&to)[4], std::uint32_t address) {
  if constexpr (kTransposed) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                 : "r"(address)
                 : "memory");
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                 : "r"(address)
                 : "memory");
  }
}

/// Only the first two.
__device__ __forceinline__ void load_two_matrices(std::uint32_t (&to)[4], std::uint32_t address) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x2.shared.b16 {%0, %1}, [%2];"
               : "=r"(to[0]), "=r"(to[1])
               : "r"(address)
               : "memory");
}

template <bool kTransposed>
__device__ __forceinline__ void store_matrices(std::uint32_t address,
                                               const std::uint32_t (&from)[4]) {
  if constexpr (kTransposed) {
    asm volatile(
        "stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(address),
        "r"(from[0]), "r"(from[1]), "r"(from[2]), "r"(from[3])
        : "memory");
  } else {
    asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(address),
                 "r"(from[0]), "r"(from[1]), "r"(from[2]), "r"(from[3])
                 : "memory");
  }
}

/// Of one 8 x 8 matrix of 16-bit elements.
__device__ __forceinline__ std::uint32_t transpose_matrix(std::uint32_t fragment) {
  asm("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(fragment));
  return fragment;
}

inline constexpr mma::Shape kMmaSync{mma::Arch::kAmpere, 16, 8, 16};

#define EVENMOE_MMA_SYNC(TYPE)                                                                     \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." TYPE "." TYPE                                       \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"                       \
      : "+f"(accumulators[0]), "+f"(accumulators[1]), "+f"(accumulators[2]), "+f"(accumulators[3]) \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b_low), "r"(b_high))

/// accumulators += a . b, of shape kMmaSync.
template <DType kType>
__device__ __forceinline__ void mma_sync(float (&accumulators)[4], const std::uint32_t (&a)[4],
                                         std::uint32_t b_low, std::uint32_t b_high) {
  if constexpr (kType == DType::kBFloat16) {
    EVENMOE_MMA_SYNC("bf16");
  } else {
    EVENMOE_MMA_SYNC("f16");
  }
}

#undef EVENMOE_MMA_SYNC

/// The same for e4m3, from sm_89: twice the depth, and four neighbours in a register.
__device__ __forceinline__ void mma_sync_e4m3(float (&accumulators)[4], const std::uint32_t (&a)[4],
                                              std::uint32_t b_low, std::uint32_t b_high) {
  asm("mma.sync.aligned.m16n8k32.row.col.f32.e4m3.e4m3.f32 "
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(accumulators[0]), "+f"(accumulators[1]), "+f"(accumulators[2]), "+f"(accumulators[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b_low), "r"(b_high));
}

inline constexpr int kTf32Depth = 8;

__device__ __forceinline__ std::uint32_t to_tf32(float value) {
  std::uint32_t bits = 0;
  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(value));
  return bits;
}

/// The same at a depth of kTf32Depth. Where a 16-bit fragment holds two neighbours, these hold the
/// one element at depth l % 4, or four further.
__device__ __forceinline__ void mma_sync_tf32(float (&accumulators)[4], const std::uint32_t (&a)[4],
                                              std::uint32_t b_low, std::uint32_t b_high) {
  asm("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 "
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(accumulators[0]), "+f"(accumulators[1]), "+f"(accumulators[2]), "+f"(accumulators[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b_low), "r"(b_high));
}

}  // namespace evenmoe::detail::ptx
