#include "dlpack.hpp"

#include <algorithm>
#include <cstdint>
#include <span>
#include <utility>

namespace evenmoe::python {
namespace {

using nb::dlpack::dltensor;

constexpr const char* kTableName = "dlpack_exchange_api";
constexpr std::uint32_t kMajorVersion = 1;  // Minor versions only add to the layouts below.

/// DLPack's versioned, managed tensor.
struct Managed {
  std::uint32_t major;
  std::uint32_t minor;
  void* context;
  void (*deleter)(Managed*);
  std::uint64_t flags;
  dltensor tensor;
};

using ErrorSink = void (*)(void* context, const char* kind, const char* message);

}  // namespace

/// The start of DLPack's table. Its functions return 0 on success.
struct Dlpack::Table {
  std::uint32_t major;
  std::uint32_t minor;
  const void* older;
  int (*allocate)(dltensor* prototype, Managed** out, void* context, ErrorSink sink);
  void (*export_managed)();
  void (*import_managed)();
  int (*describe)(void* object, dltensor* out);  ///< May be null.
};

Dlpack::Dlpack(nb::handle table, nb::tuple plain_types, nb::object to_capsule)
    : plain_types_(std::move(plain_types)), to_capsule_(std::move(to_capsule)) {
  if (PyCapsule_IsValid(table.ptr(), kTableName) == 0) return;
  // It lives as long as the process.
  const auto* found = static_cast<const Table*>(PyCapsule_GetPointer(table.ptr(), kTableName));
  if (found->major == kMajorVersion && found->describe != nullptr) table_ = found;
}

bool Dlpack::is_plain(nb::handle tensor) const {
  bool plain = false;
  for (const nb::handle type : plain_types_) plain = plain || tensor.type().is(type);
  return plain;
}

bool Dlpack::describe(nb::handle tensor, dltensor& description) const {
  if (table_ == nullptr || !is_plain(tensor)) return false;
  // DLPack cannot say that a view is negated lazily.
  const nb::object negated =
      nb::steal(PyObject_CallMethodObjArgs(tensor.ptr(), is_neg_.ptr(), nullptr));
  if (!negated.is(Py_False) || table_->describe(tensor.ptr(), &description) != 0) {
    PyErr_Clear();  // A meta or a sparse tensor, for instance.
    return false;
  }
  const std::span shape(description.shape, static_cast<std::size_t>(description.ndim));
  return description.data != nullptr || std::ranges::find(shape, 0) != shape.end();
}

nb::capsule Dlpack::capsule(nb::handle tensor) const {
  return nb::cast<nb::capsule>(to_capsule_(tensor.attr("resolve_neg")()));
}

bool Dlpack::requires_grad(nb::handle tensor) const {
  return is_plain(tensor) && tensor.attr(requires_grad_).is(Py_True);
}

nb::object Dlpack::new_empty(nb::handle like, std::int64_t rows, std::int64_t columns) const {
  return like.attr(new_empty_)(rows, columns);
}

std::shared_ptr<void> Dlpack::allocate(Device device, std::size_t bytes) const {
  if (table_ == nullptr) return nullptr;
  auto size = static_cast<std::int64_t>(bytes);
  const bool cuda = device.type == DeviceType::kCuda;
  dltensor prototype{
      .device = {cuda ? nb::device::cuda::value : nb::device::cpu::value, device.index},
      .ndim = 1,
      .dtype = nb::dtype<std::uint8_t>(),
      .shape = &size};
  Managed* managed = nullptr;
  const ErrorSink ignore = [](void*, const char*, const char*) {};
  if (table_->allocate(&prototype, &managed, nullptr, ignore) != 0) return nullptr;
  return {static_cast<std::byte*>(managed->tensor.data) + managed->tensor.byte_offset,
          [managed](void*) { managed->deleter(managed); }};
}

bool Viewer::borrow(nb::handle tensor) {
  declined_ =
      declined_ || (takes_ == Takes::kPlainWithoutGradient && dlpack_.requires_grad(tensor));
  if (declined_) return false;
  if (dlpack_.describe(tensor, description_)) {
    capsule_ = described_;
  } else if (takes_ == Takes::kAll) {
    capsule_ = exported_.emplace_back(dlpack_.capsule(tensor));
  } else {
    declined_ = true;
  }
  return !declined_;
}

void bind_dlpack(nb::module_& module) {
  nb::class_<Dlpack>(module, "Dlpack")
      .def(nb::init<nb::handle, nb::tuple, nb::object>(), nb::arg().none(), nb::arg(), nb::arg());
}

}  // namespace evenmoe::python
