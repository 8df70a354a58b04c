// AVX-512 F, BW, VL and DQ: 24 of the 32 registers hold a tile of 6 rows by 64 channels.
#pragma once

#include <immintrin.h>

#include <bit>
#include <cstdint>
#include <cstring>

#include "cpu/elements.hpp"

namespace evenmoe::detail::cpu {

/// `Private` is a type of the including file's own, which gives this one internal linkage.
template <class Private>
struct Avx512 {
  using Floats = float __attribute__((vector_size(64)));
  using Words = std::uint32_t __attribute__((vector_size(64)));
  using Shorts = std::uint16_t __attribute__((vector_size(64)));
  static constexpr int kLanes = 16;
  static constexpr int kRows = 6;
  static constexpr int kVectors = 4;

  static Floats fma(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }

  static Words extend(const void* from) {
    return std::bit_cast<Words>(_mm512_maskz_cvtepu16_epi32(kAll, _mm256_loadu_epi16(from)));
  }

  static void truncate(Words words, void* to) {
    _mm256_storeu_epi16(to, _mm512_maskz_cvtepi32_epi16(kAll, std::bit_cast<__m512i>(words)));
  }

  static Floats load_half(const Float16* from) {
    return _mm512_maskz_cvtph_ps(kAll, _mm256_loadu_epi16(from));
  }

  static void store_half(Floats value, Float16* to) {
    _mm256_storeu_epi16(to, _mm512_maskz_cvtps_ph(kAll, value, _MM_FROUND_TO_NEAREST_INT));
  }

  static Shorts sign_extend(const void* from) {
    return std::bit_cast<Shorts>(_mm512_cvtepi8_epi16(_mm256_loadu_epi8(from)));
  }

  static Words repeat_nibbles(const void* from) {
    std::int64_t nibbles = 0;
    std::memcpy(&nibbles, from, sizeof nibbles);
    return std::bit_cast<Words>(_mm512_set1_epi64(nibbles));
  }

  static constexpr std::uint32_t table_entry(std::uint32_t bits, std::uint32_t /*code*/) {
    return bits;
  }

  static Floats look_up(const std::uint32_t* table, Words codes) {
    return _mm512_maskz_permutexvar_ps(kAll, std::bit_cast<__m512i>(codes), _mm512_loadu_ps(table));
  }

 private:
  // A full mask compiles to the plain instruction, whose own intrinsic makes GCC 12 warn.
  static constexpr __mmask16 kAll = 0xFFFF;
};

}  // namespace evenmoe::detail::cpu
