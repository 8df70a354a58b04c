// AVX2, FMA and F16C: 12 of the 16 registers hold a tile of 6 rows by 16 channels.
#include <immintrin.h>

#include "cpu/simd/instantiate.hpp"

namespace evenmoe::detail::cpu {
namespace {

struct Avx2 {
  using Floats = float __attribute__((vector_size(32)));
  using Words = std::uint32_t __attribute__((vector_size(32)));
  using Shorts = std::uint16_t __attribute__((vector_size(32)));
  static constexpr int kLanes = 8;
  static constexpr int kRows = 6;
  static constexpr int kVectors = 2;

  static Floats fma(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }

  static Words extend(const void* from) {
    return std::bit_cast<Words>(_mm256_cvtepu16_epi32(load_halves(from)));
  }

  static void truncate(Words words, void* to) {
    const auto both = std::bit_cast<__m256i>(words);
    store_halves(_mm_packus_epi32(_mm256_castsi256_si128(both), _mm256_extracti128_si256(both, 1)),
                 to);
  }

  static Floats load_half(const Float16* from) { return _mm256_cvtph_ps(load_halves(from)); }

  static void store_half(Floats value, Float16* to) {
    store_halves(_mm256_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT), to);
  }

  static Shorts sign_extend(const void* from) {
    return std::bit_cast<Shorts>(_mm256_cvtepi8_epi16(load_halves(from)));
  }

  static Words repeat_nibbles(const void* from) {
    std::uint32_t nibbles = 0;
    std::memcpy(&nibbles, from, sizeof nibbles);
    return nibbles | Words{};
  }

  /// The permute reaches eight entries, so the sign comes from an XOR with the whole code, whose
  /// other three bits the entry cancels.
  static constexpr std::uint32_t table_entry(std::uint32_t bits, std::uint32_t code) {
    return bits ^ (code << 28);
  }

  static Floats look_up(const std::uint32_t* table, Words codes) {
    const __m256i entries =
        _mm256_permutevar8x32_epi32(_mm256_loadu_si256(reinterpret_cast<const __m256i_u*>(table)),
                                    std::bit_cast<__m256i>(codes));
    return std::bit_cast<Floats>(std::bit_cast<Words>(entries) ^ (codes << 28));
  }

 private:
  static __m128i load_halves(const void* from) {
    return _mm_loadu_si128(static_cast<const __m128i_u*>(from));
  }
  static void store_halves(__m128i halves, void* to) {
    _mm_storeu_si128(static_cast<__m128i_u*>(to), halves);
  }
};

}  // namespace

const Routines& avx2_routines(DType dtype) { return simd::widened_routines<Avx2>(dtype); }

}  // namespace evenmoe::detail::cpu
