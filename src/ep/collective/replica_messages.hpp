// The messages that fill the pool's slots, and that bring their gradients home. They go straight
// from one tensor to the other, and ranks that share a host need none. `table` is experts_to_copy,
// on the host.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "comm/collectives/steps.hpp"
#include "ep/jobs.hpp"

namespace evenmoe::detail {

void add_replicas(Steps& batch, const Geometry& geometry, std::span<const std::int32_t> table,
                  std::span<const SlotTensor> tensors);

/// Room for one replica's gradient of each tensor, in a B-th of the bytes of their slots.
std::vector<SlotTensor> inboxes_at(std::byte* inbox, const Geometry& geometry,
                                   std::span<const SlotTensor> gradients);

struct GradientRound {
  Steps batch;
  int entry = -1;  ///< In the table, the slot that this rank adds, if any.
};

/// In round j each owner takes its j-th replica. So it adds them by ascending rank and slot.
std::vector<GradientRound> gradient_rounds(const Geometry& geometry,
                                           std::span<const std::int32_t> table,
                                           std::span<const SlotTensor> gradients,
                                           std::span<const SlotTensor> inboxes);

}  // namespace evenmoe::detail
