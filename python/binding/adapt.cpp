#include "adapt.hpp"

#include <nanobind/ndarray.h>

#include <algorithm>
#include <array>
#include <span>
#include <string>
#include <tuple>

#include "core/message.hpp"

namespace evenmoe::python {
namespace {

using detail::concat;
using TypeCode = nb::dlpack::dtype_code;

nb::dlpack::dtype dlpack_type(DType dtype) {
  return {.code = kDTypes.at(static_cast<std::size_t>(dtype)).dlpack_code,
          .bits = static_cast<std::uint8_t>(8 * size_of(dtype)),
          .lanes = 1};
}

std::optional<DType> dtype_of(nb::dlpack::dtype type) {
  for (const DTypeTraits& known : kDTypes) {
    if (known.dlpack_code == type.code && dlpack_type(known.dtype) == type) return known.dtype;
  }
  return std::nullopt;
}

std::string name_of(nb::dlpack::dtype type) {
  const int bits = type.bits;
  switch (static_cast<TypeCode>(type.code)) {
    case TypeCode::Int: return concat("int", bits);
    case TypeCode::UInt: return concat("uint", bits);
    case TypeCode::Complex: return concat("complex", bits);
    case TypeCode::Bool: return "bool";
    case TypeCode::Float8_E5M2FNUZ: return "float8_e5m2fnuz";
    case TypeCode::Float8_E8M0FNU: return "float8_e8m0fnu";
    default: return concat("float", bits);  // All other codes are float formats.
  }
}

/// Begins as DLPack's managed tensor does, which nanobind does not declare.
struct Exported {
  nb::dlpack::dltensor tensor;
  void* context = nullptr;
  void (*deleter)(Exported*) = [](Exported* self) { delete self; };

  std::array<std::int64_t, TensorView::kMaxRank> shape{};
  std::array<std::int64_t, TensorView::kMaxRank> strides{};
  std::shared_ptr<const void> owner;
};

void release_unless_consumed(PyObject* capsule) {
  // A consumer renames the capsule, and calls the deleter itself.
  if (PyCapsule_IsValid(capsule, "dltensor") != 0) {
    delete static_cast<Exported*>(PyCapsule_GetPointer(capsule, "dltensor"));
  }
}

}  // namespace

nb::capsule to_dlpack(const TensorView& view, std::shared_ptr<const void> owner) {
  auto exported = std::make_unique<Exported>();
  exported->owner = std::move(owner);
  for (int axis = 0; axis < view.rank(); ++axis) {
    exported->shape.at(axis) = view.size(axis);
    exported->strides.at(axis) = view.stride(axis);
  }
  const bool cuda = view.device().type == DeviceType::kCuda;
  exported->tensor = {
      .data = view.data(),
      .device = {cuda ? nb::device::cuda::value : nb::device::cpu::value, view.device().index},
      .ndim = view.rank(),
      .dtype = dlpack_type(view.dtype()),
      .shape = exported->shape.data(),
      .strides = exported->strides.data()};
  PyObject* capsule = PyCapsule_New(exported.get(), "dltensor", release_unless_consumed);
  if (capsule == nullptr) throw nb::python_error();
  std::ignore = exported.release();
  return nb::steal<nb::capsule>(capsule);
}

TensorView Adapter::view(std::string_view name, Capsule capsule, std::string_view expected_type,
                         bool bytes_too) const {
  // The capsule is read, not consumed, so it still frees what it holds.
  const auto& tensor = *static_cast<const nb::dlpack::dltensor*>(capsule.data("dltensor"));
  const std::optional<DType> dtype = dtype_of(tensor.dtype);
  if (!dtype || (size_of(*dtype) == 1 && !bytes_too)) {
    fail(name, expected_type, name_of(tensor.dtype), ErrorCode::kWrongType);
  }
  if (tensor.ndim > TensorView::kMaxRank) {
    fail(name, concat("have at most ", TensorView::kMaxRank, " axes"), concat(tensor.ndim));
  }
  const auto [device_type, index] = tensor.device;
  const bool cuda = device_type == nb::device::cuda::value;
  if (!cuda && device_type != nb::device::cpu::value) {
    fail(name, "be on the CPU or a CUDA device", concat("DLPack device type ", device_type));
  }
  const auto rank = static_cast<std::size_t>(tensor.ndim);
  return {static_cast<const std::byte*>(tensor.data) + tensor.byte_offset, *dtype,
          std::span(tensor.shape, rank), std::span(tensor.strides, rank),
          cuda ? Device::cuda(index) : Device::cpu()};
}

Operand Adapter::operand(std::string_view name, const RawOperand& raw) const {
  const auto& [data, format_name, scales, fast] = raw;
  Operand operand(view(name, data, "be of a float type, or quantised", /*bytes_too=*/true));
  operand.format = format(name, format_name);
  if (scales) operand.scales = any(name, *scales);
  if (fast) operand.fast = {.rows = fast->first, .columns = fast->second};
  return operand;
}

Format Adapter::format(std::string_view name, std::string_view value) const {
  const auto* found = std::ranges::find(kFormats, value, &FormatTraits::name);
  if (found == kFormats.end()) fail(name, "have a known format", concat("'", value, "'"));
  return found->format;
}

Device Adapter::device(std::string_view type, int index) const {
  return {.type = static_cast<DeviceType>(choice("device", type, {"cpu", "cuda"})), .index = index};
}

Kernel Adapter::kernel(std::string_view name) const {
  try {
    return kernel_from_string(name);
  } catch (const Error& error) {
    throw Error(error.code(), concat(operation_, ": ", error.what()));
  }
}

Activation Adapter::activation(std::string_view kind, bool gated, bool interleaved, double alpha,
                               std::optional<double> limit, double up_offset) const {
  Activation result{
      .kind = static_cast<ActivationKind>(
          choice("activation.kind", kind, {"silu", "gelu", "gelu_tanh", "relu2", "identity"})),
      .gated = gated,
      .interleaved = interleaved,
      .alpha = static_cast<float>(alpha),
      .up_offset = static_cast<float>(up_offset)};
  if (limit) result.limit = static_cast<float>(*limit);
  return result;
}

int Adapter::narrow(std::string_view name, std::int64_t value) const {
  if (!std::in_range<int>(value)) fail(name, "fit in 32 bits", concat(value));
  return static_cast<int>(value);
}

int Adapter::choice(std::string_view name, std::string_view value,
                    std::initializer_list<std::string_view> choices) const {
  int position = 0;
  for (const std::string_view known : choices) {
    if (known == value) return position;
    ++position;
  }
  std::string names;
  for (const std::string_view known : choices) names += concat(names.empty() ? "" : ", ", known);
  fail(name, "be one of " + names, concat("'", value, "'"));
}

void Adapter::fail(std::string_view name, std::string_view expected, std::string_view got,
                   ErrorCode code) const {
  throw Error(code, concat(operation_, ": expected ", name, " to ", expected, ", got ", got));
}

}  // namespace evenmoe::python
