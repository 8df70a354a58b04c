// Checks of the arguments that are one number on the device, in a tensor of any rank.
#pragma once

#include <optional>
#include <string_view>

#include "core/message.hpp"
#include "core/strided.hpp"
#include "ops/check.hpp"

namespace evenmoe::detail {

/// The element, of one type or the other; or an absent Matrix.
inline Matrix checked_scalar(const Checker& check, std::string_view name,
                             const std::optional<TensorView>& view, DType dtype, DType other) {
  if (!view) return {};
  if (view->dtype() != dtype && view->dtype() != other) {
    check.fail(
        name,
        concat("be ", to_string(dtype), dtype == other ? "" : concat(" or ", to_string(other))),
        to_string(view->dtype()), ErrorCode::kWrongType);
  }
  check.placed(name, *view);
  if (view->numel() != 1) check.fail(name, "have one element", "shape " + shape_text(*view));
  return {.data = view->data(), .dtype = view->dtype()};
}

inline Matrix checked_count(const Checker& check, std::string_view name,
                            const std::optional<TensorView>& view) {
  return checked_scalar(check, name, view, DType::kInt32, DType::kInt64);
}

inline float* checked_scale(const Checker& check, std::string_view name,
                            const std::optional<TensorView>& view) {
  return static_cast<float*>(
      checked_scalar(check, name, view, DType::kFloat32, DType::kFloat32).data);
}

}  // namespace evenmoe::detail
