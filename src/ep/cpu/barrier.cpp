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

/// The word's last value, once it has reached `expected` or the deadline has passed.
std::uint32_t await(std::uint32_t& word, std::uint32_t expected, Clock::time_point deadline) {
  while (true) {
    const std::uint32_t seen = std::atomic_ref(word).load(std::memory_order_acquire);
    const std::chrono::nanoseconds left = deadline - Clock::now();
    if (has_reached(seen, expected) || left.count() <= 0) return seen;
    const timespec timeout{.tv_nsec = std::min(left, kLongestSleep).count()};
    futex(word, FUTEX_WAIT, seen, &timeout);
  }
}

}  // namespace

bool meet(const Peers& peers) {
  if (peers.failed()) return false;
  const Geometry& geometry = peers.geometry;
  const std::uint32_t barrier = ++peers.control->barriers;
  std::uint32_t* const own = &peers.control->arrived[geometry.rank];
  // Waking can lose the core. Killed between two stores, this rank would leave its peers at
  // different barriers, where they would blame each other.
  for (int rank = 0; rank < geometry.ranks; ++rank)
    std::atomic_ref(*peers.on(rank, own)).store(barrier, std::memory_order_release);
  for (int rank = 0; rank < geometry.ranks; ++rank) {
    if (rank != geometry.rank) futex(*peers.on(rank, own), FUTEX_WAKE, 1, nullptr);
  }
  const Clock::time_point deadline = Clock::now() + std::chrono::nanoseconds(peers.timeout_ns);
  Failure failure{.expected = barrier};
  for (int rank = 0; rank < geometry.ranks; ++rank) {
    const std::uint32_t seen = await(peers.control->arrived[rank], barrier, deadline);
    if (has_reached(seen, barrier) || failure.missing++ > 0) continue;
    failure.rank = rank;
    failure.seen = seen;
  }
  if (failure.missing == 0) return true;
  peers.control->failed = 1;
  *peers.failure = failure;
  return false;
}

void run(const BarrierJob& job, Stream /*stream*/) { meet(job.peers); }

}  // namespace evenmoe::detail::cpu
