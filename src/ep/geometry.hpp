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
  int max_replicas = 0;  ///< On one rank; 0 if any number. Otherwise it equals `slots`.
  int top_k = 0;
  int picks = 0;  ///< The most that a rank sends.
  int padding = 0;
  int capacity = 0;
  int copy_cost = 0;
  /// A host is a run of so many ranks. It is 1 unless the transport is hierarchical.
  int ranks_per_host = 1;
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

  [[nodiscard]] EVENMOE_HOST_DEVICE int hosts() const { return ranks / ranks_per_host; }
  [[nodiscard]] EVENMOE_HOST_DEVICE int host_of(int of_rank) const {
    return of_rank / ranks_per_host;
  }
  /// Whether some ranks are nearer to each other than others.
  [[nodiscard]] EVENMOE_HOST_DEVICE bool has_two_levels() const {
    return ranks_per_host > 1 && ranks_per_host < ranks;
  }
  [[nodiscard]] bool shares_a_host(int one, int other) const {
    return ranks_per_host > 1 && host_of(one) == host_of(other);
  }
  [[nodiscard]] int first_rank_of_host() const { return host_of(rank) * ranks_per_host; }
  /// This rank's counterpart on each host. Ring order starts at the next host, so that all do not
  /// send to one at once. This rank is last.
  [[nodiscard]] int ring_rank(int position) const {
    return (rank + ((1 + position) * ranks_per_host)) % ranks;
  }

  /// With each host as one rank, whose rows are those of its ranks back to back. A Destination then
  /// names a host, and a row that within_host() decodes further.
  [[nodiscard]] Geometry among_hosts() const {
    return seen_as(host_of(rank), hosts(), capacity * ranks_per_host);
  }
  [[nodiscard]] Geometry within_host() const {
    return seen_as(rank % ranks_per_host, ranks_per_host, capacity);
  }
  [[nodiscard]] Geometry seen_as(int own, int count, int rows) const {
    Geometry other = *this;
    other.rank = own;
    other.ranks = count;
    other.capacity = rows;
    other.ranks_per_host = 1;
    return other;
  }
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
