// The jobs that only the collective transport needs.
//
// A parcel is one token on its way to one rank, or that rank's reply: a row of elements, with a
// cell for each of the token's K picks. Its label says, by pick, which row of that rank wants it.
// A rank keeps its parcels in one array:
//
//   | to the other ranks, from the next one on | to itself | from the other ranks |
//
// So those that it sends are one run, and those that it opens another. To these jobs, and to a
// SendJob that packs or opens parcels, the array or the buffer's rows are those of a lone rank 0.
#pragma once

#include <cstdint>

#include "ep/jobs.hpp"

namespace evenmoe::detail {

/// From a plan's destinations to this rank's parcels. The peers are the real ones.
struct Addressing {
  Peers peers;
  const std::int32_t* dst = nullptr;
  SortJob sort;                    ///< Of the keys, as ids of R experts.
  std::int32_t* keys = nullptr;    ///< [N]: for a primary its rank's turn, and else -1.
  std::int32_t* places = nullptr;  ///< [N]: each pick's parcel, encoded as in `dst`.
  std::int32_t* labels = nullptr;  ///< [parcels, K]: a row, or kSkipped.
  std::int32_t* sizes = nullptr;   ///< [R]: parcels, by turn.

  [[nodiscard]] EVENMOE_HOST_DEVICE Destination destination(int slot) const {
    return Destination::decode(dst[slot], peers.geometry);
  }

  /// The token's first slot for the same rank. It is not taken on trust, since it bounds the array.
  [[nodiscard]] EVENMOE_HOST_DEVICE int primary_of(int slot, int rank) const {
    int first = slot - (slot % peers.geometry.top_k);
    while (first < slot && destination(first).rank != rank) ++first;
    return first;
  }
};

/// Before the sort.
struct KeyJob : Addressing {
  [[nodiscard]] EVENMOE_HOST_DEVICE int count() const { return sort.slots; }

  EVENMOE_HOST_DEVICE void step(int slot) const {
    const Geometry& geometry = peers.geometry;
    const int rank = destination(slot).rank;
    const bool primary = rank >= 0 && primary_of(slot, rank) == slot;
    keys[slot] = primary ? (rank + geometry.ranks - geometry.rank - 1) % geometry.ranks : -1;
  }
};

/// After the sort: an index for each slot, and then for each rank.
struct LabelJob : Addressing {
  [[nodiscard]] EVENMOE_HOST_DEVICE int count() const { return sort.slots + peers.geometry.ranks; }

  EVENMOE_HOST_DEVICE void step(int slot) const {
    if (slot >= sort.slots) return measure(slot - sort.slots);
    const int rank = destination(slot).rank;
    if (rank < 0) {
      places[slot] = ep::kSkipped;
      return;
    }
    const int primary = primary_of(slot, rank);
    const int parcel = sort.layout.slot_row[primary];
    places[slot] = slot == primary ? parcel : ~parcel;
    const int top_k = peers.geometry.top_k;
    for (int pick = 0; pick < top_k && slot == primary; ++pick) {
      const Destination to = destination(slot - (slot % top_k) + pick);
      labels[(parcel * top_k) + pick] = to.rank == rank ? to.row : ep::kSkipped;
    }
  }

  EVENMOE_HOST_DEVICE void measure(int turn) const {
    int parcels = 0;
    for (int index = 0; index < sort.layout.max_groups; ++index) {
      const Group group = sort.layout.groups[index];
      if (group.weight_index == turn) parcels += group.rows;
    }
    sizes[turn] = parcels;
  }
};

/// From the labels that have come, writes the links that a CollectJob follows. See Planning.
struct LinkJob {
  Peers peers;
  const std::int32_t* labels = nullptr;
  int parcels = 0;
  std::int32_t* next_row = nullptr;
  std::uint8_t* repeats = nullptr;

  [[nodiscard]] EVENMOE_HOST_DEVICE int count() const { return parcels; }

  EVENMOE_HOST_DEVICE void step(int parcel) const {
    const int top_k = peers.geometry.top_k;
    int first = -1;
    int later = -1;
    for (int pick = top_k - 1; pick >= 0; --pick) {
      const Destination to = Destination::decode(labels[(parcel * top_k) + pick], peers.geometry);
      if (to.rank < 0) continue;
      if (first >= 0) next_row[to.row] = first;
      first = to.row;
      ++later;
    }
    if (later > 0) repeats[first] = static_cast<std::uint8_t>(later);
  }
};

/// Puts each pick's weight in its cell.
struct PackWeightsJob {
  Peers peers;
  const std::int32_t* places = nullptr;
  int tokens = 0;
  Matrix weights;
  float* cells = nullptr;

  [[nodiscard]] EVENMOE_HOST_DEVICE int top_k() const { return peers.geometry.top_k; }
  [[nodiscard]] EVENMOE_HOST_DEVICE int count() const { return tokens * top_k(); }
  /// Null for a skipped pick.
  [[nodiscard]] EVENMOE_HOST_DEVICE float* cell(int slot) const {
    const Destination to = Destination::decode(places[slot], peers.geometry);
    return to.rank < 0 ? nullptr : cells + (to.row * top_k()) + (slot % top_k());
  }
};

/// A parcel's reply is the sum of its rows, as a FoldJob makes it. A lone row goes without its
/// weight, which saves a rounding.
struct ReplyJob : Combining {
  const std::int32_t* labels = nullptr;
  int parcels = 0;
  Plane replies;
  float* reply_weights = nullptr;  ///< The cells. Only a token's own rank knows if it needs them.
};

/// A GatherJob whose rows are the replies, and whose weights are their cells.
struct SumRepliesJob : Combining {
  const std::int32_t* places = nullptr;

  [[nodiscard]] EVENMOE_HOST_DEVICE float weight(const Destination& from, int pick) const {
    return from.rank < 0 ? 0.0F : row_weights[(from.row * peers.geometry.top_k) + pick];
  }
};

}  // namespace evenmoe::detail
