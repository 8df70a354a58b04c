// The planner's result, and the row of each pick that follows from it.
#pragma once

#include <cstddef>
#include <cstdint>

#include "ep/jobs.hpp"

namespace evenmoe::detail {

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

  static EVENMOE_HOST_DEVICE bool is_home(const Geometry& geometry, int rank, int expert) {
    return expert >= geometry.first_expert(rank) && expert < geometry.first_expert(rank + 1);
  }

  [[nodiscard]] EVENMOE_HOST_DEVICE int rows(const Geometry& geometry, int rank, int expert) const {
    if (is_home(geometry, rank, expert)) return kept[expert];
    const int loan = loan_of(geometry, rank, expert);
    return loan < 0 ? 0 : moved[loan];
  }
};

/// An expert's picks, in order of (rank, token, pick), are dealt to its rows in order of rank.
/// Under Balance::kAuto a rank first fills its own rows of the expert with its own picks.
class Placement {
 public:
  static constexpr std::int32_t kSplit = INT32_MIN;

  static constexpr std::size_t size(const Geometry& geometry) {
    return (7 * static_cast<std::size_t>(geometry.experts)) + geometry.ranks;
  }

  EVENMOE_HOST_DEVICE explicit Placement(const Planning& job)
      : job_(job),
        shares{.kept = table(0), .moved = table(1), .lender = table(7)},
        kept_row(table(2)),
        moved_row(table(3)),
        sorted_first(table(4)),
        dealt_before(table(5)),
        shortcut(table(6)) {}

  /// Of the `rows` that a rank has for an expert, those that its own picks take first.
  [[nodiscard]] EVENMOE_HOST_DEVICE int own_picks(int rank, int expert, int rows) const {
    const Geometry& geometry = job_.peers.geometry;
    if (geometry.balance != ep::Balance::kAuto || rows == 0) return 0;
    const int picks = job_.counts[(rank * geometry.experts) + expert];
    return picks < rows ? picks : rows;
  }

  /// For one of this rank's slots. `primary` is left for the caller to decide.
  [[nodiscard]] EVENMOE_HOST_DEVICE Destination place(int slot) const {
    const Geometry& geometry = job_.peers.geometry;
    const int sorted_row = job_.sort.layout.slot_row[slot];
    const int expert = job_.sort.expert_of(slot);
    if (expert < 0) return {};
    if (shortcut[expert] != kSplit)
      return Destination::decode(shortcut[expert] + sorted_row, geometry);

    int position = sorted_row - sorted_first[expert];
    const int own = own_picks(geometry.rank, expert, shares.rows(geometry, geometry.rank, expert));
    if (position < own) return row_on(geometry.rank, expert, position);
    position += dealt_before[expert] - own;
    for (int rank = 0; rank < geometry.ranks; ++rank) {
      const int rows = shares.rows(geometry, rank, expert);
      const int taken = own_picks(rank, expert, rows);
      if (position < rows - taken) return row_on(rank, expert, taken + position);
      position -= rows - taken;
    }
    return {};
  }

 private:
  [[nodiscard]] EVENMOE_HOST_DEVICE std::int32_t* table(int index) const {
    return job_.tables + (std::ptrdiff_t{index} * job_.peers.geometry.experts);
  }

  [[nodiscard]] EVENMOE_HOST_DEVICE Destination row_on(int rank, int expert, int position) const {
    const int loan = shares.loan_of(job_.peers.geometry, rank, expert);
    return {.rank = rank, .row = (loan < 0 ? kept_row[expert] : moved_row[loan]) + position};
  }

  const Planning& job_;

 public:
  Shares shares;
  std::int32_t* kept_row;      ///< The first row of each of shares.kept.
  std::int32_t* moved_row;     ///< The first row of each of shares.moved.
  std::int32_t* sorted_first;  ///< [E]: where the expert starts among this rank's sorted picks.
  std::int32_t* dealt_before;  ///< [E]: the picks of lower ranks that are dealt.
  /// [E]: for an expert that stays whole at home, what turns a sorted row into an entry of dst.
  std::int32_t* shortcut;
};

/// Tells a pick's rank how many `later` picks of the token go there too, and the first one's row.
EVENMOE_HOST_DEVICE void link_row(const Planning& job, const Destination& to, int later,
                                  int next_row) {
  if (to.rank < 0) return;
  job.peers.on(to.rank, job.repeats)[to.row] = static_cast<std::uint8_t>(to.primary ? later : 0);
  if (later > 0) job.peers.on(to.rank, job.next_row)[to.row] = next_row;
}

/// Follows those links on the receiving rank.
EVENMOE_HOST_DEVICE void list_duplicates(const Planning& job, std::int64_t index,
                                         const Duplicates& group) {
  const PlanArrays& plan = job.request.plan;
  std::int32_t* const entry = plan.dup_groups + (3 * index);
  entry[0] = group.primary;
  entry[1] = group.start;
  entry[2] = group.count;
  for (int member = 0, row = group.primary; member < group.count; ++member) {
    row = job.next_row[row];
    plan.dup_loffs[group.start + member] = row;
  }
}

}  // namespace evenmoe::detail
