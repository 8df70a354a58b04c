#include "evenmoe/shuffle.hpp"

#include <limits>

#include "core/jobs/rows.hpp"
#include "core/message.hpp"
#include "ops/arena.hpp"
#include "ops/check.hpp"

namespace evenmoe {
namespace {

using detail::Arena;
using detail::Checker;
using detail::concat;
using detail::ShuffleJob;

/// Leaves room in 32 bits for the gaps, and for the sum of two runs' numbers.
constexpr std::int64_t kMaxChunks = std::int64_t{1} << 28;

void take_scratch(Arena& arena, ShuffleJob& job) {
  const std::size_t chunks = std::size_t{1} * job.ranks * job.experts;
  job.sums = arena.take<std::int64_t>(chunks + 1);
  job.runs = arena.take<detail::Run>(chunks + job.ranks + 2);
}

ShuffleJob job_of_size(const Checker& check, std::int64_t ranks, std::int64_t experts) {
  check.range("the number of experts in token_counts", experts, 1, kMaxExperts);
  check.range("the number of ranks in token_counts", ranks, 1, kMaxChunks / experts);
  return {.ranks = static_cast<int>(ranks), .experts = static_cast<int>(experts)};
}

ShuffleJob checked_job(const Checker& check, const ShuffleTensors& tensors,
                       const ShuffleOptions& options, Workspace workspace) {
  const auto& [tokens, counts, out] = tensors;
  check.tensor("tokens", tokens, tokens.dtype(), {{"T"}, {"D"}});
  check.contiguous("tokens", tokens);
  const std::int64_t rows = tokens.size(0);
  const int element = size_of(tokens.dtype());
  check.range("the number of rows in tokens", rows, 0, detail::kMaxRows);
  check.range("the width of tokens", tokens.size(1), 0, std::numeric_limits<int>::max() / element);
  check.tensor("token_counts", counts, detail::Elements::kInteger, {{"P"}, {"E"}});
  ShuffleJob job = job_of_size(check, counts.size(0), counts.size(1));
  job.first_expert = options.expert_start;
  job.end_expert = options.expert_end.value_or(job.experts);
  check.range("expert_start", job.first_expert, 0, job.experts);
  check.range("expert_end", job.end_expert, job.first_expert, job.experts);
  if (options.is_padded && rows % job.ranks != 0) {
    check.fail("the number of rows in padded tokens",
               concat("be a multiple of the ", job.ranks, " ranks"), concat(rows));
  }
  check.tensor("out", out, tokens.dtype(), {{"T", rows}, {"D", tokens.size(1)}});
  check.contiguous("out", out);
  check.distinct("out", out, "tokens", tokens);

  Arena arena(workspace);
  take_scratch(arena, job);
  check.workspace(workspace, arena.bytes());
  check.apart(workspace, "token_counts", counts);
  check.apart(workspace, "tokens", tokens);
  check.apart(workspace, "out", out);

  job.input = tokens.data<std::byte>();
  job.out = out.data<std::byte>();
  job.rows = static_cast<int>(rows);
  job.row_bytes = static_cast<int>(tokens.size(1) * element);
  job.counts = detail::as_matrix(counts);
  job.padded = options.is_padded;
  job.zero_gaps = options.init_with_zeros;
  return job;
}

}  // namespace

std::size_t shuffle_workspace_bytes(std::int64_t ranks, std::int64_t experts) {
  ShuffleJob job = job_of_size(Checker("shuffling", "tokens", {}), ranks, experts);
  Arena arena;
  take_scratch(arena, job);
  return arena.bytes();
}

void combine_shuffling(const ShuffleTensors& tensors, const TensorView& totals,
                       const ShuffleOptions& options, Workspace workspace, Stream stream) {
  const Checker check("combine_shuffling", "tokens", tensors.tokens.device());
  ShuffleJob job = checked_job(check, tensors, options, workspace);
  check.tensor("totals", totals, job.counts.dtype, {{"", job.end_expert - job.first_expert + 1}});
  check.contiguous("totals", totals);
  check.apart(workspace, "totals", totals);
  job.totals = totals.data();
  check.backend().run(job, stream);
}

void split_shuffling(const ShuffleTensors& tensors, const ShuffleOptions& options,
                     Workspace workspace, Stream stream) {
  const Checker check("split_shuffling", "tokens", tensors.tokens.device());
  ShuffleJob job = checked_job(check, tensors, options, workspace);
  job.splits = true;
  check.backend().run(job, stream);
}

}  // namespace evenmoe
