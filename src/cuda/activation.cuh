// The activations of evenmoe/activation.hpp. NaN passes through all of them, limits included.
#pragma once

#include <numbers>

#include "evenmoe/activation.hpp"

namespace evenmoe::detail::gpu {

__device__ __forceinline__ float min_or_nan(float a, float b) {
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

__device__ __forceinline__ float max_or_nan(float a, float b) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

/// sigmoid(slope * value). Each of the two instructions is good to 2 ulp; tanh.approx would save
/// one, but loses the negative tail.
__device__ __forceinline__ float sigmoid(float slope, float value) {
  float result = -std::numbers::log2e_v<float> * slope * value;
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(result));
  result += 1.0F;
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(result));
  return result;
}

/// values = f(min(values, limit)), with one branch for all.
template <int kCount>
__device__ __forceinline__ void activate(const Activation& activation, float (&values)[kCount]) {
  const auto apply = [&](auto function) {
#pragma unroll
    for (float& value : values) value = function(min_or_nan(value, activation.limit));
  };
  switch (activation.kind) {
    case ActivationKind::kSilu:
      apply([&](float g) { return g * sigmoid(activation.alpha, g); });
      break;
    case ActivationKind::kGelu:
      apply(
          [](float g) { return 0.5F * g * (1.0F + erff(g * (std::numbers::sqrt2_v<float> / 2))); });
      break;
    case ActivationKind::kGeluTanh: {
      // (1 + tanh z) / 2 is sigmoid(2z).
      constexpr float kSlope = 2 * std::numbers::sqrt2_v<float> * std::numbers::inv_sqrtpi_v<float>;
      apply([](float g) { return g * sigmoid(kSlope, g + (0.044715F * g * g * g)); });
      break;
    }
    case ActivationKind::kRelu2:
      apply([](float g) { return max_or_nan(g, 0.0F) * max_or_nan(g, 0.0F); });
      break;
    case ActivationKind::kIdentity: apply([](float g) { return g; }); break;
  }
}

/// What an activated gate is multiplied by.
__device__ __forceinline__ float up_factor(const Activation& activation, float up) {
  return max_or_nan(min_or_nan(up, activation.limit), -activation.limit) + activation.up_offset;
}

}  // namespace evenmoe::detail::gpu
