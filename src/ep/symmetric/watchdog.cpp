#include "ep/symmetric/watchdog.hpp"

#include <unistd.h>

#include <atomic>
#include <mutex>
#include <optional>
#include <thread>
#include <utility>
#include <vector>

#include "core/message.hpp"

namespace evenmoe::detail {

struct Watchdog::Shared {
  /// Whether to go on.
  bool poll() {
    const std::scoped_lock lock(mutex);
    if (signals == nullptr) return false;
    std::vector<int> missing;
    std::uint32_t wait = 0;
    for (int rank = 0; rank < ranks; ++rank) {
      const std::uint32_t own = std::atomic_ref(signals->stalled[rank]).load();
      if (own == 0) continue;
      missing.push_back(rank);
      wait = own;
    }
    if (wait != std::exchange(last_wait, wait)) {
      stall.reset();
      if (wait != 0) diagnosis.reset();
    }
    // An interrupt may have come just before the barrier said that it had stalled.
    const std::uint64_t interrupts = std::exchange(last_interrupts, Stall::interrupts());
    if (wait == 0) return true;
    if (!stall) stall.emplace(site, interrupts);
    if (const std::optional<Diagnosis> found = stall->check(missing)) {
      diagnosis = found->error;
      for (const int rank : missing) {
        if (found->rank.value_or(rank) == rank) std::atomic_ref(signals->give_up[rank]).store(wait);
      }
    }
    return true;
  }

  const pid_t process = getpid();
  std::mutex mutex;
  Signals* signals = nullptr;  ///< Null once the owner has gone.
  int ranks = 0;
  std::shared_ptr<WaitSite> site;
  std::uint32_t last_wait = 0;
  std::uint64_t last_interrupts = Stall::interrupts();
  std::optional<Stall> stall;
  std::optional<Error> diagnosis;
};

Watchdog::Watchdog(const Peers& peers, std::shared_ptr<WaitSite> site, double timeout)
    : shared_(std::make_shared<Shared>()), rank_(peers.geometry.rank), timeout_(timeout) {
  shared_->signals = peers.signals;
  shared_->ranks = peers.geometry.ranks;
  shared_->site = std::move(site);
  if (shared_->ranks == 1) return;
  std::thread([shared = shared_] {
    while (shared->poll()) std::this_thread::sleep_for(kStallInterval);
  }).detach();
}

Watchdog::~Watchdog() {
  if (getpid() != shared_->process) return;  // The thread may have held the lock at the fork.
  const std::scoped_lock lock(shared_->mutex);
  shared_->signals = nullptr;
  shared_->stall.reset();
  shared_->site.reset();
}

void Watchdog::check(std::uint32_t epoch) const {
  Signals& signals = *shared_->signals;
  const std::uint32_t failed = std::atomic_ref(signals.failed).load(std::memory_order_acquire);
  if (failed != epoch + 1 && failed != Signals::kLost) return;
  const Failure& failure = signals.failure;
  if (failed == Signals::kLost) {
    const std::scoped_lock lock(shared_->mutex);
    if (shared_->diagnosis) throw Error(*shared_->diagnosis);
    throw Error(ErrorCode::kPeerTimeout,
                concat("rank ", failure.rank,
                       failure.missing > 1 ? concat(" and ", failure.missing - 1, " more") : "",
                       " did not arrive within ", timeout_, " s (expected at barrier ",
                       failure.own.barrier, ", last seen at barrier ", failure.seen.barrier, ")"));
  }
  if (failure.seen.epoch == failure.own.epoch) {
    throw DroppedCall(difference({.call = failure.call, .rank = rank_},
                                 {.call = failure.theirs.call, .rank = failure.rank}));
  }
  if (failure.theirs.epoch == epoch) throw DroppedCall(std::string(failure.theirs.reason.text()));
  // Its record is overwritten, so it may have refused the call or only followed a rank that did.
  throw DroppedCall(concat("rank ", failure.rank,
                           " dropped this call and many since, so its reason is no longer kept"));
}

}  // namespace evenmoe::detail
