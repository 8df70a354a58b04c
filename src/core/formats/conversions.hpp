// The steps of quantising and repacking. Each converts one segment: up to 32 adjacent values of a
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

  /// Of the tile's first value.
  [[nodiscard]] EVENMOE_HOST_DEVICE Coord origin(std::int64_t index) const {
    const std::int64_t tile_row = index / wide_;
    return {.expert = tile_row / high_,
            .row = tile_row % high_ * height_,
            .column = static_cast<int>(index % wide_) * width_};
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
  const int column = stack.first.encoding.is_fp4() ? coord.column / 2 : coord.column;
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

  [[nodiscard]] EVENMOE_HOST_DEVICE std::uint32_t amax() const {
    std::uint32_t bits = 0;
    for (int i = 0; i < kSegment; ++i) bits = larger(bits, bits_of(values[i]) & ~kSignBit);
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

/// Writes a block's elements and its scale.
EVENMOE_HOST_DEVICE void store_mx(const QuantizeJob& job, Coord coord, const Segment& segment) {
  const DType dtype = job.to.first.elements.dtype;
  const bool fp4 = job.to.first.encoding.is_fp4();
  const std::uint8_t scale = encode_mx_scale(
      from_bits(segment.amax()), fp4 ? kLargestFp4 : largest_element(dtype), job.round_scales_up);
  mx_scale_at(job.to, coord) = scale;
  const float multiplier = mx_multiplier(scale);
  if (fp4) {
    // Processors disagree on the sign of a product with NaN.
    const auto code = [&](float value) {
      return (encode_fp4(value * multiplier) & 7U) | ((bits_of(value) & kSignBit) >> 28);
    };
    Pack<std::uint8_t, kSegment / 2> codes{};
    for (int i = 0; i < kSegment; i += 2)
      codes.at[i / 2] = code(segment.values[i]) | (code(segment.values[i + 1]) << 4);
    return store(elements_at(job.to, coord), codes, length_of(job.to, coord) / 2);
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

/// With one scale a matrix, all of its segments share an amax.
EVENMOE_HOST_DEVICE std::uint32_t& shared_amax(const QuantizeJob& job, std::int64_t expert) {
  const bool each = job.to.first.encoding.scales_expert_stride != 0;
  return static_cast<std::uint32_t*>(job.scratch)[each ? expert : 0];
}

/// Whether this is the first of the segments that share that amax.
EVENMOE_HOST_DEVICE bool leads_scale(const StoredStack& to, Coord coord) {
  const bool each = to.first.encoding.scales_expert_stride != 0;
  return coord.row == 0 && coord.column == 0 && (each || coord.expert == 0);
}

/// A stack in the fast layout, with its padding counted as values.
EVENMOE_HOST_DEVICE StoredStack padded(StoredStack fast) {
  fast.rows = std::int64_t{fast.first.encoding.packed.high} * packed::kRows;
  fast.columns = std::int64_t{fast.first.encoding.packed.wide} * packed::kColumns;
  return fast;
}

EVENMOE_HOST_DEVICE std::uint8_t* packed_bytes_of(const StoredStack& fast, std::int64_t expert) {
  return static_cast<std::uint8_t*>(fast.first.elements.data) + (expert * fast.expert_stride);
}

/// For a row of padded(job.to), before any of its segments is packed.
EVENMOE_HOST_DEVICE void store_max_scale(const RelayoutJob& job, Coord coord) {
  std::uint32_t largest = 0;
  if (coord.row < job.from.rows) {
    for (coord.column = 0; coord.column < job.from.columns; coord.column += kSegment)
      largest = larger(largest, mx_scale_at(job.from, coord));
  }
  packed_bytes_of(
      job.to,
      coord.expert)[job.to.first.encoding.packed.max_scale_offset(static_cast<int>(coord.row))] =
      largest;
}

// Byte 4 * part + lane of a segment holds the two columns that are part `part` of that lane's word.
inline constexpr int kLanes = 4;
inline constexpr int kParts = 4;

/// For a segment of padded(job.to).
EVENMOE_HOST_DEVICE void pack_segment(const RelayoutJob& job, Coord coord) {
  Pack<std::uint8_t, kSegment / 2> codes{};
  int scale = 0;
  if (coord.row < job.from.rows && coord.column < job.from.columns) {
    codes = load<std::uint8_t, kSegment / 2>(elements_at(job.from, coord), 1,
                                             length_of(job.from, coord) / 2);
    scale = mx_scale_at(job.from, coord);
  }
  const packed::Layout layout = job.to.first.encoding.packed;
  const auto row = static_cast<int>(coord.row);
  std::uint8_t* bytes = packed_bytes_of(job.to, coord.expert);
  for (int lane = 0; lane < kLanes; ++lane) {
    std::uint32_t word = 0;
    for (int part = 0; part < kParts; ++part) {
      const std::uint32_t pair = codes.at[(kLanes * part) + lane];
      word |= packed::place(pair & 15U, 8 * part) | packed::place(pair >> 4, (8 * part) + 1);
    }
    *reinterpret_cast<std::uint32_t*>(bytes + layout.word(row, coord.column + (2 * lane))) = word;
  }
  bytes[layout.scale(row, coord.column)] =
      scale + packed::scale_offset(bytes[layout.max_scale_offset(row)]);
}

EVENMOE_HOST_DEVICE void unpack_segment(const RelayoutJob& job, Coord coord) {
  const packed::Layout layout = job.from.first.encoding.packed;
  const auto row = static_cast<int>(coord.row);
  const std::uint8_t* bytes = packed_bytes_of(job.from, coord.expert);
  Pack<std::uint8_t, kSegment / 2> codes{};
  for (int lane = 0; lane < kLanes; ++lane) {
    const std::uint32_t word = *reinterpret_cast<const std::uint32_t*>(
        bytes + layout.word(row, coord.column + (2 * lane)));
    for (int part = 0; part < kParts; ++part) {
      codes.at[(kLanes * part) + lane] =
          packed::code_in(word, 8 * part) | (packed::code_in(word, (8 * part) + 1) << 4);
    }
  }
  store(elements_at(job.to, coord), codes, length_of(job.to, coord) / 2);
  mx_scale_at(job.to, coord) = job.from.expert(coord.expert).mx_scale(row, coord.column);
}

}  // namespace evenmoe::detail::conversions
