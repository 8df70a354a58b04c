// What ep::Buffer's member functions share.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "comm/exclusive_use.hpp"
#include "core/message.hpp"
#include "ep/exchange.hpp"
#include "ep/options.hpp"
#include "ops/check.hpp"

namespace evenmoe::detail {

/// An operation's checks. While it exists, other threads are refused.
class Entry : public Checker {
 public:
  Entry(const BufferState& state, std::string_view operation);

 private:
  ExclusiveUse use_;
};

class BufferState {
 public:
  /// Collective. Throws on every rank if any has bad options, or they differ.
  BufferState(std::shared_ptr<comm::Team> team, const ep::BufferOptions& requested);
  BufferState(const BufferState&) = delete;
  BufferState& operator=(const BufferState&) = delete;
  ~BufferState() { detach_from_site(); }

  /// Begins an operation. Throws if the buffer is in use, destroyed, or has lost a peer.
  [[nodiscard]] Entry enter(std::string_view operation) const { return {*this, operation}; }
  [[nodiscard]] ExclusiveUse acquire(std::string_view operation) const {
    return {user_, operation, "the buffer"};
  }
  /// Collective: waits for the device, and for the ranks unless one is known to be lost. Frees the
  /// transport even if that fails.
  void destroy();
  /// Any thread may ask, at any time.
  [[nodiscard]] std::size_t memory_bytes() const;

  /// Runs the part of an operation that involves peers, and names the operation in its errors.
  template <class Body>
  void with_peers(std::string_view operation, Stream stream, Body body) const {
    try {
      transport->check_peers();
      body();
    } catch (...) {
      handle_failure(operation, stream);
    }
  }

  /// The same for an operation that queues work.
  template <class Body>
  void queue(const Call& call, Stream stream, Body body) const {
    const Entry entry = enter(call.name());
    check_capture(entry, stream);
    note_lane(stream);
    with_peers(call.name(), stream, [&] {
      transport->begin(call);
      body();
      transport->end(stream);
    });
    if (transport->executor().captured) note_lane(stream);
    restarted_ = restarted_ && (call.name() == "prefetch" || capturing(stream));
  }

  /// The same for one that follows a plan. The body is given the strategy for that.
  template <class Body>
  void exchange(const Call& call, Stream stream, Body body) const {
    Exchange& planned = strategy(call.name());
    queue(call, stream, [&] { body(planned); });
  }

  /// See Exchange.
  [[nodiscard]] std::int32_t* primary_rows() const {
    return exchange_ ? exchange_->primary_rows() : nullptr;
  }

  [[nodiscard]] bool capturing(Stream stream) const {
    return transport->executor().capturing(stream);
  }

  /// Runs a step of set-up, which fails on all ranks alike.
  void set_up(std::string_view operation, const std::function<void()>& body) const;

  /// See ep::Buffer::refuse().
  void refuse(std::string_view cause, Stream stream) const;
  /// In the handler of an operation's Error: refuses the call unless the peers know, and throws.
  [[noreturn]] void refuse_and_throw(const Error& error, Stream stream) const;

  /// Whether a call has been dropped, and none made since. A peer's late rows may then still land.
  [[nodiscard]] bool restarted() const { return restarted_; }

  /// Throws if the tensor lies in the buffer's rows, scales or weights, which peers write.
  void check_outside(const Checker& check, std::string_view name, const TensorView& view) const;

  ep::BufferOptions options;
  Geometry geometry;
  RowBytes bytes;
  std::unique_ptr<Transport> transport;  ///< Null once destroyed.

 private:
  friend class Entry;

  /// In the handler of whatever an exchange has thrown. Unless the call is dropped on all ranks,
  /// they are nobody knows where in it, so the buffer is lost.
  [[noreturn]] void handle_failure(std::string_view operation, Stream stream) const;
  /// The team's waits ask no more about the transport.
  void detach_from_site() const;
  void close() const;
  void mark_lost(const Error& error) const;
  [[nodiscard]] std::string named(std::string_view operation, std::string_view message) const;
  void note_lane(Stream stream) const;
  void check_capture(const Checker& check, Stream stream) const;
  [[nodiscard]] Exchange& strategy(std::string_view operation) const;
  void connect(const TransportConfig& config);

  std::unique_ptr<Exchange> exchange_;  ///< Null with the fixed transport.
  mutable User user_;
  std::shared_ptr<WaitSite> site_;
  mutable std::optional<Error> lost_;
  mutable bool restarted_ = false;
};

/// Checks the strides and place of a matrix whose type and shape are right.
Plane plane_to_send(const BufferState& state, const Checker& check, std::string_view name,
                    const TensorView& view);

/// That x has the buffer's type and width, and no more tokens than it takes.
void check_rows(const BufferState& state, const Checker& check, const TensorView& x);
/// Checks [tokens, H] rows to be sent, and returns them.
Plane rows_to_send(const BufferState& state, const Checker& check, const TensorView& x);

}  // namespace evenmoe::detail
