#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <ctime>

#include "ep/cpu/jobs.hpp"

namespace evenmoe::detail::cpu {
namespace {

using Clock = std::chrono::steady_clock;

/// A peer may die between its arrival and its call to wake this rank.
constexpr std::chrono::nanoseconds kLongestSleep = std::chrono::milliseconds(100);

// std::atomic's wait has no time-out and does not cross processes.
void futex(std::uint32_t& word, int operation, std::uint32_t value, const timespec* timeout) {
  syscall(SYS_futex, &word, operation, value, timeout, nullptr, 0);
}

/// A peer's latest arrival, once it has reached this rank's or the deadline has passed.
Arrival await(Arrival& latest, Arrival own, Clock::time_point deadline) {
  while (true) {
    const Arrival seen = std::atomic_ref(latest).load(std::memory_order_acquire);
    const std::chrono::nanoseconds left = deadline - Clock::now();
    if (seen.has_reached(own) || left.count() <= 0) return seen;
    const timespec timeout{.tv_nsec = std::min(left, kLongestSleep).count()};
    futex(latest.barrier, FUTEX_WAIT, seen.barrier, &timeout);
  }
}

}  // namespace

bool meet(const Peers& peers) {
  if (peers.failed()) return false;
  const Geometry& geometry = peers.geometry;
  const Arrival own{.barrier = ++peers.control->barriers, .call = peers.call};
  Arrival* const place = &peers.control->arrived[geometry.rank];
  // Waking can lose the core. Killed between two stores, this rank would leave its peers at
  // different barriers, where they would blame each other.
  for (int rank = 0; rank < geometry.ranks; ++rank)
    std::atomic_ref(*peers.on(rank, place)).store(own, std::memory_order_release);
  for (int rank = 0; rank < geometry.ranks; ++rank) {
    if (rank != geometry.rank) futex(peers.on(rank, place)->barrier, FUTEX_WAKE, 1, nullptr);
  }
  const Clock::time_point deadline = Clock::now() + std::chrono::nanoseconds(peers.timeout_ns);
  Failure failure{.own = own};
  for (int rank = 0; rank < geometry.ranks; ++rank) {
    const Arrival seen = await(peers.control->arrived[rank], own, deadline);
    const bool first_missing = !seen.has_reached(own) && failure.missing++ == 0;
    if (!first_missing && (failure.happened != 0 || !seen.contradicts(own))) continue;
    failure.happened = 1;
    failure.rank = rank;
    failure.seen = seen;
  }
  if (failure.happened == 0) return true;
  peers.control->failed = 1;
  *peers.failure = failure;
  return false;
}

void run(const BarrierJob& job, Stream /*stream*/) { meet(job.peers); }

}  // namespace evenmoe::detail::cpu
