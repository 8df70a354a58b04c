// What the transports over a team's link share: a progress engine, and memory of their own.
#pragma once

#include <cstddef>
#include <memory>

#include "comm/collectives/progress_engine.hpp"
#include "ep/transport.hpp"

namespace evenmoe::detail {

class MessageTransport : public Transport {
 public:
  /// The ranks share none of it.
  Allocation allocate(std::string_view operation, std::size_t bytes) override;
  /// The same, but it meets no peer.
  std::byte* allocate_alone(std::size_t bytes);

 protected:
  /// Collective, like the next.
  explicit MessageTransport(const TransportConfig& agreed);
  /// The engine sets the flag, which is on the host, if it aborts the link.
  void connect(AbortFlag flag);

  /// Zeros, which last as long as any queued work.
  template <class T>
  std::shared_ptr<T> keep(std::size_t count, bool on_host) {
    const std::size_t bytes = count * sizeof(T);
    const auto memory = on_host ? device_->allocate_on_host(bytes) : device_->allocate(bytes);
    resources_.memories.push_back(memory);
    return std::reinterpret_pointer_cast<T>(memory);
  }

  /// One batch, whose results the stream's later work sees.
  void transfer(Steps batch, Stream stream) const;

  std::shared_ptr<const DeviceOps> device_;
  std::shared_ptr<ProgressEngine> engine_;
};

}  // namespace evenmoe::detail
