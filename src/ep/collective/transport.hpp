// The transport over a team's link: ranks send each other batches of messages, and every device job
// stays on its own host. With one rank to a host it is the collective transport. With more it is
// the hierarchical one, and those ranks address each other's buffers and pools. Their barriers are
// messages too, so no device job waits, and every wait ends as the link's do.
//
// Every call opens with the same handshake, before any message whose size depends on the call: an
// all-gather of the ranks' headers and of their counts of picks, which a plan needs anyway. A rank
// that refuses its call sends these too, with its reason, and does not wait. So all ranks drop such
// a call at the same place, and no message is left unmatched.
#pragma once

#include <cstdint>
#include <list>
#include <memory>
#include <vector>

#include "ep/collective/message_transport.hpp"
#include "ep/collective/routes.hpp"
#include "ep/exchange.hpp"

namespace evenmoe::detail {

class CollectiveTransport final : public MessageTransport {
 public:
  /// Collective.
  explicit CollectiveTransport(const TransportConfig& agreed);
  ~CollectiveTransport() override;

  Allocation allocate(std::string_view operation, std::size_t bytes) override;
  void barrier(Stream stream) override;
  void check_peers() const override { engine_->check(); }
  void leave() override;
  [[nodiscard]] bool pool_has_inbox() const override { return true; }

  /// This host's ranks, for the jobs that reach them. To peers() no other rank is in reach.
  [[nodiscard]] Peers host_peers() const;
  /// Adds messages by which later work starts only once the earlier work of this host is done. The
  /// call must be open.
  [[nodiscard]] Steps with_host_barrier(Steps batch) const;
  void host_barrier(Stream stream);

  /// As transfer(), and the device learns of an abort.
  void post(Steps batch, Stream stream);
  /// Queues a copy of experts_to_copy to the host, where it lasts until the next.
  std::span<const std::int32_t> fetch_slot_table(const std::int32_t* table, Stream stream) const;
  void wait_for_device(Stream stream) const;

  /// The handshake of a call that does not plan, unless that is done. Throws DroppedCall on every
  /// rank or on none. Returns whether all ranks know their plan's route.
  bool open_call(Stream stream, bool knows_route = true);
  [[nodiscard]] bool call_is_open() const { return open_call_ == calls(); }
  /// A plan's handshake is this, and then measure_route() if the transport is stream-ordered.
  void open_plan(CountsGather& counts, Stream stream);
  /// On the device: how many packets this rank has for each host, in ring order.
  [[nodiscard]] std::int32_t* packet_counts() const { return sizes_; }
  /// Exchanges those, and waits for the device.
  Route measure_route(bool by_pick, Stream stream);

 private:
  /// A refusal's messages have memory of their own, so that any number can be under way.
  struct Refusal {
    std::vector<std::byte> memory;
    std::unique_ptr<comm::Batch> batch;
  };

  void announce_restart(const Reason& reason, bool refused, Stream stream) override;
  void post_handshake(const CallHeader& header, CountsGather& counts, Stream stream);
  void post_handshake(const CallHeader& header, Stream stream);
  void post_refusal(const CallHeader& header);
  void post_sizes(Stream stream);
  void compare_headers(Stream stream);
  /// Between the host and the device, in either direction.
  template <class T>
  void copy(T* to, const T* from, std::size_t count, Stream stream) const;

  CallHeader* headers_ = nullptr;  ///< [R]
  std::int32_t* sizes_ = nullptr;  ///< [2, hosts]: packets sent and received.
  CallHeader* host_headers_ = nullptr;
  std::int32_t* host_sizes_ = nullptr;
  std::int32_t* host_table_ = nullptr;
  std::shared_ptr<std::uint32_t> aborted_;  ///< On the host. The engine sets it.

  std::int64_t host_stride_ = 0;  ///< Bytes to the buffer of the host's next rank.
  std::uint32_t handshakes_ = 0;
  std::uint64_t open_call_ = 0;
  bool all_know_route_ = true;
  std::list<Refusal> refusals_;
};

/// Collective. Tokens travel as packets, one message to each other host.
std::unique_ptr<Exchange> make_packet_exchange(CollectiveTransport& transport);

}  // namespace evenmoe::detail
