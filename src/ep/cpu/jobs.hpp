// The exchange on the CPU. See ep/jobs.hpp for what each job does.
#pragma once

#include <algorithm>
#include <cstdint>

#include "core/math.hpp"
#include "cpu/threads.hpp"
#include "ep/collective/envelopes.hpp"
#include "ep/collective/packets.hpp"
#include "ep/latency/jobs.hpp"
#include "ep/symmetric/delivery.hpp"

namespace evenmoe::detail::cpu {

/// Whether all ranks arrived. Sleeps while it waits.
bool arrive_and_wait(const Peers& peers);

void run(const BarrierJob& job, Stream stream);
void run(const RestartJob& job, Stream stream);
void run(const HeaderJob& job, Stream stream);
void run(const EnvelopeJob& job, Stream stream);
void run(const PoisonJob& job, Stream stream);
void run(const BalanceJob& job, Stream stream);
void run(const AssignJob& job, Stream stream);
void run(const CollectJob& job, Stream stream);
void run(const SendJob& job, Stream stream);
void run(const DeliverJob& job, Stream stream);
void run(const DuplicateJob& job, Stream stream);
void run(const LocalReduceJob& job, Stream stream);
void run(const GatherJob& job, Stream stream);
void run(const CopyRowsJob& job, Stream stream);
void run(const FillSlotsJob& job, Stream stream);
void run(const AddSlotsJob& job, Stream stream);
void run(const ClearSlotsJob& job, Stream stream);
void run(const PackMetadataJob& job, Stream stream);
void run(const ReplyJob& job, Stream stream);
void run(const SumRepliesJob& job, Stream stream);
void run(const SendTokensJob& job, Stream stream);
void run(const ReturnRowsJob& job, Stream stream);
void run(const SumReturnedJob& job, Stream stream);

/// For the jobs that are one step for each index.
template <class Job>
  requires requires(const Job job) { job.step(0); }
void run(const Job& job, Stream /*stream*/) {
  for (int index = 0; index < job.count(); ++index) job.step(index);
}

/// What makes another thread worth waking.
inline constexpr std::int64_t kBytesPerThread = 1 << 18;

/// Shares a run of bytes among threads, as calls of step(offset, bytes).
template <class Step>
void for_each_block(Stream stream, std::int64_t bytes, Step step) {
  parallel_for(team_size(stream, bytes, kBytesPerThread), ceil_div(bytes, kBytesPerThread),
               [&](std::int64_t block) {
                 const std::int64_t offset = block * kBytesPerThread;
                 step(offset, std::min(kBytesPerThread, bytes - offset));
               });
}

}  // namespace evenmoe::detail::cpu
