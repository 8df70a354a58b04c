#include "ops/check.hpp"

#include <cmath>

#include "core/math.hpp"
#include "core/message.hpp"

namespace evenmoe::detail {
namespace {

template <class Item>
std::string list_text(int count, Item item) {
  std::string text = "[";
  for (int i = 0; i < count; ++i) text += concat(i == 0 ? "" : ", ", item(i));
  return text + "]";
}

bool has_shape(const TensorView& view, std::initializer_list<Axis> axes) {
  if (view.rank() != static_cast<int>(axes.size())) return false;
  int index = 0;
  for (const Axis& axis : axes) {
    if (axis.size >= 0 && axis.size != view.size(index)) return false;
    ++index;
  }
  return true;
}

}  // namespace

std::string shape_text(const TensorView& view) {
  return list_text(view.rank(), [&](int axis) { return view.size(axis); });
}

std::string strides_text(const TensorView& view) {
  return "strides " + list_text(view.rank(), [&](int axis) { return view.stride(axis); });
}

bool overlaps(Workspace memory, const TensorView& view) {
  if (view.numel() == 0) return false;
  const std::int64_t element = size_of(view.dtype());
  auto first = reinterpret_cast<std::intptr_t>(view.data());
  std::intptr_t end = first + element;
  for (int axis = 0; axis < view.rank(); ++axis) {
    const std::int64_t reach = (view.size(axis) - 1) * view.stride(axis) * element;
    (reach < 0 ? first : end) += reach;
  }
  const auto start = reinterpret_cast<std::intptr_t>(memory.data);
  return start < end && first < start + static_cast<std::intptr_t>(memory.bytes);
}

const Backend& backend_for(Device device) {
  return device.type == DeviceType::kCpu ? cpu_backend() : cuda_backend(device.index);
}

void Checker::fail(std::string_view argument, std::string_view expected, std::string_view got,
                   ErrorCode code) const {
  throw Error(code, concat(operation_, ": expected ", argument, " to ", expected, ", got ", got));
}

void Checker::tensor(std::string_view name, const TensorView& view, Elements elements,
                     std::initializer_list<Axis> axes) const {
  const DType dtype = view.dtype();
  const bool is_integer = dtype == DType::kInt32 || dtype == DType::kInt64;
  const bool is_float =
      dtype == DType::kFloat32 || dtype == DType::kFloat16 || dtype == DType::kBFloat16;
  const bool wants_integer = elements == Elements::kInteger;
  if (!(wants_integer ? is_integer : is_float)) {
    fail(name, wants_integer ? "be int32 or int64" : "be float32, float16 or bfloat16",
         to_string(dtype), ErrorCode::kWrongType);
  }
  shaped(name, view, axes);
}

void Checker::tensor(std::string_view name, const TensorView& view, DType dtype,
                     std::initializer_list<Axis> axes) const {
  if (view.dtype() != dtype) {
    fail(name, concat("be ", to_string(dtype)), to_string(view.dtype()), ErrorCode::kWrongType);
  }
  shaped(name, view, axes);
}

void Checker::shaped(std::string_view name, const TensorView& view,
                     std::initializer_list<Axis> axes) const {
  placed(name, view);
  if (!has_shape(view, axes)) {
    const auto axis_text = [&](int index) {
      const Axis& axis = axes.begin()[index];
      if (axis.size < 0) return std::string(axis.name);
      return axis.name.empty() ? concat(axis.size) : concat(axis.name, "=", axis.size);
    };
    fail(name, "have shape " + list_text(static_cast<int>(axes.size()), axis_text),
         shape_text(view));
  }
}

void Checker::placed(std::string_view name, const TensorView& view) const {
  if (view.device() != device_) {
    fail(name, concat("be on ", to_string(device_), " like ", leader_), to_string(view.device()));
  }
  if (view.numel() > 0 &&
      (view.data() == nullptr || !is_aligned(view.data(), size_of(view.dtype())))) {
    fail(name, concat("point to memory aligned to ", size_of(view.dtype()), " bytes"),
         concat("address ", view.data()));
  }
}

void Checker::contiguous(std::string_view name, const TensorView& view) const {
  if (!view.is_contiguous()) fail(name, "be contiguous", strides_text(view));
}

void Checker::contiguous_or_transposed(std::string_view name, const TensorView& view) const {
  if (!view.is_contiguous() && !view.transposed(1, 2).is_contiguous()) {
    fail(name, "be contiguous, or the transpose of that", strides_text(view));
  }
}

void Checker::contiguous_rows(std::string_view name, const TensorView& view) const {
  if (view.numel() == 0) return;
  if ((view.size(1) > 1 && view.stride(1) != 1) ||
      (view.size(0) > 1 && view.stride(0) < view.size(1))) {
    fail(name, "have contiguous rows that do not overlap", strides_text(view));
  }
}

void Checker::range(std::string_view name, std::int64_t value, std::int64_t low,
                    std::int64_t high) const {
  if (value < low || value > high) {
    fail(name, concat("be from ", low, " to ", high), concat(value));
  }
}

void Checker::finite(std::string_view name, float value) const {
  if (!std::isfinite(value)) fail(name, "be finite", concat(value));
}

void Checker::workspace(Workspace workspace, std::size_t needed) const {
  const std::size_t bytes = workspace.data == nullptr ? 0 : workspace.bytes;
  if (bytes < needed) fail("workspace", concat("have at least ", needed, " bytes"), concat(bytes));
}

void Checker::apart(Workspace workspace, std::string_view name, const TensorView& view) const {
  if (overlaps(workspace, view)) {
    fail("workspace", "be memory of its own", concat("memory that overlaps ", name));
  }
}

void Checker::distinct(std::string_view name, const TensorView& output, std::string_view input_name,
                       const TensorView& input) const {
  const auto bytes = static_cast<std::size_t>(output.numel() * size_of(output.dtype()));
  if (bytes > 0 && overlaps({.data = output.data(), .bytes = bytes}, input)) {
    fail(name, "be memory of its own", concat("memory that overlaps ", input_name));
  }
}

const Backend& Checker::backend() const {
  try {
    return backend_for(device_);
  } catch (const Error& error) {
    throw Error(error.code(), concat(operation_, ": ", leader_, " is on ", to_string(device_),
                                     ", but ", error.what()));
  }
}

void check_activation(const Checker& check, const Activation& activation) {
  check.range("activation.kind", static_cast<int>(activation.kind), 0,
              static_cast<int>(ActivationKind::kSiluClamp));
  check.finite("activation.alpha", activation.alpha);
  check.finite("activation.up_offset", activation.up_offset);
  if (std::isnan(activation.limit) || activation.limit <= 0) {
    check.fail("activation.limit", "be positive", concat(activation.limit));
  }
  if (activation.alpha != 1 && activation.kind != ActivationKind::kSilu) {
    check.fail("activation.alpha", "be 1 for any kind but silu", concat(activation.alpha));
  }
  if (!activation.gated && activation.interleaved) {
    check.fail("activation.interleaved", "be false without a gate", "true");
  }
  if (!activation.gated && activation.up_offset != 0) {
    check.fail("activation.up_offset", "be 0 without a gate", concat(activation.up_offset));
  }
  if (!std::isfinite(activation.gate_cap) || activation.gate_cap <= 0) {
    check.fail("activation.gate_cap", "be positive and finite", concat(activation.gate_cap));
  }
  if (std::isnan(activation.up_cap) || activation.up_cap <= 0) {
    check.fail("activation.up_cap", "be positive", concat(activation.up_cap));
  }
  const bool situ = activation.kind == ActivationKind::kSitu;
  if (!situ && activation.gate_cap != 1) {
    check.fail("activation.gate_cap", "be 1 for any kind but situ", concat(activation.gate_cap));
  }
  if (!(situ && activation.gated) && std::isfinite(activation.up_cap)) {
    check.fail("activation.up_cap", "be left out for any kind but a gated situ",
               concat(activation.up_cap));
  }
}

}  // namespace evenmoe::detail
