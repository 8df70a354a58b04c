// Vector operations, written once on the compiler's vector types. An Isa supplies the rest:
//
//   Floats, Words            vectors of kLanes floats, and of as many 32-bit unsigned integers
//   Shorts                   a vector of twice as many 16-bit unsigned integers
//   kRows, kVectors          the register tile of the panel kernel
//   fma(a, b, c)             a * b + c
//   extend(p), truncate(..)  16-bit integers in memory to and from Words
//   load_half, store_half    fp16 in memory to and from Floats
//   sign_extend(p)           bytes in memory to Shorts
//   repeat_nibbles(p)        kLanes nibbles in memory, repeated to fill Words
//   look_up(table, codes)    by each lane's low four bits, in sixteen values of table_entry()
//
// Everything in this folder is a template over an Isa, and every Isa is private to one source
// file, so the linker can never hand one instruction set's code to another's caller.
#pragma once

#include <array>
#include <bit>
#include <cstdint>
#include <cstring>
#include <type_traits>
#include <utility>

#include "cpu/elements.hpp"

namespace evenmoe::detail::cpu::simd {

inline constexpr int kCacheLine = 64;

template <class Isa>
struct Vector {
  using Floats = typename Isa::Floats;
  using Words = typename Isa::Words;
  static constexpr int kLanes = Isa::kLanes;

  /// Copies the bits, since a word need not be a float.
  static Floats splat(float word) {
    return std::bit_cast<Floats>(std::bit_cast<std::uint32_t>(word) | Words{});
  }

  static Floats load(const float* from) {
    Floats value;
    std::memcpy(&value, from, sizeof value);
    return value;
  }
  static Floats load(const BFloat16* from) {
    return std::bit_cast<Floats>(Isa::extend(from) << 16);
  }
  static Floats load(const Float16* from) { return Isa::load_half(from); }

  static void store(Floats value, float* to) { std::memcpy(to, &value, sizeof value); }
  static void store(Floats value, Float16* to) { Isa::store_half(value, to); }
  static void store(Floats value, BFloat16* to) {
    const auto bits = std::bit_cast<Words>(value);
    const Words rounded = bits + 0x7FFFU + (bits >> 16 & 1U);
    Isa::truncate(((bits & 0x7FFFFFFFU) > 0x7F800000U ? bits | 0x400000U : rounded) >> 16, to);
  }

  /// Stores the first `count` lanes, or all of them.
  template <class T>
  static void store_some(Floats value, T* to, int count) {
    if (count >= kLanes) return store(value, to);
    std::array<T, kLanes> lanes{};
    store(value, lanes.data());
    std::memcpy(to, lanes.data(), count * sizeof(T));
  }

  /// These two keep a NaN in `value`.
  static Floats at_most(Floats value, float high) { return value > high ? splat(high) : value; }
  static Floats at_least(Floats value, float low) { return value < low ? splat(low) : value; }

  /// Lanes kFirst, kFirst + 2 and so on of two vectors laid end to end.
  template <int kFirst>
  static Floats alternate(Floats low, Floats high) {
    return shuffle(low, high, [](int lane) { return (2 * lane) + kFirst; });
  }

  /// The first or second half of the lanes of two vectors taken in turn: undoes alternate().
  template <int kHalf>
  static Floats interleave(Floats even, Floats odd) {
    return shuffle(even, odd,
                   [](int lane) { return (lane % 2 * kLanes) + (((kHalf * kLanes) + lane) / 2); });
  }

  /// Lane i takes lane i + kBy, and the first lanes go round to the end.
  template <int kBy>
  static Floats rotate(Floats value) {
    return shuffle(value, value, [](int lane) { return lane + kBy; });
  }

  /// Swaps the off-diagonal blocks of a square, then those within every block.
  template <int kBlock = kLanes / 2>
  static void transpose(std::array<Floats, kLanes>& rows) {
#pragma GCC unroll 16
    for (int row = 0; row < kLanes; ++row) {
      if ((row & kBlock) == 0) exchange<kBlock>(rows[row], rows[row + kBlock]);
    }
    if constexpr (kBlock > 1) transpose<kBlock / 2>(rows);
  }

  /// The sum of the lanes, as a fixed tree.
  template <int kBlock = kLanes / 2>
  static float sum(Floats value) {
    value += shuffle(value, value, [](int lane) { return lane ^ kBlock; });
    if constexpr (kBlock > 1) return sum<kBlock / 2>(value);
    return value[0];
  }

 private:
  /// Lane i is lane Source{}(i) of the two vectors laid end to end.
  template <class Source>
  static Floats shuffle(Floats low, Floats high, Source /*source*/) {
    return [&]<int... kLane>(std::integer_sequence<int, kLane...>) {
      return __builtin_shufflevector(low, high, Source{}(kLane)...);
    }(std::make_integer_sequence<int, kLanes>{});
  }

  template <int kBlock>
  static void exchange(Floats& upper, Floats& lower) {
    const Floats first = shuffle(upper, lower, [](int lane) {
      return (lane & kBlock) == 0 ? lane : kLanes + lane - kBlock;
    });
    lower = shuffle(upper, lower,
                    [](int lane) { return (lane & kBlock) == 0 ? lane + kBlock : kLanes + lane; });
    upper = first;
  }
};

/// An Arithmetic says how elements become words, and how words multiply. This one widens to fp32.
template <class Target, class T>
struct Widened {
  using Isa = Target;
  using Element = T;
  using Floats = typename Isa::Floats;
  static constexpr int kStepDepth = 1;

  /// kLanes steps of one row or channel, whose depth is contiguous.
  static Floats along_depth(const T* from) { return Vector<Isa>::load(from); }
  /// One step of kLanes contiguous channels.
  static Floats across_channels(const T* from, std::int64_t /*depth_stride*/) {
    return Vector<Isa>::load(from);
  }
  static Floats multiply_add(Floats a, Floats b, Floats sum) { return Isa::fma(a, b, sum); }
};

/// An Arithmetic's loads for edges and odd strides. Past the edge they give zeros, unread.
template <class Arithmetic>
struct Edge {
  using Element = typename Arithmetic::Element;
  using Floats = typename Arithmetic::Floats;
  static constexpr int kLanes = Arithmetic::Isa::kLanes;
  static constexpr int kElements = kLanes * Arithmetic::kStepDepth;

  static Floats along_depth(const Element* from, std::int64_t stride, int depth) {
    if (stride == 1 && depth >= kElements) return Arithmetic::along_depth(from);
    std::array<Element, kElements> copy{};
    for (int k = 0; k < depth && k < kElements; ++k) copy[k] = from[k * stride];
    return Arithmetic::along_depth(copy.data());
  }

  static Floats across_channels(const Element* from, std::int64_t stride, int channels, int depth,
                                std::int64_t channel_stride = 1) {
    if (channel_stride == 1 && channels >= kLanes && depth >= Arithmetic::kStepDepth) {
      return Arithmetic::across_channels(from, stride);
    }
    std::array<Element, kElements> copy{};
    for (int k = 0; k < depth && k < Arithmetic::kStepDepth; ++k) {
      for (int n = 0; n < channels && n < kLanes; ++n) {
        copy[(k * kLanes) + n] = from[(k * stride) + (n * channel_stride)];
      }
    }
    return Arithmetic::across_channels(copy.data(), kLanes);
  }
};

/// Calls visit(std::integral_constant<int, count>), for a count from 1 to kMax.
template <int kMax, class Visit>
void with_constant(int count, const Visit& visit) {
  if constexpr (kMax > 1) {
    if (count < kMax) return with_constant<kMax - 1>(count, visit);
  }
  visit(std::integral_constant<int, kMax>{});
}

}  // namespace evenmoe::detail::cpu::simd
