#include "layer/estimate.hpp"

#include <algorithm>
#include <array>
#include <utility>
#include <vector>

#include "core/message.hpp"
#include "cpu/kernels.hpp"
#include "ep/planner/placement.hpp"
#include "ep/planner/planner.hpp"
#include "ep/state.hpp"
#include "ops/check.hpp"

namespace evenmoe::detail {
namespace {

Geometry checked_geometry(const Checker& check, const TensorView& ids,
                          const RehearsalOptions& options) {
  check.tensor("ids", ids, DType::kInt32, {{"R"}, {"S"}, {"K"}});
  check.contiguous("ids", ids);
  check.range("the number of ranks", ids.size(0), 1, comm::kMaxRanks);
  check.range("the tokens of a rank (S)", ids.size(1), 1, kMaxRows);
  check.range("top_k (K)", ids.size(2), 1, ep::kMaxTopK);
  check.range("experts (E)", options.experts, 1, kMaxExperts);
  check.range("token_padding", options.token_padding, 1, kMaxPadding);
  check.range("copy_cost", options.copy_cost, 0, kMaxRows);
  const auto ranks = static_cast<int>(ids.size(0));
  if (options.experts % ranks != 0) {
    check.fail("experts (E)", concat("be a multiple of the ", ranks, " ranks"),
               concat(options.experts));
  }
  if (options.ranks_per_host < 1 || ranks % options.ranks_per_host != 0) {
    check.fail("ranks_per_host", concat("divide the ", ranks, " ranks"),
               concat(options.ranks_per_host));
  }
  const std::int64_t padding = std::int64_t{options.experts / ranks} * (options.token_padding - 1);
  check.range("the picks of all ranks, with padding", ids.numel() + (2 * padding), 1, kMaxRows);
  ep::BufferOptions buffer;
  buffer.max_tokens = static_cast<int>(ids.size(1));
  buffer.top_k = static_cast<int>(ids.size(2));
  buffer.experts = options.experts;
  buffer.token_padding = options.token_padding;
  buffer.balance = options.balance;
  buffer.copy_cost = options.copy_cost;
  return geometry_for(buffer, 0, ranks, options.ranks_per_host);
}

/// One rank's planning memory, which the ranks use in turn. With a rank stride of 0, it is also
/// every peer's.
class RankPlanner {
 public:
  RankPlanner(const Geometry& geometry, const TensorView& ids, std::int32_t* experts_to_copy)
      : ids_(ids.data<std::int32_t>()),
        counts_(static_cast<std::size_t>(geometry.ranks) * geometry.experts),
        slot_row_(geometry.picks),
        sort_scratch_(sort_scratch_size(geometry.experts)),
        scratch_(planner_scratch_size(geometry)),
        ends_(geometry.groups()),
        paddings_(std::size_t{2} * geometry.groups()),
        groups_(max_groups(geometry.picks, geometry.experts)),
        segments_(std::size_t{kSegmentsPerExpert} * geometry.experts) {
    job_.peers.geometry = geometry;
    job_.request.plan = {.cu_seqlens = ends_.data(),
                         .experts_to_copy = experts_to_copy,
                         .zero_fill_ranges = paddings_.data(),
                         .remote_stats = remote_stats_.data()};
    job_.sort = {.ids = {.row_stride = geometry.top_k, .column_stride = 1, .dtype = DType::kInt32},
                 .slots = geometry.picks,
                 .top_k = geometry.top_k,
                 .experts = geometry.experts,
                 .layout = {.groups = groups_.data(),
                            .slot_row = slot_row_.data(),
                            .max_groups = static_cast<std::int32_t>(groups_.size())},
                 .scratch = sort_scratch_.data()};
    job_.counts = counts_.data();
    job_.linked_rows = &linked_rows_;
    job_.segments = segments_.data();

    // The first rank to plan already needs the counts of all.
    for (int rank = 0; rank < geometry.ranks; ++rank) {
      become(rank);
      std::int32_t* const own = counts_.data() + (std::ptrdiff_t{rank} * geometry.experts);
      for (int slot = 0; slot < geometry.picks; ++slot) {
        if (const int expert = job_.sort.expert_of(slot); expert >= 0) ++own[expert];
      }
    }
  }

  void plan(int rank) {
    become(rank);
    linked_rows_ = 0;  // No rows are linked here, so there are none to forget.
    cpu::run(job_.sort, {.threads = 1});
    const SerialBlock block;
    const Planner planner(block, job_, scratch_.data());
    planner.send_counts();
    planner.plan(true);
  }

  /// Of the rank that planned last, as in Rehearsal::loads.
  [[nodiscard]] std::array<std::int32_t, 3> load() const {
    int padding = 0;
    int groups = 0;
    for (int group = 0, start = 0; group < job_.peers.geometry.groups(); start = ends_[group++]) {
      padding += job_.request.plan.padding(group).count;
      groups += ends_[group] > start ? 1 : 0;
    }
    return {ends_.back() - padding, ends_.back(), groups};
  }

  /// Likewise, adds its tokens to Rehearsal::tokens. Each goes once to a host, to the sender's
  /// counterpart there. Among several ranks, that one then writes a row for each pick.
  void count_tokens(std::int32_t* moves) const {
    const Geometry& geometry = job_.peers.geometry;
    const int per_host = geometry.ranks_per_host;
    const auto move = [&](int from, int to) { ++moves[(from * geometry.ranks) + to]; };
    std::vector<int> last_token(geometry.ranks, -1);
    for (int slot = 0; slot < geometry.picks; ++slot) {
      const int rank = place(job_, slot).rank;
      if (rank < 0) continue;
      const int counterpart = (geometry.host_of(rank) * per_host) + (geometry.rank % per_host);
      const int token = slot / geometry.top_k;
      if (std::exchange(last_token[counterpart], token) != token) move(geometry.rank, counterpart);
      if (rank != counterpart) move(counterpart, rank);
    }
  }

 private:
  void become(int rank) {
    job_.peers.geometry.rank = rank;
    job_.sort.ids.data = ids_ + (std::ptrdiff_t{rank} * job_.sort.slots);
  }

  std::int32_t* ids_;
  std::vector<std::int32_t> counts_;
  std::vector<std::int32_t> slot_row_;
  std::vector<std::int32_t> sort_scratch_;
  std::vector<std::int32_t> scratch_;
  std::vector<std::int32_t> ends_;
  std::vector<std::int32_t> paddings_;
  std::vector<Group> groups_;
  std::vector<Segment> segments_;
  std::array<std::int32_t, 2> remote_stats_{};
  std::int32_t linked_rows_ = 0;
  Planning job_;
};

}  // namespace

std::int64_t rehearse_plan(const TensorView& ids, const RehearsalOptions& options,
                           const Rehearsal& out) {
  const Checker check("rehearse_plan", "the host", Device::cpu());
  const Geometry geometry = checked_geometry(check, ids, options);
  const auto output = [&](std::string_view name, const TensorView& view, Axis columns) {
    check.tensor(name, view, DType::kInt32, {{"R", geometry.ranks}, columns});
    check.contiguous(name, view);
    return view.data<std::int32_t>();
  };
  std::int32_t* loads = output("loads", out.loads, {"3", 3});
  std::int32_t* const copies =
      output("experts_to_copy", out.experts_to_copy, {"m", geometry.slots});
  std::int32_t* const tokens = output("tokens", out.tokens, {"R", geometry.ranks});

  std::fill_n(tokens, out.tokens.numel(), 0);
  RankPlanner planner(geometry, ids, copies);
  for (int rank = 0; rank < geometry.ranks; ++rank) {
    planner.plan(rank);
    loads = std::ranges::copy(planner.load(), loads).out;
    planner.count_tokens(tokens);
  }
  return geometry.capacity;
}

}  // namespace evenmoe::detail
