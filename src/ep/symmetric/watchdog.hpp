// The host's side of a rank's barriers. On a GPU the caller's thread may be anywhere while one
// waits, so a thread of its own looks for the barriers that have stalled, and tells them when to
// give up.
#pragma once

#include <cstdint>
#include <memory>

#include "comm/bootstrap/status_board.hpp"
#include "ep/barrier.hpp"

namespace evenmoe::detail {

class Watchdog {
 public:
  /// The signals must outlast it.
  Watchdog(const Peers& peers, std::shared_ptr<WaitSite> site, double timeout);
  Watchdog(const Watchdog&) = delete;
  Watchdog& operator=(const Watchdog&) = delete;
  /// Waits for no thread, so a forked process may drop it too.
  ~Watchdog();

  /// Throws if a barrier has lost a peer, or DroppedCall if one has dropped a call of this epoch.
  void check(std::uint32_t epoch) const;

 private:
  struct Shared;

  std::shared_ptr<Shared> shared_;
  int rank_;
  double timeout_;
};

}  // namespace evenmoe::detail
