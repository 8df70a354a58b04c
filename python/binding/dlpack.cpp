#include "dlpack.hpp"

#include <nanobind/stl/string.h>

#include <algorithm>
#include <array>
#include <cstdint>
#include <new>
#include <span>
#include <tuple>
#include <utility>

namespace evenmoe::python {
namespace {

using nb::dlpack::dltensor;

constexpr std::uint32_t kMajorVersion = 1;  // Minor versions only add to the layouts below.

/// DLManagedTensorVersioned.
struct Managed {
  std::uint32_t major;
  std::uint32_t minor;
  void* context;
  void (*deleter)(Managed*);
  std::uint64_t flags;
  dltensor tensor;
};

/// The start of DLPackExchangeAPI. Its functions return 0 on success.
struct Table {
  using ErrorSink = void (*)(void* context, const char* kind, const char* message);

  std::uint32_t major;
  std::uint32_t minor;
  const Table* older;
  int (*allocate)(dltensor* prototype, Managed** out, void* context, ErrorSink sink);
  void (*export_managed)();
  void (*import_managed)();
  int (*describe)(void* object, dltensor* out);
};

/// Begins as DLManagedTensor does.
struct Exported {
  dltensor tensor;
  void* context = nullptr;
  void (*deleter)(Exported*) = [](Exported* self) { delete self; };

  std::array<std::int64_t, TensorView::kMaxRank> shape{};
  std::array<std::int64_t, TensorView::kMaxRank> strides{};
  std::shared_ptr<const void> owner;
};

/// Holds its references for good.
struct Torch {
  const Table* table;
  PyObject *tensor, *parameter;
  PyObject *is_neg, *requires_grad, *new_empty;  ///< Interned names.
} torch;

nb::dlpack::device dlpack_device(Device device) {
  const bool cuda = device.type == DeviceType::kCuda;
  return {cuda ? nb::device::cuda::value : nb::device::cpu::value, device.index};
}

void release_unless_consumed(PyObject* capsule) {
  // A consumer renames the capsule, and calls the deleter itself.
  if (PyCapsule_IsValid(capsule, "dltensor") != 0) {
    delete static_cast<Exported*>(PyCapsule_GetPointer(capsule, "dltensor"));
  }
}

}  // namespace

void load_dlpack() {
  const nb::module_ module = nb::module_::import_("torch");
  nb::object tensor = module.attr("Tensor");
  const auto capsule = nb::cast<nb::capsule>(tensor.attr("__dlpack_c_exchange_api__"));
  const auto* table = static_cast<const Table*>(capsule.data("dlpack_exchange_api"));
  while (table != nullptr && table->major != kMajorVersion) table = table->older;
  if (table == nullptr) throw nb::import_error("evenmoe needs DLPack 1, which this PyTorch lacks");
  torch = {.table = table,
           .tensor = tensor.release().ptr(),
           .parameter = nb::object(module.attr("nn").attr("Parameter")).release().ptr(),
           .is_neg = PyUnicode_InternFromString("is_neg"),
           .requires_grad = PyUnicode_InternFromString("requires_grad"),
           .new_empty = PyUnicode_InternFromString("new_empty")};
}

bool is_tensor(PyObject* object) {
  return PyObject_TypeCheck(object, reinterpret_cast<PyTypeObject*>(torch.tensor)) != 0;
}

bool Tensor::is_plain() const { return type().is(torch.tensor) || type().is(torch.parameter); }

bool Tensor::requires_grad() const { return attr(nb::handle(torch.requires_grad)).is(Py_True); }

std::optional<dltensor> Tensor::describe() const {
  dltensor tensor;
  // DLPack cannot say that a view is negated lazily.
  const nb::object negated = nb::steal(PyObject_CallMethodObjArgs(ptr(), torch.is_neg, nullptr));
  if (!negated.is(Py_False) || torch.table->describe(ptr(), &tensor) != 0) {
    PyErr_Clear();  // A meta or a sparse tensor, for instance.
    return std::nullopt;
  }
  const std::span shape(tensor.shape, static_cast<std::size_t>(tensor.ndim));
  if (tensor.data == nullptr && std::ranges::find(shape, 0) == shape.end()) return std::nullopt;
  return tensor;
}

Tensor Tensor::new_empty(std::int64_t rows, std::int64_t columns) const {
  return nb::borrow<Tensor>(attr(nb::handle(torch.new_empty))(rows, columns));
}

nb::dlpack::dtype dlpack_type(DType dtype) {
  return {.code = kDTypes.at(static_cast<std::size_t>(dtype)).dlpack_code,
          .bits = static_cast<std::uint8_t>(8 * size_of(dtype)),
          .lanes = 1};
}

std::shared_ptr<void> allocate(Device device, std::size_t bytes) {
  auto size = static_cast<std::int64_t>(bytes);
  dltensor prototype{.device = dlpack_device(device),
                     .ndim = 1,
                     .dtype = dlpack_type(DType::kUInt8),
                     .shape = &size};
  Managed* managed = nullptr;
  if (torch.table->allocate(&prototype, &managed, nullptr, [](void*, auto...) {}) == 0) {
    return {static_cast<std::byte*>(managed->tensor.data) + managed->tensor.byte_offset,
            [managed](void*) { managed->deleter(managed); }};
  }
  // The table drops the error's type, and callers catch torch.OutOfMemoryError.
  const nb::module_ module = nb::module_::import_("torch");
  module.attr("empty")(bytes, nb::arg("dtype") = module.attr("uint8"),
                       nb::arg("device") = to_string(device));
  throw std::bad_alloc();
}

nb::object to_dlpack(const TensorView& view, std::shared_ptr<const void> owner) {
  auto exported = std::make_unique<Exported>();
  exported->owner = std::move(owner);
  for (int axis = 0; axis < view.rank(); ++axis) {
    exported->shape.at(axis) = view.size(axis);
    exported->strides.at(axis) = view.stride(axis);
  }
  exported->tensor = {.data = view.data(),
                      .device = dlpack_device(view.device()),
                      .ndim = view.rank(),
                      .dtype = dlpack_type(view.dtype()),
                      .shape = exported->shape.data(),
                      .strides = exported->strides.data()};
  PyObject* capsule = PyCapsule_New(exported.get(), "dltensor", release_unless_consumed);
  if (capsule == nullptr) throw nb::python_error();
  std::ignore = exported.release();
  return nb::steal(capsule);
}

}  // namespace evenmoe::python
