#pragma once

#include <cstdint>

#include "core/portability.hpp"

namespace evenmoe::detail {

template <class T>
EVENMOE_HOST_DEVICE constexpr T ceil_div(T value, T divisor) {
  return (value + divisor - 1) / divisor;
}

template <class T>
EVENMOE_HOST_DEVICE constexpr T round_up(T value, T multiple) {
  return ceil_div(value, multiple) * multiple;
}

EVENMOE_HOST_DEVICE bool is_aligned(const void* pointer, std::uintptr_t bytes) {
  return reinterpret_cast<std::uintptr_t>(pointer) % bytes == 0;
}

}  // namespace evenmoe::detail
