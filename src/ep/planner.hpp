// BalanceJob, for a Crew (see balancer.hpp): from this rank's sorted picks to every rank's groups.
#pragma once

#include <cstddef>
#include <cstdint>

#include "ep/balancer.hpp"

namespace evenmoe::detail {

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

inline std::size_t planner_scratch_size(const Geometry& geometry) {
  return (3 * static_cast<std::size_t>(geometry.experts)) + Balancer<Solo>::scratch_size(geometry);
}

template <class Crew>
class Planner {
 public:
  EVENMOE_HOST_DEVICE Planner(const Crew& crew, const Planning& job, std::int32_t* scratch)
      : crew_(crew),
        job_(job),
        geometry_(job.peers.geometry),
        plan_(job.request.plan),
        placement_(job),
        totals_(scratch),
        slot_of_(totals_ + geometry_.experts),
        slot_loan_(slot_of_ + geometry_.experts) {}

  /// Writes this rank's row of the counts on every rank. A barrier among the ranks must follow.
  EVENMOE_HOST_DEVICE void send_counts() const {
    std::int32_t* const own = totals_;
    for_each_expert([&](int expert) { own[expert] = 0; });
    crew_.sync();
    for (int index = crew_.thread(); index < job_.sort.layout.max_groups;
         index += crew_.threads()) {
      const Group group = job_.sort.layout.groups[index];
      if (group.rows == 0) continue;
      own[group.weight_index] = group.rows;
      placement_.sorted_first[group.weight_index] = group.first_row;
    }
    crew_.sync();
    for_each_expert([&](int expert) {
      for (int rank = 0; rank < geometry_.ranks; ++rank) {
        job_.peers.on(rank, job_.counts)[(geometry_.rank * geometry_.experts) + expert] =
            own[expert];
      }
    });
  }

  /// Unless all ranks `arrived`, the plan is empty, so that whatever reads it does no harm.
  EVENMOE_HOST_DEVICE void plan(bool arrived) const {
    for_each_expert([&](int expert) {
      int all = 0;
      int before = 0;
      for (int rank = 0; rank < (arrived ? geometry_.ranks : 0); ++rank) {
        const int picks = job_.counts[(rank * geometry_.experts) + expert];
        all += picks;
        if (rank < geometry_.rank) before += picks;
      }
      totals_[expert] = all;
      placement_.dealt_before[expert] = before;
      slot_loan_[expert] = -1;
    });
    crew_.sync();
    const Shares shares = Balancer(crew_, geometry_, totals_, slot_loan_ + geometry_.experts).run();
    for_each_expert([&](int loan) { choose_slot(shares, loan); });
    crew_.sync();
    for (int rank = crew_.warp(); rank < geometry_.ranks; rank += crew_.warps())
      lay_out(shares, rank);
    if (crew_.warp() == crew_.warps() - 1) count_copies(shares);
    list_slots(shares);
    crew_.sync();
    for_each_expert([&](int expert) { finish_placement(shares, expert); });
    for (int rank = crew_.thread(); rank < geometry_.ranks; rank += crew_.threads()) {
      placement_.shares.lender[rank] = shares.lender[rank];
    }
  }

 private:
  /// A group's rows, and where its first row is to be noted.
  struct Member {
    int rows = 0;
    std::int32_t* first_row = nullptr;
  };

  template <class Step>
  EVENMOE_HOST_DEVICE void for_each_expert(Step step) const {
    for (int expert = crew_.thread(); expert < geometry_.experts; expert += crew_.threads())
      step(expert);
  }

  /// A rank's loans take its slots by descending rows, and the higher expert wins a tie.
  EVENMOE_HOST_DEVICE void choose_slot(const Shares& shares, int loan) const {
    slot_of_[loan] = -1;
    const int rows = shares.moved[loan];
    if (rows == 0) return;
    const int first = loan - (loan % geometry_.local_experts);
    int slot = 0;
    for (int other = first; other < first + geometry_.local_experts; ++other) {
      slot += shares.moved[other] > rows || (shares.moved[other] == rows && other > loan) ? 1 : 0;
    }
    if (slot >= geometry_.slots) return;
    slot_of_[loan] = slot;
    slot_loan_[first + slot] = loan;
  }

  [[nodiscard]] EVENMOE_HOST_DEVICE int loan_in_slot(int rank, int slot) const {
    const bool usable = slot < geometry_.slots && slot < geometry_.local_experts;
    return usable ? slot_loan_[geometry_.first_expert(rank) + slot] : -1;
  }

  EVENMOE_HOST_DEVICE void list_slots(const Shares& shares) const {
    for (int entry = crew_.thread(); entry < geometry_.ranks * geometry_.slots;
         entry += crew_.threads()) {
      const int rank = entry / geometry_.slots;
      const int loan = loan_in_slot(rank, entry % geometry_.slots);
      plan_.experts_to_copy[entry] =
          loan < 0 ? -1 : loan + geometry_.first_expert(shares.lender[rank] - rank);
    }
  }

  EVENMOE_HOST_DEVICE void count_copies(const Shares& shares) const {
    const std::int32_t* moved = shares.moved + geometry_.first_expert(geometry_.rank);
    const int foreign =
        total(crew_, geometry_.local_experts, [&](int local) { return moved[local] > 0 ? 1 : 0; });
    const int lent = total(crew_, geometry_.experts, [&](int loan) {
      return slot_of_[loan] >= 0 && shares.lender[loan / geometry_.local_experts] == geometry_.rank
                 ? 1
                 : 0;
    });
    if (crew_.lane() != 0) return;
    plan_.remote_stats[0] = foreign;
    plan_.remote_stats[1] = lent;
  }

  [[nodiscard]] EVENMOE_HOST_DEVICE Member member(const Shares& shares, int rank, int group) const {
    if (Shares::is_home(geometry_, rank, group)) {
      return {.rows = shares.kept[group], .first_row = placement_.kept_row + group};
    }
    const bool is_slot = group >= geometry_.experts;
    const int loan = is_slot ? loan_in_slot(rank, group - geometry_.experts)
                             : shares.loan_of(geometry_, rank, group);
    if (loan < 0 || (!is_slot && slot_of_[loan] >= 0)) return {};
    return {.rows = shares.moved[loan], .first_row = placement_.moved_row + loan};
  }

  /// By one warp: puts a rank's groups back to back.
  EVENMOE_HOST_DEVICE void lay_out(const Shares& shares, int rank) const {
    const bool here = rank == geometry_.rank;
    // One scan counts both the groups with rows, in the high half, and their padded rows.
    std::uint64_t laid = 0;
    for (int first = 0; first < geometry_.groups(); first += crew_.lanes()) {
      const int group = first + crew_.lane();
      const Member own = member(shares, rank, group);
      const int padded = round_up(own.rows, geometry_.padding);
      const std::uint64_t size = own.rows == 0 ? 0 : (std::uint64_t{1} << 32) + padded;
      const std::uint64_t before = laid + crew_.running_sum(size) - size;
      laid = crew_.last_lane(before + size);
      const auto first_row = static_cast<std::int32_t>(before);
      if (own.rows > 0) *own.first_row = first_row;
      if (!here || group >= geometry_.groups()) continue;
      plan_.cu_seqlens[group] = first_row + padded;
      std::int32_t* const padding = plan_.zero_fill_ranges + (std::ptrdiff_t{2} * group);
      padding[0] = padded > own.rows ? first_row + own.rows : 0;
      padding[1] = padded - own.rows;
      if (own.rows > 0) write_group(static_cast<int>(before >> 32), group, first_row, own.rows);
    }
    const Layout& layout = job_.request.layout;
    if (!here || layout.groups == nullptr) return;
    for (int index = static_cast<int>(laid >> 32) + crew_.lane(); index < layout.max_groups;
         index += crew_.lanes()) {
      layout.groups[index] = {.first_row = static_cast<std::int32_t>(laid)};
    }
    for (int index = crew_.lane(); index < kClaimCounters; index += crew_.lanes())
      layout.claims[index] = 0;
  }

  EVENMOE_HOST_DEVICE void write_group(int index, int group, int first_row, int rows) const {
    if (job_.request.layout.groups == nullptr) return;
    Group entry{.first_row = first_row, .rows = rows, .weight_index = group};
    if (job_.request.pooled) {
      const bool is_slot = group >= geometry_.experts;
      entry.weight_index -= is_slot ? geometry_.experts : geometry_.first_expert(geometry_.rank);
      entry.source = is_slot ? WeightSource::kPool : WeightSource::kParameters;
    }
    job_.request.layout.groups[index] = entry;
  }

  EVENMOE_HOST_DEVICE void finish_placement(const Shares& shares, int expert) const {
    const int kept = shares.kept[expert];
    placement_.shares.kept[expert] = kept;
    placement_.shares.moved[expert] = shares.moved[expert];
    placement_.shortcut[expert] = Placement::kSplit;
    if (totals_[expert] == 0 || job_.counts[(geometry_.rank * geometry_.experts) + expert] == 0)
      return;

    const int home = expert / geometry_.local_experts;
    int before = placement_.dealt_before[expert];
    if (kept < totals_[expert]) {
      for (int rank = 0; rank < geometry_.rank; ++rank) {
        before -= placement_.own_picks(rank, expert, shares.rows(geometry_, rank, expert));
      }
      placement_.dealt_before[expert] = before;
      return;
    }
    // If the home's own picks go first, they jump ahead of those of the ranks below it.
    if (geometry_.balance == ep::Balance::kAuto && geometry_.rank <= home) {
      before = geometry_.rank == home ? 0 : before + placement_.own_picks(home, expert, kept);
    }
    placement_.shortcut[expert] = (home * geometry_.capacity) + placement_.kept_row[expert] +
                                  before - placement_.sorted_first[expert];
  }

  const Crew& crew_;
  const Planning& job_;
  const Geometry& geometry_;
  const PlanArrays& plan_;
  Placement placement_;
  std::int32_t* totals_;     ///< [E]
  std::int32_t* slot_of_;    ///< [R, m]: the slot of each loan, or -1.
  std::int32_t* slot_loan_;  ///< [R, m]: the loan in each slot, or -1.
};

}  // namespace evenmoe::detail
