// Warpgroup matrix instructions. B is in shared memory, and A there or in registers.
//
// Of a 64 x n product, warp w holds rows 16w to 16w + 15. Lane l's accumulator 4j + 2i + c is that
// of row 16w + 8i + l / 4 and column 8j + 2 * (l % 4) + c, so a narrower product is a prefix of a
// wider.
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

/// Keeps the compiler from moving a use of this accumulator across the wait that completes it.
__device__ __forceinline__ void pin(float& accumulator) {
  asm volatile("" : "+f"(accumulator)::"memory");
}
/// Keeps it from finishing a fragment after the begin_wgmma() that covers it.
__device__ __forceinline__ void pin(std::uint32_t& bits) {
  asm volatile("" : "+r"(bits)::"memory");
}

// Inline assembly cannot take an array, so these list the operand numbers of an n-column product's
// accumulators, past the first four. EVENMOE_WIDTHS gives each n with the numbers of the inputs
// after them.
// clang-format off
#define EVENMOE_ACC_8(F)
#define EVENMOE_ACC_16(F) EVENMOE_ACC_8(F) F(4, 5, 6, 7)
#define EVENMOE_ACC_24(F) EVENMOE_ACC_16(F) F(8, 9, 10, 11)
#define EVENMOE_ACC_32(F) EVENMOE_ACC_24(F) F(12, 13, 14, 15)
#define EVENMOE_ACC_40(F) EVENMOE_ACC_32(F) F(16, 17, 18, 19)
#define EVENMOE_ACC_48(F) EVENMOE_ACC_40(F) F(20, 21, 22, 23)
#define EVENMOE_ACC_56(F) EVENMOE_ACC_48(F) F(24, 25, 26, 27)
#define EVENMOE_ACC_64(F) EVENMOE_ACC_56(F) F(28, 29, 30, 31)
#define EVENMOE_ACC_72(F) EVENMOE_ACC_64(F) F(32, 33, 34, 35)
#define EVENMOE_ACC_80(F) EVENMOE_ACC_72(F) F(36, 37, 38, 39)
#define EVENMOE_ACC_88(F) EVENMOE_ACC_80(F) F(40, 41, 42, 43)
#define EVENMOE_ACC_96(F) EVENMOE_ACC_88(F) F(44, 45, 46, 47)
#define EVENMOE_ACC_104(F) EVENMOE_ACC_96(F) F(48, 49, 50, 51)
#define EVENMOE_ACC_112(F) EVENMOE_ACC_104(F) F(52, 53, 54, 55)
#define EVENMOE_ACC_120(F) EVENMOE_ACC_112(F) F(56, 57, 58, 59)
#define EVENMOE_ACC_128(F) EVENMOE_ACC_120(F) F(60, 61, 62, 63)
#define EVENMOE_ACC_136(F) EVENMOE_ACC_128(F) F(64, 65, 66, 67)
#define EVENMOE_ACC_144(F) EVENMOE_ACC_136(F) F(68, 69, 70, 71)
#define EVENMOE_ACC_152(F) EVENMOE_ACC_144(F) F(72, 73, 74, 75)
#define EVENMOE_ACC_160(F) EVENMOE_ACC_152(F) F(76, 77, 78, 79)
#define EVENMOE_ACC_168(F) EVENMOE_ACC_160(F) F(80, 81, 82, 83)
#define EVENMOE_ACC_176(F) EVENMOE_ACC_168(F) F(84, 85, 86, 87)
#define EVENMOE_ACC_184(F) EVENMOE_ACC_176(F) F(88, 89, 90, 91)
#define EVENMOE_ACC_192(F) EVENMOE_ACC_184(F) F(92, 93, 94, 95)
#define EVENMOE_ACC_200(F) EVENMOE_ACC_192(F) F(96, 97, 98, 99)
#define EVENMOE_ACC_208(F) EVENMOE_ACC_200(F) F(100, 101, 102, 103)
#define EVENMOE_ACC_216(F) EVENMOE_ACC_208(F) F(104, 105, 106, 107)
#define EVENMOE_ACC_224(F) EVENMOE_ACC_216(F) F(108, 109, 110, 111)
#define EVENMOE_ACC_232(F) EVENMOE_ACC_224(F) F(112, 113, 114, 115)
#define EVENMOE_ACC_240(F) EVENMOE_ACC_232(F) F(116, 117, 118, 119)
#define EVENMOE_ACC_248(F) EVENMOE_ACC_240(F) F(120, 121, 122, 123)
#define EVENMOE_ACC_256(F) EVENMOE_ACC_248(F) F(124, 125, 126, 127)
#define EVENMOE_WIDTHS(F) \
  F(8, 4, 5, 6, 7, 8, 9) F(16, 8, 9, 10, 11, 12, 13) F(24, 12, 13, 14, 15, 16, 17) \
  F(32, 16, 17, 18, 19, 20, 21) F(40, 20, 21, 22, 23, 24, 25) F(48, 24, 25, 26, 27, 28, 29) \
  F(56, 28, 29, 30, 31, 32, 33) F(64, 32, 33, 34, 35, 36, 37) F(72, 36, 37, 38, 39, 40, 41) \
  F(80, 40, 41, 42, 43, 44, 45) F(88, 44, 45, 46, 47, 48, 49) F(96, 48, 49, 50, 51, 52, 53) \
  F(104, 52, 53, 54, 55, 56, 57) F(112, 56, 57, 58, 59, 60, 61) F(120, 60, 61, 62, 63, 64, 65) \
  F(128, 64, 65, 66, 67, 68, 69) F(136, 68, 69, 70, 71, 72, 73) F(144, 72, 73, 74, 75, 76, 77) \
  F(152, 76, 77, 78, 79, 80, 81) F(160, 80, 81, 82, 83, 84, 85) F(176, 88, 89, 90, 91, 92, 93) \
  F(192, 96, 97, 98, 99, 100, 101) F(256, 128, 129, 130, 131, 132, 133)
#define EVENMOE_NAMES(A, B, C, D) ", %" #A ", %" #B ", %" #C ", %" #D
#define EVENMOE_OPERANDS(A, B, C, D) , "+f"(accumulators[A]), "+f"(accumulators[B]), "+f"(accumulators[C]), "+f"(accumulators[D])
#define EVENMOE_WGMMA(N, ADD, KIND, OPERANDS, TRANSPOSED, ...)                                \
  asm volatile("{\n.reg .pred add;\nsetp.ne.b32 add, %" #ADD ", 0;\n"                         \
               "wgmma.mma_async.sync.aligned.m64n" #N KIND                                    \
               " {%0, %1, %2, %3" EVENMOE_ACC_##N(EVENMOE_NAMES) "}, " OPERANDS ", add, 1, 1"\
               TRANSPOSED ";\n}"                                                              \
               : "+f"(accumulators[0]), "+f"(accumulators[1]), "+f"(accumulators[2]), "+f"(accumulators[3])                   \
                 EVENMOE_ACC_##N(EVENMOE_OPERANDS)                                           \
               : "r"(accumulate ? 1 : 0), "l"(b), __VA_ARGS__)
#define EVENMOE_SHARED(N, ADD, B, A, KIND, TRANSPOSED)                                        \
  EVENMOE_WGMMA(N, ADD, KIND, "%" #A ", %" #B, TRANSPOSED, "l"(a))
#define EVENMOE_SHARED_16(N, ADD, B, A, KIND)                                                 \
  if constexpr (kLayout == mma::Layout::kTN) EVENMOE_SHARED(N, ADD, B, A, KIND, ", 0, 0");    \
  if constexpr (kLayout == mma::Layout::kNN) EVENMOE_SHARED(N, ADD, B, A, KIND, ", 1, 0");    \
  if constexpr (kLayout == mma::Layout::kNT) EVENMOE_SHARED(N, ADD, B, A, KIND, ", 1, 1");
#define EVENMOE_FROM_SHARED(N, ADD, B, A, ...)                                                \
  if constexpr (kShape.n() == (N) && kType == DType::kBFloat16) {                             \
    EVENMOE_SHARED_16(N, ADD, B, A, "k16.f32.bf16.bf16")                                      \
  } else if constexpr (kShape.n() == (N) && kType == DType::kFloat16) {                       \
    EVENMOE_SHARED_16(N, ADD, B, A, "k16.f32.f16.f16")                                        \
  } else if constexpr (kShape.n() == (N)) {                                                   \
    EVENMOE_SHARED(N, ADD, B, A, "k32.f32.e4m3.e4m3", "");                                    \
  }
#define EVENMOE_REGISTERS(N, ADD, B, A0, A1, A2, A3, KIND, TRANSPOSED)                        \
  EVENMOE_WGMMA(N, ADD, KIND, "{%" #A0 ", %" #A1 ", %" #A2 ", %" #A3 "}, %" #B, TRANSPOSED,   \
                "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]))
#define EVENMOE_FROM_REGISTERS(N, ...)                                                        \
  if constexpr (kColumns == (N) && kType == DType::kBFloat16) {                               \
    EVENMOE_REGISTERS(N, __VA_ARGS__, "k16.f32.bf16.bf16", ", 0");                            \
  } else if constexpr (kColumns == (N) && kType == DType::kFloat16) {                         \
    EVENMOE_REGISTERS(N, __VA_ARGS__, "k16.f32.f16.f16", ", 0");                              \
  } else if constexpr (kColumns == (N) && kType == DType::kFloat8E5M2) {                      \
    EVENMOE_REGISTERS(N, __VA_ARGS__, "k32.f32.e5m2.e4m3", "");                               \
  } else if constexpr (kColumns == (N)) {                                                     \
    EVENMOE_REGISTERS(N, __VA_ARGS__, "k32.f32.e4m3.e4m3", "");                               \
  }
// clang-format on

/// Starts accumulators = a . b, plus accumulators if `accumulate`. a and b are encoded
/// mma::SharedDescriptors.
template <std::uint64_t kShapeCode, DType kType, mma::Layout kLayout, int kAccumulators>
__device__ __forceinline__ void wgmma(float (&accumulators)[kAccumulators], std::uint64_t a,
                                      std::uint64_t b, bool accumulate) {
  constexpr mma::Shape kShape = mma::Shape::from_code(kShapeCode);
  static_assert(kShape.arch() == mma::Arch::kHopper && kShape.k() * size_of(kType) == 32);
  static_assert(kShape.n() <= 160 || kShape.n() == 256, "add it to EVENMOE_WIDTHS");
  static_assert(kShape.output_per_thread() <= kAccumulators && kLayout != mma::Layout::kTT);
  static_assert(size_of(kType) == 2 ||
                (kType == DType::kFloat8E4M3 && kLayout == mma::Layout::kTN));
  EVENMOE_WIDTHS(EVENMOE_FROM_SHARED)
}

/// The same with a in registers that must not change until the product is complete.
/// Register 2j + i holds row 16w + 8i + l / 4 at depth 8j + 2 * (l % 4) and the next. In fp8
/// it has four from 16j + 4 * (l % 4), and b is e4m3.
template <int kColumns, DType kType, int kAccumulators>
__device__ __forceinline__ void wgmma(float (&accumulators)[kAccumulators],
                                      const std::uint32_t (&a)[4], std::uint64_t b,
                                      bool accumulate) {
  static_assert(kColumns % (kColumns <= 160 ? 8 : 16) == 0 && kColumns <= 192,
                "add it to EVENMOE_WIDTHS");
  static_assert(kColumns / 2 <= kAccumulators);
  EVENMOE_WIDTHS(EVENMOE_FROM_REGISTERS)
}

}  // namespace evenmoe::detail::ptx
