// One thread lists the runs, and then each copies an equal share of their bytes.
#include <algorithm>
#include <cstring>

#include "cpu/kernels.hpp"
#include "cpu/threads.hpp"

namespace evenmoe::detail::cpu {
namespace {

constexpr std::int64_t kBytesPerThread = 1 << 17;

void list_runs(const ShuffleJob& job) {
  job.sums[0] = 0;
  for (int chunk = 0; chunk < job.ranks * job.experts; ++chunk) {
    job.sums[chunk + 1] = job.sums[chunk] + job.count(chunk);
  }
  int packed = 0;
  for (int run = 0; run < job.run_count(); ++run) {
    const ShuffleJob::Span span = job.span(run);
    job.runs[run] = {.packed = packed, .rank_major = span.begin};
    packed += span.end - span.begin;
  }
  job.runs[job.run_count()] = {.packed = packed};
  if (job.totals == nullptr) return;
  for (int entry = 0; entry <= job.end_expert - job.first_expert; ++entry) job.write_total(entry);
}

/// The bytes from `packed` to `end` of the packed order.
void move_bytes(const ShuffleJob& job, std::int64_t packed, std::int64_t end) {
  const std::int64_t row_bytes = job.row_bytes;
  for (int index = job.run_of(packed, job.row_bytes); packed < end; ++index) {
    const Run run = job.runs[index];
    const std::int64_t bytes = std::min(end, job.runs[index + 1].packed * row_bytes) - packed;
    const std::int64_t rank_major = packed + ((run.rank_major - run.packed) * row_bytes);
    std::byte* const to = job.out + (job.splits ? rank_major : packed);
    if (index < job.chunk_count()) {
      std::memcpy(to, job.input + (job.splits ? packed : rank_major), bytes);
    } else {
      std::memset(to, 0, bytes);
    }
    packed += bytes;
  }
}

}  // namespace

void run(const ShuffleJob& job, Stream stream) {
  list_runs(job);
  const std::int64_t bytes = std::int64_t{job.moved_rows()} * job.row_bytes;
  run_team(team_size(stream, bytes, kBytesPerThread), [&](int thread, int team) {
    move_bytes(job, bytes * thread / team, bytes * (thread + 1) / team);
  });
}

}  // namespace evenmoe::detail::cpu
