// How the collective transport compares the ranks' calls: once a plan, in the batch of its counts.
// That is before any message whose size depends on the call, and the host waits for a plan anyway.
#pragma once

#include <cstdint>
#include <numeric>
#include <optional>
#include <utility>
#include <vector>

#include "ep/call.hpp"
#include "ep/messenger.hpp"

namespace evenmoe::detail {

class RollCall {
 public:
  /// Each array has a word for every rank. `on_host` is from Local::allocate_on_host().
  RollCall(Messenger& messenger, Device device, std::int32_t* on_device, std::int32_t* on_host)
      : messenger_(messenger),
        device_(device),
        on_device_(on_device),
        on_host_(on_host),
        rank_(messenger.communicator.rank()),
        ranks_(messenger.communicator.size()) {}

  /// One batch, with the ranks' calls and whatever `posts` posts.
  template <class Posts>
  void exchange(std::uint32_t call, Stream stream, Posts posts) {
    on_host_[rank_] = static_cast<std::int32_t>(call);
    messenger_.copy(on_device_ + rank_, on_host_ + rank_, 1, stream);
    messenger_.exchange(stream, [&] {
      posts();
      std::vector<int> all(ranks_);
      std::iota(all.begin(), all.end(), 0);
      messenger_.communicator.post(
          {comm::CollectiveType::kAllgather, std::move(all)},
          {.input = TensorView(on_device_ + rank_, DType::kInt32, {1}, device_),
           .output = TensorView(on_device_, DType::kInt32, {ranks_, 1}, device_)});
    });
    messenger_.copy(on_host_, on_device_, ranks_, stream);
  }

  /// Once the host has waited for that batch. Throws on every rank or on none.
  void compare() {
    for (int other = 0; other < ranks_ && !dissenter_; ++other) {
      if (on_host_[other] != on_host_[rank_]) dissenter_ = other;
    }
    check();
  }

  /// Throws if the calls have ever differed.
  void check() const {
    if (dissenter_) throw disagreement(call_on(rank_), call_on(*dissenter_));
  }

 private:
  [[nodiscard]] CallOnRank call_on(int rank) const {
    return {.word = static_cast<std::uint32_t>(on_host_[rank]), .rank = rank};
  }

  Messenger& messenger_;
  Device device_;
  std::int32_t* on_device_;
  std::int32_t* on_host_;
  int rank_;
  int ranks_;
  std::optional<int> dissenter_;
};

}  // namespace evenmoe::detail
