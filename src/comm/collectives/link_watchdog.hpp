// Keeps the deadlines of a link on a GPU, for which the host may never come to wait. Its thread
// aborts the link if the device has come to a batch and not passed it, for too long or while a peer
// is known to be lost.
#pragma once

#include <condition_variable>
#include <cstdint>
#include <deque>
#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include "comm/bootstrap/deadline.hpp"
#include "comm/bootstrap/status_board.hpp"
#include "comm/collectives/progress_engine.hpp"

namespace evenmoe::detail {

/// Outlives its engine for as long as queued work may wait for a peer.
struct LinkWatchdog {
  struct Queued {
    std::uint64_t number = 0;
    EventQuery started;
    EventQuery ended;
    std::vector<int> peers;
    /// A link on a GPU does not say whom it waits for, and a peer that has done its part may have
    /// left. But hardly one that is alone, or that both sends and receives.
    std::vector<int> needed;
    bool large = false;
    std::optional<Deadline> deadline;
    Deadline next_check;
  };

  /// Until the link is aborted, or it is closed and has nothing queued.
  void run();
  /// Under the mutex.
  void forget_ended();

  std::shared_ptr<comm::Link> link;
  std::shared_ptr<std::byte> barrier_tokens;
  AbortFlag abort_flag;
  double timeout = 0;

  std::mutex mutex;
  std::condition_variable changed;
  std::deque<Queued> queued;
  std::shared_ptr<ReplayProgress> replays;  ///< Once a graph holds messages.
  Queued captured;                          ///< The latest batch in one, which stands for all.
  std::optional<Error> lost;
  bool aborted = false;
  bool closed = false;

 private:
  void notice_replay();
  void inspect(Queued& oldest);

  std::optional<Stall> stall_;  ///< Of the oldest.
  int diagnoses_ = 0;
};

}  // namespace evenmoe::detail
