// From the planner's result to the row of each pick, and the links between a token's rows.
#pragma once

#include <cstdint>

#include "ep/jobs.hpp"

namespace evenmoe::detail {

/// For one of this rank's slots. `primary` is left for the caller to decide.
EVENMOE_HOST_DEVICE Destination place(const Planning& job, int slot) {
  const int sorted_row = job.sort.layout.slot_row[slot];
  const int expert = job.sort.expert_of(slot);
  if (expert < 0) return {};
  Segment segment = job.segments[expert];
  while (sorted_row >= segment.end) segment = job.segments[segment.next];
  return {.rank = segment.rank, .row = sorted_row + segment.shift};
}

/// Tells a pick's rank how many `later` picks of the token go there too, and the first one's row.
/// Without symmetric memory, `fanout` is null and the rank works that out for itself.
EVENMOE_HOST_DEVICE void link_row(const Planning& job, const Destination& to, int later,
                                  int next_row) {
  if (to.rank < 0 || later == 0 || job.fanout == nullptr) return;
  job.peers.on(to.rank, job.next_row)[to.row] = next_row;
  if (to.primary) job.peers.on(to.rank, job.fanout)[to.row] = static_cast<std::uint8_t>(later);
}

EVENMOE_HOST_DEVICE void name_primary(const Planning& job, const Destination& to, int row) {
  if (to.rank >= 0 && job.primary_row != nullptr)
    job.peers.on(to.rank, job.primary_row)[to.row] = row;
}

/// Follows those links on the receiving rank, into dup_loffs.
EVENMOE_HOST_DEVICE void list_duplicates(const Planning& job, const Duplicates& group) {
  for (int member = 0, row = group.primary; member < group.count; ++member) {
    row = job.next_row[row];
    job.request.plan.dup_loffs[group.start + member] = row;
  }
}

}  // namespace evenmoe::detail
