// The routers that top_k.cuh takes. Kernel choice reads this too.
#pragma once

#include "core/jobs/forward.hpp"

namespace evenmoe::detail::gpu {

inline constexpr int kMaxKeysInLane = 16;

inline bool fits_registers(const RouteJob& job) {
  constexpr int kLanes = 32;
  return job.top_k <= kLanes && job.experts <= kMaxKeysInLane * kLanes;
}

/// Whether, besides, the logits alone rank the experts.
inline bool is_plain(const RouteJob& job) {
  return fits_registers(job) && job.bias.data == nullptr && job.options.groups == 1;
}

}  // namespace evenmoe::detail::gpu
