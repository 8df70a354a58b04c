// See ep/barrier.hpp.
#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <bit>
#include <chrono>
#include <ctime>
#include <utility>

#include "comm/bootstrap/status_board.hpp"
#include "ep/cpu/jobs.hpp"

namespace evenmoe::detail::cpu {
namespace {

using Clock = std::chrono::steady_clock;

// std::atomic's wait has no time-out and does not cross processes.
void futex(void* word, int operation, std::uint32_t value, const timespec* timeout) {
  syscall(SYS_futex, word, operation, value, timeout, nullptr, 0);
}

void arrive(const Peers& peers, Arrival own) {
  const Geometry& geometry = peers.geometry;
  Arrival* const place = &peers.control->arrived[geometry.rank];
  // Waking can lose the core. Killed between two stores, this rank would leave its peers at
  // different barriers, where they would blame each other.
  for (int rank = 0; rank < geometry.ranks; ++rank)
    std::atomic_ref(*peers.on(rank, place)).store(own, std::memory_order_release);
  for (int rank = 0; rank < geometry.ranks; ++rank) {
    if (rank != geometry.rank) futex(peers.on(rank, place), FUTEX_WAKE, 1, nullptr);
  }
}

/// Until the word changes, or for an interval: its rank may die before it wakes this one.
void sleep_on(Arrival& latest, Arrival seen) {
  const timespec timeout{.tv_nsec = std::chrono::nanoseconds(kStallInterval).count()};
  futex(&latest, FUTEX_WAIT, std::bit_cast<std::array<std::uint32_t, 2>>(seen)[0], &timeout);
}

/// Tells the host's watchdog which ranks a wait misses, for as long as it lasts.
class StallFlags {
 public:
  explicit StallFlags(const Peers& peers) : peers_(peers) {}
  StallFlags(const StallFlags&) = delete;
  StallFlags& operator=(const StallFlags&) = delete;
  ~StallFlags() {
    for (int rank = 0; used_ && rank < peers_.geometry.ranks; ++rank) set(rank, false);
  }

  void set(int rank, bool missing) {
    used_ = true;
    std::atomic_ref(peers_.signals->stalled[rank]).store(missing ? peers_.control->wait() : 0);
  }

 private:
  const Peers& peers_;
  bool used_ = false;
};

}  // namespace

bool arrive_and_wait(const Peers& peers) {
  if (peers.failed()) return false;
  Control& control = *peers.control;
  Signature& call = peers.record_on(peers.geometry.rank).call = peers.call;
  call.subject = peers.subject.hash(0, 1);
  const Arrival own = control.next_arrival(call.word());
  arrive(peers, own);

  const auto fail = [&](int missing, int rank, Arrival seen) {
    std::atomic_ref(peers.signals->failed)
        .store(peers.fail(missing, rank, seen, own), std::memory_order_release);
    return false;
  };
  const Clock::time_point start = Clock::now();
  StallFlags flags(peers);
  while (true) {
    // The time and give_up are read first, so a rank that came just before it left is present.
    const std::chrono::nanoseconds waited = Clock::now() - start;
    const bool stalled = waited >= kStallInterval;
    bool late = std::cmp_greater(waited.count(), peers.timeout_ns);
    int missing = 0;
    int first = 0;
    Arrival first_seen{};
    for (int rank = 0; rank < peers.geometry.ranks; ++rank) {
      const std::uint32_t give_up = std::atomic_ref(peers.signals->give_up[rank]).load();
      const Arrival seen = std::atomic_ref(control.arrived[rank]).load(std::memory_order_acquire);
      const Presence presence = seen.presence_at(own);
      if (presence == Presence::kOutOfStep) return fail(0, rank, seen);
      if (stalled) flags.set(rank, presence == Presence::kAbsent);
      if (presence == Presence::kPresent) continue;
      late = late || give_up == control.wait();
      if (missing++ > 0) continue;
      first = rank;
      first_seen = seen;
    }
    if (missing == 0) break;
    if (late) return fail(missing, first, first_seen);
    if (stalled) check_for_interrupt();
    sleep_on(control.arrived[first], first_seen);
  }
  ++control.barriers;
  return true;
}

void run(const BarrierJob& job, Stream /*stream*/) { arrive_and_wait(job.peers); }

void run(const RestartJob& job, Stream /*stream*/) {
  if (job.peers.control->failed != Control::kLost) arrive(job.peers, job.end_epoch());
}

void run(const HeaderJob& job, Stream /*stream*/) { job.write(job.peers.subject.hash(0, 1)); }

void run(const EnvelopeJob& job, Stream /*stream*/) {
  bool any_faulty = false;
  for (int rank = 0; rank < job.peers.geometry.ranks; ++rank) any_faulty |= job.is_faulty(rank);
  job.finish<std::atomic_ref<std::uint32_t>>(any_faulty);
}

/// On the CPU a call that fails throws before it gets here.
void run(const PoisonJob& /*job*/, Stream /*stream*/) {}

}  // namespace evenmoe::detail::cpu
