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

__device__ __forceinline__ float normal_distribution(float value) {
  return 0.5F * (1.0F + erff(value * (std::numbers::sqrt2_v<float> / 2)));
}

/// tanh(value / cap). An exact division would bring a subroutine into the matmuls' epilogues.
__device__ __forceinline__ float share_of_cap(float cap, float value) {
  return tanhf(__fdividef(value, cap));
}

/// The kind comes first, so that code compiled for another kind has no such branch.
__device__ __forceinline__ bool caps_up(const Activation& activation) {
  return activation.kind == ActivationKind::kSitu && !isinf(activation.up_cap);
}

// (1 + tanh z) / 2 is sigmoid(2z). The slope is also four times the normal density at 0.
inline constexpr float kGeluTanhSlope =
    2 * std::numbers::sqrt2_v<float> * std::numbers::inv_sqrtpi_v<float>;
inline constexpr float kGeluTanhCubic = 0.044715F;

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
    case ActivationKind::kGelu: apply([](float g) { return g * normal_distribution(g); }); break;
    case ActivationKind::kGeluTanh:
      apply([](float g) { return g * sigmoid(kGeluTanhSlope, g + (kGeluTanhCubic * g * g * g)); });
      break;
    case ActivationKind::kRelu2:
      apply([](float g) { return max_or_nan(g, 0.0F) * max_or_nan(g, 0.0F); });
      break;
    case ActivationKind::kIdentity: apply([](float g) { return g; }); break;
    case ActivationKind::kSitu:
      apply([&](float g) {
        return activation.gate_cap * share_of_cap(activation.gate_cap, g) * sigmoid(1.0F, g);
      });
      break;
    case ActivationKind::kSiluClamp:
#pragma unroll
      for (float& g : values) g = min_or_nan(g * sigmoid(1.0F, g), activation.limit);
      break;
  }
}

/// values = f(min(values, limit)) as in activate(), and slopes = their derivatives.
template <int kCount>
__device__ __forceinline__ void differentiate(const Activation& activation, float (&values)[kCount],
                                              float (&slopes)[kCount]) {
  const auto apply = [&](auto function) {
#pragma unroll
    for (int index = 0; index < kCount; ++index) {
      const float2 both = function(min_or_nan(values[index], activation.limit));
      slopes[index] = values[index] > activation.limit ? 0.0F : both.y;
      values[index] = both.x;
    }
  };
  // For g * s, where s is the sigmoid of something whose slope is `inner`.
  const auto swish = [](float g, float s, float inner) {
    return float2{g * s, s + (g * s * (1.0F - s) * inner)};
  };
  switch (activation.kind) {
    case ActivationKind::kSilu:
      apply([&](float g) { return swish(g, sigmoid(activation.alpha, g), activation.alpha); });
      break;
    case ActivationKind::kGelu:
      apply([](float g) {
        const float below = normal_distribution(g);
        return float2{g * below, below + (g * (kGeluTanhSlope / 4) * __expf(-0.5F * g * g))};
      });
      break;
    case ActivationKind::kGeluTanh:
      apply([&](float g) {
        return swish(g, sigmoid(kGeluTanhSlope, g + (kGeluTanhCubic * g * g * g)),
                     kGeluTanhSlope * (1.0F + (3 * kGeluTanhCubic * g * g)));
      });
      break;
    case ActivationKind::kRelu2:
      apply([](float g) {
        const float positive = max_or_nan(g, 0.0F);
        return float2{positive * positive, 2 * positive};
      });
      break;
    case ActivationKind::kIdentity: apply([](float g) { return float2{g, 1.0F}; }); break;
    case ActivationKind::kSitu:
      apply([&](float g) {
        const float share = share_of_cap(activation.gate_cap, g);
        const float s = sigmoid(1.0F, g);
        const float value = activation.gate_cap * share * s;
        return float2{value, ((1.0F - (share * share)) * s) + (value * (1.0F - s))};
      });
      break;
    case ActivationKind::kSiluClamp:
#pragma unroll
      for (int index = 0; index < kCount; ++index) {
        const float2 both = swish(values[index], sigmoid(1.0F, values[index]), 1.0F);
        slopes[index] = both.x > activation.limit ? 0.0F : both.y;
        values[index] = min_or_nan(both.x, activation.limit);
      }
      break;
  }
}

/// What an activated gate is multiplied by. If caps_up(), `up` must be capped already.
__device__ __forceinline__ float up_factor(const Activation& activation, float up) {
  return max_or_nan(min_or_nan(up, activation.limit), -activation.limit) + activation.up_offset;
}

/// For gates that are activated, with one branch for all.
template <int kCount>
__device__ __forceinline__ void multiply_by_ups(const Activation& activation,
                                                float (&gates)[kCount],
                                                const float (&ups)[kCount]) {
  if (caps_up(activation)) {
    const float cap = activation.up_cap;
#pragma unroll
    for (int index = 0; index < kCount; ++index)
      gates[index] *= up_factor(activation, cap * share_of_cap(cap, ups[index]));
    return;
  }
#pragma unroll
  for (int index = 0; index < kCount; ++index) gates[index] *= up_factor(activation, ups[index]);
}

/// Whether it is the default one, SwiGLU.
__host__ __device__ inline bool is_swiglu(const Activation& activation) {
  return activation.kind == ActivationKind::kSilu && activation.gated && !activation.interleaved &&
         activation.alpha == 1 && std::isinf(activation.limit) && activation.up_offset == 0;
}

/// The result replaces the gates.
template <int kCount>
__device__ __forceinline__ void activate_gated(const Activation& activation, float (&gates)[kCount],
                                               const float (&ups)[kCount]) {
  activate(activation, gates);
  multiply_by_ups(activation, gates, ups);
}

}  // namespace evenmoe::detail::gpu
