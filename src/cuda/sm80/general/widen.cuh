// From 8-bit and 4-bit codes to elements of the product's type, two at a time.
#pragma once

#include <cstdint>
#include <type_traits>

#include "core/formats/numbers.hpp"
#include "cuda/sm80/general/config.cuh"

namespace evenmoe::detail::portable {

/// Every narrow type is fp16 with fewer bits and another bias, so a shift and an exact product
/// decode it, subnormals included. That leaves the NaN of the types that have no infinity.
class PairDecoder {
 public:
  /// kUInt8 stands for e2m1.
  __device__ explicit PairDecoder(DType dtype) {
    const bool fp4 = dtype == DType::kUInt8;
    const Minifloat traits = fp8_traits(dtype);
    shift_ = fp4 ? 3 : traits.mantissa_bits - 2;
    rebias_ = __float2half2_rn(power_of_two(15 - (fp4 ? 1 : traits.bias)));
    if (dtype == DType::kFloat8E4M3) {
      nan_mask_ = 0x7F007F00U;
      nan_code_ = 0x7F007F00U;
    } else if (dtype == DType::kFloat8E4M3Fnuz) {
      nan_mask_ = 0xFF00FF00U;
      nan_code_ = kSigns;
    }
  }

  /// Each half of `codes` has one at its top, and zeros below.
  __device__ __forceinline__ float2 operator()(std::uint32_t codes) const {
    // The sum carries into a half's top bit unless that half matched.
    const std::uint32_t nans = ~((((codes & nan_mask_) ^ nan_code_) >> 1) + 0x7F807F80U) & kSigns;
    const std::uint32_t bits =
        (codes & kSigns) | ((codes & ~kSigns) >> shift_) | (nans - (nans >> 15));
    const __half2 halves =
        __halves2half2(__ushort_as_half(bits & 0xFFFFU), __ushort_as_half(bits >> 16));
    return __half22float2(__hmul2(halves, rebias_));
  }

 private:
  static constexpr std::uint32_t kSigns = 0x80008000U;

  int shift_;
  __half2 rebias_;
  std::uint32_t nan_mask_ = 0;
  std::uint32_t nan_code_ = kSigns;
};

/// Two neighbouring elements.
template <class C>
using Pair = std::conditional_t<C::kType == DType::kFloat32, float2, std::uint32_t>;

template <class C>
__device__ __forceinline__ Pair<C> scaled_pair(float2 values, float scale) {
  if constexpr (C::kType == DType::kFloat32) {
    return {values.x * scale, values.y * scale};
  } else {
    return gpu::pack<C::kType>(values.x * scale, values.y * scale);
  }
}

/// What one thread widens at a time, unless from packed tiles.
inline constexpr int kSegment = 16;

/// Writes a segment, whose pair i is values_of(i) times the scale.
template <class C, class Values>
__device__ __forceinline__ void write_segment(typename C::Element* to, float scale,
                                              Values values_of) {
  constexpr int kPairs = C::kChunk / 2;
  using Chunk = gpu::Vector<Pair<C>, kPairs>;
#pragma unroll
  for (int index = 0; index < kSegment / C::kChunk; ++index) {
    Chunk chunk;
#pragma unroll
    for (int pair = 0; pair < kPairs; ++pair) {
      chunk.at[pair] = scaled_pair<C>(values_of((index * kPairs) + pair), scale);
    }
    reinterpret_cast<Chunk*>(to)[index] = chunk;
  }
}

/// For elements of a byte each.
class ByteDecoder {
 public:
  __device__ explicit ByteDecoder(DType dtype) : fp8_(dtype), int8_(dtype == DType::kInt8) {}

  template <class C>
  __device__ __forceinline__ void widen(typename C::Element* to, const std::uint8_t* from,
                                        float scale) const {
    const auto words = *reinterpret_cast<const gpu::Vector<std::uint32_t, 4>*>(from);
    if (int8_) {
      return write_segment<C>(to, scale, [&](int pair) {
        const std::uint32_t codes = words.at[pair / 2] >> (16 * (pair % 2));
        return float2{static_cast<float>(static_cast<std::int8_t>(codes)),
                      static_cast<float>(static_cast<std::int8_t>(codes >> 8))};
      });
    }
    write_segment<C>(to, scale, [&](int pair) {
      return fp8_(__byte_perm(words.at[pair / 2], 0, pair % 2 == 0 ? 0x1404 : 0x3424));
    });
  }

 private:
  PairDecoder fp8_;
  bool int8_;
};

template <class C>
__device__ __forceinline__ void widen_fp4(typename C::Element* to, const std::uint8_t* from,
                                          float scale) {
  const auto words = *reinterpret_cast<const gpu::Vector<std::uint32_t, 2>*>(from);
  const PairDecoder decode(DType::kUInt8);
  write_segment<C>(to, scale, [&](int pair) {
    const std::uint32_t byte = (words.at[pair / 4] >> (8 * (pair % 4))) & 0xFFU;
    return decode(((byte << 12) | (byte << 24)) & 0xF000F000U);
  });
}

__device__ __forceinline__ float2 int4_pair(std::uint32_t low, std::uint32_t high, int zero) {
  return {static_cast<float>(static_cast<int>(low & 15U) - zero),
          static_cast<float>(static_cast<int>(high & 15U) - zero)};
}

template <class C>
__device__ __forceinline__ void widen_int4(typename C::Element* to, const std::uint8_t* from,
                                           float scale, int zero) {
  const auto words = *reinterpret_cast<const gpu::Vector<std::uint32_t, 2>*>(from);
  write_segment<C>(to, scale, [&](int pair) {
    const std::uint32_t byte = words.at[pair / 4] >> (8 * (pair % 4));
    return int4_pair(byte, byte >> 4, zero);
  });
}

/// What a word of a packed tile is widened with.
struct WordTerms {
  float lower = 0;  ///< The scale of its first 16 columns.
  float upper = 0;
  bool int4 = false;
  int zero = 0;
};

/// A word of a packed tile. `to` is the first of its columns in the block.
template <class C>
__device__ __forceinline__ void widen_word(typename C::Element* to, std::uint32_t word,
                                           WordTerms terms) {
#pragma unroll
  for (int part = 0; part < 4; ++part) {
    const std::uint32_t tiny = packed::expand(word, part);
    float2 values{from_bits(tiny << 16) * power_of_two(126),
                  from_bits(tiny & 0xFFFF0000U) * power_of_two(126)};
    if (terms.int4) values = int4_pair(word >> (4 * part), word >> (16 + (4 * part)), terms.zero);
    *reinterpret_cast<Pair<C>*>(to + (8 * part)) =
        scaled_pair<C>(values, part < 2 ? terms.lower : terms.upper);
  }
}

}  // namespace evenmoe::detail::portable
