// Operands in every encoding, made from codes, beside the values that they stand for.
#pragma once

#include <algorithm>
#include <random>
#include <vector>

#include "core/jobs/forward.hpp"
#include "core/message.hpp"
#include "number_formats.hpp"
#include "support.hpp"

namespace evenmoe::testing {

struct Storage {
  DType dtype = DType::kFloat32;
  Format format = Format::kNone;
  bool fast = false;
  bool column_major = false;

  [[nodiscard]] std::string name() const {
    return detail::concat(to_string(dtype), " ", to_string(format), fast ? " fast" : "",
                          column_major ? " column-major" : "");
  }
};

/// A stack whose buffers have no byte to spare, so that a sanitizer sees a read past an edge.
class Stack {
 public:
  /// Random values, mostly within 4 of zero.
  Stack(Storage storage, int experts, int rows, int columns, std::mt19937& engine)
      : Stack(storage, experts, rows, columns) {
    const bool fp4 = storage.format == Format::kMxfp4;
    for (std::uint8_t& scale : mx_scales_) scale = 123 + (engine() % 5);
    for (float& scale : fp32_scales_) scale = std::uniform_real_distribution(0.3F, 1.0F)(engine);
    if (storage.dtype == DType::kInt8) {
      for (float& scale : fp32_scales_) scale /= 32;
    }
    if (size_of(storage.dtype) > 1) {
      const Floats values = Floats::random(storage.dtype, std::ssize(codes_), 2, engine);
      std::memcpy(bytes_.data(), values.bytes().data(), bytes_.size());
    }
    for (std::uint8_t& code : codes_) {
      code = engine() % (fp4 ? 16 : 256);
      while (detail::is_fp8(storage.dtype) && !(std::abs(fp8_value(code, storage.dtype)) <= 4)) {
        code = engine();
      }
    }
    encode();
  }

  /// One matrix of given codes, with a given MX scale for each block, or fp32 scales of 1.
  Stack(Storage storage, int columns, std::vector<std::uint8_t> codes,
        std::vector<std::uint8_t> mx_scales)
      : Stack(storage, 1, static_cast<int>(codes.size()) / columns, columns) {
    std::ranges::fill(fp32_scales_, 1.0F);
    codes_ = std::move(codes);
    mx_scales_ = std::move(mx_scales);
    encode();
  }

  [[nodiscard]] double value(int expert, int row, int column) const {
    return values_[index(expert, row, column)];
  }

  [[nodiscard]] detail::StoredStack stored() {
    const int packed = storage_.format == Format::kMxfp4 ? detail::ceil_div(columns_, 2) : columns_;
    detail::StoredStack stack{
        .first = {.elements = {.data = bytes_.data(), .dtype = storage_.dtype},
                  .encoding = {.format = storage_.format}},
        .expert_stride = std::ssize(bytes_) / size_of(storage_.dtype) / experts_,
        .experts = experts_};
    detail::Encoding& encoding = stack.first.encoding;
    if (storage_.fast) {
      encoding.packed = {rows_, columns_};
      return stack;
    }
    stack.first.elements.row_stride = storage_.column_major ? 1 : packed;
    stack.first.elements.column_stride = storage_.column_major ? rows_ : 1;
    if (storage_.format == Format::kNone) return stack;
    const MatrixShape block = traits_of(storage_.format).block;
    encoding.scales = {.data = fp32_scales_.data(),
                       .row_stride = block.rows == kWholeAxis ? 0 : blocks_across_,
                       .column_stride = block.columns == kWholeAxis ? 0 : 1};
    if (traits_of(storage_.format).is_mx()) {
      encoding.scales.data = mx_scales_.data();
      encoding.scales.dtype = DType::kUInt8;
    }
    encoding.scales_expert_stride = blocks_down_ * blocks_across_;
    return stack;
  }

 private:
  Stack(Storage storage, int experts, int rows, int columns)
      : storage_(storage),
        experts_(experts),
        rows_(rows),
        columns_(columns),
        block_rows_(traits_of(storage.format).block.rows),
        block_columns_(traits_of(storage.format).block.columns),
        codes_(index(experts, 0, 0)),
        values_(codes_.size()) {
    if (block_rows_ == kWholeAxis) block_rows_ = rows;
    if (block_columns_ == kWholeAxis) block_columns_ = columns;
    blocks_down_ = detail::ceil_div(rows, block_rows_);
    blocks_across_ = detail::ceil_div(columns, block_columns_);
    const int blocks = experts * blocks_down_ * blocks_across_;
    if (traits_of(storage.format).is_mx()) {
      mx_scales_.resize(blocks);
    } else if (storage.format != Format::kNone) {
      fp32_scales_.resize(blocks);
    }
    std::size_t bytes = codes_.size() * size_of(storage.dtype);
    if (storage.format == Format::kMxfp4) bytes = experts * rows * detail::ceil_div(columns, 2);
    bytes_.resize(storage.fast ? experts * detail::packed::Layout(rows, columns).bytes() : bytes);
  }

  [[nodiscard]] std::int64_t index(int expert, int row, int column) const {
    return (((std::int64_t{expert} * rows_) + row) * columns_) + column;
  }
  [[nodiscard]] int block(int expert, int row, int column) const {
    return (((expert * blocks_down_) + (row / block_rows_)) * blocks_across_) +
           (column / block_columns_);
  }

  void encode() {
    const detail::StoredStack stack = stored();
    for (int expert = 0; expert < experts_; ++expert) {
      const detail::Matrix elements = stack.expert(expert).elements;
      for (int row = 0; row < rows_; ++row) {
        for (int column = 0; column < columns_; ++column) {
          double value = put(elements, expert, row, column);
          if (!mx_scales_.empty()) value *= mx_scale_value(mx_scales_[block(expert, row, column)]);
          if (!fp32_scales_.empty()) value *= fp32_scales_[block(expert, row, column)];
          values_[index(expert, row, column)] = value;
        }
      }
    }
  }

  /// Stores a code, and returns its element.
  double put(const detail::Matrix& elements, int expert, int row, int column) {
    namespace packed = detail::packed;
    if (size_of(storage_.dtype) > 1) return detail::cpu::float_at(elements, row, column);
    const int code = codes_[index(expert, row, column)];
    auto* bytes = static_cast<std::uint8_t*>(elements.data);
    if (storage_.format != Format::kMxfp4) {
      bytes[elements.offset(row, column)] = code;
      if (storage_.dtype == DType::kInt8) return code < 128 ? code : code - 256;
      return fp8_value(code, storage_.dtype);
    }
    if (!storage_.fast) {
      bytes[elements.offset(row, column / 2)] |= code << (column % 2 * 4);
      return fp4_value(code);
    }
    const packed::Layout layout(rows_, columns_);
    const auto scales = mx_scales_.begin() + block(expert, row, 0);
    const int max_scale = *std::max_element(scales, scales + blocks_across_);
    bytes[layout.row_entry(row)] = max_scale;
    bytes[layout.scale(row, column)] = scales[column / 32] + packed::scale_offset(max_scale);
    *reinterpret_cast<std::uint32_t*>(bytes + layout.word(row, column)) |=
        packed::place(code, column % 32);
    return fp4_value(code);
  }

  Storage storage_;
  int experts_;
  int rows_;
  int columns_;
  int block_rows_;
  int block_columns_;
  int blocks_down_ = 0;
  int blocks_across_ = 0;
  std::vector<std::uint8_t> codes_;
  std::vector<double> values_;
  std::vector<std::uint8_t> bytes_;
  std::vector<std::uint8_t> mx_scales_;
  std::vector<float> fp32_scales_;
};

}  // namespace evenmoe::testing
