// What one rank does for an operation, whatever the back end.
#pragma once

#include <climits>
#include <span>
#include <vector>

#include "comm/collectives/device_ops.hpp"
#include "evenmoe/communicator.hpp"
#include "ops/arena.hpp"
#include "ops/check.hpp"

namespace evenmoe::detail {

/// A rank of a communicator.
struct RankInfo {
  int rank = 0;
  int size = 0;
  Device device;
};

/// The copies, the first messages, and once those are over the reductions and the last messages.
struct Steps {
  std::vector<CopyJob> copies;
  std::vector<comm::Message> first;
  std::vector<ReduceJob> reductions;
  std::vector<comm::Message> last;

  void append(const Steps& other);

  // These add first messages, unchecked. An empty one is left out.
  void send(int peer, void* data, std::size_t bytes);
  void receive(int peer, void* data, std::size_t bytes);
  /// In place: `all` has so many bytes for each rank.
  void all_gather(const RankInfo& self, void* all, std::size_t bytes);
};

// Each checks its arguments.
Steps collective_steps(const RankInfo& self, const comm::Collective& collective,
                       const comm::CollectiveTensors& tensors, Arena& arena);
Steps all_to_all_steps(const RankInfo& self, std::span<const int> team,
                       const comm::AllToAllTensors& tensors);
/// Its message may name this rank itself, which a link's must not.
Steps transfer_steps(const RankInfo& self, const comm::PointToPoint& transfer,
                     const TensorView& tensor);

/// Turns the messages between a rank and itself into copies.
void pair_own_messages(const RankInfo& self, Steps& steps);

/// That they are some, distinct, and from 0 to below `size`.
void check_ranks(const Checker& check, std::string_view name, std::span<const int> ranks,
                 int size = INT_MAX);

}  // namespace evenmoe::detail
