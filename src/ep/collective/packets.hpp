// The jobs that only the packet exchange needs.
//
// A packet is one token on its way to one host, or that host's reply. It goes to the sender's
// counterpart there, which unpacks it into the rows of the host's ranks. Unless the transport is
// hierarchical, every rank is a host.
//
// A packet is one run of bytes, so that all those for a host are one message: the row's elements,
// any scales, a weight for each of the token's K picks and, on the way out, a label that says by
// pick which row wants it. A rank keeps its packets in one array:
//
//   | to the other hosts, from the next one on | to its own | from the other hosts |
//
// So those that it sends are one run, and those that it unpacks another. To the jobs that fill or
// read the array, it is the rows of a lone rank 0. To those that follow labels, the peers are the
// ranks of this host.
#pragma once

#include <cstdint>

#include "ep/jobs.hpp"

namespace evenmoe::detail {

/// The parts of a run of packets. Each plane's stride is a whole packet.
struct Packets {
  Plane elements;
  Plane scales;
  Plane weights;
  Plane labels;

  [[nodiscard]] EVENMOE_HOST_DEVICE float& weight(std::int64_t packet, int pick) const {
    return reinterpret_cast<float*>(weights.row(packet))[pick];
  }
  [[nodiscard]] EVENMOE_HOST_DEVICE std::int32_t& label(std::int64_t packet, int pick) const {
    return reinterpret_cast<std::int32_t*>(labels.row(packet))[pick];
  }
};

/// From a plan's destinations to this rank's packets. Its ranks are the hosts.
struct Addressing {
  Peers peers;
  const std::int32_t* dst = nullptr;
  SortJob sort;                    ///< Of the keys, as ids of an expert for each host.
  std::int32_t* keys = nullptr;    ///< [N]: for a primary its rank's place in ring order; else -1.
  std::int32_t* places = nullptr;  ///< [N]: each pick's packet, encoded as in `dst`.
  std::int32_t* labels = nullptr;  ///< [packets, K]: a row, or kSkipped.
  std::int32_t* sizes = nullptr;   ///< [hosts]: packets, in ring order.
  bool by_pick = false;            ///< Every pick is a primary, with a packet of its own.

  [[nodiscard]] EVENMOE_HOST_DEVICE Destination destination(int slot) const {
    return Destination::decode(dst[slot], peers.geometry);
  }

  /// The token's first slot for the same rank. It is not taken on trust, since it bounds the array.
  [[nodiscard]] EVENMOE_HOST_DEVICE int primary_of(int slot, int rank) const {
    int first = by_pick ? slot : slot - (slot % peers.geometry.top_k);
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
    const int packet = sort.layout.slot_row[primary];
    places[slot] = slot == primary ? packet : ~packet;
    const int top_k = peers.geometry.top_k;
    for (int pick = 0; pick < top_k && slot == primary; ++pick) {
      const int other = slot - (slot % top_k) + pick;
      const Destination to = destination(other);
      const bool carried = by_pick ? other == slot : to.rank == rank;
      labels[(packet * top_k) + pick] = carried ? to.row : ep::kSkipped;
    }
  }

  EVENMOE_HOST_DEVICE void measure(int position) const {
    int packets = 0;
    for (int index = 0; index < sort.layout.max_groups; ++index) {
      const Group group = sort.layout.groups[index];
      if (group.weight_index == position) packets += group.rows;
    }
    sizes[position] = packets;
  }
};

/// From the labels that have come, writes the links that a CollectJob follows. See Planning.
struct LinkJob {
  Peers peers;
  const std::int32_t* labels = nullptr;
  int packets = 0;
  std::int32_t* next_row = nullptr;
  std::uint8_t* fanout = nullptr;

  [[nodiscard]] EVENMOE_HOST_DEVICE int count() const { return packets; }

  EVENMOE_HOST_DEVICE void step(int packet) const {
    const int top_k = peers.geometry.top_k;
    const auto destination = [&](int pick) {
      return Destination::decode(labels[(packet * top_k) + pick], peers.geometry);
    };
    for (int pick = 0; pick < top_k; ++pick) {
      const Destination to = destination(pick);
      if (to.rank < 0) continue;
      bool primary = true;
      int later = 0;
      for (int other = 0; other < top_k; ++other) {
        const Destination next = destination(other);
        if (other == pick || next.rank != to.rank) continue;
        primary = primary && other > pick;
        if (other > pick && later++ == 0) peers.on(to.rank, next_row)[to.row] = next.row;
      }
      if (primary && later > 0)
        peers.on(to.rank, fanout)[to.row] = static_cast<std::uint8_t>(later);
    }
  }
};

/// Puts each pick's weight, and each primary's label, in its packet.
struct PackMetadataJob {
  Peers peers;
  Packets packets;
  const std::int32_t* places = nullptr;
  const std::int32_t* labels = nullptr;
  int tokens = 0;
  Matrix weights;  ///< May be absent.

  [[nodiscard]] EVENMOE_HOST_DEVICE int count() const { return tokens * peers.geometry.top_k; }

  /// `load` reads an element of a matrix as a float.
  template <class Load>
  EVENMOE_HOST_DEVICE void step(int slot, Load load) const {
    const int top_k = peers.geometry.top_k;
    const Destination to = Destination::decode(places[slot], peers.geometry);
    if (to.rank < 0) return;
    if (weights.data != nullptr) {
      packets.weight(to.row, slot % top_k) = load(weights, slot / top_k, slot % top_k);
    }
    for (int pick = 0; pick < top_k && to.primary; ++pick) {
      packets.label(to.row, pick) = labels[(to.row * top_k) + pick];
    }
  }
};

/// Takes the labels out of the packets that have come.
struct UnpackLabelsJob {
  Peers peers;
  Packets received;
  int packets = 0;
  std::int32_t* labels = nullptr;

  [[nodiscard]] EVENMOE_HOST_DEVICE int count() const { return packets * peers.geometry.top_k; }

  EVENMOE_HOST_DEVICE void step(int index) const {
    labels[index] = received.label(index / peers.geometry.top_k, index % peers.geometry.top_k);
  }
};

/// A packet's reply is the sum of its rows, as a LocalReduceJob makes it, with their weights. A
/// lone row is not multiplied by its weight yet, which saves a rounding.
struct ReplyJob : Combining {
  const std::int32_t* labels = nullptr;
  int packets = 0;
  Packets replies;

  [[nodiscard]] EVENMOE_HOST_DEVICE const std::byte* row(const Destination& from) const {
    return peers.on(from.rank, rows.row(from.row));
  }
  [[nodiscard]] EVENMOE_HOST_DEVICE float weight(const Destination& from) const {
    return peers.on(from.rank, row_weights)[from.row];
  }
};

/// A GatherJob that reads replies. Of `rows` it takes only the bytes of one.
struct SumRepliesJob : Combining {
  const std::int32_t* places = nullptr;
  Packets replies;

  [[nodiscard]] EVENMOE_HOST_DEVICE float weight(const Destination& from, int pick) const {
    return from.rank < 0 ? 0.0F : replies.weight(from.row, pick);
  }
};

}  // namespace evenmoe::detail
