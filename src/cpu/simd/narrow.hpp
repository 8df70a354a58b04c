// Narrow elements and their scales, widened to fp32 in registers: vector twins of StoredMatrix's
// accessors. Every kind of element offers
//
//   kBits                an element's size
//   kCommon              whether weights are often of this kind, which then gets more kernels
//   scale(scales, at)    a Scale: what pair() needs of the scale at an address
//   pair(bytes, scale)   two vectors of values, each kFactor times too small
//   in_order(vector)     undoes the order in which pair() fills the lanes
//   in_lane_order(v)     the inverse of that
#pragma once

#include <array>
#include <limits>

#include "core/formats/stored.hpp"
#include "cpu/simd/vector.hpp"

namespace evenmoe::detail::cpu::simd {

inline constexpr auto kMxScales = [] {
  std::array<float, 256> scales{};
  for (std::uint32_t byte = 0; byte < scales.size(); ++byte) scales[byte] = decode_mx_scale(byte);
  return scales;
}();

/// Where the scales of a matrix in the standard layout lie, with no branch on its format.
template <class Isa>
class Scales {
 public:
  explicit Scales(const Encoding& encoding)
      : mx_(encoding.traits.mx),
        row_shift_(encoding.traits.row_shift),
        column_shift_(encoding.traits.column_shift) {
    if (encoding.format == Format::kNone) return;
    const int bytes = mx_ ? 1 : sizeof(float);
    data_ = encoding.scales.data;
    row_stride_ = encoding.scales.row_stride * bytes;
    column_stride_ = encoding.scales.column_stride * bytes;
  }

  [[nodiscard]] const std::uint8_t* row(std::int64_t row) const {
    return static_cast<const std::uint8_t*>(data_) + ((row >> row_shift_) * row_stride_);
  }
  [[nodiscard]] std::int64_t offset(int column) const {
    return (column >> column_shift_) * column_stride_;
  }
  [[nodiscard]] std::int64_t column_stride() const { return column_stride_; }
  [[nodiscard]] bool starts_block(std::int64_t column) const {
    return (column & ((1 << column_shift_) - 1)) == 0;
  }
  [[nodiscard]] float value(const std::uint8_t* at) const {
    return mx_ ? kMxScales[*at] : *reinterpret_cast<const float*>(at);
  }

 private:
  static constexpr float kOne = 1;

  const void* data_ = &kOne;
  std::int64_t row_stride_ = 0;
  std::int64_t column_stride_ = 0;
  bool mx_;
  int row_shift_;
  int column_shift_;
};

/// Each scale has a table of its sixteen values, so that a lookup decodes and scales at once.
template <class Isa>
class Fp4 {
  using Floats = typename Isa::Floats;
  using Words = typename Isa::Words;
  using V = Vector<Isa>;
  static constexpr int kLanes = Isa::kLanes;
  /// The 32-bit words that hold a vector's codes. The lanes take them in turn.
  static constexpr int kWords = ceil_div(kLanes, 8);

 public:
  using Table = std::array<std::uint32_t, 16>;
  using Scale = const Table*;
  static constexpr int kBits = 4;
  static constexpr bool kCommon = true;
  static constexpr float kFactor = 1;

  static const Table* table(std::uint32_t scale) { return &kTables[scale]; }
  static const Table* scale(const Scales<Isa>& /*scales*/, const std::uint8_t* at) {
    return table(*at);
  }

  static std::array<Floats, 2> pair(const std::uint8_t* from, const Table* table) {
    return {Isa::look_up(table->data(), codes(from)),
            Isa::look_up(table->data(), codes(from + (kLanes / 2)))};
  }

  static Floats in_order(Floats lanes) {
    if constexpr (kWords > 1) return V::template alternate<0>(lanes, V::template rotate<1>(lanes));
    return lanes;
  }

  static Floats in_lane_order(Floats values) {
    if constexpr (kWords > 1) {
      return V::template interleave<0>(values, V::template rotate<kLanes / 2>(values));
    }
    return values;
  }

  /// A broadcast from memory and a shift, which leave the shuffle unit to the lookup.
  static Words codes(const std::uint8_t* from) {
    constexpr Words kShifts = []<int... kLane>(std::integer_sequence<int, kLane...>) {
      return Words{(kLane / kWords * kBits)...};
    }(std::make_integer_sequence<int, kLanes>{});
    return Isa::repeat_nibbles(from) >> kShifts;
  }

 private:
  alignas(kCacheLine) static constexpr auto kTables = [] {
    std::array<Table, 256> tables{};
    for (std::uint32_t scale = 0; scale < tables.size(); ++scale) {
      for (std::uint32_t code = 0; code < 16; ++code) {
        std::uint32_t bits = kNanBits;
        if (scale != kMxNan) {
          const double value = double{decode_fp4(code & 7U)} * kMxScales[scale];
          const bool finite = value <= std::numeric_limits<float>::max();
          bits = finite ? bits_of(static_cast<float>(value)) : kInfinityBits;
        }
        tables[scale][code] = Isa::table_entry(bits | ((code & 8U) << 28), code);
      }
    }
    return tables;
  }();
};

/// A vector's worth of fp16 lanes, from lane kFirst on.
template <class Isa, int kFirst>
typename Isa::Floats widen_halves(typename Isa::Shorts halves) {
  const auto part = [&]<int... kLane>(std::integer_sequence<int, kLane...>) {
    return __builtin_shufflevector(halves, halves, (kFirst + kLane)...);
  }(std::make_integer_sequence<int, Isa::kLanes>{});
  return Vector<Isa>::load(reinterpret_cast<const Float16*>(&part));
}

/// Every fp8 code fits an fp16, whose conversion is quick for subnormals too.
template <class Isa, DType kType>
class Fp8 {
  using Floats = typename Isa::Floats;
  using Shorts = typename Isa::Shorts;

 public:
  using Scale = float;
  static constexpr int kBits = 8;
  static constexpr bool kCommon = kType == DType::kFloat8E4M3;
  static constexpr float kFactor = power_of_two(15 - fp8_traits(kType).bias);

  static float scale(const Scales<Isa>& scales, const std::uint8_t* at) { return scales.value(at); }

  static std::array<Floats, 2> pair(const std::uint8_t* from, float scale) {
    const Shorts halves = as_halves(Isa::sign_extend(from));
    return {widen_halves<Isa, 0>(halves) * scale, widen_halves<Isa, Isa::kLanes>(halves) * scale};
  }

  static Floats in_order(Floats lanes) { return lanes; }
  static Floats in_lane_order(Floats values) { return values; }

 private:
  static Shorts as_halves(Shorts codes) {
    if constexpr (kType == DType::kFloat8E5M2) return codes << 8;
    // The exponent's top bit now holds a copy of the sign, and must be set for NaN alone.
    const Shorts shifted = codes << 7;
    if constexpr (kType == DType::kFloat8E4M3Fnuz) {
      return (shifted & 0xBFFF) | std::bit_cast<Shorts>(shifted == 0xC000);
    }
    // Only a magnitude of all ones carries into that bit.
    return shifted ^ ((shifted + 0x80) & 0x4000);
  }
};

/// Around 1536 an fp16 steps by 1, so adding an int8 to that number's bits adds it to its value.
template <class Isa>
class Int8 {
  using Floats = typename Isa::Floats;

 public:
  using Scale = float;
  static constexpr int kBits = 8;
  static constexpr bool kCommon = true;
  static constexpr float kFactor = 1;

  static float scale(const Scales<Isa>& scales, const std::uint8_t* at) { return scales.value(at); }

  static std::array<Floats, 2> pair(const std::uint8_t* from, float scale) {
    const typename Isa::Shorts halves = Isa::sign_extend(from) + 0x6600;
    return {(widen_halves<Isa, 0>(halves) - 1536.0F) * scale,
            (widen_halves<Isa, Isa::kLanes>(halves) - 1536.0F) * scale};
  }

  static Floats in_order(Floats lanes) { return lanes; }
  static Floats in_lane_order(Floats values) { return values; }
};

/// Calls `visit` with a value of the class above that reads elements of this type.
template <class Isa, class Visit>
void with_narrow_type(DType dtype, const Visit& visit) {
  if (dtype == DType::kFloat8E4M3) return visit(Fp8<Isa, DType::kFloat8E4M3>{});
  if (dtype == DType::kFloat8E5M2) return visit(Fp8<Isa, DType::kFloat8E5M2>{});
  if (dtype == DType::kFloat8E4M3Fnuz) return visit(Fp8<Isa, DType::kFloat8E4M3Fnuz>{});
  if (dtype == DType::kInt8) return visit(Int8<Isa>{});
  visit(Fp4<Isa>{});
}

template <class Elements>
using PaddedBlock = std::array<std::uint8_t, kMxBlock * Elements::kBits / 8>;

/// One MX block's worth of elements, copied from an edge or from odd strides and padded with zeros.
template <class Elements>
PaddedBlock<Elements> padded_block(const std::uint8_t* from, std::int64_t stride, int count) {
  PaddedBlock<Elements> copy{};
  const int bytes = ceil_div(std::min(count, kMxBlock) * Elements::kBits, 8);
  for (int byte = 0; byte < bytes; ++byte) copy[byte] = from[byte * stride];
  return copy;
}

}  // namespace evenmoe::detail::cpu::simd
