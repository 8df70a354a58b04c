#include "ep/symmetric/transport.hpp"

#include <algorithm>

#include "comm/bootstrap/bootstrap.hpp"
#include "comm/memory/mapping.hpp"
#include "ep/cpu/jobs.hpp"
#include "ep/symmetric/watchdog.hpp"
#include "evenmoe/symmetric.hpp"
#include "ops/arena.hpp"

namespace evenmoe::detail {
namespace {

/// Each job ends in its wait, on the words of ep/barrier.hpp.
class SymmetricLatencyExchange final : public LatencyExchange {
 public:
  explicit SymmetricLatencyExchange(SymmetricTransport& transport)
      : LatencyExchange(transport), symmetric_(transport) {}

 private:
  void deliver(const SendTokensJob& job, Stream stream) const override {
    symmetric_.run_with_barrier(job, stream);
  }
  void deliver(const ReturnRowsJob& job, Stream stream) const override {
    symmetric_.run_with_barrier(job, stream);
  }

  SymmetricTransport& symmetric_;
};

}  // namespace

/// Threads that share a GPU can block each other: loading a kernel or freeing memory waits for a
/// peer's barrier, which waits for this rank's. So they also pass a barrier on the host, before and
/// after they queue one.
struct SymmetricTransport::HostBarrier {
  /// Collective.
  HostBarrier(const TransportConfig& config, const Peers& on_device)
      : chunk(round_up(sizeof(Control), comm::granularity(Device::cpu()))),
        memory(*config.team, {.chunk_bytes = chunk, .timeout = config.options.timeout}),
        peers{.geometry = config.geometry,
              .rank_stride = static_cast<std::int64_t>(chunk),
              .control = reinterpret_cast<Control*>(memory.data() + (chunk * config.geometry.rank)),
              .signals = &signals,
              .timeout_ns = on_device.timeout_ns},
        watchdog(peers, config.site, config.options.timeout) {}

  std::size_t chunk;
  comm::SymmetricMemory memory;
  Signals signals{};
  Peers peers;
  Watchdog watchdog;
};

SymmetricTransport::SymmetricTransport(const TransportConfig& agreed) : Transport(agreed) {
  const ep::BufferOptions& options = config.options;
  // A rank that failed here alone would turn to the collective transport without its peers.
  Bootstrap bootstrap(*config.team, "Buffer", options.timeout);
  bootstrap.step([&] {
    make_executor(options);
    granularity_ = comm::granularity(options.device);
  });
  if (on_gpu() && options.transport == ep::Transport::kAuto)
    require_peer_atomics(bootstrap, options.device.index);
  shares_gpu_ = on_gpu() && any_share_a_gpu(bootstrap, options.device.index);
  if (LatencyExchange::suits(config)) latency_ = std::make_unique<SymmetricLatencyExchange>(*this);
  allocate_buffer([&](Arena& arena) {
    planning_.primary_row = arena.take<std::int32_t>(config.geometry.capacity);
    planning_.progress = arena.take<Progress>(1);
    if (latency_) latency_->inbox = LatencyExchange::take_inbox(arena, config);
  });
  stream_ordered_ = on_gpu();
  resources_.watchdog = watchdog_ =
      std::make_shared<Watchdog>(peers(), config.site, options.timeout);
  if (shares_gpu_ && config.team->in_one_process())
    host_barrier_ = std::make_unique<HostBarrier>(config, peers());
}

SymmetricTransport::~SymmetricTransport() = default;

Allocation SymmetricTransport::allocate(std::string_view /*operation*/, std::size_t bytes) {
  const std::size_t chunk = round_up(std::max<std::size_t>(bytes, 1), granularity_);
  const comm::SymmetricOptions options{
      .device = config.options.device, .chunk_bytes = chunk, .timeout = config.options.timeout};
  const auto memory = std::make_shared<const comm::SymmetricMemory>(*config.team, options);
  resources_.memories.push_back(memory);
  memory_bytes_ += chunk;
  return {.data = memory->data() + (chunk * config.geometry.rank),
          .rank_stride = static_cast<std::int64_t>(chunk)};
}

void SymmetricTransport::check_peers() const {
  watchdog_->check(epoch());
  if (host_barrier_) host_barrier_->watchdog.check(epoch());
}

void SymmetricTransport::run_with_barrier(const ExchangeJob& job, Stream stream) {
  const bool on_host = host_barrier_ && !executor().capturing(stream);
  if (on_host) wait_on_host();
  run(job, stream);
  if (on_host) wait_on_host();
  if (!on_gpu()) check_peers();
}

void SymmetricTransport::announce_restart(const Reason& reason, bool /*refused*/, Stream stream) {
  run(RestartJob{peers(), reason}, stream);
  if (host_barrier_) cpu::run(RestartJob{host_barrier_->peers, reason}, {});
}

void SymmetricTransport::wait_on_host() {
  host_barrier_->peers.call = peers().call;
  cpu::arrive_and_wait(host_barrier_->peers);
  host_barrier_->watchdog.check(epoch());
}

}  // namespace evenmoe::detail
