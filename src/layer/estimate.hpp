// What a cluster would do with a routing, worked out on the host. These are for analysis, not for a
// step of a model: they take CPU tensors, block, and allocate their own scratch.
#pragma once

#include <cstdint>

#include "evenmoe/ep.hpp"
#include "evenmoe/tensor.hpp"

namespace evenmoe::detail {

/// As in ep::BufferOptions, with B = m.
struct RehearsalOptions {
  int experts = 0;
  int token_padding = 0;
  int copy_cost = 0;
  int ranks_per_host = 1;  ///< More than 1 for ep::Transport::kHierarchical.
  ep::Balance balance = ep::Balance::kExact;
};

/// Outputs, all contiguous int32.
struct Rehearsal {
  TensorView loads;            ///< [R, 3]: rows, rows with padding, and groups that have rows.
  TensorView experts_to_copy;  ///< [R, m]: the expert in each slot, or -1.
  TensorView tokens;           ///< [R, R]: the rows that a dispatch moves from each rank to each.
};

/// Runs every rank's planner in turn on [R, S, K] ids, and returns a buffer's rows (NvS). Unlike a
/// buffer it never numbers the rows of all ranks together, so R * NvS may exceed kMaxRows.
std::int64_t rehearse_plan(const TensorView& ids, const RehearsalOptions& options,
                           const Rehearsal& out);

inline constexpr std::int64_t kMaxPopularity = std::int64_t{1} << 32;

/// Fills int32 [T, K] ids: each token picks without replacement, in proportion to int64 [E]
/// `popularity`, from 1 to kMaxPopularity. Time grows with T * K, not with T * E.
void draw_routing(const TensorView& popularity, std::uint64_t seed, const TensorView& ids);

}  // namespace evenmoe::detail
