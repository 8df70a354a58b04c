// Over a link on the CPU. An operation's first messages start when it is posted; its reductions and
// last messages follow inside wait(), or when a later one needs its memory. A GPU's tensors travel
// through copies on the host.
#include <algorithm>
#include <deque>
#include <functional>
#include <ranges>
#include <utility>
#include <vector>

#include "comm/collectives/progress_engine.hpp"

namespace evenmoe::detail {
namespace {

using comm::Direction;
using comm::Message;

struct Access {
  const std::byte* data;
  std::size_t bytes;
  bool writes;

  [[nodiscard]] bool conflicts_with(const Access& other) const {
    const std::less<> before;
    return (writes || other.writes) && before(data, other.data + other.bytes) &&
           before(other.data, data + bytes);
  }
};

/// A reduction's other terms are received, and so listed already.
std::vector<Access> accesses_of(const Steps& steps) {
  std::vector<Access> accesses;
  for (const CopyJob& job : steps.copies) {
    if (job.rows == 0) continue;
    accesses.push_back({job.to, job.rows * job.bytes, true});
    accesses.push_back({job.from, ((job.rows - 1) * job.from_stride) + job.bytes, false});
  }
  for (const auto* round : {&steps.first, &steps.last}) {
    for (const Message& message : *round)
      accesses.push_back({message.data, message.bytes, message.direction == Direction::kReceive});
  }
  for (const ReduceJob& job : steps.reductions) {
    const auto bytes = static_cast<std::size_t>(job.elements * size_of(job.dtype));
    accesses.push_back({job.out, bytes, true});
    if (job.own != nullptr) accesses.push_back({job.own, bytes, false});
  }
  return accesses;
}

class StagedBatch final : public comm::Batch {
 public:
  StagedBatch(comm::Link& link, const DeviceOps& local, std::span<const Message> messages,
              Stream stream)
      : local_(local), stream_(stream) {
    std::vector<Message> staged(messages.begin(), messages.end());
    for (Message& message : staged) {
      std::byte* const copy = copies_.emplace_back(message.bytes).data();
      if (message.direction == Direction::kSend) {
        local.run(CopyJob{.to = copy, .from = message.data, .bytes = message.bytes}, stream);
      } else {
        arrivals_.push_back({.to = message.data, .from = copy, .bytes = message.bytes});
      }
      message.data = copy;
    }
    local.synchronize(stream);
    batch_ = link.post(staged, stream);
  }

  void wait(double timeout) override {
    batch_->wait(timeout);
    for (const CopyJob& arrival : arrivals_) local_.run(arrival, stream_);
    local_.synchronize(stream_);
  }

 private:
  const DeviceOps& local_;
  Stream stream_;
  std::deque<std::vector<std::byte>> copies_;
  std::vector<CopyJob> arrivals_;
  std::unique_ptr<comm::Batch> batch_;
};

class HostEngine final : public ProgressEngine {
 public:
  using ProgressEngine::ProgressEngine;

 private:
  struct Pending {
    std::uint64_t number;
    Steps steps;
    Stream stream;
    std::unique_ptr<comm::Batch> batch;
  };

  std::unique_ptr<comm::Batch> launch(std::span<const Message> messages, Stream stream) {
    if (messages.empty()) return nullptr;
    if (self.device.type == DeviceType::kCpu) return link->post(messages, stream);
    return std::make_unique<StagedBatch>(*link, *local, messages, stream);
  }

  void make_way(const Steps& steps) override {
    if (pending_.empty()) return;
    const std::vector<Access> wanted = accesses_of(steps);
    const auto in_the_way = [&](const Access& held) {
      return std::ranges::any_of(wanted, std::bind_front(&Access::conflicts_with, held));
    };
    for (const Pending& earlier : std::views::reverse(pending_)) {
      if (std::ranges::any_of(accesses_of(earlier.steps), in_the_way))
        return finish(earlier.number);
    }
  }

  void start(std::uint64_t number, Steps steps, Stream stream) override {
    std::unique_ptr<comm::Batch> batch = launch(steps.first, stream);
    pending_.push_back({number, std::move(steps), stream, std::move(batch)});
  }

  void finish(std::uint64_t number) override {
    for (; !pending_.empty() && pending_.front().number <= number; pending_.pop_front()) {
      auto& [own_number, steps, stream, batch] = pending_.front();
      if (batch) batch->wait(timeout);
      for (const ReduceJob& job : steps.reductions) local->run(job, stream);
      batch = launch(steps.last, stream);
      if (batch) batch->wait(timeout);
      local->synchronize(stream);
    }
  }

  void withdraw() override { pending_.clear(); }

  std::deque<Pending> pending_;
};

}  // namespace

std::shared_ptr<ProgressEngine> make_host_engine(std::shared_ptr<comm::Link> link,
                                                 const comm::CommunicatorOptions& options) {
  return std::make_shared<HostEngine>(std::move(link), options);
}

}  // namespace evenmoe::detail
