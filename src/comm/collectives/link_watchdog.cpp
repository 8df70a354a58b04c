#include "comm/collectives/link_watchdog.hpp"

#include <atomic>
#include <exception>

#include "comm/bootstrap/bootstrap.hpp"

namespace evenmoe::detail {

void LinkWatchdog::forget_ended() {
  while (!lost && !queued.empty() && queued.front().ended()) {
    queued.pop_front();
    stall_.reset();
    diagnoses_ = 0;
  }
}

void LinkWatchdog::run() {
  constexpr std::chrono::milliseconds kInterval(10);
  std::unique_lock lock(mutex);
  while (!lost) {
    changed.wait(lock, [&] { return closed || replays || !queued.empty(); });
    forget_ended();
    if (queued.empty() && closed) return;
    notice_replay();
    if (!queued.empty()) inspect(queued.front());
    changed.wait_for(lock, kInterval, [&] { return lost || (closed && queued.empty()); });
  }
  stall_.reset();
  if (link->site) link->site->give_up(lost->what());
  lock.unlock();
  if (abort_flag) std::atomic_ref(*abort_flag).store(1);
  try {
    link->abort();
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): callers get `lost`.
  }
  lock.lock();
  aborted = true;
}

void LinkWatchdog::inspect(Queued& oldest) {
  if (oldest.peers.empty()) return;
  if (!oldest.deadline && oldest.started()) {
    oldest.deadline = deadline_after(timeout);
    oldest.next_check = next_check(*oldest.deadline);
    stall_.emplace(link->site);
  }
  if (!oldest.deadline || Deadline::clock::now() < oldest.next_check) return;
  oldest.next_check = next_check(*oldest.deadline);
  const std::optional<Diagnosis> diagnosis =
      stall_->check(oldest.needed, oldest.peers, oldest.large);
  // What a peer sent before it left may still be landing.
  constexpr int kLandingChecks = 10;
  if (diagnosis && ++diagnoses_ > (diagnosis->rank ? kLandingChecks : 0) && !oldest.ended())
    lost = diagnosis->error;
  if (lost || Deadline::clock::now() < *oldest.deadline) return;
  lost.emplace(ErrorCode::kPeerTimeout,
               concat(oldest.peers.size() > 1 ? "one of " : "", ranks_text(oldest.peers),
                      " did not arrive within ", timeout, " s (over ", link->name(), ")"));
}

/// Batches that are queued behind a replay never start while that waits.
void LinkWatchdog::notice_replay() {
  if (!replays || (!queued.empty() && queued.front().started())) return;
  const auto finished = [counts = replays] { return std::atomic_ref(counts->finished).load(); };
  const std::uint32_t before = finished();
  if (std::atomic_ref(replays->started).load() == before) return;
  Queued& replay = queued.emplace_front(captured);
  replay.started = [] { return true; };
  replay.ended = [=] { return finished() != before; };
}

}  // namespace evenmoe::detail
