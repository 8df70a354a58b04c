#include "ops/operand.hpp"

#include <algorithm>
#include <array>
#include <span>
#include <string>
#include <utility>

#include "core/message.hpp"

namespace evenmoe::detail {
namespace {

/// What the kernels take for granted. They find a scale by shifts, look for a new fp32 one every
/// kFp8Block of depth, and take blocks that span rows to be square.
constexpr bool is_well_formed(const FormatTraits& row) {
  const auto [rows, columns] = row.block;
  const bool shifts = (columns & (columns - 1)) == 0;
  const bool length = row.is_mx() ? rows == 1 && columns == kMxBlock : columns % kFp8Block == 0;
  return &row == &traits_of(row.format) && shifts && length && (rows == 1 || rows == columns);
}
static_assert(std::ranges::all_of(kFormats, is_well_formed));

/// The last two axes.
Matrix inner_matrix(const TensorView& view) {
  return {.data = view.data(),
          .row_stride = view.stride(view.rank() - 2),
          .column_stride = view.stride(view.rank() - 1),
          .dtype = view.dtype()};
}

void check_elements(const Checker& check, std::string_view name, const Operand& operand,
                    const FormatTraits& traits) {
  const DType dtype = operand.data.dtype();
  const std::span dtypes = traits.element.dtypes;
  if (std::ranges::find(dtypes, dtype) != dtypes.end()) return;
  std::string names;
  for (const DType each : dtypes)
    names += concat(names.empty() ? "" : each == dtypes.back() ? " or " : ", ", to_string(each));
  check.fail(name,
             operand.format == Format::kNone ? "be of a float type"
                                             : concat("be ", names, " for ", traits.name),
             to_string(dtype), ErrorCode::kWrongType);
}

void check_fast(const Checker& check, std::string_view name, const Operand& operand,
                MatrixShape shape) {
  check_has_fast_layout(check, name, operand);
  if (operand.scales) check.fail(name, "have no scales of its own, in the fast layout", "some");
  if (std::min(shape.rows, shape.columns) < 1 || std::max(shape.rows, shape.columns) > kMaxWidth) {
    check.range(concat("the rows of ", name), shape.rows, 1, kMaxWidth);
    check.range(concat("the columns of ", name), shape.columns, 1, kMaxWidth);
  }
  const packed::Layout layout(static_cast<int>(shape.rows), static_cast<int>(shape.columns));
  const TensorView& data = operand.data;
  check.tensor(name, data, DType::kUInt8, {{"E"}, {"bytes", layout.bytes()}});
  if (data.stride(1) != 1 || data.stride(0) % packed::kChunkBytes != 0 ||
      !is_aligned(data.data(), packed::kChunkBytes)) {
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
  const FormatTraits& traits = traits_of(operand.format);
  const DType dtype = traits.scale_dtype;
  if (traits.one_scale_a_matrix()) {
    const bool one = scales.rank() == 1 && scales.size(0) == 1;
    return check.tensor(name, scales, dtype, {one ? Axis{"", 1} : experts});
  }
  const auto [rows, columns] =
      traits.scales_shape({.rows = values.size(rank - 2), .columns = values.size(rank - 1)});
  if (rank == 3) {
    check.tensor(name, scales, dtype, {experts, {"", rows}, {"", columns}});
  } else {
    check.tensor(name, scales, dtype, {{"", rows}, {"", columns}});
  }
}

/// A view with the shape of the operand's values, for checks alone.
TensorView values_of(const Operand& operand, int rank) {
  const TensorView& data = operand.data;
  if (operand.fast) {
    const auto [rows, columns] = *operand.fast;
    if (rank == 2 && data.size(0) == 1)
      return {data.data(), data.dtype(), {rows, columns}, data.device()};
    return {data.data(), data.dtype(), {data.size(0), rows, columns}, data.device()};
  }
  const int packing = traits_of(operand.format).element.packing;
  if (packing == 1 || data.rank() == 0) return data;
  std::array<std::int64_t, TensorView::kMaxRank> sizes{};
  for (int axis = 0; axis < data.rank(); ++axis) sizes.at(axis) = data.size(axis);
  sizes.at(data.rank() - 1) *= packing;
  const std::span shape(sizes.data(), data.rank());
  return {data.data(), data.dtype(), shape, shape, data.device()};
}

}  // namespace

const FormatTraits& checked_format(const Checker& check, std::string_view name, Format format) {
  if (static_cast<std::size_t>(format) >= kFormats.size())
    check.fail(concat("the format of ", name), "be a Format", concat(static_cast<int>(format)));
  return traits_of(format);
}

std::string names_of_formats(bool (*wanted)(const FormatTraits&)) {
  std::string names;
  for (const FormatTraits& row : kFormats) {
    if (row.format != Format::kNone && wanted(row))
      names += concat(names.empty() ? "" : ", ", row.name);
  }
  if (const auto last = names.rfind(", "); last != std::string::npos) names.replace(last, 1, " or");
  return names;
}

void check_has_fast_layout(const Checker& check, std::string_view name, const Operand& operand) {
  if (checked_format(check, name, operand.format).has_fast_layout) return;
  check.fail(name, "be " + names_of_formats([](const auto& row) { return row.has_fast_layout; }),
             to_string(operand.format));
}

StoredStack checked_operand(const Checker& check, std::string_view name, const Operand& operand,
                            std::initializer_list<Axis> axes) {
  const FormatTraits& traits = checked_format(check, name, operand.format);
  check_elements(check, name, operand, traits);
  if (operand.fast) check_fast(check, name, operand, *operand.fast);
  const TensorView values = values_of(operand, static_cast<int>(axes.size()));
  check.tensor(name, values, values.dtype(), axes);
  const TensorView& data = operand.data;
  const int last = data.rank() - 1;
  if (traits.is_mx() && data.numel() > 0 && data.size(last) > 1 && data.stride(last) != 1) {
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
  const FormatTraits& traits = traits_of(operand.format);
  StoredStack stack{
      .first = {.elements = inner_matrix(data), .encoding = {.format = operand.format}},
      .expert_stride = rank == 3 ? data.stride(0) : 0,
      .experts = rank == 3 ? data.size(0) : 1,
      .rows = data.size(rank - 2),
      .columns = data.size(rank - 1) * traits.element.packing};
  if (!operand.scales) return stack;
  const TensorView& scales = *operand.scales;
  Encoding& encoding = stack.first.encoding;
  encoding.scales = scales.rank() > 1 ? inner_matrix(scales) : Matrix{.data = scales.data()};
  if (traits.block.columns == kWholeAxis) encoding.scales.column_stride = 0;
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

}  // namespace evenmoe::detail
