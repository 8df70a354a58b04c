#include "evenmoe/quantize.hpp"

#include "arguments.hpp"
#include "core/formats/packed_layout.hpp"
#include "ops/refresh.hpp"

namespace evenmoe::python {
namespace {

std::vector<std::string_view> names_of(std::span<const DType> dtypes) {
  std::vector<std::string_view> names;
  for (const DType dtype : dtypes) names.push_back(to_string(dtype));
  return names;
}

void bind_formats(nb::module_& module) {
  nb::class_<FormatTraits>(module, "FormatTraits")
      .def_ro("name", &FormatTraits::name)
      .def_prop_ro("dtypes", [](const FormatTraits& self) { return names_of(self.element.dtypes); })
      .def_prop_ro("packing", [](const FormatTraits& self) { return self.element.packing; })
      .def_prop_ro("scale_dtypes",
                   [](const FormatTraits& self) { return names_of(self.scale_dtypes); })
      .def_prop_ro("extra", [](const FormatTraits& self) { return static_cast<int>(self.extra); })
      .def_prop_ro(
          "block",
          [](const FormatTraits& self) { return std::pair(self.block.rows, self.block.columns); })
      .def_prop_ro("has_fast_layout", &FormatTraits::has_fast_layout)
      .def_prop_ro("rounds_values", &FormatTraits::rounds_values)
      .def_prop_ro("is_mx", &FormatTraits::is_mx)
      .def_prop_ro("one_scale_a_matrix", &FormatTraits::one_scale_a_matrix)
      .def_prop_ro("is_transposable", &FormatTraits::is_transposable);
  module.def("formats", [] { return std::vector(kFormats.begin(), kFormats.end()); });
  module.attr("whole_axis") = kWholeAxis;
  module.attr("packed_rows") = detail::packed::kRows;
  module.attr("packed_columns") = detail::packed::kColumns;
}

void bind_conversion(nb::module_& module, const char* name,
                     void (*convert)(const Operand&, const TensorView&, Stream)) {
  module.def(name, [=](const RawOperand& operand, const Tensor& out, Stream stream) {
    Arguments in(name);
    const Operand from = in.operand("the operand", operand);
    const TensorView to = in.any("out", out);
    const Unlocked unlocked(to);
    convert(from, to, stream);
  });
}

}  // namespace

void bind_quantize(nb::module_& module) {
  bind_formats(module);
  module.def("quantize",
             [](const Tensor& values, const RawOperand& out, Name rounding, Stream stream) {
               Arguments in("quantize");
               const TensorView from = in.floats("values", values);
               const Operand to = in.operand("out", out);
               const QuantizeOptions options{
                   in.choice<ScaleRounding>("scale_rounding", rounding, {"up", "down"})};
               const Workspace workspace =
                   in.workspace(from, quantize_workspace_bytes(to.format, from.size(0)));
               const Unlocked unlocked(from);
               quantize(from, to, options, workspace, stream);
             });
  module.def(
      "refresh_copies",
      [](const Tensor& masters, const RawOperand& copy, const std::optional<RawOperand>& transposed,
         const Tensor& fingerprints, Stream stream) {
        Arguments in("refresh_copies");
        const TensorView from = in.floats("masters", masters);
        const Operand first = in.operand("copy", copy);
        std::optional<Operand> second;
        if (transposed) second = in.operand("transposed", *transposed);
        const TensorView known = in.integers("fingerprints", fingerprints);
        const Unlocked unlocked(from);
        detail::refresh_copies(from, first, second, known, stream);
      },
      nb::arg("masters"), nb::arg("copy"), nb::arg("transposed").none(), nb::arg("fingerprints"),
      nb::arg("stream"));
  bind_conversion(module, "dequantize", dequantize);
  bind_conversion(module, "to_fast_layout", to_fast_layout);
  module.def("from_fast_layout", [](const RawOperand& fast, const RawOperand& out, Stream stream) {
    Arguments in("from_fast_layout");
    const Operand from = in.operand("fast", fast);
    const Operand to = in.operand("out", out);
    const Unlocked unlocked(from.data);
    from_fast_layout(from, to, stream);
  });
  module.def("fast_layout_bytes", [](Name format, const RawFast& raw) {
    const Arguments in("fast_layout_bytes");
    const auto [shape, contents] = in.fast("values", in.format("values", format), raw);
    return fast_layout_bytes(shape, contents);
  });
}

}  // namespace evenmoe::python
