// An operand as kernels see it, whatever its format. The accessors define each format's values;
// kernels that care for speed read the same bytes several at a time.
#pragma once

#include <array>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <utility>

#include "core/formats/numbers.hpp"
#include "core/formats/packed_layout.hpp"
#include "core/strided.hpp"

namespace evenmoe::detail {

/// What kernels need of a row of kFormats, which lies in host memory.
struct KernelTraits {
  bool mx = false;
  bool int4 = false;
  bool nvfp4 = false;
  bool rounds_values = false;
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
                                                     .int4 = row.extra == Extra::kZeros,
                                                     .nvfp4 = row.extra == Extra::kGlobalScales,
                                                     .rounds_values = row.rounds_values(),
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
  /// The first matrix's, by block, with a stride of 0 along a kWholeAxis. In the fast layout
  /// only their type is set.
  Matrix scales;
  std::int64_t scales_expert_stride = 0;
  Matrix extra;  ///< Likewise its zero points, if any, or its rows' global scales.
  std::int64_t extra_expert_stride = 0;
  packed::Layout packed;  ///< Empty unless in the fast layout, which is aligned to 16 bytes.

  [[nodiscard]] EVENMOE_HOST_DEVICE bool is_4bit() const { return traits.packing == 2; }
  [[nodiscard]] EVENMOE_HOST_DEVICE bool fast() const { return packed.high > 0; }
};

/// One matrix. A column of 4-bit `elements` is a byte, and so holds two.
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
    matrix.encoding.extra.data =
        static_cast<std::byte*>(encoding.extra.data) +
        (index * encoding.extra_expert_stride * size_of(encoding.extra.dtype));
    return matrix;
  }

  /// Of 4-bit elements.
  [[nodiscard]] EVENMOE_HOST_DEVICE std::uint32_t nibble(std::int64_t row, int column) const {
    if (!encoding.fast())
      return (bytes()[elements.offset(row, column / 2)] >> (column % 2 * 4)) & 15;
    const std::uint32_t word = *reinterpret_cast<const std::uint32_t*>(
        bytes() + encoding.packed.word(static_cast<int>(row), column));
    return encoding.traits.int4 ? (word >> packed::nibble_shift(column % kMxBlock)) & 15
                                : packed::code_in(word, column % kMxBlock);
  }

  /// Where the scale of a value's block lies.
  [[nodiscard]] EVENMOE_HOST_DEVICE const std::uint8_t* scale_at(std::int64_t row,
                                                                 int column) const {
    if (encoding.fast()) return bytes() + encoding.packed.scale(static_cast<int>(row), column);
    const Matrix& scales = encoding.scales;
    return static_cast<const std::uint8_t*>(scales.data) +
           (block_in(scales, row, column) * size_of(scales.dtype));
  }

  /// Likewise its zero point. Null without any.
  [[nodiscard]] EVENMOE_HOST_DEVICE const std::uint8_t* zero_at(std::int64_t row,
                                                                int column) const {
    if (encoding.packed.zero_bytes > 0)
      return bytes() + encoding.packed.zero(static_cast<int>(row), column);
    if (!encoding.traits.int4 || encoding.extra.data == nullptr) return nullptr;
    return static_cast<const std::uint8_t*>(encoding.extra.data) +
           block_in(encoding.extra, row, column);
  }

  /// Of NVFP4.
  [[nodiscard]] EVENMOE_HOST_DEVICE const float* global_scale(std::int64_t row) const {
    if (!encoding.fast())
      return static_cast<const float*>(encoding.extra.data) + encoding.extra.offset(row, 0);
    return reinterpret_cast<const float*>(bytes() +
                                          encoding.packed.row_entry(static_cast<int>(row)));
  }

  /// What the exponents of a row's scales are stored higher by.
  [[nodiscard]] EVENMOE_HOST_DEVICE int scale_offset(std::int64_t row) const {
    if (!encoding.packed.offsets_scales()) return 0;
    return packed::scale_offset(bytes()[encoding.packed.row_entry(static_cast<int>(row))]);
  }

  [[nodiscard]] EVENMOE_HOST_DEVICE std::uint32_t mx_scale(std::int64_t row, int column) const {
    return *scale_at(row, column) - scale_offset(row);
  }

  /// The bits of a 16-bit scale.
  [[nodiscard]] EVENMOE_HOST_DEVICE std::uint16_t short_scale(std::int64_t row, int column) const {
    return packed::with_offset(*reinterpret_cast<const std::uint16_t*>(scale_at(row, column)),
                               -scale_offset(row));
  }

  /// Of int4.
  [[nodiscard]] EVENMOE_HOST_DEVICE int zero(std::int64_t row, int column) const {
    const std::uint8_t* at = zero_at(row, column);
    return at == nullptr ? kInt4Zero : *at;
  }

  [[nodiscard]] EVENMOE_HOST_DEVICE float element(std::int64_t row, int column) const {
    if (!encoding.is_4bit())
      return read_float(elements.data, elements.dtype, elements.offset(row, column));
    const std::uint32_t code = nibble(row, column);
    return encoding.traits.int4 ? static_cast<float>(static_cast<int>(code) - zero(row, column))
                                : decode_fp4(code);
  }

  /// Without a global scale.
  [[nodiscard]] EVENMOE_HOST_DEVICE float block_scale(std::int64_t row, int column) const {
    if (encoding.format == Format::kNone) return 1;
    if (encoding.scales.dtype == DType::kBFloat16)
      return from_bits(std::uint32_t{short_scale(row, column)} << 16);
    return encoding.traits.mx ? decode_mx_scale(mx_scale(row, column))
                              : read_float(scale_at(row, column), encoding.scales.dtype, 0);
  }

  [[nodiscard]] EVENMOE_HOST_DEVICE float scale(std::int64_t row, int column) const {
    const float block = block_scale(row, column);
    return encoding.traits.nvfp4 ? block * *global_scale(row) : block;
  }

  /// For the formats that have one.
  [[nodiscard]] EVENMOE_HOST_DEVICE const float* fp32_scale(std::int64_t row, int column) const {
    return static_cast<const float*>(encoding.scales.data) + block_in(encoding.scales, row, column);
  }

  [[nodiscard]] EVENMOE_HOST_DEVICE float value(std::int64_t row, int column) const {
    return element(row, column) * scale(row, column);
  }

 private:
  [[nodiscard]] EVENMOE_HOST_DEVICE std::int64_t block_in(const Matrix& blocks, std::int64_t row,
                                                          int column) const {
    return blocks.offset(row >> encoding.traits.row_shift, column >> encoding.traits.column_shift);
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

  /// Of plain floats.
  [[nodiscard]] StoredStack transposed() const {
    StoredStack other = *this;
    std::swap(other.rows, other.columns);
    std::swap(other.first.elements.row_stride, other.first.elements.column_stride);
    return other;
  }
};

}  // namespace evenmoe::detail
