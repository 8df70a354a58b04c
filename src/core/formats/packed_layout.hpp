// The fast layout of 4-bit weights. It is private, may change in any release, and is never stored.
//
// A matrix is cut into packed tiles of 32 rows by 64 columns, padded with zeros, which follow each
// other down the rows and then along the columns. So a tile's step of depth is contiguous, scales
// and zero points included. After the packed tiles comes an entry for each (padded) row: its global
// scale in NVFP4, and otherwise the largest exponent of its scales, unless those are float16.
//
// In a packed tile, rows c and c + 16 form pair c. A pair has four chunks of 16 bytes, one for each
// lane that holds it in a tensor-core fragment. Word w of a chunk has 8 elements of the pair's row
// w % 2, from the tile's columns 32 * (w / 2) on. The pairs' scales follow the chunks, and then any
// zero points, a byte each: by pair, then by block, then by row. A group of 128 is in both its
// tiles.
//
// An int4 word has its elements' nibbles in the order of the fragment. An e2m1 word has their bits
// so placed that expand() turns them into four bfloat16 pairs in eight instructions.
//
// As bfloat16, the bits of either are 2^126 or 2^133 times too small. So the exponent of an MX or
// bfloat16 scale is stored 126 higher, and one multiplication does both. In a row whose scales
// would then overflow they are stored lower by shift(max_scale), which a kernel makes up for in
// fp32, in its accumulators.
#pragma once

#include <cstdint>

#include "core/formats/numbers.hpp"
#include "core/math.hpp"

namespace evenmoe::detail::packed {

inline constexpr int kRows = 32;
inline constexpr int kColumns = 64;
inline constexpr int kPairs = kRows / 2;
inline constexpr int kChunkBytes = 16;
inline constexpr int kElementBytes = kRows * kColumns / 2;

/// Of a packed tile whose rows have so many bytes of scales and zero points.
EVENMOE_HOST_DEVICE constexpr int tile_bytes(int bytes_a_row) {
  return kElementBytes + (kRows * bytes_a_row);
}

/// Neighbouring pairs, and those two apart, fall into different banks of shared memory.
EVENMOE_HOST_DEVICE constexpr int chunk_offset(int pair, int lane) {
  return (((pair ^ (pair / 2 % 2)) * 4) + lane) * kChunkBytes;
}

/// Brings the bits of a word's part to where those of part 0 lie.
EVENMOE_HOST_DEVICE constexpr std::uint32_t rotate(std::uint32_t word, int part) {
  return part == 0 ? word : (word >> (3 * part)) | (word << (32 - (3 * part)));
}

/// No rotation lines up the last part's bits, but a product shifts them several ways at once. Of
/// all factors, few make the same codes of them in both 16-bit types. These two do, carries and
/// all, and place() allows for how they mix the bits.
inline constexpr std::uint32_t kLastPart = 0x001B001BU;
inline constexpr std::uint32_t kLastPartToBf16 = 0x1050U;
inline constexpr std::uint32_t kLastPartToFp16 = 0x1280U;

/// Columns 8 * part + 2 * lane, and the next, of the word's block.
EVENMOE_HOST_DEVICE constexpr std::uint32_t expand(std::uint32_t word, int part) {
  constexpr std::uint32_t kSignsAndMagnitudes = 0x81C081C0U;
  return (part == 3 ? (word & kLastPart) * kLastPartToBf16 : rotate(word, part)) &
         kSignsAndMagnitudes;
}

/// The bits that an e2m1 code sets in its word; `column` counts within the block.
EVENMOE_HOST_DEVICE constexpr std::uint32_t place(std::uint32_t code, int column) {
  const int part = column / 8;
  const int side = 16 * (column % 2);
  if (part == 3) {
    // Bit 3 stands for the code 10, and bit 4 for 4. The magnitudes add.
    const std::uint32_t rest = code - (code / 8 * 2);
    return ((code & 8U) | (rest & 3U) | ((rest & 4U) << 2)) << side;
  }
  const std::uint32_t placed = (((code & 7U) << 6) | ((code & 8U) << 12)) << side;
  return part == 0 ? placed : (placed << (3 * part)) | (placed >> (32 - (3 * part)));
}

/// The inverse of place().
EVENMOE_HOST_DEVICE constexpr std::uint32_t code_in(std::uint32_t word, int column) {
  const std::uint32_t placed = expand(word, column / 8) >> (16 * (column % 2));
  return ((placed >> 6) & 7U) | ((placed >> 12) & 8U);
}

/// An fp8 fragment has four neighbours where a 16-bit one has two, so a word fills it out of order.
/// The rows that it multiplies follow suit: this is the column at each position of a block.
EVENMOE_HOST_DEVICE constexpr int interleaved_column(int position) {
  return (position / 16 * 8) + (position % 16 / 2) + (position % 2 * 16);
}

/// Where an int4 code starts in its word.
EVENMOE_HOST_DEVICE constexpr int nibble_shift(int column) {
  return (column / 8 * 4) + (column % 2 * 16);
}

EVENMOE_HOST_DEVICE constexpr int shift(int max_scale) {
  return max_scale <= 128 ? 0 : (max_scale == int{kMxNan} ? 254 : max_scale) - 128;
}

/// What to add to a row's scales to store them.
EVENMOE_HOST_DEVICE constexpr int scale_offset(int max_scale) { return 126 - shift(max_scale); }

/// The same for a bfloat16 scale. Zero and subnormals stay, and so count as zero in a product.
EVENMOE_HOST_DEVICE constexpr std::uint16_t with_offset(std::uint16_t scale, int offset) {
  return (scale & 0x7F80U) == 0 ? scale : scale + (offset * 0x80);
}

/// What a row's sum over its expanded elements and stored scales is multiplied by.
EVENMOE_HOST_DEVICE constexpr float row_factor(int max_scale) {
  return max_scale == int{kMxNan} ? from_bits(kNanBits) : power_of_two(shift(max_scale));
}

/// Where things lie in one matrix, in bytes.
struct Layout {
  int high = 0;  ///< Packed tiles down the rows.
  int wide = 0;
  int blocks = 0;  ///< The scales of each row in a packed tile.
  DType scale_dtype = DType::kUInt8;
  int zero_bytes = 0;
  int row_bytes = 0;  ///< Of each row's entry.
  int tile_size = 0;

  Layout() = default;
  constexpr Layout(int rows, int columns, FastContents contents = {})
      : high(ceil_div(rows, kRows)),
        wide(ceil_div(columns, kColumns)),
        blocks(ceil_div(kColumns, static_cast<int>(traits_of(contents.format).block.columns))),
        scale_dtype(contents.scale_dtype),
        zero_bytes(contents.has_zeros ? 1 : 0),
        row_bytes(row_bytes_of(contents)),
        tile_size(tile_bytes(blocks * (size_of(scale_dtype) + zero_bytes))) {}

  [[nodiscard]] EVENMOE_HOST_DEVICE constexpr bool offsets_scales() const { return row_bytes == 1; }

  [[nodiscard]] EVENMOE_HOST_DEVICE constexpr std::int64_t tile(int row, int column) const {
    return ((std::int64_t{column / kColumns} * high) + (row / kRows)) * tile_size;
  }
  [[nodiscard]] EVENMOE_HOST_DEVICE constexpr std::int64_t word(int row, int column) const {
    return tile(row, column) + chunk_offset(row % kPairs, column % 8 / 2) +
           (std::int64_t{4} * ((column / kMxBlock % 2 * 2) + (row / kPairs % 2)));
  }
  [[nodiscard]] EVENMOE_HOST_DEVICE constexpr std::int64_t scale(int row, int column) const {
    return tile(row, column) + kElementBytes +
           (std::int64_t{size_of(scale_dtype)} * index_of(row, column));
  }
  [[nodiscard]] EVENMOE_HOST_DEVICE constexpr std::int64_t zero(int row, int column) const {
    return tile(row, column) + tile_bytes(blocks * size_of(scale_dtype)) + index_of(row, column);
  }
  [[nodiscard]] EVENMOE_HOST_DEVICE constexpr std::int64_t row_entry(int row) const {
    return (std::int64_t{wide} * high * tile_size) + (std::int64_t{row} * row_bytes);
  }
  [[nodiscard]] EVENMOE_HOST_DEVICE constexpr std::int64_t bytes() const {
    return row_entry(high * kRows);
  }

 private:
  static constexpr int row_bytes_of(FastContents contents) {
    if (contents.format == Format::kNvfp4) return sizeof(float);
    return contents.scale_dtype == DType::kFloat16 ? 0 : 1;
  }

  /// Among a packed tile's scales.
  [[nodiscard]] EVENMOE_HOST_DEVICE constexpr int index_of(int row, int column) const {
    return (((row % kPairs * blocks) + (column % kColumns * blocks / kColumns)) * 2) +
           (row / kPairs % 2);
  }
};

}  // namespace evenmoe::detail::packed
