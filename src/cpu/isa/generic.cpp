// 128-bit vectors in whatever the target always has: SSE2, NEON, or plain scalars.
#include "cpu/simd/instantiate.hpp"

namespace evenmoe::detail::cpu {
namespace {

struct Generic {
  using Floats = float __attribute__((vector_size(16)));
  using Words = std::uint32_t __attribute__((vector_size(16)));
  using Integers = std::int32_t __attribute__((vector_size(16)));
  using Halves = std::uint16_t __attribute__((vector_size(8)));
  using Shorts = std::uint16_t __attribute__((vector_size(16)));
  using Bytes = std::int8_t __attribute__((vector_size(8)));
  static constexpr int kLanes = 4;
  static constexpr int kRows = 6;
#ifdef __aarch64__
  static constexpr int kVectors = 4;
#else
  static constexpr int kVectors = 2;
#endif

  static Floats fma(Floats a, Floats b, Floats c) {
#ifdef __aarch64__
    for (int lane = 0; lane < kLanes; ++lane) c[lane] = __builtin_fmaf(a[lane], b[lane], c[lane]);
    return c;
#else
    return (a * b) + c;
#endif
  }

  static Words extend(const void* from) {
    Halves halves;
    std::memcpy(&halves, from, sizeof halves);
    return __builtin_convertvector(halves, Words);
  }

  static void truncate(Words words, void* to) {
    const Halves halves = __builtin_convertvector(words, Halves);
    std::memcpy(to, &halves, sizeof halves);
  }

  /// to_float(), lane by lane.
  static Floats load_half(const Float16* from) {
    const Words bits = extend(from);
    const auto magnitude = std::bit_cast<Integers>(bits & 0x7FFFU);
    const Integers normal = (magnitude << 13) + (112 << 23) + ((magnitude >= 0x7C00) & (112 << 23));
    const auto subnormal =
        std::bit_cast<Integers>(__builtin_convertvector(magnitude, Floats) * 0x1p-24F);
    return std::bit_cast<Floats>(std::bit_cast<Words>(magnitude < 0x400 ? subnormal : normal) |
                                 (bits & 0x8000U) << 16);
  }

  static void store_half(Floats value, Float16* to) {
    for (int lane = 0; lane < kLanes; ++lane) to[lane] = from_float<Float16>(value[lane]);
  }

  static Shorts sign_extend(const void* from) {
    Bytes bytes;
    std::memcpy(&bytes, from, sizeof bytes);
    return __builtin_convertvector(bytes, Shorts);
  }

  static Words repeat_nibbles(const void* from) {
    std::uint16_t nibbles = 0;
    std::memcpy(&nibbles, from, sizeof nibbles);
    return std::uint32_t{nibbles} | Words{};
  }

  static constexpr std::uint32_t table_entry(std::uint32_t bits, std::uint32_t /*code*/) {
    return bits;
  }

  static Floats look_up(const std::uint32_t* table, Words codes) {
    codes &= 15U;
    return std::bit_cast<Floats>(
        Words{table[codes[0]], table[codes[1]], table[codes[2]], table[codes[3]]});
  }
};

}  // namespace

const Routines& generic_routines(DType dtype) { return simd::widened_routines<Generic>(dtype); }

}  // namespace evenmoe::detail::cpu
