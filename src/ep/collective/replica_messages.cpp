#include "ep/collective/replica_messages.hpp"

#include <algorithm>

namespace evenmoe::detail {
namespace {

struct Replica {
  int owner;
  int expert;  ///< Among the owner's.
  int holder;
  int slot;
};

/// For the slots in use, by ascending holder and slot.
template <class Visit>
void for_each_replica(const Geometry& geometry, std::span<const std::int32_t> table, Visit visit) {
  for (int entry = 0; entry < std::ssize(table); ++entry) {
    const int expert = table[entry];
    if (expert < 0 || expert >= geometry.experts) continue;
    visit(Replica{.owner = expert / geometry.local_experts,
                  .expert = expert % geometry.local_experts,
                  .holder = entry / geometry.slots,
                  .slot = entry % geometry.slots});
  }
}

}  // namespace

void add_replicas(Steps& batch, const Geometry& geometry, std::span<const std::int32_t> table,
                  std::span<const SlotTensor> tensors) {
  for_each_replica(geometry, table, [&](const Replica& replica) {
    const auto [owner, expert, holder, slot] = replica;
    if (geometry.shares_a_host(owner, holder)) return;
    for (const SlotTensor& tensor : tensors) {
      if (owner == geometry.rank) batch.send(holder, tensor.experts.row(expert), tensor.bytes);
      if (holder == geometry.rank) batch.receive(owner, tensor.slots.row(slot), tensor.bytes);
    }
  });
}

std::vector<SlotTensor> inboxes_at(std::byte* inbox, const Geometry& geometry,
                                   std::span<const SlotTensor> gradients) {
  // They are laid out like the slots, at a smaller scale and in whole floats.
  const std::size_t scale = sizeof(float) * geometry.slots;
  std::vector inboxes(gradients.begin(), gradients.end());
  for (SlotTensor& tensor : inboxes) {
    const std::size_t offset = tensor.slots.data - gradients.front().slots.data;
    tensor.slots.data = inbox + (offset / scale * sizeof(float));
  }
  return inboxes;
}

std::vector<GradientRound> gradient_rounds(const Geometry& geometry,
                                           std::span<const std::int32_t> table,
                                           std::span<const SlotTensor> gradients,
                                           std::span<const SlotTensor> inboxes) {
  std::vector<GradientRound> rounds;
  std::vector<std::size_t> taken(geometry.ranks);
  for_each_replica(geometry, table, [&](const Replica& replica) {
    const auto [owner, expert, holder, slot] = replica;
    rounds.resize(std::max(rounds.size(), taken[owner] + 1));
    GradientRound& round = rounds[taken[owner]++];
    if (owner == geometry.rank) round.entry = (holder * geometry.slots) + slot;
    if (geometry.shares_a_host(owner, holder)) return;
    for (std::size_t index = 0; index < gradients.size(); ++index) {
      const std::int64_t bytes = gradients[index].bytes;
      if (holder == geometry.rank) round.batch.send(owner, gradients[index].slots.row(slot), bytes);
      if (owner == geometry.rank) round.batch.receive(holder, inboxes[index].slots.data, bytes);
    }
  });
  return rounds;
}

}  // namespace evenmoe::detail
