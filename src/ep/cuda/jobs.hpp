// The exchange on a GPU. See ep/jobs.hpp for what each job does.
#pragma once

#include "cuda/common/runtime.hpp"
#include "ep/collective/envelopes.hpp"
#include "ep/collective/packets.hpp"
#include "ep/latency/jobs.hpp"
#include "ep/symmetric/delivery.hpp"

namespace evenmoe::detail::gpu {

/// A queue, and how much of it each kind of job may fill.
struct ExchangeQueue : Queue {
  int link_blocks = 0;        ///< For traffic between ranks.
  int local_blocks = 0;       ///< For work on this rank's memory.
  int overlapped_blocks = 0;  ///< For such traffic beside a product.
};

void run(const BarrierJob& job, const ExchangeQueue& queue);
void run(const RestartJob& job, const ExchangeQueue& queue);
void run(const HeaderJob& job, const ExchangeQueue& queue);
void run(const EnvelopeJob& job, const ExchangeQueue& queue);
void run(const PoisonJob& job, const ExchangeQueue& queue);
void run(const BalanceJob& job, const ExchangeQueue& queue);
void run(const AssignJob& job, const ExchangeQueue& queue);
void run(const CollectJob& job, const ExchangeQueue& queue);
void run(const SendJob& job, const ExchangeQueue& queue);
void run(const DeliverJob& job, const ExchangeQueue& queue);
void run(const DuplicateJob& job, const ExchangeQueue& queue);
void run(const LocalReduceJob& job, const ExchangeQueue& queue);
void run(const GatherJob& job, const ExchangeQueue& queue);
void run(const CopyRowsJob& job, const ExchangeQueue& queue);
void run(const FillSlotsJob& job, const ExchangeQueue& queue);
void run(const AddSlotsJob& job, const ExchangeQueue& queue);
void run(const ClearSlotsJob& job, const ExchangeQueue& queue);
void run(const KeyJob& job, const ExchangeQueue& queue);
void run(const LabelJob& job, const ExchangeQueue& queue);
void run(const LinkJob& job, const ExchangeQueue& queue);
void run(const PackMetadataJob& job, const ExchangeQueue& queue);
void run(const UnpackLabelsJob& job, const ExchangeQueue& queue);
void run(const ReplyJob& job, const ExchangeQueue& queue);
void run(const SumRepliesJob& job, const ExchangeQueue& queue);
void run(const SendTokensJob& job, const ExchangeQueue& queue);
void run(const ReturnRowsJob& job, const ExchangeQueue& queue);
void run(const SumReturnedJob& job, const ExchangeQueue& queue);

}  // namespace evenmoe::detail::gpu
