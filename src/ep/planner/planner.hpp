// BalanceJob, for a Block (see balancer.hpp): from this rank's sorted picks to every rank's groups.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>

#include "ep/planner/balancer.hpp"

namespace evenmoe::detail {

inline std::size_t planner_scratch_size(const Geometry& geometry) {
  return (8 * static_cast<std::size_t>(geometry.experts)) + geometry.ranks +
         Balancer<SerialBlock>::scratch_size(geometry);
}

template <class Block>
class Planner {
 public:
  EVENMOE_HOST_DEVICE Planner(const Block& block, const Planning& job, std::int32_t* scratch)
      : block_(block),
        job_(job),
        geometry_(job.peers.geometry),
        plan_(job.request.plan),
        totals_(scratch),
        picks_before_(totals_ + geometry_.experts),
        sorted_first_(picks_before_ + geometry_.experts),
        slot_of_(sorted_first_ + geometry_.experts),
        slot_replica_(slot_of_ + geometry_.experts),
        starts_(slot_replica_ + geometry_.experts) {}

  /// Writes this rank's row of the counts on every rank, and forgets the last plan's duplicates. A
  /// barrier among the ranks must follow. After a failure it leaves the peers alone.
  EVENMOE_HOST_DEVICE void send_counts(bool failed = false) const {
    const int dirty_words = ceil_div(*job_.linked_rows, int{sizeof(std::uint64_t)});
    std::int32_t* const own = totals_;
    for_each(geometry_.experts, [&](int expert) { own[expert] = 0; });
    block_.sync();
    for_each(job_.sort.layout.max_groups, [&](int index) {
      const Group group = job_.sort.layout.groups[index];
      if (group.rows == 0) return;
      own[group.weight_index] = group.rows;
      sorted_first_[group.weight_index] = group.first_row;
    });
    for_each(dirty_words,
             [&](int word) { reinterpret_cast<std::uint64_t*>(job_.fanout)[word] = 0; });
    block_.sync();
    for_each(failed ? 0 : geometry_.experts, [&](int expert) {
      for (int rank = 0; rank < geometry_.ranks; ++rank) {
        job_.peers.on(rank, job_.counts)[(geometry_.rank * geometry_.experts) + expert] =
            own[expert];
      }
    });
  }

  /// Unless all ranks `arrived`, the plan is empty, so that whatever reads it does no harm.
  EVENMOE_HOST_DEVICE void plan(bool arrived) const {
    for_each(geometry_.experts, [&](int expert) {
      int all = 0;
      int before = 0;
      for (int rank = 0; rank < (arrived ? geometry_.ranks : 0); ++rank) {
        const int picks = picks_of(rank, expert);
        all += picks;
        if (rank < geometry_.rank) before += picks;
      }
      totals_[expert] = all;
      picks_before_[expert] = before;
      slot_replica_[expert] = -1;
    });
    block_.sync();
    const Shares shares = Balancer(block_, geometry_, totals_, starts_of(geometry_.ranks)).run();
    for_each(geometry_.experts, [&](int replica) { choose_slot(shares, replica); });
    block_.sync();
    EVENMOE_ROLLED
    for (int task = block_.warp(); task <= geometry_.ranks; task += block_.warps()) {
      if (task < geometry_.ranks) {
        lay_out(shares, task);
      } else {
        count_copies(shares);
      }
    }
    block_.sync();
    if (block_.thread() == block_.threads() - 1) reset_progress();
    for_each(geometry_.experts, [&](int expert) { cut_into_segments(shares, expert); });
    for_each(geometry_.local_experts, [&](int local) { describe_own_expert(shares, local); });
    for_each(geometry_.listed_groups(), [&](int entry) { describe_group(shares, entry); });
    for_each(geometry_.ranks * geometry_.slots, [&](int entry) {
      const int rank = entry / geometry_.slots;
      const int replica = replica_in_slot(rank, entry % geometry_.slots);
      plan_.experts_to_copy[entry] =
          replica < 0 ? -1 : replica + geometry_.first_expert(shares.exporter[rank] - rank);
    });
  }

 private:
  /// Only three runs of m groups can have rows on a rank: its own experts, its exporter's and its
  /// first slots. They are its members, numbered in order of group.
  class Members {
   public:
    EVENMOE_HOST_DEVICE Members(const Geometry& geometry, const Shares& shares, int rank)
        : geometry_(geometry) {
      // Without a exporter the last two runs are empty, wherever they lie.
      const int other = shares.exporter[rank] < 0 ? 2 * geometry.ranks : shares.exporter[rank];
      lower_ = geometry.first_expert(rank < other ? rank : other);
      upper_ = geometry.first_expert(rank < other ? other : rank);
    }

    [[nodiscard]] EVENMOE_HOST_DEVICE int group(int member) const {
      const int run = geometry_.local_experts;
      if (member < run) return lower_ + member;
      return (member < 2 * run ? upper_ - run : geometry_.experts - (2 * run)) + member;
    }

    /// How many come before a group.
    [[nodiscard]] EVENMOE_HOST_DEVICE int before(int group) const {
      const auto of_run = [&](int first) {
        return std::min(std::max(group - first, 0), geometry_.local_experts);
      };
      return of_run(lower_) + of_run(upper_) + of_run(geometry_.experts);
    }

   private:
    const Geometry& geometry_;
    int lower_;
    int upper_;
  };

  template <class Step>
  EVENMOE_HOST_DEVICE void for_each(int count, Step step) const {
    EVENMOE_ROLLED
    for (int index = block_.thread(); index < count; index += block_.threads()) step(index);
  }

  [[nodiscard]] EVENMOE_HOST_DEVICE int picks_of(int rank, int expert) const {
    return job_.counts[(rank * geometry_.experts) + expert];
  }

  /// The first row of each of a rank's members, and then the end of the last.
  [[nodiscard]] EVENMOE_HOST_DEVICE std::int32_t* starts_of(int rank) const {
    return starts_ + (std::ptrdiff_t{rank} * ((3 * geometry_.local_experts) + 1));
  }

  /// A rank's replicas take its slots by descending rows, and the higher expert wins a tie. With
  /// local groups they go by ascending expert.
  EVENMOE_HOST_DEVICE void choose_slot(const Shares& shares, int replica) const {
    slot_of_[replica] = -1;
    const int rows = shares.moved[replica];
    if (rows == 0) return;
    const int first = replica - (replica % geometry_.local_experts);
    int slot = 0;
    for (int other = first; other < first + geometry_.local_experts; ++other) {
      const int others = shares.moved[other];
      const bool earlier = geometry_.local_groups ? other < replica && others > 0
                                                  : others + (other > replica ? 1 : 0) > rows;
      slot += earlier ? 1 : 0;
    }
    if (slot >= geometry_.slots) return;
    slot_of_[replica] = slot;
    slot_replica_[first + slot] = replica;
  }

  [[nodiscard]] EVENMOE_HOST_DEVICE int replica_in_slot(int rank, int slot) const {
    return slot < geometry_.local_experts ? slot_replica_[geometry_.first_expert(rank) + slot] : -1;
  }

  /// By one warp.
  EVENMOE_HOST_DEVICE void count_copies(const Shares& shares) const {
    const int run = geometry_.local_experts;
    const std::int32_t* moved = shares.moved + geometry_.first_expert(geometry_.rank);
    const int foreign = total(block_, run, [&](int local) { return moved[local] > 0 ? 1 : 0; });
    const int exported = total(block_, geometry_.ranks, [&](int rank) {
      int slots = 0;
      while (shares.exporter[rank] == geometry_.rank && replica_in_slot(rank, slots) >= 0) ++slots;
      return slots;
    });
    if (block_.lane() != 0) return;
    plan_.remote_stats[0] = foreign;
    plan_.remote_stats[1] = exported;
  }

  /// A replica that has a slot leaves its expert's own group empty.
  [[nodiscard]] EVENMOE_HOST_DEVICE int rows_in_group(const Shares& shares, int rank,
                                                      int group) const {
    if (geometry_.is_home(rank, group)) return shares.kept[group];
    const bool is_slot = group >= geometry_.experts;
    const int replica = is_slot ? replica_in_slot(rank, group - geometry_.experts)
                                : shares.replica_of(geometry_, rank, group);
    return replica < 0 || (!is_slot && slot_of_[replica] >= 0) ? 0 : shares.moved[replica];
  }

  /// By one warp: puts a rank's groups back to back.
  EVENMOE_HOST_DEVICE void lay_out(const Shares& shares, int rank) const {
    const Members members(geometry_, shares, rank);
    const int count = 3 * geometry_.local_experts;
    const Layout& layout = job_.request.layout;
    const bool listed = rank == geometry_.rank && layout.groups != nullptr;
    // One scan counts both the groups with rows, in the high half, and their padded rows.
    std::uint64_t laid = 0;
    EVENMOE_ROLLED
    for (int first = 0; first <= count; first += block_.lanes()) {
      const int member = first + block_.lane();
      const int group = members.group(member);
      const int rows = member < count ? rows_in_group(shares, rank, group) : 0;
      const std::uint64_t size =
          rows == 0 ? 0 : (std::uint64_t{1} << 32) + round_up(rows, geometry_.padding);
      const std::uint64_t before = laid + block_.running_sum(size) - size;
      laid = block_.last_lane(before + size);
      const auto first_row = static_cast<std::int32_t>(before);
      if (member <= count) starts_of(rank)[member] = first_row;
      if (listed && rows > 0) layout.groups[before >> 32] = matmul_group(group, first_row, rows);
    }
    const auto end = static_cast<std::int32_t>(laid);
    if (rank == geometry_.rank && block_.lane() == 0) *job_.linked_rows = end;
    if (!listed) return;
    for (int index = static_cast<int>(laid >> 32) + block_.lane(); index < layout.max_groups;
         index += block_.lanes()) {
      layout.groups[index] = {.first_row = end};
    }
    EVENMOE_ROLLED
    for (int index = block_.lane(); index < kClaimCounters; index += block_.lanes())
      layout.claims[index] = 0;
  }

  EVENMOE_HOST_DEVICE void reset_progress() const {
    if (job_.progress == nullptr) return;
    int busiest = 0;
    EVENMOE_ROLLED
    for (int rank = 0; rank < geometry_.ranks; ++rank)
      busiest = std::max(busiest, starts_of(rank + 1)[-1]);
    *job_.progress = {.busiest_rows = busiest};
  }

  [[nodiscard]] EVENMOE_HOST_DEVICE Group matmul_group(int group, int first_row, int rows) const {
    if (!job_.request.pooled) return {.first_row = first_row, .rows = rows, .weight_index = group};
    const bool is_slot = group >= geometry_.experts;
    return {.first_row = first_row,
            .rows = rows,
            .weight_index =
                group - (is_slot ? geometry_.experts : geometry_.first_expert(geometry_.rank)),
            .source = is_slot ? WeightSource::kPool : WeightSource::kParameters};
  }

  [[nodiscard]] EVENMOE_HOST_DEVICE int first_row_of(const Shares& shares, int rank,
                                                     int group) const {
    return starts_of(rank)[Members(geometry_, shares, rank).before(group)];
  }

  EVENMOE_HOST_DEVICE void describe_own_expert(const Shares& shares, int local) const {
    const PlanRequest& request = job_.request;
    const int rank = geometry_.rank;
    const int expert = geometry_.first_expert(rank) + local;
    const bool exported = shares.kept[expert] < totals_[expert];
    if (request.exported != nullptr) request.exported[local] = exported ? 1 : 0;
    if (request.postponed == nullptr) return;
    // All ranks wait for the owner with the most replicas, whose gradients are fp32.
    int most = 0;
    EVENMOE_ROLLED
    for (int owner = 0; owner < geometry_.ranks; ++owner)
      most = std::max(most, shares.exports[owner]);
    const int later_rows = first_row_of(shares, rank, geometry_.first_expert(rank + 1)) -
                           first_row_of(shares, rank, expert + 1);
    const bool hides = later_rows < std::int64_t{2} * geometry_.copy_cost * most;
    request.postponed[local] = !exported && hides ? 1 : 0;
  }

  EVENMOE_HOST_DEVICE void describe_group(const Shares& shares, int entry) const {
    const int group = geometry_.listed_group(entry);
    const int used_end =
        first_row_of(shares, geometry_.rank, group) + rows_in_group(shares, geometry_.rank, group);
    const int end = first_row_of(shares, geometry_.rank, group + 1);
    plan_.cu_seqlens[entry] = end;
    std::int32_t* const padding = plan_.zero_fill_ranges + (std::ptrdiff_t{2} * entry);
    padding[0] = end > used_end ? used_end : 0;
    padding[1] = end - used_end;
  }

  /// An expert's picks, in order of (rank, token, pick), fill its rows in order of rank.
  /// Under Balance::kAuto a rank first fills its own rows of the expert with its own picks.
  EVENMOE_HOST_DEVICE void cut_into_segments(const Shares& shares, int expert) const {
    const int picks = totals_[expert] == 0 ? 0 : picks_of(geometry_.rank, expert);
    if (picks == 0) return;
    const auto rows_on = [&](int rank) { return shares.rows(geometry_, rank, expert); };
    const auto own_picks = [&](int rank) {
      const int rows = geometry_.balance == ep::Balance::kAuto ? rows_on(rank) : 0;
      return rows == 0 ? 0 : std::min(rows, picks_of(rank, expert));
    };

    // Each segment names the place of the next, which its own rank's share of the expert reserves.
    int sorted_row = sorted_first_[expert];
    const int end = sorted_row + picks;
    int place = expert;
    const auto append = [&](int rank, int position, int count, bool is_own) {
      const int replica = shares.replica_of(geometry_, rank, expert);
      const int group =
          replica >= 0 && slot_of_[replica] >= 0 ? geometry_.experts + slot_of_[replica] : expert;
      const int shared =
          replica < 0 ? (2 * geometry_.experts) + expert : (3 * geometry_.experts) + replica;
      const int next = is_own ? geometry_.experts + expert : shared;
      job_.segments[place] = {.end = sorted_row + count,
                              .rank = rank,
                              .shift = first_row_of(shares, rank, group) + position - sorted_row,
                              .next = next};
      place = next;
      sorted_row += count;
    };
    if (const int own = own_picks(geometry_.rank); own > 0) append(geometry_.rank, 0, own, true);

    // An expert that stays whole is on one rank alone.
    const int home = expert / geometry_.local_experts;
    const bool whole = shares.kept[expert] == totals_[expert];
    const int begin = whole ? home : 0;
    int skip = picks_before_[expert];
    EVENMOE_ROLLED
    for (int rank = begin; rank < std::min(geometry_.rank, whole ? home + 1 : geometry_.ranks);
         ++rank)
      skip -= own_picks(rank);
    EVENMOE_ROLLED
    for (int rank = begin; rank < geometry_.ranks && sorted_row < end; ++rank) {
      const int taken = own_picks(rank);
      const int open = rows_on(rank) - taken;
      if (skip < open) append(rank, taken + skip, std::min(end - sorted_row, open - skip), false);
      skip = std::max(skip - open, 0);
    }
  }

  const Block& block_;
  const Planning& job_;
  const Geometry& geometry_;
  const PlanArrays& plan_;
  std::int32_t* totals_;        ///< [E]: picks over all ranks.
  std::int32_t* picks_before_;  ///< [E]: picks of lower ranks.
  std::int32_t* sorted_first_;  ///< [E]: where the expert starts among this rank's sorted picks.
  std::int32_t* slot_of_;       ///< [R, m]: the slot of each replica, or -1.
  std::int32_t* slot_replica_;  ///< [R, m]: the replica in each slot, or -1.
  std::int32_t* starts_;        ///< [R, 3m + 1], and the balancer's scratch follows.
};

}  // namespace evenmoe::detail
