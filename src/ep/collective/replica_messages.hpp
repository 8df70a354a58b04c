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

/// How many slots' gradients an owner takes at once: one, or all of a rank's.
int inbox_slots(const Geometry& geometry);

/// The inbox of each tensor whose gradient slots lie in the `bytes` from `start`. They follow
/// those.
std::vector<SlotTensor> inboxes_after(const Geometry& geometry, std::byte* start, std::size_t bytes,
                                      std::span<const SlotTensor> gradients);

struct GradientRound {
  Steps batch;
  int entry = -1;  ///< In the table, the first of the inbox_slots() that this rank adds, if any.
};

/// In round j each owner takes the j-th run of inbox_slots() slots that holds a replica of its own.
/// So it adds them by ascending rank and slot.
std::vector<GradientRound> gradient_rounds(const Geometry& geometry,
                                           std::span<const std::int32_t> table,
                                           std::span<const SlotTensor> gradients,
                                           std::span<const SlotTensor> inboxes);

}  // namespace evenmoe::detail
