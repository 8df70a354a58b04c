#pragma once

#include "core/portability.hpp"
#include "evenmoe/ep.hpp"

namespace evenmoe::detail {

/// The sizes of an exchange, as one rank sees it. ranks * capacity fits an int.
struct Geometry {
  int rank = 0;
  int ranks = 0;
  int experts = 0;
  int local_experts = 0;
  int slots = 0;
  int top_k = 0;
  int picks = 0;  ///< The most that a rank sends.
  int padding = 0;
  int capacity = 0;
  int copy_cost = 0;
  ep::Balance balance = ep::Balance::kExact;
  bool local_groups = false;

  [[nodiscard]] EVENMOE_HOST_DEVICE int groups() const { return experts + slots; }
  /// The groups that a plan's tables list, and the one at a place in them.
  [[nodiscard]] EVENMOE_HOST_DEVICE int listed_groups() const {
    return (local_groups ? local_experts : experts) + slots;
  }
  [[nodiscard]] EVENMOE_HOST_DEVICE int listed_group(int entry) const {
    if (!local_groups) return entry;
    return entry + (entry < local_experts ? first_expert(rank) : experts - local_experts);
  }
  [[nodiscard]] EVENMOE_HOST_DEVICE int first_expert(int of_rank) const {
    return of_rank * local_experts;
  }
  [[nodiscard]] EVENMOE_HOST_DEVICE bool is_home(int of_rank, int expert) const {
    return expert >= first_expert(of_rank) && expert < first_expert(of_rank + 1);
  }
  /// Ring order starts at the next rank, so that all do not send to one at once. This rank is last.
  [[nodiscard]] int ring_rank(int position) const { return (rank + 1 + position) % ranks; }
};

/// Where a plan sends one pick.
struct Destination {
  int rank = -1;  ///< -1 for a skipped pick.
  int row = 0;
  bool primary = false;

  /// From an entry of Plan::dst. One that no plan holds counts as skipped.
  static EVENMOE_HOST_DEVICE Destination decode(std::int32_t entry, const Geometry& geometry) {
    const int place = entry < 0 ? ~entry : entry;
    if (place >= geometry.ranks * geometry.capacity) return {};
    return {
        .rank = place / geometry.capacity, .row = place % geometry.capacity, .primary = entry >= 0};
  }

  [[nodiscard]] EVENMOE_HOST_DEVICE std::int32_t encode(const Geometry& geometry) const {
    if (rank < 0) return ep::kSkipped;
    const int place = (rank * geometry.capacity) + row;
    return primary ? place : ~place;
  }
};

}  // namespace evenmoe::detail
