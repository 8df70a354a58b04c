#pragma once

#include <algorithm>
#include <chrono>

namespace evenmoe::detail {

using Deadline = std::chrono::steady_clock::time_point;

inline Deadline deadline_after(double seconds) {
  constexpr double kYear = 365.0 * 24 * 3600;  // Keeps the clock's nanoseconds from overflowing.
  const std::chrono::duration<double> wait(seconds > 0 ? std::min(seconds, kYear) : 0.0);
  return Deadline::clock::now() + std::chrono::duration_cast<Deadline::duration>(wait);
}

}  // namespace evenmoe::detail
