// The arithmetic of the layer in plain double precision.
#pragma once

#include <algorithm>
#include <cmath>
#include <numbers>
#include <optional>
#include <span>
#include <vector>

#include "evenmoe/activation.hpp"
#include "support.hpp"

namespace evenmoe::testing {

/// The largest relative error of one rounding.
constexpr double unit_roundoff(DType dtype) {
  if (dtype == DType::kFloat32) return 0x1p-24;
  return dtype == DType::kFloat16 ? 0x1p-11 : 0x1p-8;
}

inline double capped(double value, double cap) {
  return std::isinf(cap) ? value : cap * std::tanh(value / cap);
}

inline double unary(const Activation& activation, double g) {
  using std::numbers::sqrt2;
  switch (activation.kind) {
    case ActivationKind::kSilu: return g / (1 + std::exp(-activation.alpha * g));
    case ActivationKind::kGelu: return g * std::erfc(-g / sqrt2) / 2;
    case ActivationKind::kGeluTanh:
      return g * (1 + std::tanh(sqrt2 * std::numbers::inv_sqrtpi * (g + (0.044715 * g * g * g)))) /
             2;
    case ActivationKind::kRelu2: return g < 0 ? 0 : g * g;
    case ActivationKind::kSitu: return capped(g, activation.gate_cap) / (1 + std::exp(-g));
    case ActivationKind::kSiluClamp:
      return std::min<double>(g / (1 + std::exp(-g)), activation.limit);
    case ActivationKind::kIdentity: break;
  }
  return g;
}

inline std::vector<double> activate(const Activation& activation,
                                    std::span<const double> channels) {
  const double limit = activation.limit;
  std::vector<double> result(channels.size() / (activation.gated ? 2 : 1));
  for (std::size_t n = 0; n < result.size(); ++n) {
    const double gate = channels[activation.interleaved ? 2 * n : n];
    result[n] = unary(activation,
                      activation.kind == ActivationKind::kSiluClamp ? gate : std::min(gate, limit));
    if (!activation.gated) continue;
    const double up = channels[activation.interleaved ? (2 * n) + 1 : result.size() + n];
    result[n] *= std::clamp(capped(up, activation.up_cap), -limit, limit) + activation.up_offset;
  }
  return result;
}

inline std::vector<double> project(std::span<const double> input, const TensorView& weights,
                                   const std::optional<TensorView>& bias, int expert) {
  std::vector<double> sums(weights.size(1));
  for (int n = 0; n < weights.size(1); ++n) {
    for (int k = 0; k < weights.size(2); ++k) sums[n] += input[k] * element(weights, expert, n, k);
    if (bias) sums[n] += element(*bias, expert, n);
  }
  return sums;
}

inline std::vector<double> row_of(const TensorView& matrix, std::int64_t row) {
  std::vector<double> values(matrix.size(1));
  for (int column = 0; column < matrix.size(1); ++column) {
    values[column] = element(matrix, row, column);
  }
  return values;
}

/// The largest difference over the largest expected magnitude; infinite if anything is NaN.
inline double relative_error(std::span<const double> got, std::span<const double> expected) {
  double difference = 0;
  double magnitude = 1e-300;
  for (std::size_t index = 0; index < expected.size(); ++index) {
    if (std::isnan(got[index] - expected[index])) return HUGE_VAL;
    difference = std::max(difference, std::abs(got[index] - expected[index]));
    magnitude = std::max(magnitude, std::abs(expected[index]));
  }
  return difference / magnitude;
}

}  // namespace evenmoe::testing
