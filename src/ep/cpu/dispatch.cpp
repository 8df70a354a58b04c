#include <algorithm>
#include <bitset>
#include <cstring>

#include "cpu/elements.hpp"
#include "cpu/threads.hpp"
#include "ep/cpu/jobs.hpp"

namespace evenmoe::detail::cpu {
namespace {

/// The rows of one stage, and with the first all weights.
void send_stage(const SendJob& job, const Stages& stages, int stage, Stream stream) {
  const Peers& peers = job.peers;
  const DispatchRequest& request = job.request;
  const int top_k = peers.geometry.top_k;
  const int threads =
      team_size(stream, job.rows[0].stride * request.tokens * top_k, kBytesPerThread);
  parallel_for(threads, request.tokens, [&](std::int64_t token) {
    const auto destination = [&](int pick) {
      return Destination::decode(request.plan.dst[(token * top_k) + pick], peers.geometry);
    };
    for (int pick = 0; pick < top_k; ++pick) {
      const Destination to = destination(pick);
      if (to.rank < 0) continue;
      if (request.with_weights && stage == 0)
        peers.on(to.rank, job.row_weights)[to.row] = float_at(request.weights, token, pick);
      if (!to.primary) continue;
      int first_row = to.row;
      for (int later = pick + 1; later < top_k; ++later) {
        if (const Destination other = destination(later); other.rank == to.rank)
          first_row = std::min(first_row, other.row);
      }
      if (!stages.has(stage, first_row)) continue;
      for (int plane = 0; plane < kPlanes; ++plane) {
        const Plane& rows = job.rows[plane];
        if (rows.data == nullptr) continue;
        std::memcpy(job.target(rows, to), request.sources[plane].row(token), rows.stride);
      }
    }
  });
}

}  // namespace

void run(const SendJob& job, Stream stream) {
  run(FillSlotsJob{job.replicas}, stream);
  send_stage(job, Stages(0, INT32_MAX, false), 0, stream);
}

void run(const DeliverJob& job, Stream stream) {
  const Stages stages = job.stages();
  for (int stage = 0; stage < stages.count(); ++stage) {
    if (stage < stages.of_rows()) send_stage(job, stages, stage, stream);
    if (stage + 1 == stages.count()) run(FillSlotsJob{job.replicas}, stream);
    if (!arrive_and_wait(job.peers)) return;
  }
}

void run(const SendTokensJob& job, Stream /*stream*/) {
  const int top_k = job.peers.geometry.top_k;
  const int picks = job.places() * top_k;
  for (int index = 0; index < picks; ++index) job.tell(index);
  for (int token = 0; token < job.request.tokens; ++token) {
    std::bitset<comm::kMaxRanks> reached;
    for (int pick = 0; pick < top_k; ++pick) {
      const int rank = job.rank_of(token, pick);
      if (rank < 0 || reached[rank]) continue;
      reached.set(rank);
      std::memcpy(job.target(rank, token), job.request.x.row(token), job.inbox.rows.stride);
    }
  }
  // On the CPU a call that fails throws before it reads them.
  if (!job.by_messages() && arrive_and_wait(job.peers))
    std::copy_n(job.inbox.ids, picks, job.inbox.own_ids);
}

void run(const PackMetadataJob& job, Stream /*stream*/) {
  for (int slot = 0; slot < job.count(); ++slot) job.step(slot, float_at);
}

void run(const DuplicateJob& job, Stream stream) {
  const PlanArrays& plan = job.request.plan;
  for (const Plane& rows : job.rows) {
    if (rows.data == nullptr) continue;
    const int threads = team_size(stream, rows.stride * plan.dup_counts[1], kBytesPerThread);
    parallel_for(threads, plan.dup_counts[0], [&](std::int64_t index) {
      const Duplicates group = plan.duplicates(index);
      for (int member = 0; member < group.count; ++member) {
        std::memcpy(rows.row(plan.dup_loffs[group.start + member]), rows.row(group.primary),
                    rows.stride);
      }
    });
  }
  const int groups = job.request.zero_padding ? job.peers.geometry.listed_groups() : 0;
  for (int group = 0; group < groups; ++group) {
    const RowRange padding = plan.padding(group);
    for (const Plane& rows : job.rows) {
      if (rows.data != nullptr)
        std::memset(rows.row(padding.first), 0, padding.count * rows.stride);
    }
    if (job.request.with_weights) std::fill_n(job.row_weights + padding.first, padding.count, 0.0F);
  }
}

void run(const CopyRowsJob& job, Stream stream) {
  const std::int64_t used = job.from.stride * std::clamp(*job.used_rows, 0, job.capacity);
  for_each_block(stream, used, [&](std::int64_t offset, std::int64_t bytes) {
    std::memcpy(job.to + offset, job.from.data + offset, bytes);
  });
  if (job.zero_rest) std::memset(job.to + used, 0, (job.from.stride * job.capacity) - used);
}

}  // namespace evenmoe::detail::cpu
