#include "ep/collective/replica_messages.hpp"

#include <algorithm>
#include <utility>

namespace evenmoe::detail {

int ReplicaMessages::owner_at(int entry) const {
  const int expert = table_[entry];
  return expert >= 0 && expert < geometry_.experts ? expert / geometry_.local_experts : -1;
}

void ReplicaMessages::post_copy(int sender, const std::byte* from, int receiver,
                                const std::byte* to, std::int64_t bytes) const {
  if (sender != geometry_.rank && receiver != geometry_.rank) return;
  std::vector team{sender};
  if (receiver != sender) team.push_back(receiver);
  communicator_.post({comm::CollectiveType::kSendRecv, std::move(team), {.root = sender}},
                     {.input = TensorView(from, DType::kUInt8, {bytes}, device_),
                      .output = TensorView(to, DType::kUInt8, {bytes}, device_)});
}

void ReplicaMessages::post_replicas(std::span<const SlotTensor> tensors) const {
  for (int entry = 0; entry < std::ssize(table_); ++entry) {
    const int owner = owner_at(entry);
    if (owner < 0) continue;
    for (const SlotTensor& tensor : tensors) {
      post_copy(owner, tensor.experts.row(table_[entry] % geometry_.local_experts),
                entry / geometry_.slots, tensor.slots.row(entry % geometry_.slots), tensor.bytes);
    }
  }
}

std::vector<ReplicaMessages::Round> ReplicaMessages::rounds() const {
  std::vector<Round> all;
  std::vector<std::vector<int>> borrowers(geometry_.ranks);
  for (int entry = 0; entry < std::ssize(table_); ++entry) {
    const int owner = owner_at(entry);
    if (owner < 0) continue;
    const int borrower = entry / geometry_.slots;
    std::vector<int>& ranks = borrowers[owner];
    if (ranks.empty() || ranks.back() != borrower) ranks.push_back(borrower);
    all.resize(std::max(all.size(), ranks.size()));
    Round& round = all[ranks.size() - 1];
    round.entries.push_back(entry);
    if (owner == geometry_.rank) round.borrower = borrower;
  }
  return all;
}

void ReplicaMessages::post_gradients(const Round& round, std::span<const SlotTensor> gradients,
                                     std::span<const SlotTensor> inboxes) const {
  for (const int entry : round.entries) {
    const int slot = entry % geometry_.slots;
    for (std::size_t index = 0; index < gradients.size(); ++index) {
      post_copy(entry / geometry_.slots, gradients[index].slots.row(slot), owner_at(entry),
                inboxes[index].slots.row(slot), gradients[index].bytes);
    }
  }
}

}  // namespace evenmoe::detail
