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
/// kFp8Block of depth unless they round the values, and take blocks that span rows to be square.
constexpr bool is_well_formed(const FormatTraits& row) {
  const auto [rows, columns] = row.block;
  const bool shifts = (columns & (columns - 1)) == 0;
  const bool length = row.is_mx() ? rows == 1 && columns == kMxBlock
                                  : row.format == Format::kNvfp4 ||
                                        columns % (row.rounds_values() ? kMxBlock : kFp8Block) == 0;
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

bool is_one_of(DType dtype, std::span<const DType> dtypes) {
  return std::ranges::find(dtypes, dtype) != dtypes.end();
}

std::string names_of(std::span<const DType> dtypes) {
  std::string names;
  for (const DType each : dtypes)
    names += concat(names.empty() ? "" : each == dtypes.back() ? " or " : ", ", to_string(each));
  return names;
}

void check_elements(const Checker& check, std::string_view name, const Operand& operand,
                    const FormatTraits& traits) {
  const DType dtype = operand.data.dtype();
  if (is_one_of(dtype, traits.element.dtypes)) return;
  check.fail(name,
             operand.format == Format::kNone
                 ? "be of a float type"
                 : concat("be ", names_of(traits.element.dtypes), " for ", traits.name),
             to_string(dtype), ErrorCode::kWrongType);
}

void check_fast(const Checker& check, std::string_view name, const Operand& operand,
                MatrixShape shape) {
  const FastContents contents = operand.fast_contents();
  check_has_fast_layout(check, name, contents);
  if (contents.format != operand.format)
    check.fail(name, concat("be ", to_string(contents.format)), to_string(operand.format));
  if (operand.scales || operand.zeros || operand.global_scales)
    check.fail(name, "have no scales or zeros of its own, in the fast layout", "some");
  if (std::min(shape.rows, shape.columns) < 1 || std::max(shape.rows, shape.columns) > kMaxWidth) {
    check.range(concat("the rows of ", name), shape.rows, 1, kMaxWidth);
    check.range(concat("the columns of ", name), shape.columns, 1, kMaxWidth);
  }
  const packed::Layout layout(static_cast<int>(shape.rows), static_cast<int>(shape.columns),
                              contents);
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
  const DType dtype = scales.dtype();
  if (!is_one_of(dtype, traits.scale_dtypes)) {
    check.fail(name, "be " + names_of(traits.scale_dtypes), to_string(dtype),
               ErrorCode::kWrongType);
  }
  if (traits.one_scale_a_matrix()) {
    const bool one = scales.rank() == 1 && scales.size(0) == 1;
    return check.tensor(name, scales, dtype, {one ? Axis{"", 1} : experts});
  }
  const auto [rows, columns] =
      traits.scales_shape({.rows = values.size(rank - 2), .columns = values.size(rank - 1)});
  const auto check_shape = [&, height = rows](std::string_view whose, const TensorView& view,
                                              DType type, std::int64_t width) {
    if (rank == 3) return check.tensor(whose, view, type, {experts, {"", height}, {"", width}});
    check.tensor(whose, view, type, {{"", height}, {"", width}});
  };
  check_shape(name, scales, dtype, columns);
  if (operand.zeros)
    check_shape(std::string("the zeros of ").append(owner), *operand.zeros, DType::kUInt8, columns);
  if (traits.extra != Extra::kGlobalScales) return;
  name = std::string("the global scales of ").append(owner);
  if (!operand.global_scales) check.fail(name, "be given", "none");
  check_shape(name, *operand.global_scales, DType::kFloat32, 1);
}

void check_extras(const Checker& check, std::string_view name, const Operand& operand,
                  const FormatTraits& traits) {
  if (operand.zeros && traits.extra != Extra::kZeros)
    check.fail(name, concat("have no zeros, being ", traits.name), "some");
  if (operand.global_scales && traits.extra != Extra::kGlobalScales)
    check.fail(name, concat("have no global scales, being ", traits.name), "some");
}

/// A view with the shape of the operand's values, for checks alone.
TensorView values_of(const Operand& operand, int rank) {
  const TensorView& data = operand.data;
  if (operand.fast) {
    const auto [rows, columns] = operand.fast->shape;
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

void check_has_fast_layout(const Checker& check, std::string_view name, FastContents contents) {
  const FormatTraits& traits = checked_format(check, name, contents.format);
  if (!traits.has_fast_layout()) {
    check.fail(name,
               "be " + names_of_formats([](const auto& row) { return row.has_fast_layout(); }),
               traits.name);
  }
  if (!is_one_of(contents.scale_dtype, traits.scale_dtypes) || size_of(contents.scale_dtype) > 2) {
    check.fail(name, concat("have scales of ", traits.name, " with 16 bits or fewer"),
               to_string(contents.scale_dtype), ErrorCode::kWrongType);
  }
  if (contents.has_zeros && traits.extra != Extra::kZeros)
    check.fail(name, concat("have no zeros, being ", traits.name), "some");
}

StoredStack checked_operand(const Checker& check, std::string_view name, const Operand& operand,
                            std::initializer_list<Axis> axes) {
  const FormatTraits& traits = checked_format(check, name, operand.format);
  check_elements(check, name, operand, traits);
  if (operand.fast) check_fast(check, name, operand, operand.fast->shape);
  check_extras(check, name, operand, traits);
  const TensorView values = values_of(operand, static_cast<int>(axes.size()));
  check.tensor(name, values, values.dtype(), axes);
  const TensorView& data = operand.data;
  const int last = data.rank() - 1;
  if ((traits.is_mx() || traits.element.packing > 1) && data.numel() > 0 && data.size(last) > 1 &&
      data.stride(last) != 1) {
    check.fail(name, "be contiguous along its blocks", strides_text(data));
  }
  check_scales(check, name, operand, values);
  return stack_of(operand);
}

StoredStack stack_of(const Operand& operand) {
  const TensorView& data = operand.data;
  if (operand.fast) {
    const auto [rows, columns] = operand.fast->shape;
    const FastContents contents = operand.fast->contents;
    return {.first = {.elements = {.data = data.data(), .dtype = DType::kUInt8},
                      .encoding = {.format = operand.format,
                                   .scales = {.dtype = contents.scale_dtype},
                                   .packed = {static_cast<int>(rows), static_cast<int>(columns),
                                              contents}}},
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
  if (const std::optional<TensorView>& extra = extra_of(operand)) {
    encoding.extra = inner_matrix(*extra);
    if (rank == 3) encoding.extra_expert_stride = extra->stride(0);
  }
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
  for (const auto* part : {&operand.scales, &extra_of(operand), &operand.input_scales}) {
    if (*part) check.apart(workspace, name, **part);
  }
}

}  // namespace evenmoe::detail
