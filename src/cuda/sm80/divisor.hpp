// Division by a multiplication, with a factor that the host works out.
#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>

#include "core/portability.hpp"

namespace evenmoe::detail::sm80 {

/// Of values from 0. A -1, which is a slot without a row, stays -1.
class Divisor {
 public:
  /// 0 counts as 1.
  explicit Divisor(int by) {
    const auto divisor = static_cast<std::uint32_t>(std::max(by, 1));
    shift_ = 31 + static_cast<int>(std::bit_width(divisor - 1));
    // Too large by less than the divisor, which is too little to matter below 2^31.
    multiplier_ =
        static_cast<std::uint32_t>(((std::uint64_t{1} << shift_) + divisor - 1) / divisor);
  }

  [[nodiscard]] EVENMOE_HOST_DEVICE int quotient(int value) const {
    const std::uint64_t product = std::uint64_t{multiplier_} * static_cast<std::uint32_t>(value);
    return static_cast<int>(product >> shift_) | (value >> 31);
  }

 private:
  std::uint32_t multiplier_;
  int shift_;
};

}  // namespace evenmoe::detail::sm80
