// The protocol by which ranks that share memory synchronise, compare their calls, and get back in
// step.
//
// A rank arrives by storing one word on every rank: the barrier's number, its epoch and a hash of
// its call. The barrier passes once all words are alike. If they are not, or a rank refuses its
// call, the call is dropped on every rank, at its first barrier. Each rank then raises one error
// and restarts in the next epoch, at the same barrier, where its next call joins the others' next.
// No rank waits to do that, so one that is seen in a later epoch has dropped the call too. What it
// called, and why it dropped that, it keeps in its own memory, for a peer that needs to know.
//
// All counts live beside the words, so nothing needs resetting, not even between replays of a
// graph.
#pragma once

#include <cstdint>

#include "ep/call.hpp"
#include "ep/geometry.hpp"

namespace evenmoe::detail {

enum class Presence : std::uint8_t { kPresent, kAbsent, kOutOfStep };

/// It is read and written whole, so comparing calls costs no further round trip.
struct alignas(8) Arrival {
  std::uint16_t barrier;
  std::uint16_t epoch;
  std::uint32_t call;  ///< See Signature::word(). 0 from a rank that has restarted and not come.

  /// Both counts wrap round.
  [[nodiscard]] EVENMOE_HOST_DEVICE Presence presence_at(const Arrival& own) const {
    const auto lead = static_cast<std::int16_t>(barrier - own.barrier);
    // A rank that is ahead has found all words alike.
    if (lead != 0) return lead > 0 ? Presence::kPresent : Presence::kAbsent;
    const auto restarts = static_cast<std::int16_t>(epoch - own.epoch);
    if (restarts != 0) return restarts > 0 ? Presence::kOutOfStep : Presence::kAbsent;
    if (call == 0) return Presence::kAbsent;
    return call == own.call ? Presence::kPresent : Presence::kOutOfStep;
  }
};

/// How one of a rank's epochs ended.
struct EpochRecord {
  Signature call;       ///< Its latest.
  std::uint32_t epoch;  ///< That the reason is for.
  Reason reason;
};

/// How much of each of a rank's result rows may be read before the next barrier.
struct alignas(8) FinishedColumns {
  std::uint32_t barriers;  ///< That it has passed, which tells this call from earlier ones.
  std::int32_t bytes;

  [[nodiscard]] EVENMOE_HOST_DEVICE int bytes_after(std::uint32_t passed) const {
    return barriers == passed ? bytes : 0;
  }
};

/// The start of each rank's chunk.
struct Control {
  static constexpr std::uint32_t kDropped = 1;  ///< Until a restart.
  static constexpr std::uint32_t kLost = 2;     ///< For good.
  static constexpr int kRecords = 16;

  Arrival arrived[comm::kMaxRanks];  ///< Each rank's latest.
  std::uint32_t barriers;            ///< That this rank has passed.
  std::uint32_t epoch;
  std::uint32_t failed;  ///< 0, or one of the above.
  EpochRecord records[kRecords];
  FinishedColumns finished[comm::kMaxRanks];  ///< Each rank's latest.
  std::uint64_t link_free_ns;                 ///< When a link that is paced has sent all so far.

  /// Tells this rank's wait from its last, and is never 0.
  [[nodiscard]] EVENMOE_HOST_DEVICE std::uint32_t wait() const {
    return (2 * (barriers + epoch)) + 1;
  }
  [[nodiscard]] EVENMOE_HOST_DEVICE Arrival next_arrival(std::uint32_t call) const {
    return {.barrier = static_cast<std::uint16_t>(barriers + 1),
            .epoch = static_cast<std::uint16_t>(epoch),
            .call = call};
  }
};

/// The barrier that failed.
struct Failure {
  std::int32_t missing;  ///< How many ranks. If none, the call is dropped.
  std::int32_t rank;     ///< One that is missing, or else out of step.
  Arrival seen;
  Arrival own;
  Signature call;
  EpochRecord theirs;
};

/// Between a barrier and its host, in memory that both can use at any time.
struct Signals {
  static constexpr std::uint32_t kLost = UINT32_MAX;

  /// kLost, or one more than the epoch whose call was dropped. Written after the failure.
  std::uint32_t failed;
  Failure failure;
  /// From a barrier that has stalled: for each rank that it misses, a number for the wait; else 0.
  std::uint32_t stalled[comm::kMaxRanks];
  /// From the host: for each rank, the number of the wait in which to give up on it.
  std::uint32_t give_up[comm::kMaxRanks];
};

/// A run of integers on the device.
struct Words {
  const std::int32_t* data = nullptr;
  int count = 0;

  /// The sum of these is the run's hash, so lanes can share the work.
  [[nodiscard]] EVENMOE_HOST_DEVICE std::uint32_t hash(int lane, int lanes) const {
    std::uint32_t sum = 0;
    for (int index = lane; index < count; index += lanes)
      sum += scramble(scramble(index + 1) + data[index]);
    return sum;
  }
};

struct Peers {
  Geometry geometry;
  std::int64_t rank_stride = 0;  ///< Bytes from one rank's chunk to the next.
  Control* control = nullptr;
  Signals* signals = nullptr;
  std::uint64_t timeout_ns = 0;
  float link_ns_per_byte = 0;  ///< To emulate a slower link; 0 for its own speed.
  Signature call{};
  Words subject;  ///< What the device hashes into the call.

  /// Another rank's twin of something in this rank's chunk.
  template <class T>
  [[nodiscard]] EVENMOE_HOST_DEVICE T* on(int rank, T* own) const {
    return own + ((rank - geometry.rank) * (rank_stride / std::int64_t{sizeof(T)}));
  }
  [[nodiscard]] EVENMOE_HOST_DEVICE bool failed() const { return control->failed != 0; }

  /// A rank's record of this rank's epoch.
  [[nodiscard]] EVENMOE_HOST_DEVICE EpochRecord& record_on(int rank) const {
    char* const own =
        reinterpret_cast<char*>(&control->records[control->epoch % Control::kRecords]);
    return *reinterpret_cast<EpochRecord*>(on(rank, own));
  }

  /// Fails a barrier. Returns what Signals::failed must then become.
  [[nodiscard]] EVENMOE_HOST_DEVICE std::uint32_t fail(int missing, int rank, Arrival seen,
                                                       Arrival own) const {
    Failure& failure = signals->failure;
    failure.missing = missing;
    failure.rank = rank;
    failure.seen = seen;
    failure.own = own;
    failure.call = record_on(geometry.rank).call;
    // A peer that is still in this epoch may be about to write its reason.
    if (missing == 0 && seen.epoch == own.epoch) {
      failure.theirs.call = record_on(rank).call;
    } else if (missing == 0) {
      failure.theirs.epoch = record_on(rank).epoch;
      failure.theirs.reason = record_on(rank).reason;
    }
    control->failed = missing > 0 ? Control::kLost : Control::kDropped;
    return missing > 0 ? Signals::kLost : control->epoch + 1;
  }
};

struct BarrierJob {
  Peers peers;
};

/// Takes this rank to the next epoch, and tells the peers. It waits for none.
struct RestartJob {
  Peers peers;
  Reason reason;

  /// Returns the word to store on every rank.
  [[nodiscard]] EVENMOE_HOST_DEVICE Arrival end_epoch() const {
    Control& control = *peers.control;
    EpochRecord& record = peers.record_on(peers.geometry.rank);
    record.reason = reason;
    record.epoch = control.epoch++;
    control.failed = 0;
    return control.next_arrival(0);
  }
};

}  // namespace evenmoe::detail
