// The extension's entry point, its exceptions, and what it tells of the build and the devices.
#include <nanobind/stl/vector.h>

#include <exception>
#include <string>
#include <vector>

#include "adapt.hpp"
#include "callbacks.hpp"
#include "dlpack.hpp"
#include "ep/call.hpp"
#include "evenmoe/kernel.hpp"

namespace evenmoe::python {
namespace {

/// Holds its references for good.
struct Exceptions {
  PyObject* inapplicable;
  PyObject* peer_timeout;
};

PyObject* exception_for(ErrorCode code, const Exceptions& ours) {
  switch (code) {
    case ErrorCode::kInvalidArgument: return PyExc_ValueError;
    case ErrorCode::kWrongType: return PyExc_TypeError;
    case ErrorCode::kInapplicable: return ours.inapplicable;
    case ErrorCode::kPeerTimeout: return ours.peer_timeout;
    case ErrorCode::kUnavailable:
    case ErrorCode::kDevice: break;
  }
  return PyExc_RuntimeError;
}

PyObject* add_exception(nb::module_& module, const std::string& name, const char* doc) {
  PyObject* type =
      PyErr_NewExceptionWithDoc(("evenmoe." + name).c_str(), doc, PyExc_RuntimeError, nullptr);
  if (type == nullptr) throw nb::python_error();
  module.attr(name.c_str()) = nb::handle(type);
  return type;
}

/// A peer's reason may have been cut in the middle of a character.
void set_error(nb::handle type, const Error& error) {
  const std::string text = error.what();
  const nb::object raised =
      type(nb::steal(PyUnicode_DecodeUTF8(text.c_str(), std::ssize(text), "replace")));
  if (dynamic_cast<const detail::ReportedError*>(&error) != nullptr)
    raised.attr("_reported") = true;
  if (dynamic_cast<const detail::DroppedCall*>(&error) != nullptr) raised.attr("_remote") = true;
  PyErr_SetObject(type.ptr(), raised.ptr());
}

void bind_errors(nb::module_& module) {
  static const Exceptions exceptions{
      .inapplicable = add_exception(module, "InapplicableError",
                                    "A forced kernel cannot run these tensors, or on this device."),
      .peer_timeout = add_exception(module, "PeerTimeoutError",
                                    "Another rank did not arrive in time, or has gone.")};
  nb::register_exception_translator([](const std::exception_ptr& thrown, void*) {
    try {
      std::rethrow_exception(thrown);
    } catch (const Error& error) {
      set_error(exception_for(error.code(), exceptions), error);
    }
  });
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
    return device_info(Adapter("device_info").device(type, index));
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
  // torch.compile's caches outlive the interpreter, with any buffers that compiled code can reach.
  nb::set_leak_warnings(false);
  bind_errors(module);
  bind_devices(module);
  bind_dlpack(module);
  bind_route(module);
  bind_align(module);
  bind_experts(module);
  bind_quantize(module);
  bind_routing(module);
  bind_matmul(module);
  bind_shuffle(module);
  bind_status_board(module);
  bind_comm(module);
  bind_collectives(module);
  bind_ep(module);
  bind_planner(module);
}
