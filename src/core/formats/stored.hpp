// An operand as kernels see it, whatever its format. The accessors define each format's values;
// kernels that care for speed read the same bytes several at a time.
#pragma once

#include <array>
#include <bit>
#include <cstddef>
#include <cstdint>

#include "core/formats/numbers.hpp"
#include "core/formats/packed_layout.hpp"
#include "core/strided.hpp"

namespace evenmoe::detail {

/// What kernels need of a row of kFormats, which lies in host memory.
struct KernelTraits {
  bool mx = false;
  int packing = 1;
  /// From a value's row and column to its block's.
  int row_shift = 0;
  int column_shift = 0;
};

EVENMOE_HOST_DEVICE constexpr KernelTraits kernel_traits(Format format) {
  constexpr auto kTable = [] {
    const auto shift = [](std::int64_t extent) {
      return extent == kWholeAxis ? 30 : std::countr_zero(static_cast<std::uint64_t>(extent));
    };
    std::array<KernelTraits, kFormats.size()> table{};
    for (const FormatTraits& row : kFormats) {
      table[static_cast<std::size_t>(row.format)] = {.mx = row.is_mx(),
                                                     .packing = row.element.packing,
                                                     .row_shift = shift(row.block.rows),
                                                     .column_shift = shift(row.block.columns)};
    }
    return table;
  }();
  return kTable[static_cast<std::size_t>(format)];
}

/// How elements become values. Rows and columns are the Operand's, whose blocks run along a row.
struct Encoding {
  Format format = Format::kNone;
  KernelTraits traits = kernel_traits(format);
  /// The first matrix's, by block, with a stride of 0 along a kWholeAxis. Absent in the fast
  /// layout.
  Matrix scales;
  std::int64_t scales_expert_stride = 0;
  packed::Layout packed;  ///< Empty unless in the fast layout, which is aligned to 16 bytes.

  [[nodiscard]] EVENMOE_HOST_DEVICE bool is_fp4() const { return traits.packing == 2; }
  [[nodiscard]] EVENMOE_HOST_DEVICE bool fast() const { return packed.high > 0; }
};

/// One matrix. A column of MXFP4's `elements` is a byte, and so holds two.
struct StoredMatrix {
  Matrix elements;
  Encoding encoding;

  [[nodiscard]] EVENMOE_HOST_DEVICE const std::uint8_t* bytes() const {
    return static_cast<const std::uint8_t*>(elements.data);
  }

  /// Of a stack whose first matrix this is; the stride counts `elements`' type.
  [[nodiscard]] EVENMOE_HOST_DEVICE StoredMatrix expert(std::int64_t index,
                                                        std::int64_t stride) const {
    StoredMatrix matrix = *this;
    matrix.elements.data =
        static_cast<std::byte*>(elements.data) + (index * stride * size_of(elements.dtype));
    matrix.encoding.scales.data =
        static_cast<std::byte*>(encoding.scales.data) +
        (index * encoding.scales_expert_stride * size_of(encoding.scales.dtype));
    return matrix;
  }

  [[nodiscard]] EVENMOE_HOST_DEVICE std::uint32_t fp4_code(std::int64_t row, int column) const {
    if (!encoding.fast())
      return (bytes()[elements.offset(row, column / 2)] >> (column % 2 * 4)) & 15;
    const std::uint8_t* word = bytes() + encoding.packed.word(static_cast<int>(row), column);
    return packed::code_in(*reinterpret_cast<const std::uint32_t*>(word), column % kMxBlock);
  }

  [[nodiscard]] EVENMOE_HOST_DEVICE std::uint32_t mx_scale(std::int64_t row, int column) const {
    if (encoding.fast()) {
      return bytes()[encoding.packed.scale(static_cast<int>(row), column)] -
             packed::scale_offset(bytes()[encoding.packed.max_scale_offset(static_cast<int>(row))]);
    }
    const Matrix& scales = encoding.scales;
    return static_cast<const std::uint8_t*>(scales.data)[scales.offset(row, column / kMxBlock)];
  }

  [[nodiscard]] EVENMOE_HOST_DEVICE float element(std::int64_t row, int column) const {
    if (encoding.is_fp4()) return decode_fp4(fp4_code(row, column));
    return read_float(elements.data, elements.dtype, elements.offset(row, column));
  }

  [[nodiscard]] EVENMOE_HOST_DEVICE float scale(std::int64_t row, int column) const {
    if (encoding.format == Format::kNone) return 1;
    return encoding.traits.mx ? decode_mx_scale(mx_scale(row, column)) : *fp32_scale(row, column);
  }

  /// For the formats that have one.
  [[nodiscard]] EVENMOE_HOST_DEVICE const float* fp32_scale(std::int64_t row, int column) const {
    const Matrix& scales = encoding.scales;
    return static_cast<const float*>(scales.data) +
           scales.offset(row >> encoding.traits.row_shift, column >> encoding.traits.column_shift);
  }

  [[nodiscard]] EVENMOE_HOST_DEVICE float value(std::int64_t row, int column) const {
    return element(row, column) * scale(row, column);
  }
};

/// A checked Operand. One of rank 2 is a stack of one.
struct StoredStack {
  StoredMatrix first;
  std::int64_t expert_stride = 0;
  std::int64_t experts = 0;
  std::int64_t rows = 0;
  std::int64_t columns = 0;  ///< Values, not bytes.

  [[nodiscard]] EVENMOE_HOST_DEVICE StoredMatrix expert(std::int64_t index) const {
    return first.expert(index, expert_stride);
  }
};

}  // namespace evenmoe::detail
