// The steps between the standard layout and the fast one, a segment at a time as in
// conversions.hpp.
#pragma once

#include <cstdint>

#include "core/formats/conversions.hpp"

namespace evenmoe::detail::conversions {

/// A stack in the fast layout, with its padding counted as values.
EVENMOE_HOST_DEVICE StoredStack padded(StoredStack fast) {
  fast.rows = std::int64_t{fast.first.encoding.packed.high} * packed::kRows;
  fast.columns = std::int64_t{fast.first.encoding.packed.wide} * packed::kColumns;
  return fast;
}

/// For a row of padded(job.to), before any of its segments is packed.
EVENMOE_HOST_DEVICE void store_row_entry(const RelayoutJob& job, Coord coord) {
  const StoredMatrix to = job.to.expert(coord.expert);
  const bool inside = coord.row < job.from.rows;
  if (to.encoding.traits.nvfp4) {
    *const_cast<float*>(to.global_scale(coord.row)) =
        inside ? *job.from.expert(coord.expert).global_scale(coord.row) : 0;
  }
  if (!to.encoding.packed.offsets_scales()) return;
  const StoredMatrix from = job.from.expert(coord.expert);
  std::uint32_t largest = 0;
  for (int column = 0; inside && column < job.from.columns; column += kSegment) {
    largest =
        larger(largest, to.encoding.traits.mx ? from.mx_scale(coord.row, column)
                                              : (from.short_scale(coord.row, column) >> 7) & 0xFFU);
  }
  const_cast<std::uint8_t*>(to.bytes())[to.encoding.packed.row_entry(static_cast<int>(coord.row))] =
      largest;
}

/// Copies the scale and any zero point of the block at a position, or without `from` zeros.
EVENMOE_HOST_DEVICE void copy_block_terms(const StoredMatrix* from, const StoredMatrix& to,
                                          std::int64_t row, int column) {
  auto* const scale = const_cast<std::uint8_t*>(to.scale_at(row, column));
  if (to.encoding.traits.int4) {
    *reinterpret_cast<std::uint16_t*>(scale) =
        from == nullptr ? 0
                        : packed::with_offset(from->short_scale(row, column), to.scale_offset(row));
  } else {
    *scale = (from == nullptr ? 0 : *from->scale_at(row, column) - from->scale_offset(row)) +
             to.scale_offset(row);
  }
  if (auto* const zero = const_cast<std::uint8_t*>(to.zero_at(row, column)))
    *zero = from == nullptr ? 0 : from->zero(row, column);
}

// Byte 4 * part + lane of a segment holds the two columns that are part `part` of that lane's word.
inline constexpr int kLanes = 4;
inline constexpr int kParts = 4;

/// For a segment of padded(job.to).
EVENMOE_HOST_DEVICE void pack_segment(const RelayoutJob& job, Coord coord) {
  const StoredMatrix from = job.from.expert(coord.expert);
  const StoredMatrix to = job.to.expert(coord.expert);
  const auto row = static_cast<int>(coord.row);
  const auto inside = [&](int column) { return row < job.from.rows && column < job.from.columns; };
  Pack<std::uint8_t, kSegment / 2> codes{};
  if (inside(coord.column)) {
    codes = load<std::uint8_t, kSegment / 2>(elements_at(job.from, coord), 1,
                                             length_of(job.from, coord) / 2);
  }
  const auto place = [&](std::uint32_t code, int column) {
    return to.encoding.traits.int4 ? code << packed::nibble_shift(column)
                                   : packed::place(code, column);
  };
  const packed::Layout& layout = to.encoding.packed;
  for (int lane = 0; lane < kLanes; ++lane) {
    std::uint32_t word = 0;
    for (int part = 0; part < kParts; ++part) {
      const std::uint32_t pair = codes.at[(kLanes * part) + lane];
      word |= place(pair & 15U, 8 * part) | place(pair >> 4, (8 * part) + 1);
    }
    *reinterpret_cast<std::uint32_t*>(const_cast<std::uint8_t*>(to.bytes()) +
                                      layout.word(row, coord.column + (2 * lane))) = word;
  }
  const int block = packed::kColumns / layout.blocks;
  for (int column = round_up(coord.column, block); column < coord.column + kSegment;
       column += block) {
    copy_block_terms(inside(column) ? &from : nullptr, to, row, column);
  }
}

EVENMOE_HOST_DEVICE void unpack_segment(const RelayoutJob& job, Coord coord) {
  const StoredMatrix from = job.from.expert(coord.expert);
  const StoredMatrix to = job.to.expert(coord.expert);
  const auto row = static_cast<int>(coord.row);
  std::array<std::uint32_t, kLanes> words{};
  for (int lane = 0; lane < kLanes; ++lane) {
    words[lane] = *reinterpret_cast<const std::uint32_t*>(
        from.bytes() + from.encoding.packed.word(row, coord.column + (2 * lane)));
  }
  store_nibbles(job.to, coord, [&](int i) {
    const std::uint32_t word = words[i / 2 % kLanes];
    return to.encoding.traits.int4 ? (word >> packed::nibble_shift(i)) & 15U
                                   : packed::code_in(word, i);
  });
  const int block = 1 << to.encoding.traits.column_shift;
  for (int column = round_up(coord.column, block); column < coord.column + length_of(job.to, coord);
       column += block) {
    copy_block_terms(&from, to, row, column);
  }
  if (to.encoding.traits.nvfp4 && coord.column == 0)
    *const_cast<float*>(to.global_scale(row)) = *from.global_scale(row);
}

}  // namespace evenmoe::detail::conversions
