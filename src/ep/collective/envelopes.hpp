// How the fixed transport checks a call on the device. See fixed_transport.hpp.
#pragma once

#include <cstdint>

#include "comm/collectives/replay_progress.hpp"
#include "ep/barrier.hpp"

namespace evenmoe::detail {

/// What a rank sends with the rows that it returns.
struct Envelope {
  Signature call;
  std::uint32_t failed;  ///< If not 0, the rows mean nothing.
};

/// Between a rank's device and its host, in memory that both can use at any time.
struct CallStatus {
  std::uint32_t aborted;  ///< An AbortFlag.
  ReplayProgress progress;
  std::uint32_t faulty;  ///< One more than the rank at fault. Written after the next two.
  Envelope own;
  Envelope theirs;
};

/// One of three steps of a call, none of which waits. `Atomic` is the device's atomic_ref.
struct EnvelopeJob {
  enum class Step : std::uint8_t {
    kStart,  ///< Before the first messages.
    kSeal,   ///< Before the last ones.
    kCheck,  ///< After those.
  };

  Peers peers;
  Step step = Step::kStart;
  Envelope* envelopes = nullptr;  ///< [R]
  CallStatus* status = nullptr;

  [[nodiscard]] EVENMOE_HOST_DEVICE bool is_faulty(int rank) const {
    return step == Step::kCheck &&
           (envelopes[rank].failed != 0 || envelopes[rank].call != peers.call);
  }

  /// By one thread, once it is known whether any rank is faulty.
  template <class Atomic>
  EVENMOE_HOST_DEVICE void finish(bool any_faulty) const {
    Control& control = *peers.control;
    if (step == Step::kStart) return Atomic(status->progress.started).store(++control.barriers);
    // After an abort the queued jobs go on, and must not trust what has come.
    if (Atomic(status->aborted).load() != 0) control.failed = Control::kLost;
    Envelope& own = envelopes[peers.geometry.rank];
    if (step == Step::kSeal) {
      own = {.call = peers.call, .failed = control.failed};
      return;
    }
    if (any_faulty && !peers.failed()) {
      std::uint32_t rank = 0;
      while (!is_faulty(static_cast<int>(rank))) ++rank;
      status->own = own;
      status->theirs = envelopes[rank];
      Atomic(status->faulty).store(rank + 1);
      control.failed = Control::kLost;
    }
    Atomic(status->progress.finished).store(control.barriers);
  }
};

}  // namespace evenmoe::detail
