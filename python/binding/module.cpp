// The extension's entry point, its errors, and what it tells of the build and the devices.
#include <exception>

#include "arguments.hpp"
#include "core/layout.hpp"
#include "ep/call.hpp"

namespace evenmoe::python {
namespace {

// The package defines these two, and they are kept for good.
nb::handle inapplicable_error;
nb::handle peer_timeout_error;

nb::handle exception_for(ErrorCode code) {
  switch (code) {
    case ErrorCode::kInvalidArgument: return PyExc_ValueError;
    case ErrorCode::kWrongType: return PyExc_TypeError;
    case ErrorCode::kInapplicable: return inapplicable_error;
    case ErrorCode::kPeerTimeout: return peer_timeout_error;
    case ErrorCode::kUnavailable:
    case ErrorCode::kDevice: break;
  }
  return PyExc_RuntimeError;
}

void translate(const std::exception_ptr& thrown, void* /*payload*/) {
  try {
    std::rethrow_exception(thrown);
  } catch (const Error& error) {
    const std::string text = error.what();
    const nb::handle type = exception_for(error.code());
    // A peer's reason may have been cut in the middle of a character.
    const nb::object raised =
        type(nb::steal(PyUnicode_DecodeUTF8(text.c_str(), std::ssize(text), "replace")));
    if (dynamic_cast<const detail::ReportedError*>(&error) != nullptr)
      raised.attr("_reported") = true;
    if (dynamic_cast<const detail::DroppedCall*>(&error) != nullptr) raised.attr("_remote") = true;
    PyErr_SetObject(type.ptr(), raised.ptr());
  }
}

template <auto kMember>
std::vector<Name> names(const DeviceInfo& info) {
  std::vector<Name> result;
  for (const Kernel kernel : info.*kMember) result.push_back(to_string(kernel));
  return result;
}

void bind_library(nb::module_& module) {
  module.def("raise_as", [](nb::object inapplicable, nb::object peer_timeout) {
    inapplicable_error = inapplicable.release();
    peer_timeout_error = peer_timeout.release();
    nb::register_exception_translator(translate);
  });
  nb::class_<DeviceInfo>(module, "DeviceInfo")
      .def_ro("name", &DeviceInfo::name)
      .def_ro("processors", &DeviceInfo::processors)
      .def_ro("compute_capability", &DeviceInfo::compute_capability)
      .def_prop_ro("kernels", &names<&DeviceInfo::kernels>)
      .def_prop_ro("layer_kernels", &names<&DeviceInfo::layer_kernels>);
  module.def("device_info", &device_info);
  module.def("cuda_device_count", &cuda_device_count);

  const BuildInfo build = build_info();
  module.attr("version") = build.version;
  module.attr("cuda_version") = build.cuda_version;
  module.attr("max_experts") = kMaxExperts;
  module.attr("max_rows") = detail::kMaxRows;
  module.attr("max_width") = detail::kMaxWidth;
}

}  // namespace
}  // namespace evenmoe::python

NB_MODULE(_core, module) {
  using namespace evenmoe::python;
  // torch.compile's caches outlive the interpreter, with any buffers that compiled code can reach.
  nb::set_leak_warnings(false);
  load_dlpack();
  for (const auto bind :
       {bind_library, bind_route, bind_rows, bind_quantize, bind_matmul, bind_status_board,
        bind_team, bind_symmetric, bind_collectives, bind_ep, bind_experts}) {
    bind(module);
  }
}
