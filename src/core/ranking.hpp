// Routers' scores and their order, shared so that every backend picks alike.
#pragma once

#include <cmath>
#include <cstdint>

#include "core/formats/numbers.hpp"

namespace evenmoe::detail {

/// Orders like the score, with +0 above -0 and every NaN on top. Never 0, which means "out".
EVENMOE_HOST_DEVICE std::uint32_t rank_key(float score) {
  const std::uint32_t bits = bits_of(score);
  if ((bits & ~kSignBit) > kInfinityBits) return ~0U;
  return (bits & kSignBit) != 0 ? ~bits : bits | kSignBit;
}

/// The inverse of rank_key.
EVENMOE_HOST_DEVICE float ranked_score(std::uint32_t key) {
  return from_bits((key & kSignBit) != 0 ? key & ~kSignBit : ~key);
}

/// A score that is NaN weighs nothing, so a row of padding gets zeros.
EVENMOE_HOST_DEVICE float weight_for(float score) { return score > 0 ? score : 0; }

/// NaN for +infinity, which no renormalised weight could stand for.
EVENMOE_HOST_DEVICE float sqrt_softplus(float logit) {
  constexpr float kTail = 20;  // Beyond it, fp32 cannot tell softplus from its asymptotes.
  if (logit < -kTail) return expf(0.5F * logit);
  if (bits_of(logit) == kInfinityBits) return from_bits(~kSignBit);
  return sqrtf(logit > kTail ? logit : log1pf(expf(logit)));
}

/// The derivative of the logarithm of sqrt_softplus(), given its value.
EVENMOE_HOST_DEVICE float sqrt_softplus_growth(float score) {
  const float softplus = score * score;
  return softplus > 1e-10F ? -0.5F * expm1f(-softplus) / softplus : 0.5F;
}

/// Keeps an all-zero pick from dividing by zero, as DeepSeek's router does.
inline constexpr float kRenormalizeEpsilon = 1e-20F;

}  // namespace evenmoe::detail
