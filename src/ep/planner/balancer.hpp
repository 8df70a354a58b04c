// Decides how many rows of each expert each rank computes. Every rank runs this on the same counts.
//
// The planner is written once, for a Block: warps of lanes. On a GPU that is a thread block;
// on the CPU it is one warp of one lane. A Block has
//   lane(), lanes(), warp(), warps(), thread(), threads()
//   sync(), sync_warp()
//   best(Choice)    the largest value among the lanes, with the lowest index
//   sum(int), running_sum(uint64), last_lane(uint64)
#pragma once

#include <algorithm>
#include <climits>
#include <cstddef>
#include <cstdint>

#include "core/math.hpp"
#include "ep/jobs.hpp"

namespace evenmoe::detail {

struct Choice {
  int value = INT_MIN;
  int index = INT_MAX;
};

/// The CPU's Block.
struct SerialBlock {
  static constexpr int lane() { return 0; }
  static constexpr int lanes() { return 1; }
  static constexpr int warp() { return 0; }
  static constexpr int warps() { return 1; }
  static constexpr int thread() { return 0; }
  static constexpr int threads() { return 1; }
  static constexpr void sync() {}
  static constexpr void sync_warp() {}
  static constexpr Choice best(Choice own) { return own; }
  static constexpr int sum(int own) { return own; }
  static constexpr std::uint64_t running_sum(std::uint64_t own) { return own; }
  static constexpr std::uint64_t last_lane(std::uint64_t own) { return own; }
};

/// By one warp: the first index below `count` with the largest value.
template <class Block, class Value>
EVENMOE_HOST_DEVICE Choice largest(const Block& block, int count, Value value_of) {
  Choice own;
  EVENMOE_ROLLED
  for (int index = block.lane(); index < count; index += block.lanes()) {
    const int value = value_of(index);
    if (value > own.value) own = {.value = value, .index = index};
  }
  return block.best(own);
}

template <class Block, class Value>
EVENMOE_HOST_DEVICE int total(const Block& block, int count, Value value_of) {
  int own = 0;
  EVENMOE_ROLLED
  for (int index = block.lane(); index < count; index += block.lanes()) own += value_of(index);
  return block.sum(own);
}

/// How many rows of each expert each rank computes. A rank imports from one other at most, so this
/// takes O(E) integers, not R * E.
struct Shares {
  std::int32_t* kept;      ///< [E]: on the expert's own rank.
  std::int32_t* moved;     ///< [R, m]: on rank r, of the experts of exporter[r].
  std::int32_t* exporter;  ///< [R]: or -1.
  std::int32_t* exports;   ///< [R]: copies sent.

  /// A replica is an index into `moved`. -1 if the rank does not import from the expert's home.
  [[nodiscard]] EVENMOE_HOST_DEVICE int replica_of(const Geometry& geometry, int rank,
                                                   int expert) const {
    const int local = expert - geometry.first_expert(exporter[rank]);
    const bool exported = exporter[rank] >= 0 && local >= 0 && local < geometry.local_experts;
    return exported ? geometry.first_expert(rank) + local : -1;
  }

  [[nodiscard]] EVENMOE_HOST_DEVICE int rows(const Geometry& geometry, int rank, int expert) const {
    if (geometry.is_home(rank, expert)) return kept[expert];
    const int replica = replica_of(geometry, rank, expert);
    return replica < 0 ? 0 : moved[replica];
  }
};

/// Balance::kAuto compares this many ways to share: exact, ever looser caps on a rank's load, and
/// no copies at all. Across hosts it compares as many more, which spare the network.
inline constexpr int kCandidates = 8;

/// The ratio that is assumed between a link within a host and the network: 360 to 50 GB/s.
inline constexpr int kHostSpeed = 36;
inline constexpr int kNetworkSpeed = 5;

EVENMOE_HOST_DEVICE int candidate_count(const Geometry& geometry) {
  if (geometry.balance != ep::Balance::kAuto) return 1;
  return geometry.has_two_levels() ? 2 * kCandidates : kCandidates;
}

template <class Block>
class Balancer {
 public:
  static EVENMOE_HOST_DEVICE std::size_t scratch_size(const Geometry& geometry) {
    return geometry.ranks + (candidate_count(geometry) * candidate_size(geometry));
  }

  /// `totals` is each expert's picks over all ranks.
  EVENMOE_HOST_DEVICE Balancer(const Block& block, const Geometry& geometry,
                               const std::int32_t* totals, std::int32_t* scratch)
      : block_(block), geometry_(geometry), totals_(totals), loads_(scratch) {}

  /// By the whole block. The result lies in the scratch.
  [[nodiscard]] EVENMOE_HOST_DEVICE Shares run() const {
    const int candidates = candidate_count(geometry_);
    EVENMOE_ROLLED
    for (int rank = block_.warp(); rank < geometry_.ranks; rank += block_.warps()) {
      const std::int32_t* picks = totals_ + geometry_.first_expert(rank);
      const int load =
          total(block_, geometry_.local_experts, [&](int local) { return picks[local]; });
      if (block_.lane() == 0) loads_[rank] = load;
    }
    EVENMOE_ROLLED
    for (int index = 0; index < candidates; ++index) {
      const Shares shares = candidate(index).shares;
      EVENMOE_ROLLED
      for (int expert = block_.thread(); expert < geometry_.experts; expert += block_.threads()) {
        shares.kept[expert] = totals_[expert];
        shares.moved[expert] = 0;
        if (expert < geometry_.ranks) candidate(index).imports[expert] = 0;
      }
    }
    block_.sync();
    EVENMOE_ROLLED
    for (int index = block_.warp(); index < candidates; index += block_.warps()) {
      if (index < kCandidates) {
        set_quotas(candidate(index),
                   geometry_.balance == ep::Balance::kOff ? kCandidates - 1 : index);
      } else {
        set_quotas_by_host(candidate(index), cap_by_host(index - kCandidates));
      }
    }
    block_.sync();
    for_each_rank(candidates,
                  [&](const Candidate& option, int rank) { spend_quotas(option, rank); });
    if (candidates == 1) return candidate(0).shares;
    for_each_rank(candidates, [&](const Candidate& option, int rank) { weigh(option, rank); });
    EVENMOE_ROLLED
    for (int index = block_.warp(); index < candidates; index += block_.warps()) {
      estimate(candidate(index), index == 0);
    }
    block_.sync();
    int cheapest = 0;
    for (int index = 1; index < candidates; ++index) {
      const int cost = *candidate(index).cost;
      if (cost < INT_MAX && cost <= *candidate(cheapest).cost) cheapest = index;
    }
    return candidate(cheapest).shares;
  }

 private:
  /// Arrays are by rank.
  struct Candidate {
    Shares shares;
    std::int32_t* quota;    ///< Rows still to import.
    std::int32_t* surplus;  ///< Load above the target or cap.
    std::int32_t* imports;  ///< Copies received.
    std::int32_t* rows;     ///< With padding.
    std::int32_t* cost;     ///< One value.
    // With two levels only.
    std::int32_t* crossings;  ///< Exports to other hosts: quotas at first, and then copies.
    std::int32_t* excess;     ///< By host: the sum of its surpluses.
  };

  static EVENMOE_HOST_DEVICE std::size_t candidate_size(const Geometry& geometry) {
    const int by_host = geometry.has_two_levels() ? geometry.ranks + geometry.hosts() : 0;
    return (2 * geometry.experts) + (6 * geometry.ranks) + 1 + by_host;
  }

  [[nodiscard]] EVENMOE_HOST_DEVICE Candidate candidate(int index) const {
    std::int32_t* next = loads_ + geometry_.ranks + (index * candidate_size(geometry_));
    const auto take = [&](int count) { return (next += count) - count; };
    const int ranks = geometry_.ranks;
    return {.shares = {.kept = take(geometry_.experts),
                       .moved = take(geometry_.experts),
                       .exporter = take(ranks),
                       .exports = take(ranks)},
            .quota = take(ranks),
            .surplus = take(ranks),
            .imports = take(ranks),
            .rows = take(ranks),
            .cost = take(1),
            .crossings = next,
            .excess = geometry_.has_two_levels() ? next + ranks : next};
  }

  /// A warp for each candidate and rank, then a barrier. A busy rank's go to different warps.
  template <class Step>
  EVENMOE_HOST_DEVICE void for_each_rank(int candidates, Step step) const {
    EVENMOE_ROLLED
    for (int task = block_.warp(); task < candidates * geometry_.ranks; task += block_.warps()) {
      step(candidate(task % candidates), task / candidates);
    }
    block_.sync();
  }

  /// Pairs the most loaded rank with the least, until none is above its mark. At looseness 0 the
  /// marks are an even split, and a receiver is filled wholly, even if the donor then needs filling
  /// itself. Otherwise the mark is a cap, whose slack doubles up to the busiest rank's load.
  EVENMOE_HOST_DEVICE void set_quotas(const Candidate& option, int looseness) const {
    const int ranks = geometry_.ranks;
    const auto load_of = [&](int rank) { return loads_[rank]; };
    const int all = total(block_, ranks, load_of);
    const int even = (all / ranks) + (all % ranks > 0 ? 1 : 0);
    const int cap =
        even + ((largest(block_, ranks, load_of).value - even) >> (kCandidates - 1 - looseness));
    EVENMOE_ROLLED
    for (int rank = block_.lane(); rank < ranks; rank += block_.lanes()) {
      const int share = (all / ranks) + (rank < all % ranks ? 1 : 0);
      option.surplus[rank] = loads_[rank] - (looseness == 0 ? share : cap);
      option.shares.exporter[rank] = -1;
    }
    while (true) {
      block_.sync_warp();
      const Choice donor = largest(block_, ranks, [&](int rank) { return option.surplus[rank]; });
      const Choice receiver =
          largest(block_, ranks, [&](int rank) { return -option.surplus[rank]; });
      if (donor.value <= 0 || receiver.value <= 0) return;
      block_.sync_warp();
      if (block_.lane() != 0) continue;
      const int rows =
          looseness == 0 || receiver.value < donor.value ? receiver.value : donor.value;
      option.shares.exporter[receiver.index] = donor.index;
      option.quota[receiver.index] = rows;
      option.surplus[receiver.index] = 0;
      option.surplus[donor.index] -= rows;
    }
  }

  [[nodiscard]] EVENMOE_HOST_DEVICE int load_of_host(int host) const {
    int load = 0;
    EVENMOE_ROLLED
    for (int index = 0; index < geometry_.ranks_per_host; ++index)
      load += loads_[(host * geometry_.ranks_per_host) + index];
    return load;
  }

  /// The first half of these caps rise from an even split to one of the busiest host, at which no
  /// replica need leave its host. The rest double their slack. All leave room for the padding.
  [[nodiscard]] EVENMOE_HOST_DEVICE int cap_by_host(int looseness) const {
    constexpr int kHalf = kCandidates / 2;
    const auto load_of = [&](int rank) { return loads_[rank]; };
    const int even = ceil_div(total(block_, geometry_.ranks, load_of), geometry_.ranks);
    const int padding = (geometry_.local_experts + 1) * (geometry_.padding - 1);
    const int room = std::min(geometry_.capacity - padding, INT_MAX / geometry_.ranks);
    const auto within_room = [&](int cap) { return std::max(even, std::min(cap, room)); };
    const int busiest_host =
        largest(block_, geometry_.hosts(), [&](int host) { return load_of_host(host); }).value;
    const int apart = within_room(ceil_div(busiest_host, geometry_.ranks_per_host));
    const int top = within_room(largest(block_, geometry_.ranks, load_of).value);
    return looseness < kHalf ? apart - ((apart - even) / (kHalf - 1) * (kHalf - 1 - looseness))
                             : apart + ((top - apart) >> (kCandidates - looseness));
  }

  /// While a host is above the cap as a whole, it exports to others. Then each host balances within
  /// itself. A receiver imports only once, so it leaves unfilled no more than can be spared, even
  /// if the donor then needs filling itself.
  EVENMOE_HOST_DEVICE void set_quotas_by_host(const Candidate& option, int cap) const {
    EVENMOE_ROLLED
    for (int rank = block_.lane(); rank < geometry_.ranks; rank += block_.lanes()) {
      option.surplus[rank] = loads_[rank] - cap;
      option.shares.exporter[rank] = -1;
      option.crossings[rank] = 0;
      if (rank < geometry_.hosts())
        option.excess[rank] = load_of_host(rank) - (cap * geometry_.ranks_per_host);
    }
    const auto excess_of = [&](int host) { return option.excess[host]; };
    while (true) {
      block_.sync_warp();
      const Choice busiest = largest(block_, geometry_.hosts(), excess_of);
      const bool crosses = busiest.value > 0;
      const Choice donor = choose_donor(option, crosses ? busiest.index : -1);
      if (donor.value <= 0) return;
      const int from = geometry_.host_of(donor.index);
      const int receiver = choose_receiver(option, crosses ? -1 : from);
      const int spare = -(crosses ? total(block_, geometry_.hosts(), excess_of) : excess_of(from));
      block_.sync_warp();
      if (block_.lane() != 0) continue;
      const int room = -option.surplus[receiver];
      const int needed = crosses ? busiest.value : option.surplus[donor.index];
      const int rows = std::min(room, std::max(needed, room - spare));
      option.shares.exporter[receiver] = donor.index;
      option.quota[receiver] = rows;
      option.surplus[receiver] = 0;
      option.surplus[donor.index] -= rows;
      option.crossings[donor.index] += crosses ? 1 : 0;
      option.excess[geometry_.host_of(receiver)] += room;
      option.excess[from] -= rows;
    }
  }

  /// The rank with the largest surplus. Given a host, one of its own, and they take turns so that
  /// the copies leave over different links.
  [[nodiscard]] EVENMOE_HOST_DEVICE Choice choose_donor(const Candidate& option, int host) const {
    return largest(block_, geometry_.ranks, [&](int rank) {
      const int surplus = option.surplus[rank];
      if (host < 0 || surplus <= 0) return surplus;
      return geometry_.host_of(rank) == host ? ceil_div(surplus, 1 + option.crossings[rank]) : 0;
    });
  }

  /// The rank of this host with the most room. Given none, the one that takes the most without
  /// putting its host above the cap, or puts it the least above. While a donor is left, so is one.
  [[nodiscard]] EVENMOE_HOST_DEVICE int choose_receiver(const Candidate& option, int host) const {
    const auto appeal = [&](int rank) {
      const int room = -option.surplus[rank];
      if (host >= 0) return geometry_.host_of(rank) == host ? room : INT_MIN;
      const int deficit = -option.excess[geometry_.host_of(rank)];
      if (room <= 0 || deficit <= 0) return INT_MIN;
      return room <= deficit ? room : deficit - room;
    };
    return largest(block_, geometry_.ranks, appeal).index;
  }

  /// Pairs a exporter's largest quota with its largest expert, which makes for few copies. What a
  /// rank has no slot for stays at home; rows_on_rank() bounds that.
  EVENMOE_HOST_DEVICE void spend_quotas(const Candidate& option, int exporter) const {
    const Shares& shares = option.shares;
    std::int32_t* const kept = shares.kept + geometry_.first_expert(exporter);
    for (int copies = 0, crossings = 0;; ++copies) {
      const Choice receiver = largest(block_, geometry_.ranks, [&](int rank) {
        return shares.exporter[rank] == exporter ? option.quota[rank] : 0;
      });
      if (receiver.value == 0) {
        if (block_.lane() != 0) return;
        option.shares.exports[exporter] = copies;
        if (geometry_.has_two_levels()) option.crossings[exporter] = crossings;
        return;
      }
      crossings += geometry_.host_of(receiver.index) != geometry_.host_of(exporter) ? 1 : 0;
      const Choice expert =
          largest(block_, geometry_.local_experts, [&](int local) { return kept[local]; });
      block_.sync_warp();
      if (block_.lane() == 0) {
        const int rows = receiver.value < expert.value ? receiver.value : expert.value;
        shares.moved[geometry_.first_expert(receiver.index) + expert.index] = rows;
        kept[expert.index] -= rows;
        const bool full = ++option.imports[receiver.index] == geometry_.max_replicas;
        option.quota[receiver.index] = full ? 0 : receiver.value - rows;
      }
      block_.sync_warp();
    }
  }

  EVENMOE_HOST_DEVICE void weigh(const Candidate& option, int rank) const {
    const std::int32_t* kept = option.shares.kept + geometry_.first_expert(rank);
    const std::int32_t* moved = option.shares.moved + geometry_.first_expert(rank);
    const int rows = total(block_, geometry_.local_experts, [&](int local) {
      return round_up(kept[local], geometry_.padding) + round_up(moved[local], geometry_.padding);
    });
    if (block_.lane() == 0) option.rows[rank] = rows;
  }

  /// The busiest rank's rows plus the busiest link's copies; INT_MAX if the buffer is too small.
  EVENMOE_HOST_DEVICE void estimate(const Candidate& option, bool always_fits) const {
    const auto max_of = [&](const std::int32_t* values) {
      return largest(block_, geometry_.ranks, [&](int rank) { return values[rank]; }).value;
    };
    const int rows = max_of(option.rows);
    const int imports = max_of(option.imports);
    const int exports = max_of(option.shares.exports);
    const bool fits = always_fits || (rows <= geometry_.capacity && imports <= geometry_.slots);
    const std::int64_t cost =
        rows + (geometry_.has_two_levels()
                    ? cost_of_both_links(option)
                    : std::int64_t{geometry_.copy_cost} * (imports > exports ? imports : exports));
    if (block_.lane() == 0)
      *option.cost = fits && cost < INT_MAX ? static_cast<int>(cost) : INT_MAX;
  }

  /// The copies on the busiest link between hosts, and on the busiest within one.
  [[nodiscard]] EVENMOE_HOST_DEVICE std::int64_t cost_of_both_links(const Candidate& option) const {
    const auto busiest = [&](bool across) -> std::int64_t {
      return largest(block_, geometry_.ranks,
                     [&](int rank) {
                       const int exporter = option.shares.exporter[rank];
                       const bool remote = geometry_.host_of(exporter) != geometry_.host_of(rank);
                       const int crossings = option.crossings[rank];
                       return std::max(
                           remote == across ? option.imports[rank] : 0,
                           across ? crossings : option.shares.exports[rank] - crossings);
                     })
          .value;
    };
    const std::int64_t between = busiest(true);
    const std::int64_t within = busiest(false);
    return geometry_.copy_cost * ((between * kHostSpeed) + (within * kNetworkSpeed)) / kHostSpeed;
  }

  const Block& block_;
  const Geometry& geometry_;
  const std::int32_t* totals_;
  std::int32_t* loads_;  ///< [R], and the candidates follow.
};

}  // namespace evenmoe::detail
