#include "ops/operand.hpp"

#include <algorithm>
#include <array>
#include <span>
#include <string>
#include <utility>

#include "core/message.hpp"

namespace evenmoe {

std::string_view to_string(Format format) {
  switch (format) {
    case Format::kNone: return "none";
    case Format::kMxfp4: return "mxfp4";
    case Format::kMxfp8: return "mxfp8";
    case Format::kMxfp8E5M2: return "mxfp8_e5m2";
    case Format::kFp8: return "fp8";
    case Format::kFp8Block: return "fp8_block";
    case Format::kFp8Row: return "fp8_row";
  }
  return "an unknown format";
}

namespace detail {
namespace {

/// The last two axes.
Matrix inner_matrix(const TensorView& view) {
  return {.data = view.data(),
          .row_stride = view.stride(view.rank() - 2),
          .column_stride = view.stride(view.rank() - 1),
          .dtype = view.dtype()};
}

void check_elements(const Checker& check, std::string_view name, const Operand& operand) {
  const DType dtype = operand.data.dtype();
  const auto expect = [&](bool right, std::string_view types) {
    if (right) return;
    const std::string reason =
        operand.format == Format::kNone ? "" : concat(" for ", to_string(operand.format));
    check.fail(name, concat("be ", types, reason), to_string(dtype), ErrorCode::kWrongType);
  };
  const auto expect_type = [&](DType wanted) { expect(dtype == wanted, to_string(wanted)); };
  switch (operand.format) {
    case Format::kNone:
      return expect(is_fp8(dtype) || dtype == DType::kFloat32 || size_of(dtype) == 2,
                    "of a float type");
    case Format::kMxfp4: return expect_type(DType::kUInt8);
    case Format::kMxfp8E5M2: return expect_type(DType::kFloat8E5M2);
    case Format::kFp8: return expect(is_fp8(dtype), "of an fp8 type");
    case Format::kMxfp8:
    case Format::kFp8Block:
    case Format::kFp8Row: return expect_type(DType::kFloat8E4M3);
  }
  check.fail(concat("the format of ", name), "be a Format",
             concat(static_cast<int>(operand.format)));
}

void check_fast(const Checker& check, std::string_view name, const Operand& operand,
                MatrixShape shape) {
  if (operand.format != Format::kMxfp4 || operand.scales) {
    check.fail(name, "be mxfp4 without scales of its own, in the fast layout",
               to_string(operand.format));
  }
  if (std::min(shape.rows, shape.columns) < 1 || std::max(shape.rows, shape.columns) > kMaxWidth) {
    check.range(concat("the rows of ", name), shape.rows, 1, kMaxWidth);
    check.range(concat("the columns of ", name), shape.columns, 1, kMaxWidth);
  }
  const packed::Layout layout(static_cast<int>(shape.rows), static_cast<int>(shape.columns));
  const TensorView& data = operand.data;
  check.tensor(name, data, DType::kUInt8, {{"E"}, {"bytes", layout.bytes()}});
  if (data.stride(1) != 1 || data.stride(0) % packed::kPieceBytes != 0 ||
      !is_aligned(data.data(), packed::kPieceBytes)) {
    check.fail(name, "be contiguous and aligned to 16 bytes, in the fast layout",
               concat(strides_text(data), " at address ", data.data()));
  }
}

void check_scales(const Checker& check, std::string_view owner, const Operand& operand,
                  const TensorView& values) {
  const bool wanted = operand.format != Format::kNone && !operand.fast;
  if (!wanted && !operand.scales) return;
  std::string name = "the ";  // Every call comes here, and concat() takes longer than all checks.
  name.append(to_string(operand.format)).append(" scales of ").append(owner);
  if (!operand.scales) check.fail(name, "be given", "none");
  if (!wanted) check.fail(owner, "have a format, since it has scales", "none");
  const TensorView& scales = *operand.scales;
  const int rank = values.rank();
  const Axis experts{"E", rank == 3 ? values.size(0) : 1};
  if (operand.format == Format::kFp8) {
    const bool one = scales.rank() == 1 && scales.size(0) == 1;
    return check.tensor(name, scales, DType::kFloat32, {one ? Axis{"", 1} : experts});
  }
  const bool mx = is_mx(operand.format);
  const std::int64_t height = operand.format == Format::kFp8Block ? kFp8Block : 1;
  const Axis rows{"", ceil_div(values.size(rank - 2), height)};
  const Axis columns{"", ceil_div<std::int64_t>(values.size(rank - 1), mx ? kMxBlock : kFp8Block)};
  const DType dtype = mx ? DType::kUInt8 : DType::kFloat32;
  if (rank == 3) {
    check.tensor(name, scales, dtype, {experts, rows, columns});
  } else {
    check.tensor(name, scales, dtype, {rows, columns});
  }
}

/// A view with the shape of the operand's values, for checks alone.
TensorView values_of(const Operand& operand, int rank) {
  const TensorView& data = operand.data;
  if (operand.format != Format::kMxfp4 || data.rank() == 0) return data;
  if (operand.fast) {
    const auto [rows, columns] = *operand.fast;
    if (rank == 2 && data.size(0) == 1)
      return {data.data(), data.dtype(), {rows, columns}, data.device()};
    return {data.data(), data.dtype(), {data.size(0), rows, columns}, data.device()};
  }
  std::array<std::int64_t, TensorView::kMaxRank> sizes{};
  for (int axis = 0; axis < data.rank(); ++axis) sizes.at(axis) = data.size(axis);
  sizes.at(data.rank() - 1) *= 2;
  const std::span shape(sizes.data(), data.rank());
  return {data.data(), data.dtype(), shape, shape, data.device()};
}

}  // namespace

StoredStack checked_operand(const Checker& check, std::string_view name, const Operand& operand,
                            std::initializer_list<Axis> axes) {
  check_elements(check, name, operand);
  if (operand.fast) check_fast(check, name, operand, *operand.fast);
  const TensorView values = values_of(operand, static_cast<int>(axes.size()));
  check.tensor(name, values, values.dtype(), axes);
  const TensorView& data = operand.data;
  const int last = data.rank() - 1;
  if (is_mx(operand.format) && data.numel() > 0 && data.size(last) > 1 && data.stride(last) != 1) {
    check.fail(name, "be contiguous along its blocks", strides_text(data));
  }
  check_scales(check, name, operand, values);
  return stack_of(operand);
}

StoredStack stack_of(const Operand& operand) {
  const TensorView& data = operand.data;
  if (operand.fast) {
    const auto [rows, columns] = *operand.fast;
    return {.first = {.elements = {.data = data.data(), .dtype = DType::kUInt8},
                      .encoding = {.format = operand.format,
                                   .packed = {static_cast<int>(rows), static_cast<int>(columns)}}},
            .expert_stride = data.stride(0),
            .experts = data.size(0),
            .rows = rows,
            .columns = columns};
  }
  const int rank = data.rank();
  StoredStack stack{
      .first = {.elements = inner_matrix(data), .encoding = {.format = operand.format}},
      .expert_stride = rank == 3 ? data.stride(0) : 0,
      .experts = rank == 3 ? data.size(0) : 1,
      .rows = data.size(rank - 2),
      .columns = data.size(rank - 1) * (operand.format == Format::kMxfp4 ? 2 : 1)};
  if (!operand.scales) return stack;
  const TensorView& scales = *operand.scales;
  Encoding& encoding = stack.first.encoding;
  encoding.scales = scales.rank() > 1 ? inner_matrix(scales) : Matrix{.data = scales.data()};
  if (scales.rank() != 2 && scales.size(0) > 1) encoding.scales_expert_stride = scales.stride(0);
  return stack;
}

ExpertWeights as_weights(const StoredStack& stack, bool transposed) {
  const Matrix& elements = stack.first.elements;
  return {.data = elements.data,
          .expert_stride = stack.expert_stride,
          .channel_stride = transposed ? elements.column_stride : elements.row_stride,
          .depth_stride = transposed ? elements.row_stride : elements.column_stride,
          .experts = static_cast<int>(stack.experts),
          .dtype = elements.dtype,
          .encoding = stack.first.encoding,
          .rows_are_depth = transposed};
}

void check_apart(const Checker& check, Workspace workspace, std::string_view name,
                 const Operand& operand) {
  check.apart(workspace, name, operand.data);
  if (operand.scales) check.apart(workspace, name, *operand.scales);
}

}  // namespace detail
}  // namespace evenmoe
