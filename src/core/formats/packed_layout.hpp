// The fast layout of MXFP4 weights. It is private, may change in any release, and is never stored.
//
// A matrix is cut into packed tiles of 32 rows by 64 columns, padded with zeros, which follow each
// other down the rows and then along the columns. So a tile's step of depth is contiguous,
// scales included. After the packed tiles comes a byte for each (padded) row: its largest scale.
//
// In a packed tile, rows c and c + 16 form pair c. A pair has four chunks of 16 bytes, one for each
// lane that holds it in a tensor-core fragment, and four scales. Word w of a chunk and scale w
// belong to the pair's row w % 2 and block w / 2. A word holds 8 elements, whose bits are so placed
// that expand() turns them into four bfloat16 pairs in eight instructions.
//
// Those pairs are 2^126 times too small, so a scale is stored 126 higher, and one multiplication
// does both. In a row whose scales would then overflow they are stored lower by shift(max_scale),
// which a kernel makes up for in fp32, in its accumulators.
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
inline constexpr int kBytes = kElementBytes + (kRows * kColumns / kMxBlock);

/// Neighbouring pairs, and those two apart, fall into different banks of shared memory.
EVENMOE_HOST_DEVICE constexpr int chunk_offset(int pair, int lane) {
  return (((pair ^ (pair / 2 % 2)) * 4) + lane) * kChunkBytes;
}

EVENMOE_HOST_DEVICE constexpr int scales_offset(int pair) { return kElementBytes + (4 * pair); }

/// Columns 8 * part + 2 * lane, and the next, of the word's block.
EVENMOE_HOST_DEVICE constexpr std::uint32_t expand(std::uint32_t word, int part) {
  constexpr std::uint32_t kSignsAndMagnitudes = 0x81C081C0U;
  // No rotation lines up the last part's bits, but one product shifts them three ways at once.
  const std::uint32_t placed = part == 3   ? (word & 0x001B001BU) * 0x4108U
                               : part == 0 ? word
                                           : (word >> (3 * part)) | (word << (32 - (3 * part)));
  return placed & kSignsAndMagnitudes;
}

/// The bits that an e2m1 code sets in its word; `column` counts within the block.
EVENMOE_HOST_DEVICE constexpr std::uint32_t place(std::uint32_t code, int column) {
  const int part = column / 8;
  const int side = 16 * (column % 2);
  if (part == 3) return (((code & 3U) << 3) | (code >> 2)) << side;
  const std::uint32_t placed = (((code & 7U) << 6) | ((code & 8U) << 12)) << side;
  return part == 0 ? placed : (placed << (3 * part)) | (placed >> (32 - (3 * part)));
}

/// The inverse of place().
EVENMOE_HOST_DEVICE constexpr std::uint32_t code_in(std::uint32_t word, int column) {
  const std::uint32_t placed = expand(word, column / 8) >> (16 * (column % 2));
  return ((placed >> 6) & 7U) | ((placed >> 12) & 8U);
}

EVENMOE_HOST_DEVICE constexpr int shift(int max_scale) {
  return max_scale <= 128 ? 0 : (max_scale == int{kMxNan} ? 254 : max_scale) - 128;
}

/// What to add to a row's scales to store them.
EVENMOE_HOST_DEVICE constexpr int scale_offset(int max_scale) { return 126 - shift(max_scale); }

/// What a row's sum over its expanded elements and stored scales is multiplied by.
EVENMOE_HOST_DEVICE constexpr float row_factor(int max_scale) {
  return max_scale == int{kMxNan} ? from_bits(kNanBits) : power_of_two(shift(max_scale));
}

/// Where things lie in one matrix, in bytes.
struct Layout {
  int high = 0;  ///< Packed tiles down the rows.
  int wide = 0;

  Layout() = default;
  EVENMOE_HOST_DEVICE constexpr Layout(int rows, int columns)
      : high(ceil_div(rows, kRows)), wide(ceil_div(columns, kColumns)) {}

  [[nodiscard]] EVENMOE_HOST_DEVICE constexpr std::int64_t tile(int row, int column) const {
    return ((std::int64_t{column / kColumns} * high) + (row / kRows)) * kBytes;
  }
  [[nodiscard]] EVENMOE_HOST_DEVICE constexpr std::int64_t word(int row, int column) const {
    return tile(row, column) + chunk_offset(row % kPairs, column % 8 / 2) +
           (std::int64_t{4} * word_index(row, column));
  }
  [[nodiscard]] EVENMOE_HOST_DEVICE constexpr std::int64_t scale(int row, int column) const {
    return tile(row, column) + scales_offset(row % kPairs) + word_index(row, column);
  }
  [[nodiscard]] EVENMOE_HOST_DEVICE constexpr std::int64_t max_scale_offset(int row) const {
    return (std::int64_t{wide} * high * kBytes) + row;
  }
  [[nodiscard]] EVENMOE_HOST_DEVICE constexpr std::int64_t bytes() const {
    return max_scale_offset(high * kRows);
  }

 private:
  EVENMOE_HOST_DEVICE static constexpr int word_index(int row, int column) {
    return (column / kMxBlock % 2 * 2) + (row / kPairs % 2);
  }
};

}  // namespace evenmoe::detail::packed
