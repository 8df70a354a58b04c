// The strategy for a few tokens over symmetric memory. No replica could pay, so there is no plan:
// every token has a fixed place on each rank, and a rank runs the layer of one device on all
// places.
//
//   send tokens |  sort, multiply,  return rows |  sum
//
// Each | ends its job, and is a wait for the data that the next step reads. It uses the words of
// ep/barrier.hpp, and so compares the calls and keeps the deadlines. Nothing else needs a wait: a
// rank returns rows only once it has read its inbox, and sends tokens only once it has summed, so
// each wait also frees the memory that is written next. tests/models/exchange.pml checks that.
//
// The bits are those of the strategy for throughput, where that makes no replicas.
#pragma once

#include "ep/symmetric/latency_jobs.hpp"
#include "ep/transport.hpp"
#include "ops/arena.hpp"

namespace evenmoe::detail {

class SymmetricTransport;

class LatencyExchange {
 public:
  /// By what all ranks have agreed on, so that they choose alike whatever their own tokens.
  static bool suits(const TransportConfig& config);
  /// Of the transport's symmetric memory.
  static Inbox take_inbox(Arena& arena, const TransportConfig& config);

  LatencyExchange(SymmetricTransport& transport, const Inbox& inbox)
      : transport_(transport), inbox_(inbox) {}

  [[nodiscard]] const Inbox& inbox() const { return inbox_; }
  void send(const LatencyRequest& request, Stream stream) const;
  void combine(const LatencyRequest& request, Stream stream) const;

 private:
  [[nodiscard]] LatencyJob job_for(const LatencyRequest& request) const;

  SymmetricTransport& transport_;
  Inbox inbox_;
};

}  // namespace evenmoe::detail
