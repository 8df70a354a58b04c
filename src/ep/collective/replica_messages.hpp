// The messages that fill the pool's slots over the collective transport, and that bring their
// gradients home. They go straight from one tensor to the other.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "ep/jobs.hpp"
#include "evenmoe/communicator.hpp"

namespace evenmoe::detail {

class ReplicaMessages {
 public:
  /// In round j each owner takes the slots of its j-th borrower. So it adds them by ascending rank,
  /// and needs room for one rank's.
  struct Round {
    std::vector<int> entries;  ///< Of the table, for all owners.
    int borrower = -1;         ///< Of this rank's experts, if any.
  };

  /// `table` is experts_to_copy, on the host.
  ReplicaMessages(comm::Communicator& communicator, Device device, const Geometry& geometry,
                  std::span<const std::int32_t> table)
      : communicator_(communicator), device_(device), geometry_(geometry), table_(table) {}

  void post_replicas(std::span<const SlotTensor> tensors) const;

  [[nodiscard]] std::vector<Round> rounds() const;
  /// From a borrower's slots into the same slots of the owner's inboxes.
  void post_gradients(const Round& round, std::span<const SlotTensor> gradients,
                      std::span<const SlotTensor> inboxes) const;

 private:
  /// -1 for an idle slot.
  [[nodiscard]] int owner_at(int entry) const;
  void post_copy(int sender, const std::byte* from, int receiver, const std::byte* to,
                 std::int64_t bytes) const;

  comm::Communicator& communicator_;
  Device device_;
  const Geometry& geometry_;
  std::span<const std::int32_t> table_;
};

}  // namespace evenmoe::detail
