#pragma once

#include <cstdint>
#include <limits>

namespace evenmoe {

enum class ActivationKind : std::uint8_t {
  kSilu,       ///< g * sigmoid(alpha * g)
  kGelu,       ///< g * Phi(g)
  kGeluTanh,   ///< GELU's tanh approximation
  kRelu2,      ///< max(g, 0) squared
  kIdentity,   ///< g
  kSitu,       ///< gate_cap * tanh(g / gate_cap) * sigmoid(g)
  kSiluClamp,  ///< min(g * sigmoid(g), limit), and g itself is not limited
};

/// What stands between an expert's two projections, computed in fp32. With f the kind:
///   gated:     f(min(gate, limit)) * (clamp(up, -limit, limit) + up_offset)
///   not gated: f(min(up, limit))
struct Activation {
  ActivationKind kind = ActivationKind::kSilu;
  bool gated = true;
  bool interleaved = false;  ///< Gate and up channels alternate; otherwise all gates come first.
  float alpha = 1.0F;        ///< For kSilu only.
  float limit = std::numeric_limits<float>::infinity();
  float up_offset = 0.0F;
  float gate_cap = 1.0F;  ///< For kSitu only.
  /// For kSitu only. If finite, up is first replaced by up_cap * tanh(up / up_cap).
  float up_cap = std::numeric_limits<float>::infinity();
};

}  // namespace evenmoe
