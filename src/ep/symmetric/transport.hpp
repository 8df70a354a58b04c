// The transport over symmetric memory: every rank addresses every other's, and a barrier is a
// device job (see ep/barrier.hpp).
#pragma once

#include <cstddef>
#include <memory>

#include "ep/exchange.hpp"
#include "ep/latency/exchange.hpp"

namespace evenmoe::detail {

class Watchdog;

class SymmetricTransport final : public Transport {
 public:
  /// Collective. Throws kUnavailable or kDevice on all ranks if they cannot share memory.
  explicit SymmetricTransport(const TransportConfig& agreed);
  ~SymmetricTransport() override;

  Allocation allocate(std::string_view operation, std::size_t bytes) override;
  void barrier(Stream stream) override { run_with_barrier(BarrierJob{peers()}, stream); }
  void check_peers() const override;
  void leave() override { config.team->all_gather({}, {}, config.options.timeout); }
  [[nodiscard]] const LatencyExchange* latency_path() const override { return latency_.get(); }
  [[nodiscard]] bool can_be_captured() const override { return true; }

  /// Between ranks on one GPU a transfer takes the same memory and power as a product, so there is
  /// nothing to hide. All ranks have the same answer.
  [[nodiscard]] bool overlap_may_pay() const {
    const bool has_link = !shares_gpu_ || config.link_gigabytes > 0;
    return config.overlapping == Overlapping::kAuto && on_gpu() && config.geometry.ranks > 1 &&
           has_link;
  }
  /// See Executor.
  [[nodiscard]] int sms_to_overlap_on(Stream stream) const {
    if (config.overlapping != Overlapping::kAlways && !overlap_may_pay()) return 0;
    return executor().sms_to_overlap_on(stream, shares_gpu_);
  }

  /// In place of run(), for a job that waits for the peers.
  void run_with_barrier(const ExchangeJob& job, Stream stream);

 private:
  struct HostBarrier;

  void announce_restart(const Reason& reason, bool refused, Stream stream) override;
  void wait_on_host();

  std::size_t granularity_ = 0;
  bool shares_gpu_ = false;
  std::shared_ptr<const Watchdog> watchdog_;
  std::unique_ptr<HostBarrier> host_barrier_;
  std::unique_ptr<LatencyExchange> latency_;
};

/// Ranks write and read each other's rows directly, between barriers.
std::unique_ptr<Exchange> make_throughput_exchange(SymmetricTransport& transport);

}  // namespace evenmoe::detail
