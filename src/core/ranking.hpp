// The order in which routers rank scores, shared so that every backend picks alike.
#pragma once

#include <cstdint>
#include <cstring>

#include "core/portability.hpp"

namespace evenmoe::detail {

/// Orders like the score, with +0 above -0 and every NaN on top. Never 0, which means "out".
EVENMOE_HOST_DEVICE std::uint32_t rank_key(float score) {
  constexpr std::uint32_t kSign = 0x80000000U;
  constexpr std::uint32_t kInfinity = 0x7F800000U;
  std::uint32_t bits = 0;
  std::memcpy(&bits, &score, sizeof bits);
  if ((bits & ~kSign) > kInfinity) return ~0U;
  return (bits & kSign) != 0 ? ~bits : bits | kSign;
}

/// The inverse of rank_key.
EVENMOE_HOST_DEVICE float ranked_score(std::uint32_t key) {
  constexpr std::uint32_t kSign = 0x80000000U;
  const std::uint32_t bits = (key & kSign) != 0 ? key & ~kSign : ~key;
  float score = 0;
  std::memcpy(&score, &bits, sizeof score);
  return score;
}

/// Keeps an all-zero pick from dividing by zero, as DeepSeek's router does.
inline constexpr float kRenormalizeEpsilon = 1e-20F;

}  // namespace evenmoe::detail
