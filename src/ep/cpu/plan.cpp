#include <algorithm>
#include <array>

#include "cpu/threads.hpp"
#include "ep/cpu/jobs.hpp"
#include "ep/planner/placement.hpp"
#include "ep/planner/planner.hpp"

namespace evenmoe::detail::cpu {

void run(const BalanceJob& job, Stream /*stream*/) {
  const SerialBlock block;
  const Planner planner(block, job, job.scratch);
  planner.send_counts();
  if (job.part == BalanceJob::Part::kCounting) return;
  const bool arrived = job.part == BalanceJob::Part::kSharing || arrive_and_wait(job.peers);
  job.stamp(arrived);
  planner.plan(arrived);
}

void run(const AssignJob& job, Stream stream) {
  constexpr std::int64_t kPicksPerThread = 1 << 13;
  const Peers& peers = job.peers;
  const Geometry& geometry = peers.geometry;
  const PlanArrays& plan = job.request.plan;
  parallel_for(team_size(stream, job.sort.slots, kPicksPerThread), job.request.tokens,
               [&](std::int64_t token) {
                 const int first = static_cast<int>(token) * geometry.top_k;
                 std::array<Destination, ep::kMaxTopK> picks;
                 for (int pick = 0; pick < geometry.top_k; ++pick)
                   picks.at(pick) = place(job, first + pick);
                 for (int pick = 0; pick < geometry.top_k; ++pick) {
                   Destination& own = picks.at(pick);
                   own.primary = true;
                   int later = 0;
                   int next_row = -1;
                   for (int other = geometry.top_k - 1; other >= 0; --other) {
                     if (other == pick || picks.at(other).rank != own.rank) continue;
                     own.primary = own.primary && other > pick;
                     later += other > pick ? 1 : 0;
                     if (other > pick) next_row = picks.at(other).row;
                   }
                   plan.dst[first + pick] = own.encode(geometry);
                   link_row(job, own, later, next_row);
                   name_primary(job, own,
                                std::ranges::find(picks, own.rank, &Destination::rank)->row);
                 }
               });
  std::fill(plan.dst + job.sort.slots, plan.dst + geometry.picks, ep::kSkipped);
}

void run(const CollectJob& job, Stream /*stream*/) {
  const PlanArrays& plan = job.request.plan;
  int groups = 0;
  int duplicates = 0;
  for (int row = 0; row < *plan.used_rows(job.peers.geometry); ++row) {
    if (job.fanout[row] == 0) continue;
    const Duplicates group{.primary = row, .start = duplicates, .count = job.fanout[row]};
    plan.set_duplicates(groups++, group);
    list_duplicates(job, group);
    duplicates += job.fanout[row];
  }
  plan.dup_counts[0] = groups;
  plan.dup_counts[1] = duplicates;
}

}  // namespace evenmoe::detail::cpu
