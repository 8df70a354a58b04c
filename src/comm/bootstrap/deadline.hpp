#pragma once

#include <algorithm>
#include <chrono>
#include <cmath>
#include <thread>

#include "comm/bootstrap/status_board.hpp"
#include "core/message.hpp"
#include "evenmoe/error.hpp"
#include "evenmoe/team.hpp"

namespace evenmoe::detail {

using Deadline = std::chrono::steady_clock::time_point;

inline bool is_duration(double seconds) { return std::isfinite(seconds) && seconds > 0; }

/// Its error does not name the operation.
inline void check_timeout(double seconds) {
  if (is_duration(seconds)) return;
  throw Error(ErrorCode::kInvalidArgument,
              concat("expected timeout to be positive and finite, got ", seconds));
}

/// Even a rank with a bad time-out joins the all-gather, to tell its peers.
inline double timeout_or_default(double seconds) {
  return is_duration(seconds) ? seconds : comm::kDefaultTimeout;
}

inline Deadline deadline_after(double seconds) {
  constexpr double kYear = 365.0 * 24 * 3600;  // Keeps the clock's nanoseconds from overflowing.
  const std::chrono::duration<double> wait(seconds > 0 ? std::min(seconds, kYear) : 0.0);
  return Deadline::clock::now() + std::chrono::duration_cast<Deadline::duration>(wait);
}

/// When a wait should next look up from its sleep.
inline Deadline next_check(Deadline deadline) {
  return std::min(deadline, Deadline::clock::now() + kStallInterval);
}

/// Asks `done` until it agrees, and says whether it did in time. A long wait sleeps.
template <class Done>
bool poll_until(Deadline deadline, Done done) {
  constexpr std::chrono::milliseconds kEager(2);
  constexpr std::chrono::microseconds kPause(50);
  const Deadline start = Deadline::clock::now();
  while (!done()) {
    const Deadline now = Deadline::clock::now();
    if (now >= deadline) return false;
    if (now - start < kEager) {
      std::this_thread::yield();
    } else {
      std::this_thread::sleep_for(kPause);
    }
  }
  return true;
}

}  // namespace evenmoe::detail
