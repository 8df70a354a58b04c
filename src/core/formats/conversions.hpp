// The steps of quantising. Each converts one segment: up to 32 adjacent values of a
// row. The backends differ only in how they deal segments out to threads.
#pragma once

#include <array>
#include <cmath>
#include <cstdint>
#include <type_traits>

#include "core/jobs/formats.hpp"
#include "core/math.hpp"

namespace evenmoe::detail::conversions {

inline constexpr int kSegment = kMxBlock;

struct Coord {
  std::int64_t expert = 0;
  std::int64_t row = 0;
  int column = 0;
};

/// Cuts every matrix of a stack into tiles, and numbers them in row-major order.
class Tiling {
 public:
  EVENMOE_HOST_DEVICE Tiling(const StoredStack& stack, int height, int width)
      : experts_(stack.experts),
        high_(ceil_div<std::int64_t>(stack.rows, height)),
        wide_(ceil_div<std::int64_t>(stack.columns, width)),
        height_(height),
        width_(width) {}

  [[nodiscard]] EVENMOE_HOST_DEVICE std::int64_t count() const { return experts_ * high_ * wide_; }

  [[nodiscard]] EVENMOE_HOST_DEVICE int height() const { return height_; }
  [[nodiscard]] EVENMOE_HOST_DEVICE int width() const { return width_; }

  /// Of the tile's first value.
  [[nodiscard]] EVENMOE_HOST_DEVICE Coord origin(std::int64_t index) const {
    const std::int64_t tile_row = index / wide_;
    return {.expert = tile_row / high_,
            .row = tile_row % high_ * height_,
            .column = static_cast<int>(index % wide_) * width_};
  }
  [[nodiscard]] std::int64_t index_of(Coord origin) const {
    return (((origin.expert * high_) + (origin.row / height_)) * wide_) + (origin.column / width_);
  }

 private:
  std::int64_t experts_;
  std::int64_t high_;
  std::int64_t wide_;
  int height_;
  int width_;
};

/// Moves with 16-byte loads and stores.
template <class T, int kCount>
struct alignas(16) Pack {
  std::array<T, kCount> at;
};

/// The first `count` of the elements that lie `stride` apart, then zeros.
template <class T, int kCount>
EVENMOE_HOST_DEVICE Pack<T, kCount> load(const T* first, std::int64_t stride, int count) {
  if (count == kCount && stride == 1 && is_aligned(first, 16))
    return *reinterpret_cast<const Pack<T, kCount>*>(first);
  Pack<T, kCount> pack{};
  for (int i = 0; i < kCount; ++i) {
    if (i < count) pack.at[i] = first[i * stride];
  }
  return pack;
}

template <int kCount>
EVENMOE_HOST_DEVICE void store(std::uint8_t* first, const Pack<std::uint8_t, kCount>& pack,
                               int count) {
  if (count == kCount && is_aligned(first, 16)) {
    *reinterpret_cast<Pack<std::uint8_t, kCount>*>(first) = pack;
    return;
  }
  for (int i = 0; i < kCount; ++i) {
    if (i < count) first[i] = pack.at[i];
  }
}

/// How many values the segment at a position inside the stack has.
EVENMOE_HOST_DEVICE int length_of(const StoredStack& stack, Coord coord) {
  const std::int64_t rest = stack.columns - coord.column;
  return rest < kSegment ? static_cast<int>(rest) : kSegment;
}

/// In the standard layout.
template <class T = std::uint8_t>
EVENMOE_HOST_DEVICE T* elements_at(const StoredStack& stack, Coord coord) {
  const Matrix& elements = stack.first.elements;
  const int column = stack.first.encoding.is_4bit() ? coord.column / 2 : coord.column;
  return static_cast<T*>(elements.data) + (coord.expert * stack.expert_stride) +
         elements.offset(coord.row, column);
}

EVENMOE_HOST_DEVICE std::uint8_t& mx_scale_at(const StoredStack& stack, Coord coord) {
  const Encoding& encoding = stack.first.encoding;
  return static_cast<std::uint8_t*>(
      encoding.scales.data)[(coord.expert * encoding.scales_expert_stride) +
                            encoding.scales.offset(coord.row, coord.column / kMxBlock)];
}

/// Magnitudes are compared by their bits, which puts NaN above all others.
EVENMOE_HOST_DEVICE std::uint32_t larger(std::uint32_t first, std::uint32_t second) {
  return first > second ? first : second;
}

struct Segment {
  std::array<float, kSegment> values{};  ///< Zeros past the row's end.

  [[nodiscard]] EVENMOE_HOST_DEVICE std::uint32_t amax(int first = 0, int count = kSegment) const {
    std::uint32_t bits = 0;
    for (int i = first; i < first + count; ++i) bits = larger(bits, bits_of(values[i]) & ~kSignBit);
    return bits;
  }
};

template <DType kType>
EVENMOE_HOST_DEVICE Segment load_segment(const StoredStack& from, Coord coord) {
  using Code = std::conditional_t<kType == DType::kFloat32, float, std::uint16_t>;
  const auto codes = load<Code, kSegment>(
      elements_at<Code>(from, coord), from.first.elements.column_stride, length_of(from, coord));
  Segment segment;
  for (int i = 0; i < kSegment; ++i) segment.values[i] = read_float(&codes.at[i], kType, 0);
  return segment;
}

/// For any of the float types.
EVENMOE_HOST_DEVICE Segment load_any_segment(const StoredStack& from, Coord coord) {
  const DType dtype = from.first.elements.dtype;
  if (dtype == DType::kBFloat16) return load_segment<DType::kBFloat16>(from, coord);
  if (dtype == DType::kFloat16) return load_segment<DType::kFloat16>(from, coord);
  return load_segment<DType::kFloat32>(from, coord);
}

/// Writes a segment of 4-bit elements, of which code(i) gives each.
template <class Code>
EVENMOE_HOST_DEVICE void store_nibbles(const StoredStack& to, Coord coord, const Code& code) {
  Pack<std::uint8_t, kSegment / 2> codes{};
  for (int i = 0; i < kSegment; i += 2) codes.at[i / 2] = code(i) | (code(i + 1) << 4);
  store(elements_at(to, coord), codes, length_of(to, coord) / 2);
}

/// Writes a block's elements and its scale.
EVENMOE_HOST_DEVICE void store_mx(const QuantizeJob& job, Coord coord, const Segment& segment) {
  const DType dtype = job.to.first.elements.dtype;
  const bool fp4 = job.to.first.encoding.is_4bit();
  const std::uint8_t scale = encode_mx_scale(
      from_bits(segment.amax()), fp4 ? kLargestFp4 : largest_element(dtype), job.round_scales_up);
  mx_scale_at(job.to, coord) = scale;
  const float multiplier = mx_multiplier(scale);
  if (fp4) {
    // Processors disagree on the sign of a product with NaN.
    return store_nibbles(job.to, coord, [&](int i) {
      const float value = segment.values[i];
      return (encode_fp4(value * multiplier) & 7U) | ((bits_of(value) & kSignBit) >> 28);
    });
  }
  Pack<std::uint8_t, kSegment> codes{};
  for (int i = 0; i < kSegment; ++i)
    codes.at[i] = encode_fp8(segment.values[i] * multiplier, dtype);
  store(elements_at(job.to, coord), codes, length_of(job.to, coord));
}

EVENMOE_HOST_DEVICE Fp8Scale scale_for(const QuantizeJob& job, std::uint32_t amax) {
  return {from_bits(amax), largest_element(job.to.first.elements.dtype), job.scale_format};
}

EVENMOE_HOST_DEVICE void store_scaled(const StoredStack& to, Coord coord, const Segment& segment,
                                      Fp8Scale scale) {
  std::array<float, kSegment> scaled{};
  for (int i = 0; i < kSegment; ++i) {
    // GCC folds divide()'s negations into its multiply-adds, which loses the sign of a zero.
    scaled[i] = copysignf(scale.divide(segment.values[i]), segment.values[i]);
  }
  const Pack<std::uint8_t, kSegment> codes{encode_bytes(scaled, to.first.elements.dtype)};
  store(elements_at(to, coord), codes, length_of(to, coord));
}

EVENMOE_HOST_DEVICE void store_scale(const StoredStack& to, Coord coord, Fp8Scale scale) {
  const float* where = to.expert(coord.expert).fp32_scale(coord.row, coord.column);
  // Processors disagree on the bits of a NaN, too.
  const bool nan = (bits_of(scale.value()) & ~kSignBit) > kInfinityBits;
  *const_cast<float*>(where) = nan ? from_bits(kNanBits) : scale.value();
}

/// With a scale for the whole matrix, all of its segments share an amax.
EVENMOE_HOST_DEVICE std::uint32_t& shared_amax(const QuantizeJob& job, std::int64_t expert) {
  const bool each = job.to.first.encoding.scales_expert_stride != 0;
  return static_cast<std::uint32_t*>(job.scratch)[each ? expert : 0];
}

/// Whether this is the first of the segments that share that amax.
EVENMOE_HOST_DEVICE bool leads_scale(const StoredStack& to, Coord coord) {
  const bool each = to.first.encoding.scales_expert_stride != 0;
  return coord.row == 0 && coord.column == 0 && (each || coord.expert == 0);
}

/// Writes a whole group of int4: its scale, any zero point, and its elements. The scale is rounded
/// up to its type, so that no value is more than half a step off.
EVENMOE_HOST_DEVICE void store_int4_group(const QuantizeJob& job, Coord first) {
  const StoredMatrix to = job.to.expert(first.expert);
  const std::int64_t rest = job.from.columns - first.column;
  const int group = 1 << to.encoding.traits.column_shift;
  const int end = first.column + (rest < group ? static_cast<int>(rest) : group);
  std::uint32_t below = 0;  // The largest magnitudes on each side of zero.
  std::uint32_t above = 0;
  for (Coord coord = first; coord.column < end; coord.column += kSegment) {
    for (const float value : load_any_segment(job.from, coord).values) {
      const std::uint32_t bits = bits_of(value);
      below = larger(below, (bits & kSignBit) != 0 ? bits & ~kSignBit : 0);
      above = larger(above, (bits & kSignBit) != 0 ? 0 : bits);
    }
  }

  auto* const zero_place = const_cast<std::uint8_t*>(to.zero_at(first.row, first.column));
  const bool symmetric = zero_place == nullptr;
  const bool finite = larger(below, above) < kInfinityBits;
  float scale = symmetric ? from_bits(larger(below, above)) / 7.5F
                          : (from_bits(below) / 15) + (from_bits(above) / 15);
  scale = finite ? fmaxf(scale, power_of_two(-126)) : from_bits(kNanBits);
  void* const scale_place = const_cast<std::uint8_t*>(to.scale_at(first.row, first.column));
  if (const DType dtype = to.encoding.scales.dtype; dtype == DType::kFloat32) {
    *static_cast<float*>(scale_place) = scale;
  } else {
    *static_cast<std::uint16_t*>(scale_place) = encode_up(scale, dtype);
    scale = read_float(scale_place, dtype, 0);
  }
  const float zero = symmetric || !finite ? kInt4Zero : fminf(rintf(from_bits(below) / scale), 15);
  if (!symmetric) *zero_place = static_cast<std::uint8_t>(zero);

  for (Coord coord = first; coord.column < end; coord.column += kSegment) {
    const Segment segment = load_any_segment(job.from, coord);
    store_nibbles(job.to, coord, [&](int i) {
      const float code = finite ? rintf(segment.values[i] / scale) + zero : zero;
      return static_cast<int>(fminf(fmaxf(code, symmetric ? 1 : 0), 15));
    });
  }
}

/// Writes a segment's two blocks of NVFP4 and, at the start of a row, its global scale. That maps
/// the matrix's largest magnitude to the largest element times the largest scale.
EVENMOE_HOST_DEVICE void store_nvfp4(const QuantizeJob& job, Coord coord) {
  constexpr int kBlock = kSegment / 2;
  constexpr DType kScale = DType::kFloat8E4M3;
  const StoredMatrix to = job.to.expert(coord.expert);
  const std::uint32_t amax = shared_amax(job, coord.expert);
  const bool finite = amax < kInfinityBits;
  // The least global scale keeps its product with the least scale normal.
  const float global =
      finite ? fmaxf(from_bits(amax) / (kLargestFp4 * largest_element(kScale)), power_of_two(-117))
             : from_bits(kNanBits);
  if (coord.column == 0) *const_cast<float*>(to.global_scale(coord.row)) = global;

  const Segment segment = load_any_segment(job.from, coord);
  std::array<float, 2> steps{};
  for (int block = 0; block < 2; ++block) {
    if (block * kBlock >= length_of(job.to, coord)) continue;
    const float ratio = from_bits(segment.amax(block * kBlock, kBlock)) / kLargestFp4 / global;
    const std::uint8_t scale = finite ? encode_fp8(ratio, kScale) : 0;
    *const_cast<std::uint8_t*>(to.scale_at(coord.row, coord.column + (block * kBlock))) = scale;
    steps[block] = finite ? decode_fp8(scale, kScale) * global : 0;
  }
  store_nibbles(job.to, coord, [&](int i) {
    const float step = steps[i / kBlock];
    return step > 0 ? encode_fp4(segment.values[i] / step) : 0;
  });
}

}  // namespace evenmoe::detail::conversions
