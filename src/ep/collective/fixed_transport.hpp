// The latency path over a team's link. Every message has the size that the buffer's options give
// it, so over a link on a GPU the host never waits, and a graph can capture a call.
//
//   start  send tokens | sort, multiply, return rows, seal | check, sum
//
// Each | is one batch with every other rank: first all the ids, weights and rows of this rank's
// places there, and then the rows that return, with an Envelope. A barrier sends the same.
//
// So calls that differ still match message for message, and the device finds the difference in the
// envelopes. But the hosts learn of it at different times, each with other calls queued or captured
// whose messages cannot be withdrawn. No call can therefore be dropped: the buffer is lost instead.
#pragma once

#include <memory>

#include "ep/collective/envelopes.hpp"
#include "ep/collective/message_transport.hpp"
#include "ep/latency/exchange.hpp"

namespace evenmoe::detail {

class FixedTransport final : public MessageTransport, LatencyExchange {
 public:
  /// Collective.
  explicit FixedTransport(const TransportConfig& agreed);

  void barrier(Stream stream) override;
  void check_peers() const override;
  void leave() override { config.team->all_gather({}, {}, config.options.timeout); }
  [[nodiscard]] const LatencyExchange* latency_path() const override { return this; }
  [[nodiscard]] bool can_be_captured() const override { return stream_ordered(); }

 private:
  void announce_restart(const Reason& reason, bool refused, Stream stream) override;
  void deliver(const SendTokensJob& job, Stream stream) const override;
  void deliver(const ReturnRowsJob& job, Stream stream) const override;

  void return_rows(Stream stream) const;
  void take_step(EnvelopeJob::Step step, Stream stream) const;
  /// Adds the messages for one array, which has so many bytes for each place.
  void add_array(Steps& batch, void* in_inbox, void* in_outbox, std::size_t place_bytes) const;

  Envelope* envelopes_ = nullptr;
  std::shared_ptr<CallStatus> status_;
};

}  // namespace evenmoe::detail
