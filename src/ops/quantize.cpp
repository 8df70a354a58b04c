#include "evenmoe/quantize.hpp"

#include "core/message.hpp"
#include "ops/arena.hpp"
#include "ops/operand.hpp"
#include "ops/refresh.hpp"

namespace evenmoe {
namespace {

using detail::Checker;
using detail::concat;
using detail::StoredStack;

/// A matrix or a stack, as `rank` says, of the same shape as `like` if that is given.
StoredStack checked(const Checker& check, std::string_view name, const Operand& operand, int rank,
                    const StoredStack& like = {.experts = -1, .rows = -1, .columns = -1}) {
  const detail::Axis rows{"N", like.rows};
  const detail::Axis columns{"K", like.columns};
  const StoredStack stack =
      rank == 2 ? checked_operand(check, name, operand, {rows, columns})
                : checked_operand(check, name, operand, {{"E", like.experts}, rows, columns});
  check.range(concat("the columns of ", name), stack.columns, 0, detail::kMaxRows);
  return stack;
}

bool is_empty(const StoredStack& stack) {
  return stack.experts == 0 || stack.rows == 0 || stack.columns == 0;
}

void check_floats(const Checker& check, std::string_view name, const TensorView& view) {
  if (view.rank() == 2) return check.tensor(name, view, detail::Elements::kFloat, {{"N"}, {"K"}});
  check.tensor(name, view, detail::Elements::kFloat, {{"E"}, {"N"}, {"K"}});
}

void check_standard(const Checker& check, std::string_view name, const Operand& operand) {
  if (operand.fast) check.fail(name, "be in the standard layout", "the fast one");
}

void check_contiguous_output(const Checker& check, const Operand& out) {
  check.contiguous("out", out.data);
  if (out.scales) check.contiguous("the scales of out", *out.scales);
  if (const auto& extra = detail::extra_of(out))
    check.contiguous(out.zeros ? "the zeros of out" : "the global scales of out", *extra);
}

void check_packing(const Checker& check, const FormatTraits& traits, std::int64_t columns) {
  if (columns % traits.element.packing != 0)
    check.fail("values", concat("have an even number of columns for ", traits.name),
               concat(columns));
}

void* take_scratch(detail::Arena& arena, std::int64_t experts) {
  return arena.take<std::uint32_t>(experts);
}

}  // namespace

QuantizedShapes quantized_shapes(Format format, MatrixShape values) {
  const Checker check("quantized_shapes", "values", {});
  if (format == Format::kNone) check.fail("format", "be a quantised one", to_string(format));
  check.range("rows", values.rows, 0, std::int64_t{1} << 62);
  check.range("columns", values.columns, 0, detail::kMaxRows);
  const FormatTraits& traits = checked_format(check, "values", format);
  check_packing(check, traits, values.columns);
  return {.data = {.rows = values.rows, .columns = values.columns / traits.element.packing},
          .scales = traits.scales_shape(values)};
}

std::int64_t fast_layout_bytes(MatrixShape values, FastContents contents) {
  const Checker check("fast_layout_bytes", "values", {});
  check.range("rows", values.rows, 1, detail::kMaxWidth);
  check.range("columns", values.columns, 1, detail::kMaxWidth);
  check_has_fast_layout(check, "values", contents);
  return detail::packed::Layout(static_cast<int>(values.rows), static_cast<int>(values.columns),
                                contents)
      .bytes();
}

std::size_t quantize_workspace_bytes(Format format, std::int64_t experts) {
  const Checker check("quantize", "values", {});
  const FormatTraits& traits = checked_format(check, "out", format);
  const bool measures_matrices =
      traits.one_scale_a_matrix() || traits.extra == Extra::kGlobalScales;
  if (format == Format::kNone || !measures_matrices) return 0;
  check.range("the number of matrices", experts, 0, detail::kMaxRows);
  detail::Arena arena;
  take_scratch(arena, experts);
  return arena.bytes();
}

void quantize(const TensorView& values, const Operand& out, const QuantizeOptions& options,
              Workspace workspace, Stream stream) {
  const Checker check("quantize", "values", values.device());
  check_floats(check, "values", values);
  const StoredStack from = checked(check, "values", values, values.rank());
  if (out.format == Format::kNone) check.fail("out", "have a format", "none");
  const FormatTraits& traits = checked_format(check, "out", out.format);
  check_packing(check, traits, from.columns);
  check_standard(check, "out", out);
  const StoredStack to = checked(check, "out", out, values.rank(), from);
  check_contiguous_output(check, out);
  check.range("scale_rounding", static_cast<int>(options.scale_rounding), 0,
              static_cast<int>(ScaleRounding::kDown));
  const bool up = options.scale_rounding == ScaleRounding::kUp;
  if (!up && !traits.is_mx()) {
    check.fail("scale_rounding", concat("be up for ", to_string(out.format), ", which is not MX"),
               "down");
  }
  const Workspace used{.data = workspace.data,
                       .bytes = quantize_workspace_bytes(out.format, from.experts)};
  check.workspace(workspace, used.bytes);
  if (used.bytes > 0) {
    check.apart(used, "values", values);
    check_apart(check, used, "out", out);
  }

  const detail::Backend& backend = check.backend();
  if (is_empty(from)) return;
  detail::Arena arena(used);
  backend.run(
      detail::QuantizeJob{.from = from,
                          .to = to,
                          .round_scales_up = up,
                          .scratch = used.bytes > 0 ? take_scratch(arena, from.experts) : nullptr},
      stream);
}

void detail::refresh_copies(const TensorView& masters, const Operand& copy,
                            const std::optional<Operand>& transposed,
                            const TensorView& fingerprints, Stream stream) {
  const Checker check("refresh_copies", "masters", masters.device());
  check_floats(check, "masters", masters);
  const StoredStack from = checked(check, "masters", masters, 3);
  const auto checked_copy = [&](std::string_view name, const Operand& out, const StoredStack& of) {
    if (out.format != Format::kFp8Block) check.fail(name, "be fp8_block", to_string(out.format));
    check_contiguous_output(check, out);
    return checked(check, name, out, 3, of);
  };
  RefreshJob job{.copy = {.from = from, .to = checked_copy("copy", copy, from)}};
  if (transposed) job.transposed = checked_copy("transposed", *transposed, from.transposed());
  const MatrixShape blocks =
      traits_of(Format::kFp8Block).scales_shape({.rows = from.rows, .columns = from.columns});
  check.tensor("fingerprints", fingerprints, DType::kInt64,
               {{"E", from.experts}, {"", blocks.rows}, {"", blocks.columns}});
  check.contiguous("fingerprints", fingerprints);
  job.fingerprints = static_cast<std::uint64_t*>(fingerprints.data());
  const Backend& backend = check.backend();
  if (!is_empty(from)) backend.run(job, stream);
}

void dequantize(const Operand& quantized, const TensorView& out, Stream stream) {
  const Checker check("dequantize", "quantized", quantized.data.device());
  check_floats(check, "out", out);
  const StoredStack from = checked(check, "quantized", quantized, out.rank());
  const StoredStack to = checked(check, "out", out, out.rank(), from);
  for (int axis = 0; axis < out.rank(); ++axis) {
    if (out.numel() > 0 && out.size(axis) > 1 && out.stride(axis) == 0) {
      check.fail("out", "have elements that do not overlap", detail::strides_text(out));
    }
  }
  const detail::Backend& backend = check.backend();
  if (!is_empty(from)) backend.run(detail::DequantizeJob{.from = from, .to = to}, stream);
}

void to_fast_layout(const Operand& standard, const TensorView& out, Stream stream) {
  const Checker check("to_fast_layout", "standard", standard.data.device());
  check_has_fast_layout(check, "standard", standard.fast_contents());
  check_standard(check, "standard", standard);
  const StoredStack from = checked(check, "standard", standard, standard.data.rank());
  const Operand fast = Operand::in_fast_layout(out, {.rows = from.rows, .columns = from.columns},
                                               standard.fast_contents());
  const StoredStack to = checked(check, "out", fast, 3, from);
  check_contiguous_output(check, fast);
  const detail::Backend& backend = check.backend();
  if (!is_empty(from)) backend.run(detail::RelayoutJob{.from = from, .to = to}, stream);
}

void from_fast_layout(const Operand& fast, const Operand& out, Stream stream) {
  const Checker check("from_fast_layout", "fast", fast.data.device());
  if (!fast.fast) check.fail("fast", "be in the fast layout", "the standard one");
  const StoredStack from = checked(check, "fast", fast, out.data.rank());
  check_standard(check, "out", out);
  const StoredStack to = checked(check, "out", out, out.data.rank(), from);
  if (out.fast_contents() != fast.fast_contents()) {
    const auto text = [](FastContents contents) {
      return concat(to_string(contents.format), " with ", to_string(contents.scale_dtype),
                    " scales", contents.has_zeros ? " and zeros" : "");
    };
    check.fail("out", "be " + text(fast.fast_contents()), text(out.fast_contents()));
  }
  check_contiguous_output(check, out);
  const detail::Backend& backend = check.backend();
  if (!is_empty(from)) backend.run(detail::RelayoutJob{.from = from, .to = to}, stream);
}

}  // namespace evenmoe
