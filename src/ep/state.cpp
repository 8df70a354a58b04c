#include "ep/state.hpp"

#include <mutex>
#include <string>
#include <thread>
#include <utility>

#include "comm/memory/mapping.hpp"
#include "ep/collective/fixed_transport.hpp"
#include "ep/collective/transport.hpp"
#include "ep/symmetric/transport.hpp"

namespace evenmoe::detail {

BufferState::BufferState(std::shared_ptr<comm::Team> team, const ep::BufferOptions& requested)
    : bytes(requested) {
  const TransportConfig config = agree_on(std::move(team), requested);
  options = config.options;
  site_ = config.site;
  connect(config);
  geometry = transport->config.geometry;
  options.copy_cost = geometry.copy_cost;
  const std::scoped_lock lock(site_->mutex);
  site_->idle = [this] { return transport->executor().idle(); };
}

void BufferState::detach_from_site() const {
  const std::scoped_lock lock(site_->mutex);
  site_->idle = nullptr;
}

/// Symmetric memory fails on all ranks or on none, so they come to the same choice.
void BufferState::connect(const TransportConfig& config) {
  if (options.transport == ep::Transport::kFixed) {
    transport = std::make_unique<FixedTransport>(config);
    return;
  }
  const auto use = [&](auto chosen, auto make_exchange, ep::Transport kind) {
    exchange_ = make_exchange(*chosen);
    transport = std::move(chosen);
    options.transport = kind;
  };
  const bool automatic = options.transport == ep::Transport::kAuto;
  const bool on_cpu = options.device.type == DeviceType::kCpu;
  std::string obstacle;
  const auto can_share = [&](auto attempt) {
    try {
      attempt();
      return true;
    } catch (const Error& error) {
      obstacle = error.what();
      const bool unshared =
          error.code() == ErrorCode::kUnavailable || error.code() == ErrorCode::kDevice;
      const bool demanded = obstacle.find(kFabricHandles) != std::string::npos;
      if (!automatic || !unshared || demanded) throw;
      return false;
    }
  };
  const int ranks_per_host = config.topology.ranks_per_host();
  const auto symmetric = [&] {
    use(std::make_unique<SymmetricTransport>(config), make_throughput_exchange,
        ep::Transport::kSymmetric);
  };
  const auto hierarchical = [&] {
    use(std::make_unique<CollectiveTransport>(for_messages(config, ranks_per_host)),
        make_packet_exchange, ep::Transport::kHierarchical);
  };

  // Only GPUs can share memory across hosts, by fabric handles.
  if (automatic && on_cpu && !config.topology.on_one_host()) {
    obstacle = "Buffer: CPU ranks on different hosts cannot share memory";
  } else if ((automatic || options.transport == ep::Transport::kSymmetric) &&
             can_share(symmetric)) {
    return;
  }
  // It has not run on more than one GPU, so GPUs take it only when asked to.
  const bool by_host = automatic ? on_cpu && ranks_per_host < config.geometry.ranks
                                 : options.transport == ep::Transport::kHierarchical;
  if (by_host && ranks_per_host > 1 && can_share(hierarchical)) return;
  try {
    use(std::make_unique<CollectiveTransport>(for_messages(config, 1)), make_packet_exchange,
        ep::Transport::kCollective);
  } catch (const Error& error) {
    if (obstacle.empty()) throw;
    throw Error(error.code(),
                concat(obstacle, "; and for the collective transport, ", error.what()));
  }
}

void BufferState::check_capture(const Checker& check, Stream stream) const {
  if (transport->can_be_captured() || !capturing(stream)) return;
  check.fail("the transport", "be symmetric, or fixed over NCCL, under graph capture",
             name_of(options.transport));
}

Exchange& BufferState::strategy(std::string_view operation) const {
  if (exchange_ == nullptr) {
    enter(operation).fail("the transport", "be one that makes plans",
                          "fixed, which serves experts and barrier alone");
  }
  return *exchange_;
}

Entry::Entry(const BufferState& state, std::string_view operation)
    : Checker(operation, "the buffer", state.options.device), use_(state.acquire(operation)) {
  if (state.transport == nullptr) fail("the buffer", "be usable", "one that was destroyed");
  if (state.lost_)
    throw ReportedError(state.lost_->code(), state.named(operation, state.lost_->what()));
}

std::string BufferState::named(std::string_view operation, std::string_view message) const {
  return concat(operation, " on rank ", geometry.rank, ": ", message);
}

/// Calls in one lane run one after another. A graph may be replayed on any stream, so a buffer that
/// has been captured has a lane of its own.
void BufferState::note_lane(Stream stream) const {
  constexpr std::uintptr_t kPerThreadStream = 2;  // cudaStreamPerThread
  auto lane = reinterpret_cast<std::uintptr_t>(stream.handle);
  if (transport->executor().captured) {
    lane = reinterpret_cast<std::uintptr_t>(this);
  } else if (!transport->on_gpu() || lane == kPerThreadStream) {
    lane = std::hash<std::thread::id>()(std::this_thread::get_id());
  }
  site_->lane.store(lane | 1U, std::memory_order_relaxed);
}

void BufferState::mark_lost(const Error& error) const {
  lost_ = error;
  site_->give_up(error.what());
}

void BufferState::handle_failure(std::string_view operation, Stream stream) const {
  try {
    throw;
  } catch (const DroppedCall& dropped) {
    // A graph would repeat the restart, so that is left to a later call.
    if (!capturing(stream)) {
      transport->restart(Reason::of(dropped.what()), false, stream);
      restarted_ = true;
    }
    throw DroppedCall(named(operation, dropped.what()));
  } catch (const Error& error) {
    mark_lost(error);
    throw ReportedError(error.code(), named(operation, error.what()));
  } catch (...) {
    mark_lost({ErrorCode::kPeerTimeout,
               concat("rank ", geometry.rank, " was interrupted in ", operation)});
    throw;
  }
}

void BufferState::set_up(std::string_view operation, const std::function<void()>& body) const {
  try {
    body();
  } catch (const Error& error) {
    if (error.code() == ErrorCode::kPeerTimeout) mark_lost(error);
    throw ReportedError(error.code(), named(operation, error.what()));
  }
}

void BufferState::refuse(std::string_view cause, Stream stream) const {
  const ExclusiveUse use = acquire("refuse");
  if (transport == nullptr || lost_) return;
  try {
    if (capturing(stream)) return;  // The peers do not wait for a call that is captured.
    transport->restart(Reason::of(concat("rank ", geometry.rank, " refused the call: ", cause)),
                       true, stream);
    restarted_ = true;
  } catch (const Error& error) {
    mark_lost({ErrorCode::kPeerTimeout, concat(error.what(), ", after ", cause)});
  }
}

void BufferState::refuse_and_throw(const Error& error, Stream stream) const {
  if (dynamic_cast<const ReportedError*>(&error) != nullptr) throw;
  refuse(error.what(), stream);
  throw ReportedError(error.code(), error.what());
}

void BufferState::close() const {
  detach_from_site();
  transport->close();
  if (lost_) return;
  try {
    transport->check_peers();
  } catch (const DroppedCall&) {  // NOLINT(bugprone-empty-catch): the peers are still there.
  } catch (const Error& error) {
    return mark_lost(error);
  }
  set_up("destroy", [&] { transport->leave(); });
}

void BufferState::destroy() {
  const auto free = [&] {
    exchange_.reset();
    std::unique_ptr<Transport> freed;
    const std::scoped_lock lock(site_->mutex);
    freed.swap(transport);
  };
  try {
    close();
  } catch (...) {
    free();
    throw;
  }
  free();
}

std::size_t BufferState::memory_bytes() const {
  const std::scoped_lock lock(site_->mutex);
  return transport == nullptr ? 0 : transport->memory_bytes();
}

void BufferState::check_outside(const Checker& check, std::string_view name,
                                const TensorView& view) const {
  const Regions& regions = transport->regions();
  const std::size_t span = regions.weights - regions.rows + (geometry.capacity * sizeof(float));
  if (overlaps({.data = regions.rows, .bytes = span}, view)) {
    check.fail(name, "lie outside the buffer", "an alias of its views");
  }
}

}  // namespace evenmoe::detail
