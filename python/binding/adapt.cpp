#include "adapt.hpp"

#include <nanobind/ndarray.h>

#include <span>
#include <string>

#include "core/message.hpp"

namespace evenmoe::python {
namespace {

using detail::concat;
using TypeCode = nb::dlpack::dtype_code;

std::optional<DType> dtype_of(nb::dlpack::dtype type) {
  const auto is = [type](TypeCode code, std::uint8_t bits) {
    return static_cast<TypeCode>(type.code) == code && type.bits == bits && type.lanes == 1;
  };
  if (is(TypeCode::Bfloat, 16)) return DType::kBFloat16;
  if (is(TypeCode::Float, 16)) return DType::kFloat16;
  if (is(TypeCode::Float, 32)) return DType::kFloat32;
  if (is(TypeCode::Int, 32)) return DType::kInt32;
  if (is(TypeCode::Int, 64)) return DType::kInt64;
  return std::nullopt;
}

std::string name_of(nb::dlpack::dtype type) {
  const int bits = type.bits;
  switch (static_cast<TypeCode>(type.code)) {
    case TypeCode::Int: return concat("int", bits);
    case TypeCode::UInt: return concat("uint", bits);
    case TypeCode::Complex: return concat("complex", bits);
    case TypeCode::Bool: return "bool";
    default: return concat("float", bits);  // All other codes are float formats.
  }
}

}  // namespace

TensorView Adapter::view(std::string_view name, Capsule capsule,
                         std::string_view expected_type) const {
  // The capsule is read, not consumed, so it still frees what it holds.
  const auto& tensor = *static_cast<const nb::dlpack::dltensor*>(capsule.data("dltensor"));
  const std::optional<DType> dtype = dtype_of(tensor.dtype);
  if (!dtype) fail(name, expected_type, name_of(tensor.dtype), ErrorCode::kWrongType);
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
