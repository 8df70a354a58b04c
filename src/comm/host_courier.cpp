// Over a link on the CPU. A schedule's first messages start when it is posted; its reductions and
// last messages follow inside wait(). A GPU's tensors travel through copies on the host.
#include <deque>
#include <utility>
#include <vector>

#include "comm/courier.hpp"

namespace evenmoe::detail {
namespace {

using comm::Direction;
using comm::Message;

class StagedBatch final : public comm::Batch {
 public:
  StagedBatch(comm::Link& link, const Local& local, std::span<const Message> messages,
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
  const Local& local_;
  Stream stream_;
  std::deque<std::vector<std::byte>> copies_;
  std::vector<CopyJob> arrivals_;
  std::unique_ptr<comm::Batch> batch_;
};

class HostCourier final : public Courier {
 public:
  using Courier::Courier;

 private:
  struct Pending {
    std::uint64_t number;
    Schedule schedule;
    Stream stream;
    std::unique_ptr<comm::Batch> batch;
  };

  std::unique_ptr<comm::Batch> launch(std::span<const Message> messages, Stream stream) {
    if (messages.empty()) return nullptr;
    if (seat.device.type == DeviceType::kCpu) return link->post(messages, stream);
    return std::make_unique<StagedBatch>(*link, *local, messages, stream);
  }

  void start(std::uint64_t number, Schedule schedule, Stream stream) override {
    std::unique_ptr<comm::Batch> batch = launch(schedule.first, stream);
    pending_.push_back({number, std::move(schedule), stream, std::move(batch)});
  }

  void finish(std::uint64_t number) override {
    for (; !pending_.empty() && pending_.front().number <= number; pending_.pop_front()) {
      auto& [own_number, schedule, stream, batch] = pending_.front();
      if (batch) batch->wait(timeout);
      for (const ReduceJob& job : schedule.reductions) local->run(job, stream);
      batch = launch(schedule.last, stream);
      if (batch) batch->wait(timeout);
      local->synchronize(stream);
    }
  }

  void give_up() override { pending_.clear(); }

  std::deque<Pending> pending_;
};

}  // namespace

std::shared_ptr<Courier> make_host_courier(std::shared_ptr<comm::Link> link,
                                           const comm::CommunicatorOptions& options) {
  return std::make_shared<HostCourier>(std::move(link), options);
}

}  // namespace evenmoe::detail
