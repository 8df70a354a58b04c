// Warpgroup matrix instructions, with both operands in shared memory.
//
// Of a 64 x n product, warp w holds rows 16w to 16w + 15. Lane l's sum 4j + 2i + c is that of row
// 16w + 8i + l / 4 and column 8j + 2 * (l % 4) + c, so a narrower product is a prefix of a wider.
#pragma once

#include <cstdint>

#include "evenmoe/mma.hpp"
#include "evenmoe/tensor.hpp"

namespace evenmoe::detail::ptx {

__device__ __forceinline__ void begin_wgmma() {
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

__device__ __forceinline__ void commit_wgmma() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

template <int kPending>
__device__ __forceinline__ void wait_for_wgmma() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

/// Keeps the compiler from moving a use of this sum across the wait that completes it.
__device__ __forceinline__ void pin(float& sum) { asm volatile("" : "+f"(sum)::"memory"); }

// Inline assembly cannot take an array, so these list the operand numbers of an n-column product.
// The first sums are operands 3 to 6: the descriptors and the flag are declared as outputs so
// that they come first and keep their numbers whatever n is.
// clang-format off
#define EVENMOE_SUMS_8(F)
#define EVENMOE_SUMS_16(F) EVENMOE_SUMS_8(F) F(7, 8, 9, 10)
#define EVENMOE_SUMS_24(F) EVENMOE_SUMS_16(F) F(11, 12, 13, 14)
#define EVENMOE_SUMS_32(F) EVENMOE_SUMS_24(F) F(15, 16, 17, 18)
#define EVENMOE_SUMS_40(F) EVENMOE_SUMS_32(F) F(19, 20, 21, 22)
#define EVENMOE_SUMS_48(F) EVENMOE_SUMS_40(F) F(23, 24, 25, 26)
#define EVENMOE_SUMS_56(F) EVENMOE_SUMS_48(F) F(27, 28, 29, 30)
#define EVENMOE_SUMS_64(F) EVENMOE_SUMS_56(F) F(31, 32, 33, 34)
#define EVENMOE_SUMS_72(F) EVENMOE_SUMS_64(F) F(35, 36, 37, 38)
#define EVENMOE_SUMS_80(F) EVENMOE_SUMS_72(F) F(39, 40, 41, 42)
#define EVENMOE_SUMS_88(F) EVENMOE_SUMS_80(F) F(43, 44, 45, 46)
#define EVENMOE_SUMS_96(F) EVENMOE_SUMS_88(F) F(47, 48, 49, 50)
#define EVENMOE_SUMS_104(F) EVENMOE_SUMS_96(F) F(51, 52, 53, 54)
#define EVENMOE_SUMS_112(F) EVENMOE_SUMS_104(F) F(55, 56, 57, 58)
#define EVENMOE_SUMS_120(F) EVENMOE_SUMS_112(F) F(59, 60, 61, 62)
#define EVENMOE_SUMS_128(F) EVENMOE_SUMS_120(F) F(63, 64, 65, 66)
#define EVENMOE_SUMS_136(F) EVENMOE_SUMS_128(F) F(67, 68, 69, 70)
#define EVENMOE_SUMS_144(F) EVENMOE_SUMS_136(F) F(71, 72, 73, 74)
#define EVENMOE_SUMS_152(F) EVENMOE_SUMS_144(F) F(75, 76, 77, 78)
#define EVENMOE_SUMS_160(F) EVENMOE_SUMS_152(F) F(79, 80, 81, 82)
#define EVENMOE_SUMS_168(F) EVENMOE_SUMS_160(F) F(83, 84, 85, 86)
#define EVENMOE_SUMS_176(F) EVENMOE_SUMS_168(F) F(87, 88, 89, 90)
#define EVENMOE_SUMS_184(F) EVENMOE_SUMS_176(F) F(91, 92, 93, 94)
#define EVENMOE_SUMS_192(F) EVENMOE_SUMS_184(F) F(95, 96, 97, 98)
#define EVENMOE_SUMS_200(F) EVENMOE_SUMS_192(F) F(99, 100, 101, 102)
#define EVENMOE_SUMS_208(F) EVENMOE_SUMS_200(F) F(103, 104, 105, 106)
#define EVENMOE_SUMS_216(F) EVENMOE_SUMS_208(F) F(107, 108, 109, 110)
#define EVENMOE_SUMS_224(F) EVENMOE_SUMS_216(F) F(111, 112, 113, 114)
#define EVENMOE_SUMS_232(F) EVENMOE_SUMS_224(F) F(115, 116, 117, 118)
#define EVENMOE_SUMS_240(F) EVENMOE_SUMS_232(F) F(119, 120, 121, 122)
#define EVENMOE_SUMS_248(F) EVENMOE_SUMS_240(F) F(123, 124, 125, 126)
#define EVENMOE_SUMS_256(F) EVENMOE_SUMS_248(F) F(127, 128, 129, 130)
#define EVENMOE_NAMES(A, B, C, D) ", %" #A ", %" #B ", %" #C ", %" #D
#define EVENMOE_OPERANDS(A, B, C, D) , "+f"(sums[(A) - 3]), "+f"(sums[(B) - 3]), "+f"(sums[(C) - 3]), "+f"(sums[(D) - 3])
#define EVENMOE_WGMMA(N, TYPE, TRANSPOSED)                                                    \
  asm volatile("{\n.reg .pred add;\nsetp.ne.b32 add, %2, 0;\n"                                \
               "wgmma.mma_async.sync.aligned.m64n" #N "k16.f32." TYPE "." TYPE                \
               " {%3, %4, %5, %6" EVENMOE_SUMS_##N(EVENMOE_NAMES) "}, %0, %1, add, 1, 1, "    \
               TRANSPOSED ";\n}"                                                              \
               : "+l"(a), "+l"(b), "+r"(add) EVENMOE_OPERANDS(3, 4, 5, 6)                     \
                 EVENMOE_SUMS_##N(EVENMOE_OPERANDS))
#define EVENMOE_WGMMA_TYPED(N, TYPE)                                                          \
  if constexpr (kLayout == mma::Layout::kTN) EVENMOE_WGMMA(N, TYPE, "0, 0");                  \
  if constexpr (kLayout == mma::Layout::kNN) EVENMOE_WGMMA(N, TYPE, "1, 0");                  \
  if constexpr (kLayout == mma::Layout::kNT) EVENMOE_WGMMA(N, TYPE, "1, 1");
#define EVENMOE_WGMMA_CASE(N)                                                                 \
  if constexpr (kShape.n() == (N) && kBrain) { EVENMOE_WGMMA_TYPED(N, "bf16") }               \
  if constexpr (kShape.n() == (N) && !kBrain) { EVENMOE_WGMMA_TYPED(N, "f16") }
// clang-format on

/// Starts sums = a . b, plus sums if `accumulate`. a and b are encoded mma::SharedDescriptors.
template <std::uint64_t kShapeCode, DType kType, mma::Layout kLayout, int kSums>
__device__ __forceinline__ void wgmma(float (&sums)[kSums], std::uint64_t a, std::uint64_t b,
                                      bool accumulate) {
  constexpr mma::Shape kShape = mma::Shape::from_code(kShapeCode);
  static_assert(kShape.arch() == mma::Arch::kHopper && kShape.k() == 16);
  static_assert(kShape.n() <= 160 || kShape.n() == 256, "add its case below");
  static_assert(kShape.output_per_thread() <= kSums && size_of(kType) == 2);
  static_assert(kLayout != mma::Layout::kTT, "add its case above");
  constexpr bool kBrain = kType == DType::kBFloat16;
  int add = accumulate ? 1 : 0;
  EVENMOE_WGMMA_CASE(8)
  EVENMOE_WGMMA_CASE(16)
  EVENMOE_WGMMA_CASE(24)
  EVENMOE_WGMMA_CASE(32)
  EVENMOE_WGMMA_CASE(40)
  EVENMOE_WGMMA_CASE(48)
  EVENMOE_WGMMA_CASE(56)
  EVENMOE_WGMMA_CASE(64)
  EVENMOE_WGMMA_CASE(72)
  EVENMOE_WGMMA_CASE(80)
  EVENMOE_WGMMA_CASE(88)
  EVENMOE_WGMMA_CASE(96)
  EVENMOE_WGMMA_CASE(104)
  EVENMOE_WGMMA_CASE(112)
  EVENMOE_WGMMA_CASE(120)
  EVENMOE_WGMMA_CASE(128)
  EVENMOE_WGMMA_CASE(136)
  EVENMOE_WGMMA_CASE(144)
  EVENMOE_WGMMA_CASE(152)
  EVENMOE_WGMMA_CASE(160)
  EVENMOE_WGMMA_CASE(256)
}

}  // namespace evenmoe::detail::ptx
