// The steps of quantising and repacking. Each converts one run: up to 32 values that follow each
// other in a row. The backends differ only in how they deal runs out to threads.
#pragma once

#include <array>
#include <cmath>
#include <cstdint>
#include <type_traits>

#include "core/jobs/formats.hpp"
#include "core/math.hpp"

namespace evenmoe::detail::conversions {

inline constexpr int kRun = kMxBlock;

struct Place {
  std::int64_t expert = 0;
  std::int64_t row = 0;
  int column = 0;
};

/// Cuts every matrix of a stack into patches, and numbers them in row-major order.
class Patches {
 public:
  EVENMOE_HOST_DEVICE Patches(const StoredStack& stack, int height, int width)
      : experts_(stack.experts),
        high_(ceil_div<std::int64_t>(stack.rows, height)),
        wide_(ceil_div<std::int64_t>(stack.columns, width)),
        height_(height),
        width_(width) {}

  [[nodiscard]] EVENMOE_HOST_DEVICE std::int64_t count() const { return experts_ * high_ * wide_; }

  /// Of the patch's first value.
  [[nodiscard]] EVENMOE_HOST_DEVICE Place place(std::int64_t index) const {
    const std::int64_t band = index / wide_;
    return {.expert = band / high_,
            .row = band % high_ * height_,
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

/// How many values the run at a place inside the stack has.
EVENMOE_HOST_DEVICE int length_of(const StoredStack& stack, Place place) {
  const std::int64_t rest = stack.columns - place.column;
  return rest < kRun ? static_cast<int>(rest) : kRun;
}

/// In the standard layout.
template <class T = std::uint8_t>
EVENMOE_HOST_DEVICE T* elements_at(const StoredStack& stack, Place place) {
  const Matrix& elements = stack.first.elements;
  const int column =
      stack.first.encoding.format == Format::kMxfp4 ? place.column / 2 : place.column;
  return static_cast<T*>(elements.data) + (place.expert * stack.expert_stride) +
         elements.offset(place.row, column);
}

EVENMOE_HOST_DEVICE std::uint8_t& mx_scale_at(const StoredStack& stack, Place place) {
  const Encoding& encoding = stack.first.encoding;
  return static_cast<std::uint8_t*>(
      encoding.scales.data)[(place.expert * encoding.scales_expert_stride) +
                            encoding.scales.offset(place.row, place.column / kMxBlock)];
}

/// Magnitudes are compared by their bits, which puts NaN above all others.
EVENMOE_HOST_DEVICE std::uint32_t larger(std::uint32_t first, std::uint32_t second) {
  return first > second ? first : second;
}

struct Run {
  std::array<float, kRun> values{};  ///< Zeros past the row's end.

  [[nodiscard]] EVENMOE_HOST_DEVICE std::uint32_t amax() const {
    std::uint32_t bits = 0;
    for (int i = 0; i < kRun; ++i) bits = larger(bits, bits_of(values[i]) & ~kSignBit);
    return bits;
  }
};

template <DType kType>
EVENMOE_HOST_DEVICE Run load_run(const StoredStack& from, Place place) {
  using Code = std::conditional_t<kType == DType::kFloat32, float, std::uint16_t>;
  const auto codes = load<Code, kRun>(elements_at<Code>(from, place),
                                      from.first.elements.column_stride, length_of(from, place));
  Run run;
  for (int i = 0; i < kRun; ++i) run.values[i] = read_float(&codes.at[i], kType, 0);
  return run;
}

/// Writes a block's elements and its scale.
EVENMOE_HOST_DEVICE void store_mx(const QuantizeJob& job, Place place, const Run& run) {
  const DType dtype = job.to.first.elements.dtype;
  const bool fp4 = job.to.first.encoding.format == Format::kMxfp4;
  const std::uint8_t scale = encode_mx_scale(
      from_bits(run.amax()), fp4 ? kLargestFp4 : fp8_traits(dtype).largest, job.round_scales_up);
  mx_scale_at(job.to, place) = scale;
  const float multiplier = mx_multiplier(scale);
  if (fp4) {
    // Processors disagree on the sign of a product with NaN.
    const auto code = [&](float value) {
      return (encode_fp4(value * multiplier) & 7U) | ((bits_of(value) & kSignBit) >> 28);
    };
    Pack<std::uint8_t, kRun / 2> codes{};
    for (int i = 0; i < kRun; i += 2)
      codes.at[i / 2] = code(run.values[i]) | (code(run.values[i + 1]) << 4);
    return store(elements_at(job.to, place), codes, length_of(job.to, place) / 2);
  }
  Pack<std::uint8_t, kRun> codes{};
  for (int i = 0; i < kRun; ++i) codes.at[i] = encode_fp8(run.values[i] * multiplier, dtype);
  store(elements_at(job.to, place), codes, length_of(job.to, place));
}

EVENMOE_HOST_DEVICE Fp8Scale fp8_scale(const QuantizeJob& job, std::uint32_t amax) {
  return {from_bits(amax), fp8_traits(job.to.first.elements.dtype).largest, job.scale_format};
}

EVENMOE_HOST_DEVICE void store_fp8(const StoredStack& to, Place place, const Run& run,
                                   Fp8Scale scale) {
  const DType dtype = to.first.elements.dtype;
  Pack<std::uint8_t, kRun> codes{};
  for (int i = 0; i < kRun; ++i) {
    // GCC folds divide()'s negations into its multiply-adds, which loses the sign of a zero.
    codes.at[i] = encode_fp8(copysignf(scale.divide(run.values[i]), run.values[i]), dtype);
  }
  store(elements_at(to, place), codes, length_of(to, place));
}

EVENMOE_HOST_DEVICE void store_fp8_scale(const StoredStack& to, Place place, Fp8Scale scale) {
  const float* where = to.expert(place.expert).fp32_scale(place.row, place.column);
  // Processors disagree on the bits of a NaN, too.
  const bool nan = (bits_of(scale.value()) & ~kSignBit) > kInfinityBits;
  *const_cast<float*>(where) = nan ? from_bits(kNanBits) : scale.value();
}

/// Format::kFp8 has one amax for each scale.
EVENMOE_HOST_DEVICE std::uint32_t& shared_amax(const QuantizeJob& job, std::int64_t expert) {
  const bool each = job.to.first.encoding.scales_expert_stride != 0;
  return static_cast<std::uint32_t*>(job.scratch)[each ? expert : 0];
}

/// Whether this place is the first of all that share a scale in Format::kFp8.
EVENMOE_HOST_DEVICE bool leads_scale(const StoredStack& to, Place place) {
  const bool each = to.first.encoding.scales_expert_stride != 0;
  return place.row == 0 && place.column == 0 && (each || place.expert == 0);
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

/// For a row of padded(job.to), before any of its runs is packed.
EVENMOE_HOST_DEVICE void store_top(const RelayoutJob& job, Place place) {
  std::uint32_t top = 0;
  if (place.row < job.from.rows) {
    for (place.column = 0; place.column < job.from.columns; place.column += kRun)
      top = larger(top, mx_scale_at(job.from, place));
  }
  packed_bytes_of(
      job.to, place.expert)[job.to.first.encoding.packed.top(static_cast<int>(place.row))] = top;
}

// Byte 4 * part + lane of a run holds the two columns that are part `part` of that lane's word.
inline constexpr int kLanes = 4;
inline constexpr int kParts = 4;

/// For a run of padded(job.to).
EVENMOE_HOST_DEVICE void pack_run(const RelayoutJob& job, Place place) {
  Pack<std::uint8_t, kRun / 2> codes{};
  int scale = 0;
  if (place.row < job.from.rows && place.column < job.from.columns) {
    codes = load<std::uint8_t, kRun / 2>(elements_at(job.from, place), 1,
                                         length_of(job.from, place) / 2);
    scale = mx_scale_at(job.from, place);
  }
  const packed::Layout layout = job.to.first.encoding.packed;
  const auto row = static_cast<int>(place.row);
  std::uint8_t* bytes = packed_bytes_of(job.to, place.expert);
  for (int lane = 0; lane < kLanes; ++lane) {
    std::uint32_t word = 0;
    for (int part = 0; part < kParts; ++part) {
      const std::uint32_t pair = codes.at[(kLanes * part) + lane];
      word |= packed::place(pair & 15U, 8 * part) | packed::place(pair >> 4, (8 * part) + 1);
    }
    *reinterpret_cast<std::uint32_t*>(bytes + layout.word(row, place.column + (2 * lane))) = word;
  }
  bytes[layout.scale(row, place.column)] = scale + packed::scale_offset(bytes[layout.top(row)]);
}

EVENMOE_HOST_DEVICE void unpack_run(const RelayoutJob& job, Place place) {
  const packed::Layout layout = job.from.first.encoding.packed;
  const auto row = static_cast<int>(place.row);
  const std::uint8_t* bytes = packed_bytes_of(job.from, place.expert);
  Pack<std::uint8_t, kRun / 2> codes{};
  for (int lane = 0; lane < kLanes; ++lane) {
    const std::uint32_t word = *reinterpret_cast<const std::uint32_t*>(
        bytes + layout.word(row, place.column + (2 * lane)));
    for (int part = 0; part < kParts; ++part) {
      codes.at[(kLanes * part) + lane] =
          packed::code_in(word, 8 * part) | (packed::code_in(word, (8 * part) + 1) << 4);
    }
  }
  store(elements_at(job.to, place), codes, length_of(job.to, place) / 2);
  mx_scale_at(job.to, place) = job.from.expert(place.expert).mx_scale(row, place.column);
}

}  // namespace evenmoe::detail::conversions
