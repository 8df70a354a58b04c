// From a lane's piece of a packed tile (core/formats/packed_layout.hpp) to tensor-core fragments.
//
// A piece is four words: two rows by two blocks of 32 columns. A decoder has
//
//   Terms                        The piece's scales and zero points, in registers.
//   Place(layout, tile, pair)    Where those lie, from the start of some packed tiles.
//   load(tiles, place, layout)   Reads them. All lanes of the warp call it.
//   expand(fragments, words, terms, block)   Two slices of both rows.
//
// Values may come out too small by a power of two, which ChannelFactor makes up for.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/formats/packed_layout.hpp"
#include "cuda/common/numeric.cuh"
#include "cuda/operands/operands.hpp"
#include "cuda/operands/pairs.cuh"
#include "cuda/ptx/grid.cuh"

namespace evenmoe::detail {

using Fragments = std::uint32_t[2][4];

/// value(word, half, part) gives the pair at the word's columns 8 * part on, for row `half`.
template <class Value>
__device__ __forceinline__ void fill(Fragments& fragments, const uint4& words, int block,
                                     Value value) {
  const uint2 both = block == 0 ? uint2{words.x, words.y} : uint2{words.z, words.w};
#pragma unroll
  for (int half = 0; half < 2; ++half) {
#pragma unroll
    for (int part = 0; part < 4; ++part) {
      std::uint32_t& fragment = fragments[part / 2][(part % 2 * 2) + half];
      fragment = bits_of_pair(value(half == 0 ? both.x : both.y, half, part));
    }
  }
}

/// Two e2m1, 2^126 times too small in bfloat16 and 2^14 times in float16. The magnitudes of that
/// lie three bits higher, where parts 1 and 2 already have theirs, so one rotation fetches both's
/// signs.
template <DType kType>
__device__ __forceinline__ Pair<kType> e2m1_pair(std::uint32_t word, int part) {
  if constexpr (kType == DType::kBFloat16) return as_pair<kType>(packed::expand(word, part));
  constexpr std::uint32_t kSignsAndMagnitudes = 0x8E008E00U;
  if (part == 0) return as_pair<kType>(mask_and_set(word << 3, 0x0E000E00U, word & 0x80008000U));
  if (part == 3) {
    return as_pair<kType>(((word & packed::kLastPart) * packed::kLastPartToFp16) &
                          kSignsAndMagnitudes);
  }
  const std::uint32_t both =
      lop3<(kA & kC) | (kB & ~kC)>(word, packed::rotate(word, 1), 0x7E007E00U);
  return as_pair<kType>(packed::rotate(both, part - 1) & kSignsAndMagnitudes);
}

/// Two bytes, each in a half, plus `offsets` as the exponents of two float16. Below 1 they give 0.
__device__ __forceinline__ std::uint32_t as_fp16_exponents(std::uint32_t bytes,
                                                           std::uint32_t offsets) {
  return __viaddmax_s16x2(bytes, offsets, 0) << 10;
}

template <Operands kOperands, DType kType>
struct Decoder;

/// 13 instructions for 8 weights in bfloat16, and 16 in float16.
template <DType kType>
struct Decoder<Operands::kMxfp4, kType> {
  using Terms = std::uint32_t;

  struct Place {
    Place() = default;
    __device__ Place(const packed::Layout& /*layout*/, int tile, int pair)
        : scales(tile + packed::kElementBytes + (4 * pair)) {}
    int scales;
  };

  static __device__ __forceinline__ Terms load(const std::byte* tiles, Place place,
                                               const packed::Layout& /*layout*/) {
    return *reinterpret_cast<const Terms*>(tiles + place.scales);
  }

  static __device__ __forceinline__ void expand(Fragments& fragments, const uint4& words,
                                                Terms terms, int block) {
    // A scale's byte is a bfloat16's exponent. For float16 it is 112 too high twice: by the bias,
    // and by what the elements lack. What then falls below zero is far too small for that type.
    const std::uint32_t bytes = __byte_perm(terms, 0, block == 0 ? 0x4140 : 0x4342);
    const auto scales = as_pair<kType>(
        kType == DType::kBFloat16 ? bytes << 7 : as_fp16_exponents(bytes, 0xFF20FF20U));
    fill(fragments, words, block, [&](std::uint32_t word, int half, int part) {
      return __hmul2(e2m1_pair<kType>(word, part), repeat(scales, half));
    });
  }
};

/// An element times its scale is exact in either type, and 2^7 times too small. The four lanes that
/// share a pair of rows widen one block's scales each.
template <DType kType>
struct Decoder<Operands::kNvfp4, kType> {
  struct Terms {
    std::uint32_t scales[4];
  };

  struct Place {
    Place() = default;
    __device__ Place(const packed::Layout& /*layout*/, int tile, int pair)
        : scales(tile + packed::kElementBytes + (8 * pair) + (ptx::lane_index() % 4 * 2)) {}
    int scales;
  };

  static __device__ __forceinline__ Terms load(const std::byte* tiles, Place place,
                                               const packed::Layout& /*layout*/) {
    constexpr DType kHalf = DType::kFloat16;
    std::uint32_t own = widen<kHalf>(*reinterpret_cast<const std::uint16_t*>(tiles + place.scales));
    if constexpr (kType == kHalf) {
      own = bits_of_pair(__hmul2(as_pair<kHalf>(own), __float2half2_rn(0x1p7F)));
    } else {
      const float2 scales = as_floats<kHalf>(own);
      own = gpu::pack<kType>(scales.x * 0x1p119F, scales.y * 0x1p119F);
    }
    Terms terms;
#pragma unroll
    for (int block = 0; block < 4; ++block)
      terms.scales[block] = __shfl_sync(ptx::kAllLanes, own, block, 4);
    return terms;
  }

  static __device__ __forceinline__ void expand(Fragments& fragments, const uint4& words,
                                                const Terms& terms, int block) {
    fill(fragments, words, block, [&](std::uint32_t word, int half, int part) {
      return __hmul2(e2m1_pair<kType>(word, part),
                     repeat(as_pair<kType>(terms.scales[(2 * block) + (part / 2)]), half));
    });
  }
};

/// A nibble is used where it lies in its byte: in bfloat16 as a subnormal, and in float16, which
/// has too little range for that, in the mantissa of 1024. One exact multiply-add takes the zero
/// point away, and the product with the scale rounds once: 13 instructions for 8 weights. Without
/// zero points, 8 times a bfloat16 scale is exact, so a single multiply-add does both and 9
/// suffice.
template <Operands kOperands, DType kType>
  requires(is_int4(kOperands))
struct Decoder<kOperands, kType> {
  static constexpr bool kHalf = kType == DType::kFloat16;
  static constexpr bool kSymmetric = kOperands == Operands::kInt4Symmetric;

  /// A float16 scale is the sum of two bfloat16, and a further product keeps the rounding single.
  static constexpr bool kSplits = !kHalf && kOperands == Operands::kInt4Mixed;

  struct Terms {
    uint2 scales;
    uint2 zeros;
  };

  struct Place {
    Place() = default;
    __device__ Place(const packed::Layout& layout, int tile, int pair)
        : scales(tile + packed::kElementBytes + (4 * layout.blocks * pair)),
          zeros(tile + packed::tile_bytes(2 * layout.blocks) + (2 * layout.blocks * pair)) {}
    int scales;
    int zeros;
  };

  static __device__ __forceinline__ Terms load(const std::byte* tiles, Place place,
                                               const packed::Layout& layout) {
    // With one block in the tile, both halves read its terms. A branch would serialise the loads.
    const int second = layout.blocks - 1;
    const auto* scales = reinterpret_cast<const std::uint32_t*>(tiles + place.scales);
    const auto* zeros = reinterpret_cast<const std::uint16_t*>(tiles + place.zeros);
    const bool has_zeros = kOperands == Operands::kInt4 || (!kSymmetric && layout.zero_bytes > 0);
    constexpr std::uint32_t kUsual = kInt4Zero * 0x101U;
    Terms terms{.scales = {scales[0], scales[second]},
                .zeros = {has_zeros ? zeros[0] : kUsual, has_zeros ? zeros[second] : kUsual}};
    if constexpr (kHalf && kOperands == Operands::kInt4Mixed) {
      for (std::uint32_t* pair : {&terms.scales.x, &terms.scales.y}) {
        const float2 both = as_floats<DType::kBFloat16>(*pair);
        *pair = gpu::pack<kType>(both.x * 0x1p-126F, both.y * 0x1p-126F);
      }
    }
    return terms;
  }

  static __device__ __forceinline__ void expand(Fragments& fragments, const uint4& words,
                                                const Terms& terms, int block) {
    const auto pair = [](std::uint32_t half) { return as_pair<kType>(half * 0x10001U); };
    const Pair<kType> sixteenth = pair(kHalf ? 0x2C00 : 0x3D80);
    const std::uint32_t stored = block == 0 ? terms.scales.x : terms.scales.y;
    Pair<kType> scales = as_pair<kType>(stored);
    Pair<kType> rests{};  // What bfloat16 lacks of a float16 scale.
    if constexpr (kSplits) {
      const float2 unscaled = as_floats<DType::kFloat16>(stored);
      const float2 exact{unscaled.x * 0x1p110F, unscaled.y * 0x1p110F};
      scales = as_pair<kType>(gpu::pack<kType>(exact.x, exact.y));
      const float2 near = as_floats<kType>(bits_of_pair(scales));
      rests = as_pair<kType>(gpu::pack<kType>(exact.x - near.x, exact.y - near.y));
    }
    // Each with its sign bit, in the form of the lower nibble; for float16 also in the upper's.
    const auto zeros = as_pair<kType>(
        __byte_perm(block == 0 ? terms.zeros.x : terms.zeros.y, kHalf ? 0xE4 : 0x80, 0x4140));
    const Pair<kType> upper_zeros = !kHalf       ? zeros
                                    : kSymmetric ? pair(0xD480)                   // -(64 + 8)
                                                 : __hadd2(zeros, pair(0x6380));  // 1024 - 64

    fill(fragments, words, block, [&](std::uint32_t word, int half, int part) {
      const bool upper = part % 2 != 0;
      const std::uint32_t bytes = word >> (part / 2 * 8);
      const std::uint32_t mask = upper ? 0x00F000F0U : 0x000F000FU;
      const auto nibbles =
          as_pair<kType>(kHalf ? mask_and_set(bytes, mask, 0x64006400U) : bytes & mask);
      if constexpr (kSymmetric && !kHalf) {
        return __hfma2(nibbles, repeat(upper ? __hmul2(scales, sixteenth) : scales, half),
                       repeat(__hmul2(scales, pair(0x8000 + kInt4Zero)), half));
      } else {
        const Pair<kType> elements = upper ? __hfma2(nibbles, sixteenth, repeat(upper_zeros, half))
                                           : __hadd2(nibbles, repeat(zeros, half));
        if constexpr (kSplits)
          return __hfma2(elements, repeat(scales, half), __hmul2(elements, repeat(rests, half)));
        return __hmul2(elements, repeat(scales, half));
      }
    });
  }
};

/// Of the packed tiles in a kernel for these operands.
template <Operands kOperands>
__device__ __forceinline__ int tile_bytes_of(const packed::Layout& layout) {
  return is_int4(kOperands) ? layout.tile_size : max_tile_bytes(kOperands);
}

}  // namespace evenmoe::detail
