// The messages that fill the pool's slots, and that bring their gradients home. They go straight
// from one tensor to the other. `table` is experts_to_copy, on the host.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "comm/collectives/steps.hpp"
#include "ep/jobs.hpp"

namespace evenmoe::detail {

void add_replicas(Steps& batch, const Geometry& geometry, std::span<const std::int32_t> table,
                  std::span<const SlotTensor> tensors);

struct GradientRound {
  Steps batch;
  int holder = -1;  ///< The rank whose slots this one receives, if any.
};

/// In round j each owner takes the slots of the j-th rank that holds its replicas, into the same
/// slots of its inboxes. So it adds them by ascending rank, and needs room for one rank's.
std::vector<GradientRound> gradient_rounds(const Geometry& geometry,
                                           std::span<const std::int32_t> table,
                                           std::span<const SlotTensor> gradients,
                                           std::span<const SlotTensor> inboxes);

}  // namespace evenmoe::detail
