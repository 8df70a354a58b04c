// The activations, on vectors, to a few units in the last place of fp32. NaN always propagates.
#pragma once

#include <array>
#include <bit>
#include <limits>
#include <numbers>

#include "cpu/simd/vector.hpp"
#include "evenmoe/activation.hpp"

namespace evenmoe::detail::cpu::simd {

template <class Isa>
class Activations {
  using Floats = typename Isa::Floats;
  using Words = typename Isa::Words;
  using V = Vector<Isa>;

 public:
  /// Without a gate, the one operand is `gate`.
  static Floats apply(const Activation& activation, Floats gate, Floats up) {
    const Floats value = unary(activation, V::at_most(gate, gate_limit(activation)));
    if (!activation.gated) return value;
    if (caps_up(activation)) up = activation.up_cap * tanh(up / activation.up_cap);
    return value * multiplier(activation, up);
  }

  struct Gradients {
    Floats gate;
    Floats up;
  };

  /// Given the gradient of apply(). A clamp passes it at the limit, and none beyond.
  static Gradients backward(const Activation& activation, Floats gate, Floats up, Floats gradient) {
    const float limit = activation.limit;
    const Floats g = V::at_most(gate, gate_limit(activation));
    Floats to_gate = gradient * slope(activation, g);
    Floats to_up{};
    if (caps_up(activation)) {
      const Floats share = tanh(up / activation.up_cap);
      up = activation.up_cap * share;
      gradient *= 1.0F - (share * share);
    }
    if (activation.gated) {
      to_gate *= multiplier(activation, up);
      to_up = (up < 0.0F ? -up : up) > limit ? Floats{} : gradient * unary(activation, g);
    }
    return {.gate = gate > gate_limit(activation) ? Floats{} : to_gate, .up = to_up};
  }

 private:
  // (1 + tanh z) / 2 is sigmoid(2z), which does not cancel for negative z. These make up 2z.
  static constexpr float kLinear = 2 * std::numbers::sqrt2 * std::numbers::inv_sqrtpi;
  static constexpr float kCubic = 0.044715F * kLinear;

  static constexpr float kInfinity = std::numeric_limits<float>::infinity();

  static float gate_limit(const Activation& activation) {
    if (activation.kind == ActivationKind::kSiluClamp) return kInfinity;
    return activation.limit;
  }

  static bool caps_up(const Activation& activation) { return activation.up_cap < kInfinity; }

  static Floats tanh_argument(Floats g) {
    return g * Isa::fma(g * g, V::splat(kCubic), V::splat(kLinear));
  }

  static Floats multiplier(const Activation& activation, Floats up) {
    return V::at_least(V::at_most(up, activation.limit), -activation.limit) + activation.up_offset;
  }

  static Floats unary(const Activation& activation, Floats g) {
    switch (activation.kind) {
      case ActivationKind::kSilu: return times_sigmoid(g, activation.alpha * g);
      case ActivationKind::kGelu: return g * normal_cdf(g);
      case ActivationKind::kGeluTanh: return times_sigmoid(g, tanh_argument(g));
      case ActivationKind::kRelu2: return V::at_least(g, 0) * V::at_least(g, 0);
      case ActivationKind::kSitu:
        return times_sigmoid(activation.gate_cap * tanh(g / activation.gate_cap), g);
      case ActivationKind::kSiluClamp: return V::at_most(times_sigmoid(g, g), activation.limit);
      case ActivationKind::kIdentity: break;
    }
    return g;
  }

  static Floats times_sigmoid(Floats factor, Floats x) { return factor / (1.0F + exp(-x)); }

  /// The derivative of unary().
  static Floats slope(const Activation& activation, Floats g) {
    switch (activation.kind) {
      case ActivationKind::kSilu:
        return times_sigmoid_slope(g, activation.alpha * g, V::splat(activation.alpha));
      case ActivationKind::kGelu: {
        constexpr float kPeak = std::numbers::inv_sqrtpi / std::numbers::sqrt2;
        return Isa::fma(kPeak * g, exp(-0.5F * g * g), normal_cdf(g));
      }
      case ActivationKind::kGeluTanh:
        return times_sigmoid_slope(g, tanh_argument(g),
                                   Isa::fma(g * g, V::splat(3 * kCubic), V::splat(kLinear)));
      case ActivationKind::kRelu2: return 2.0F * V::at_least(g, 0);
      case ActivationKind::kSitu: {
        const Floats share = tanh(g / activation.gate_cap);
        const Floats complement = times_sigmoid(V::splat(1), -g);
        return times_sigmoid(1.0F - (share * share) + (activation.gate_cap * share * complement),
                             g);
      }
      case ActivationKind::kSiluClamp:
        return times_sigmoid(g, g) > activation.limit ? Floats{}
                                                      : times_sigmoid_slope(g, g, V::splat(1));
      case ActivationKind::kIdentity: break;
    }
    return V::splat(1);
  }

  /// The derivative of g sigmoid(x), given that of x.
  static Floats times_sigmoid_slope(Floats g, Floats x, Floats x_slope) {
    const Floats odds = exp(-x);
    const Floats sigmoid = 1.0F / (1.0F + odds);
    // One form would cancel on one side, and the other overflow on the other.
    const Floats spread = sigmoid * (x < 0.0F ? 1.0F - sigmoid : odds * sigmoid);
    return spread == 0.0F ? sigmoid : Isa::fma(g * spread, x_slope, sigmoid);
  }

  /// The highest power's coefficient comes first.
  template <std::size_t kTerms>
  static Floats polynomial(Floats x, const std::array<float, kTerms>& coefficients) {
    Floats value = V::splat(coefficients[0]);
#pragma GCC unroll 16
    for (std::size_t term = 1; term < kTerms; ++term) {
      value = Isa::fma(value, x, V::splat(coefficients[term]));
    }
    return value;
  }

  /// e^x = 2^n e^r with |r| <= ln(2) / 2. Results near the subnormals come out as zero.
  static Floats exp(Floats x) {
    constexpr float kLowest = -86;
    constexpr float kOverflow = 89;
    // Adding this rounds to an integer, and leaves n + 126 in the lowest bits.
    constexpr float kRounder = 0x1.8p23F + 126;
    // With only 16 bits in the first part, n times it is exact.
    constexpr float kLn2High = static_cast<int>(std::numbers::ln2 * 0x1p16) * 0x1p-16F;
    constexpr auto kLn2Low = static_cast<float>(std::numbers::ln2 - kLn2High);
    // Twice the Taylor series, to go with 2^(n - 1), which stays finite where 2^n does not.
    constexpr std::array kSeries{2.0F / 5040, 2.0F / 720, 2.0F / 120, 2.0F / 24,
                                 2.0F / 6,    1.0F,       2.0F,       2.0F};

    const Floats bounded = V::at_least(V::at_most(x, kOverflow), kLowest);
    const Floats shifted =
        Isa::fma(bounded, V::splat(std::numbers::log2e_v<float>), V::splat(kRounder));
    const Floats n = shifted - kRounder;
    const Floats r = Isa::fma(n, V::splat(-kLn2Low), Isa::fma(n, V::splat(-kLn2High), bounded));
    const auto half_power = std::bit_cast<Floats>(std::bit_cast<Words>(shifted) << 23);
    return x < kLowest ? Floats{} : polynomial(r, kSeries) * half_power;
  }

  /// Near zero, where the exponentials would cancel, it is five terms of the continued fraction.
  static Floats tanh(Floats x) {
    const Floats size = x < 0.0F ? -x : x;
    const Floats decay = exp(-2.0F * size);
    const auto small = size < 0.75F;
    const Floats above =
        small ? size * polynomial(x * x, std::array{1.0F, 105.0F, 945.0F}) : 1.0F - decay;
    const Floats below =
        small ? polynomial(x * x, std::array{15.0F, 420.0F, 945.0F}) : 1.0F + decay;
    return (x < 0.0F ? -above : above) / below;
  }

  /// The tail beyond |x| is e^(-x^2 / 2) t P(t) with t = 1 / (1 + 0.3 |x|). P is a least-squares
  /// fit at Chebyshev nodes for |x| up to 13.2, where the tail underflows; its relative error is
  /// below 1e-7.
  static Floats normal_cdf(Floats x) {
    constexpr std::array kFit{0.00345471408F, 0.0203772206F,  -0.12872164F,
                              0.177351519F,   -0.0360951982F, 0.122086011F,
                              0.101320572F,   0.120589688F,   0.119637154F};
    const Floats t = 1.0F / Isa::fma(x < 0.0F ? -x : x, V::splat(0.3F), V::splat(1));
    const Floats tail = exp(-0.5F * x * x) * t * polynomial(t, kFit);
    return x < 0.0F ? tail : 1.0F - tail;
  }
};

}  // namespace evenmoe::detail::cpu::simd
