// What ep::Buffer's member functions share.
#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "comm/turn.hpp"
#include "core/message.hpp"
#include "ep/transport.hpp"
#include "ops/check.hpp"

namespace evenmoe::detail {

inline constexpr int kMaxPadding = 1 << 16;

/// NvS, for ranks that each send up to `picks`.
std::int64_t rows_on_rank(std::int64_t picks, std::int64_t local_experts, int padding, int ranks,
                          bool balanced);

/// The caller has checked that the options are in range and that a rank's rows fit an int.
Geometry geometry_for(const ep::BufferOptions& options, int rank, int ranks);

/// An operation's checks. While it exists, other threads are refused.
class Entry : public Checker {
 public:
  Entry(const BufferState& state, std::string_view operation);

 private:
  Turn turn_;
};

class BufferState {
 public:
  /// Collective. Throws on every rank if any has bad options, or they differ.
  BufferState(std::shared_ptr<comm::Team> members, const ep::BufferOptions& requested);

  /// Begins an operation. Throws if the buffer is in use, destroyed, or out of step with a peer.
  [[nodiscard]] Entry enter(std::string_view operation) const { return {*this, operation}; }
  [[nodiscard]] Turn take_turn(std::string_view operation) const {
    return {user_, operation, "the buffer"};
  }
  /// Collective: waits for the device, and for the ranks unless one is known to be lost.
  void close() const;

  /// Runs the part of an operation that involves peers, and names the operation in its errors.
  template <class Body>
  void exchange(std::string_view operation, Body body) const {
    try {
      body(*transport);
    } catch (const Error& error) {
      if (error.code() == ErrorCode::kPeerTimeout) lost_ = error.what();
      if (std::string_view(error.what()).starts_with(operation)) throw;
      throw Error(error.code(), concat(operation, " on rank ", geometry.rank, ": ", error.what()));
    }
  }

  /// The same for an operation that queues work.
  template <class Body>
  void exchange(const Call& call, Stream stream, Body body) const {
    const Entry entry = enter(call.name());
    check_capture(call.name(), stream);
    exchange(call.name(), [&](Transport& link) {
      link.begin(call);
      body(link);
      link.finish(stream);
    });
  }

  /// Throws if the tensor lies in the buffer's rows, scales or weights, which peers write.
  void check_outside(const Checker& check, std::string_view name, const TensorView& view) const;

  std::shared_ptr<comm::Team> team;
  ep::BufferOptions options;
  Geometry geometry;
  RowBytes bytes;
  std::unique_ptr<Transport> transport;  ///< Null once destroyed.

 private:
  friend class Entry;

  void check_peers() const;
  void check_capture(std::string_view operation, Stream stream) const;
  void choose_transport(int processors);

  mutable User user_;
  mutable std::string lost_;  ///< Set-up waits on the team, of which the transport knows nothing.
};

/// Checks the strides and place of a matrix whose type and shape are right.
Plane plane_to_send(const BufferState& state, const Checker& check, std::string_view name,
                    const TensorView& view);

/// Checks [tokens, H] rows to be sent, and returns them.
Plane rows_to_send(const BufferState& state, const Checker& check, const TensorView& x);

/// A tensor of experts, and the name that errors give it.
struct NamedTensor {
  std::string name;
  TensorView view;
};

/// For [E + B, ...] tensors.
std::vector<SlotTensor> slots_in_range(const BufferState& state, const Checker& check,
                                       std::span<const NamedTensor> tensors);

/// For this rank's [m, ...] tensors. With `reserved` the pool must hold them; without, the slots
/// have no address unless it does.
std::vector<SlotTensor> slots_in_pool(const BufferState& state, const Checker& check,
                                      std::span<const NamedTensor> tensors, PoolHalf half,
                                      bool reserved);

/// That it is fp32 and contiguous.
void check_gradient(const Checker& check, const NamedTensor& tensor);

}  // namespace evenmoe::detail
