// The extension's entry point, its exceptions, and what it tells of the build and the devices.
#include <nanobind/stl/vector.h>

#include <exception>
#include <vector>

#include "adapt.hpp"
#include "evenmoe/kernel.hpp"

namespace evenmoe::python {
namespace {

PyObject* exception_for(ErrorCode code, PyObject* inapplicable) {
  switch (code) {
    case ErrorCode::kInvalidArgument: return PyExc_ValueError;
    case ErrorCode::kWrongType: return PyExc_TypeError;
    case ErrorCode::kInapplicable: return inapplicable;
    case ErrorCode::kUnavailable:
    case ErrorCode::kDevice: break;
  }
  return PyExc_RuntimeError;
}

void bind_errors(nb::module_& module) {
  // The translator holds this reference for good.
  PyObject* inapplicable = PyErr_NewExceptionWithDoc(
      "evenmoe.InapplicableError", "A forced kernel cannot run these tensors, or on this device.",
      PyExc_RuntimeError, nullptr);
  if (inapplicable == nullptr) throw nb::python_error();
  module.attr("InapplicableError") = nb::handle(inapplicable);
  nb::register_exception_translator(
      [](const std::exception_ptr& thrown, void* payload) {
        try {
          std::rethrow_exception(thrown);
        } catch (const Error& error) {
          PyErr_SetString(exception_for(error.code(), static_cast<PyObject*>(payload)),
                          error.what());
        }
      },
      inapplicable);
}

std::vector<std::string_view> kernel_names(const DeviceInfo& info) {
  std::vector<std::string_view> names;
  names.reserve(info.kernels.size());
  for (const Kernel kernel : info.kernels) names.push_back(to_string(kernel));
  return names;
}

void bind_devices(nb::module_& module) {
  nb::class_<DeviceInfo>(module, "DeviceInfo")
      .def_ro("name", &DeviceInfo::name)
      .def_ro("processors", &DeviceInfo::processors)
      .def_ro("compute_capability", &DeviceInfo::compute_capability)
      .def_prop_ro("kernels", &kernel_names);
  module.def("device_info", [](std::string_view type, int index) {
    const int position = Adapter("device_info").choice("device", type, {"cpu", "cuda"});
    return device_info({.type = static_cast<DeviceType>(position), .index = index});
  });
  module.def("cuda_device_count", &cuda_device_count);

  const BuildInfo build = build_info();
  module.attr("version") = build.version;
  module.attr("cuda_version") = build.cuda_version;
}

}  // namespace
}  // namespace evenmoe::python

NB_MODULE(_core, module) {
  using namespace evenmoe::python;
  bind_errors(module);
  bind_devices(module);
  bind_route(module);
  bind_align(module);
  bind_experts(module);
}
