// A link between threads of one process: whoever posts the second half of a message copies it.
#include <algorithm>
#include <condition_variable>
#include <cstring>
#include <deque>
#include <map>
#include <mutex>
#include <optional>
#include <tuple>

#include "comm/bootstrap/bootstrap.hpp"
#include "comm/bootstrap/deadline.hpp"

namespace evenmoe {
namespace detail {
namespace {

using comm::Direction;
using comm::Message;

struct Half {
  Message message;
  bool matched = false;
  std::size_t peer_bytes = 0;
};

struct Mailbox {
  std::mutex mutex;
  std::condition_variable changed;
  /// By sender, receiver and tag. Those in one queue are all sends, or all receives.
  std::map<std::tuple<int, int, int>, std::deque<Half*>> unmatched;
};

class ThreadBatch final : public comm::Batch {
 public:
  ThreadBatch(std::shared_ptr<Mailbox> mailbox, std::shared_ptr<WaitSite> site, int rank,
              std::span<const Message> messages)
      : mailbox_(std::move(mailbox)), site_(std::move(site)), rank_(rank) {
    const std::scoped_lock lock(mailbox_->mutex);
    for (const Message& message : messages) offer(halves_.emplace_back(Half{message}));
    mailbox_->changed.notify_all();
  }
  ThreadBatch(const ThreadBatch&) = delete;
  ThreadBatch& operator=(const ThreadBatch&) = delete;
  ~ThreadBatch() override {
    const std::scoped_lock lock(mailbox_->mutex);
    for (Half& half : halves_) {
      if (!half.matched) std::erase(queue_of(half.message), &half);
    }
  }

  void wait(double timeout) override {
    std::unique_lock lock(mailbox_->mutex);
    const Deadline deadline = deadline_after(timeout);
    const auto matched_all = [&] { return std::ranges::all_of(halves_, &Half::matched); };
    Stall stall(site_);
    while (!mailbox_->changed.wait_until(lock, next_check(deadline), matched_all) &&
           Deadline::clock::now() < deadline) {
      std::vector<int> missing;
      for (const Half& half : halves_) {
        if (!half.matched) missing.push_back(half.message.peer);
      }
      if (const auto diagnosis = stall.check(missing)) throw Error(diagnosis->error);
    }
    for (const auto& [message, matched, peer_bytes] : halves_) {
      if (!matched) {
        throw Error(ErrorCode::kPeerTimeout,
                    concat("rank ", message.peer, " did not arrive within ", timeout, " s"));
      }
      if (peer_bytes == message.bytes) continue;
      throw Error(ErrorCode::kInvalidArgument,
                  concat("expected rank ", message.peer, " to post ", message.bytes,
                         " bytes like rank ", rank_, ", got ", peer_bytes));
    }
  }

 private:
  std::deque<Half*>& queue_of(const Message& message) {
    const bool sends = message.direction == Direction::kSend;
    return mailbox_
        ->unmatched[{sends ? rank_ : message.peer, sends ? message.peer : rank_, message.tag}];
  }

  void offer(Half& own) {
    std::deque<Half*>& queue = queue_of(own.message);
    if (queue.empty() || queue.front()->message.direction == own.message.direction) {
      return queue.push_back(&own);
    }
    Half& other = *queue.front();
    queue.pop_front();
    own.matched = other.matched = true;
    own.peer_bytes = other.message.bytes;
    other.peer_bytes = own.message.bytes;
    if (own.peer_bytes != other.peer_bytes) return;
    const bool sends = own.message.direction == Direction::kSend;
    std::memmove((sends ? other : own).message.data, (sends ? own : other).message.data,
                 own.message.bytes);
  }

  std::shared_ptr<Mailbox> mailbox_;
  std::shared_ptr<WaitSite> site_;
  int rank_;
  std::deque<Half> halves_;
};

class ThreadLink final : public comm::Link {
 public:
  ThreadLink(comm::Team& team, double timeout) : rank_(team.rank()), size_(team.size()) {
    Bootstrap bootstrap(team, "connect", timeout);
    mailbox_ = std::static_pointer_cast<Mailbox>(
        bootstrap.share([] { return std::make_shared<Mailbox>(); }).front());
  }

  [[nodiscard]] std::string name() const override { return "threads"; }
  [[nodiscard]] int rank() const override { return rank_; }
  [[nodiscard]] int size() const override { return size_; }
  std::unique_ptr<comm::Batch> post(std::span<const Message> messages, Stream /*stream*/) override {
    return std::make_unique<ThreadBatch>(mailbox_, site, rank_, messages);
  }

 private:
  int rank_;
  int size_;
  std::shared_ptr<Mailbox> mailbox_;
};

}  // namespace
}  // namespace detail

std::shared_ptr<comm::Link> comm::Team::connect(Device device, double timeout) {
  if (in_one_process() || size() == 1) return std::make_shared<detail::ThreadLink>(*this, timeout);
  if (device.type == DeviceType::kCuda) return make_nccl_link(*this, device, timeout);
  throw Error(
      ErrorCode::kUnavailable,
      "this team has no link for the CPU: use make_mpi_team(), or override Team::connect()");
}

}  // namespace evenmoe
