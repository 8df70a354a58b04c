// Decides how many rows of each expert each rank computes. Every rank runs this on the same counts.
//
// The planner is written once, for a Crew: warps of lanes. On a GPU that is a block; on the CPU it
// is one warp of one lane. A Crew has
//   lane(), lanes(), warp(), warps(), thread(), threads()
//   sync(), sync_warp()
//   best(Choice)    the largest value among the lanes, with the lowest index
//   sum(int), running_sum(uint64), last_lane(uint64)
#pragma once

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

/// The crew of the CPU.
struct Solo {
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
template <class Crew, class Value>
EVENMOE_HOST_DEVICE Choice largest(const Crew& crew, int count, Value value_of) {
  Choice own;
  EVENMOE_ROLLED
  for (int index = crew.lane(); index < count; index += crew.lanes()) {
    const int value = value_of(index);
    if (value > own.value) own = {.value = value, .index = index};
  }
  return crew.best(own);
}

template <class Crew, class Value>
EVENMOE_HOST_DEVICE int total(const Crew& crew, int count, Value value_of) {
  int own = 0;
  EVENMOE_ROLLED
  for (int index = crew.lane(); index < count; index += crew.lanes()) own += value_of(index);
  return crew.sum(own);
}

/// How many rows of each expert each rank computes. A rank imports from one other at most, so this
/// takes O(E) integers, not R * E.
struct Shares {
  std::int32_t* kept;    ///< [E]: on the expert's own rank.
  std::int32_t* moved;   ///< [R, m]: on rank r, of the experts of lender[r].
  std::int32_t* lender;  ///< [R]: or -1.

  /// A loan is an index into `moved`. -1 if the rank does not import from the expert's home.
  [[nodiscard]] EVENMOE_HOST_DEVICE int loan_of(const Geometry& geometry, int rank,
                                                int expert) const {
    const int local = expert - geometry.first_expert(lender[rank]);
    const bool lent = lender[rank] >= 0 && local >= 0 && local < geometry.local_experts;
    return lent ? geometry.first_expert(rank) + local : -1;
  }

  [[nodiscard]] EVENMOE_HOST_DEVICE int rows(const Geometry& geometry, int rank, int expert) const {
    if (geometry.is_home(rank, expert)) return kept[expert];
    const int loan = loan_of(geometry, rank, expert);
    return loan < 0 ? 0 : moved[loan];
  }
};

/// Balance::kAuto compares this many ways to share: exact, ever looser caps on a rank's load, and
/// no copies at all.
inline constexpr int kCandidates = 8;

EVENMOE_HOST_DEVICE int candidate_count(const Geometry& geometry) {
  return geometry.balance == ep::Balance::kAuto ? kCandidates : 1;
}

template <class Crew>
class Balancer {
 public:
  static EVENMOE_HOST_DEVICE std::size_t scratch_size(const Geometry& geometry) {
    return geometry.ranks + (candidate_count(geometry) * candidate_size(geometry));
  }

  /// `totals` is each expert's picks over all ranks.
  EVENMOE_HOST_DEVICE Balancer(const Crew& crew, const Geometry& geometry,
                               const std::int32_t* totals, std::int32_t* scratch)
      : crew_(crew), geometry_(geometry), totals_(totals), loads_(scratch) {}

  /// By the whole crew. The result lies in the scratch.
  [[nodiscard]] EVENMOE_HOST_DEVICE Shares run() const {
    const int candidates = candidate_count(geometry_);
    EVENMOE_ROLLED
    for (int rank = crew_.warp(); rank < geometry_.ranks; rank += crew_.warps()) {
      const std::int32_t* picks = totals_ + geometry_.first_expert(rank);
      const int load =
          total(crew_, geometry_.local_experts, [&](int local) { return picks[local]; });
      if (crew_.lane() == 0) loads_[rank] = load;
    }
    EVENMOE_ROLLED
    for (int index = 0; index < candidates; ++index) {
      const Shares shares = candidate(index).shares;
      EVENMOE_ROLLED
      for (int expert = crew_.thread(); expert < geometry_.experts; expert += crew_.threads()) {
        shares.kept[expert] = totals_[expert];
        shares.moved[expert] = 0;
      }
    }
    crew_.sync();
    EVENMOE_ROLLED
    for (int index = crew_.warp(); index < candidates; index += crew_.warps()) {
      set_quotas(candidate(index),
                 geometry_.balance == ep::Balance::kOff ? kCandidates - 1 : index);
    }
    crew_.sync();
    for_each_rank(candidates, [&](const Candidate& way, int rank) { spend_quotas(way, rank); });
    if (candidates == 1) return candidate(0).shares;
    for_each_rank(candidates, [&](const Candidate& way, int rank) { weigh(way, rank); });
    EVENMOE_ROLLED
    for (int index = crew_.warp(); index < candidates; index += crew_.warps()) {
      estimate(candidate(index), index == 0);
    }
    crew_.sync();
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
    std::int32_t* exports;  ///< Copies sent.
    std::int32_t* imports;  ///< Copies received.
    std::int32_t* rows;     ///< With padding.
    std::int32_t* cost;     ///< One value.
  };

  static EVENMOE_HOST_DEVICE std::size_t candidate_size(const Geometry& geometry) {
    return (2 * geometry.experts) + (6 * geometry.ranks) + 1;
  }

  [[nodiscard]] EVENMOE_HOST_DEVICE Candidate candidate(int index) const {
    std::int32_t* next = loads_ + geometry_.ranks + (index * candidate_size(geometry_));
    const auto take = [&](int count) { return (next += count) - count; };
    const int ranks = geometry_.ranks;
    return {.shares = {.kept = take(geometry_.experts),
                       .moved = take(geometry_.experts),
                       .lender = take(ranks)},
            .quota = take(ranks),
            .surplus = take(ranks),
            .exports = take(ranks),
            .imports = take(ranks),
            .rows = take(ranks),
            .cost = take(1)};
  }

  /// A warp for each candidate and rank, then a barrier. A busy rank's go to different warps.
  template <class Step>
  EVENMOE_HOST_DEVICE void for_each_rank(int candidates, Step step) const {
    EVENMOE_ROLLED
    for (int task = crew_.warp(); task < candidates * geometry_.ranks; task += crew_.warps()) {
      step(candidate(task % candidates), task / candidates);
    }
    crew_.sync();
  }

  /// Pairs the most loaded rank with the least, until none is above its mark. At looseness 0 the
  /// marks are an even split, and a receiver is filled wholly, even if the giver then needs filling
  /// itself. Otherwise the mark is a cap, whose slack doubles up to the busiest rank's load.
  EVENMOE_HOST_DEVICE void set_quotas(const Candidate& way, int looseness) const {
    const int ranks = geometry_.ranks;
    const auto load_of = [&](int rank) { return loads_[rank]; };
    const int all = total(crew_, ranks, load_of);
    const int even = (all / ranks) + (all % ranks > 0 ? 1 : 0);
    const int cap =
        even + ((largest(crew_, ranks, load_of).value - even) >> (kCandidates - 1 - looseness));
    EVENMOE_ROLLED
    for (int rank = crew_.lane(); rank < ranks; rank += crew_.lanes()) {
      const int share = (all / ranks) + (rank < all % ranks ? 1 : 0);
      way.surplus[rank] = loads_[rank] - (looseness == 0 ? share : cap);
      way.shares.lender[rank] = -1;
    }
    while (true) {
      crew_.sync_warp();
      const Choice giver = largest(crew_, ranks, [&](int rank) { return way.surplus[rank]; });
      const Choice taker = largest(crew_, ranks, [&](int rank) { return -way.surplus[rank]; });
      if (giver.value <= 0 || taker.value <= 0) return;
      crew_.sync_warp();
      if (crew_.lane() != 0) continue;
      const int rows = looseness == 0 || taker.value < giver.value ? taker.value : giver.value;
      way.shares.lender[taker.index] = giver.index;
      way.quota[taker.index] = rows;
      way.surplus[taker.index] = 0;
      way.surplus[giver.index] -= rows;
    }
  }

  /// Pairs a lender's largest quota with its largest expert, which makes for few copies.
  EVENMOE_HOST_DEVICE void spend_quotas(const Candidate& way, int lender) const {
    const Shares& shares = way.shares;
    std::int32_t* const kept = shares.kept + geometry_.first_expert(lender);
    for (int copies = 0;; ++copies) {
      const Choice taker = largest(crew_, geometry_.ranks, [&](int rank) {
        return shares.lender[rank] == lender ? way.quota[rank] : 0;
      });
      if (taker.value == 0) {
        if (crew_.lane() == 0) way.exports[lender] = copies;
        return;
      }
      const Choice expert =
          largest(crew_, geometry_.local_experts, [&](int local) { return kept[local]; });
      crew_.sync_warp();
      if (crew_.lane() == 0) {
        const int rows = taker.value < expert.value ? taker.value : expert.value;
        shares.moved[geometry_.first_expert(taker.index) + expert.index] = rows;
        kept[expert.index] -= rows;
        way.quota[taker.index] -= rows;
      }
      crew_.sync_warp();
    }
  }

  EVENMOE_HOST_DEVICE void weigh(const Candidate& way, int rank) const {
    const std::int32_t* kept = way.shares.kept + geometry_.first_expert(rank);
    const std::int32_t* moved = way.shares.moved + geometry_.first_expert(rank);
    const int imports =
        total(crew_, geometry_.local_experts, [&](int local) { return moved[local] > 0 ? 1 : 0; });
    const int rows = total(crew_, geometry_.local_experts, [&](int local) {
      return round_up(kept[local], geometry_.padding) + round_up(moved[local], geometry_.padding);
    });
    if (crew_.lane() != 0) return;
    way.imports[rank] = imports;
    way.rows[rank] = rows;
  }

  /// The busiest rank's rows plus the busiest link's copies; INT_MAX if the buffer is too small.
  EVENMOE_HOST_DEVICE void estimate(const Candidate& way, bool always_fits) const {
    const auto most = [&](const std::int32_t* values) {
      return largest(crew_, geometry_.ranks, [&](int rank) { return values[rank]; }).value;
    };
    const int rows = most(way.rows);
    const int imports = most(way.imports);
    const int exports = most(way.exports);
    const bool fits = always_fits || (rows <= geometry_.capacity && imports <= geometry_.slots);
    const std::int64_t cost =
        rows + (std::int64_t{geometry_.copy_cost} * (imports > exports ? imports : exports));
    if (crew_.lane() == 0) *way.cost = fits && cost < INT_MAX ? static_cast<int>(cost) : INT_MAX;
  }

  const Crew& crew_;
  const Geometry& geometry_;
  const std::int32_t* totals_;
  std::int32_t* loads_;  ///< [R], and the candidates follow.
};

}  // namespace evenmoe::detail
