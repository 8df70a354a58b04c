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
    for (const SlotTensor& tensor : tensors) {
      if (owner == geometry.rank) batch.send(holder, tensor.experts.row(expert), tensor.bytes);
      if (holder == geometry.rank) batch.receive(owner, tensor.slots.row(slot), tensor.bytes);
    }
  });
}

std::vector<GradientRound> gradient_rounds(const Geometry& geometry,
                                           std::span<const std::int32_t> table,
                                           std::span<const SlotTensor> gradients,
                                           std::span<const SlotTensor> inboxes) {
  std::vector<GradientRound> rounds;
  std::vector<std::vector<int>> holders(geometry.ranks);
  for_each_replica(geometry, table, [&](const Replica& replica) {
    const auto [owner, expert, holder, slot] = replica;
    std::vector<int>& so_far = holders[owner];
    if (so_far.empty() || so_far.back() != holder) so_far.push_back(holder);
    rounds.resize(std::max(rounds.size(), so_far.size()));
    GradientRound& round = rounds[so_far.size() - 1];
    if (owner == geometry.rank) round.holder = holder;
    for (std::size_t index = 0; index < gradients.size(); ++index) {
      const std::int64_t bytes = gradients[index].bytes;
      if (holder == geometry.rank) round.batch.send(owner, gradients[index].slots.row(slot), bytes);
      if (owner == geometry.rank)
        round.batch.receive(holder, inboxes[index].slots.row(slot), bytes);
    }
  });
  return rounds;
}

}  // namespace evenmoe::detail
