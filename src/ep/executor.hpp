#pragma once

#include <atomic>
#include <memory>
#include <variant>

#include "ep/collective/envelopes.hpp"
#include "ep/collective/packets.hpp"
#include "ep/latency/jobs.hpp"
#include "ep/symmetric/delivery.hpp"

namespace evenmoe::detail {

using ExchangeJob =
    std::variant<BarrierJob, RestartJob, HeaderJob, PoisonJob, SortJob, BalanceJob, AssignJob,
                 CollectJob, SendJob, DeliverJob, DuplicateJob, LocalReduceJob, GatherJob,
                 CopyRowsJob, FillSlotsJob, AddSlotsJob, ClearSlotsJob, KeyJob, LabelJob, LinkJob,
                 PackMetadataJob, UnpackLabelsJob, ReplyJob, SumRepliesJob, SendTokensJob,
                 ReturnRowsJob, SumReturnedJob, EnvelopeJob>;

/// Runs one rank's exchange jobs on its device.
class Executor {
 public:
  Executor() = default;
  Executor(const Executor&) = delete;
  Executor& operator=(const Executor&) = delete;
  virtual ~Executor() = default;

  virtual void run(const ExchangeJob& job, Stream stream) = 0;

  /// The stream's SMs, if a product may fill them while a transfer waits for the peers; else 0. It
  /// may not where that could keep a peer off a GPU that they share.
  [[nodiscard]] virtual int sms_to_overlap_on(Stream stream, bool shares_gpu) const = 0;

  [[nodiscard]] virtual bool capturing(Stream stream) const = 0;
  virtual void synchronize(Stream stream) = 0;
  virtual void synchronize_device() = 0;

  /// Notes the end of an operation, for idle().
  virtual void record_end(Stream stream) = 0;
  /// Whether all operations are known to be over. Never waits.
  [[nodiscard]] virtual bool idle() const = 0;

  /// Both the device and the host can use them while the device runs.
  [[nodiscard]] virtual Signals* signals() = 0;

  /// Whether a graph holds some of its jobs. Replays are out of sight.
  std::atomic<bool> captured = false;
};

std::unique_ptr<Executor> make_cpu_executor();

/// `local_sms` is for the jobs that stay on this rank; 0 means all.
std::unique_ptr<Executor> make_cuda_executor(const ep::BufferOptions& options, int local_sms);

}  // namespace evenmoe::detail
