// How the collective transport compares the ranks' calls. Every call opens with the same messages,
// before any whose size depends on the call: each rank's signature, and its counts of picks. A plan
// needs those anyway. A rank that refuses its call sends them too, with its reason, and does not
// wait. So all ranks drop such a call at the same place, and no message is left unmatched.
#pragma once

#include <cstdint>
#include <list>
#include <memory>
#include <vector>

#include "ep/collective/channel.hpp"

namespace evenmoe::detail {

class Handshake {
 public:
  /// `on_device` has an CallHeader for every rank.
  Handshake(Channel& channel, const DeviceOps& local, Device device, CallHeader* on_device);
  Handshake(const Handshake&) = delete;
  Handshake(Handshake&&) = delete;
  Handshake& operator=(const Handshake&) = delete;
  Handshake& operator=(Handshake&&) = delete;
  ~Handshake();

  /// Where a HeaderJob puts this rank's.
  [[nodiscard]] CallHeader* own() const { return on_device_ + channel_.communicator.rank(); }
  /// What the device's copies may still use.
  [[nodiscard]] std::shared_ptr<const void> memory() const { return on_host_; }

  /// One batch, with the ranks' answers and the counts that `post_counts` posts.
  template <class Posts>
  void exchange(Stream stream, Posts post_counts) {
    finish_refusals();
    channel_.exchange(stream, [&] {
      post_counts();
      post_answers();
    });
    const std::size_t bytes = channel_.communicator.size() * sizeof(CallHeader);
    channel_.copy(on_host_.get(), on_device_, bytes / sizeof(std::int32_t), stream);
  }

  /// Once the host has waited for that batch. Throws DroppedCall on every rank or on none. Returns
  /// whether all ranks know their plan's route.
  [[nodiscard]] bool compare() const;

  /// Over a link on the host, in place of exchange(): it starts the same messages, from memory of
  /// their own, so that any number of refusals can be under way.
  void refuse(const CallHeader& answer, std::size_t count_bytes);

 private:
  struct Refusal {
    std::vector<std::byte> memory;
    std::unique_ptr<comm::Batch> batch;
  };

  static void keep_for_good(std::list<Refusal>& refusals);
  void post_answers();
  void finish_refusals();

  Channel& channel_;
  Device device_;
  CallHeader* on_device_;
  std::shared_ptr<CallHeader> on_host_;
  std::list<Refusal> refusals_;
};

}  // namespace evenmoe::detail
