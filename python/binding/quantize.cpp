#include "evenmoe/quantize.hpp"

#include <nanobind/stl/vector.h>

#include <vector>

#include "adapt.hpp"
#include "core/formats/packed_layout.hpp"

namespace evenmoe::python {
namespace {

void bind_formats(nb::module_& module) {
  nb::class_<FormatTraits>(module, "FormatTraits")
      .def_ro("name", &FormatTraits::name)
      .def_prop_ro("dtypes",
                   [](const FormatTraits& self) {
                     std::vector<std::string_view> names;
                     for (const DType dtype : self.element.dtypes)
                       names.push_back(to_string(dtype));
                     return names;
                   })
      .def_prop_ro("packing", [](const FormatTraits& self) { return self.element.packing; })
      .def_prop_ro("scale_dtype",
                   [](const FormatTraits& self) { return to_string(self.scale_dtype); })
      .def_prop_ro(
          "block",
          [](const FormatTraits& self) { return std::pair(self.block.rows, self.block.columns); })
      .def_ro("has_fast_layout", &FormatTraits::has_fast_layout)
      .def_prop_ro("is_mx", &FormatTraits::is_mx)
      .def_prop_ro("one_scale_a_matrix", &FormatTraits::one_scale_a_matrix)
      .def_prop_ro("is_transposable", &FormatTraits::is_transposable);
  module.def("formats", [] { return std::vector(kFormats.begin(), kFormats.end()); });
  module.attr("whole_axis") = kWholeAxis;
  module.attr("packed_tile") = std::pair(detail::packed::kRows, detail::packed::kColumns);
}

}  // namespace

void bind_quantize(nb::module_& module) {
  bind_formats(module);
  module.def("quantize_workspace_bytes", [](std::string_view format, std::int64_t experts) {
    return quantize_workspace_bytes(Adapter("quantize").format("format", format), experts);
  });
  module.def("quantize", [](Capsule values, const RawOperand& out, std::string_view rounding,
                            RawWorkspace workspace, RawStream stream) {
    const Adapter adapt("quantize");
    const TensorView from = adapt.floats("values", values);
    const Operand to = adapt.operand("out", out);
    const QuantizeOptions options{.scale_rounding = static_cast<ScaleRounding>(
                                      adapt.choice("scale_rounding", rounding, {"up", "down"}))};
    const Unlocked unlocked(from);
    quantize(from, to, options, to_workspace(workspace), to_stream(stream));
  });
  module.def("dequantize", [](const RawOperand& quantized, Capsule out, RawStream stream) {
    const Adapter adapt("dequantize");
    const Operand from = adapt.operand("quantized", quantized);
    const TensorView to = adapt.floats("out", out);
    const Unlocked unlocked(to);
    dequantize(from, to, to_stream(stream));
  });
  module.def("fast_layout_bytes", [](std::int64_t rows, std::int64_t columns) {
    return fast_layout_bytes({.rows = rows, .columns = columns});
  });
  module.def("to_fast_layout", [](const RawOperand& standard, Capsule out, RawStream stream) {
    const Adapter adapt("to_fast_layout");
    const Operand from = adapt.operand("standard", standard);
    const TensorView to = adapt.any("out", out);
    const Unlocked unlocked(to);
    to_fast_layout(from, to, to_stream(stream));
  });
  module.def("from_fast_layout",
             [](const RawOperand& fast, const RawOperand& out, RawStream stream) {
               const Adapter adapt("from_fast_layout");
               const Operand from = adapt.operand("fast", fast);
               const Operand to = adapt.operand("out", out);
               const Unlocked unlocked(from.data);
               from_fast_layout(from, to, to_stream(stream));
             });
}

}  // namespace evenmoe::python
