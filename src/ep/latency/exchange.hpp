// The strategy for a few tokens. No replica could pay, so there is no plan: every token has a fixed
// place on each rank, and a rank runs the layer of one device on all places.
//
//   send tokens |  sort, multiply,  return rows |  sum
//
// Each | is a wait for the data that the next step reads, which the transport provides. Nothing
// else needs a wait: a rank returns rows only once it has read its inbox, and sends tokens only
// once it has summed, so each wait also frees the memory that is written next.
// tests/models/exchange.pml checks that.
//
// The bits are those of the strategy for throughput, where that makes no replicas.
#pragma once

#include "ep/latency/jobs.hpp"
#include "ep/transport.hpp"
#include "ops/arena.hpp"

namespace evenmoe::detail {

class LatencyExchange {
 public:
  /// By what all ranks have agreed on, so that they choose alike whatever their own tokens.
  static bool suits(const TransportConfig& config);
  static Inbox take_inbox(Arena& arena, const TransportConfig& config);
  static Outbox take_outbox(Arena& arena, const TransportConfig& config);

  explicit LatencyExchange(const Transport& transport) : transport_(transport) {}
  LatencyExchange(const LatencyExchange&) = delete;
  LatencyExchange& operator=(const LatencyExchange&) = delete;
  virtual ~LatencyExchange() = default;

  void send(const LatencyRequest& request, Stream stream) const;
  void combine(const LatencyRequest& request, Stream stream) const;

  Inbox inbox;
  Outbox outbox;

 private:
  // These run the job. Later work starts once every rank's writes are in this one's inbox.
  virtual void deliver(const SendTokensJob& job, Stream stream) const = 0;
  virtual void deliver(const ReturnRowsJob& job, Stream stream) const = 0;

  [[nodiscard]] LatencyJob job_for(const LatencyRequest& request) const;

  const Transport& transport_;
};

}  // namespace evenmoe::detail
