// Over a link on a GPU. All steps are queued when they are posted, each round between two events,
// which a LinkWatchdog follows.
#include <algorithm>
#include <iterator>
#include <map>
#include <mutex>
#include <thread>
#include <utility>
#include <vector>

#include "comm/collectives/link_watchdog.hpp"

namespace evenmoe::detail {
namespace {

std::vector<int> peers_of(std::span<const comm::Message> messages) {
  std::vector<int> peers;
  for (const comm::Message& message : messages) peers.push_back(message.peer);
  std::ranges::sort(peers);
  peers.erase(std::ranges::unique(peers).begin(), peers.end());
  return peers;
}

std::vector<int> needed_of(std::span<const int> peers, std::span<const comm::Message> messages) {
  std::map<int, unsigned> directions;
  for (const comm::Message& message : messages)
    directions[message.peer] |= 1U << static_cast<int>(message.direction);
  std::vector<int> needed;
  std::ranges::copy_if(peers, std::back_inserter(needed),
                       [&](int peer) { return peers.size() == 1 || directions[peer] == 3; });
  return needed;
}

LinkWatchdog::Queued entry_for(std::span<const comm::Message> messages) {
  constexpr std::size_t kLarge = 1 << 20;
  LinkWatchdog::Queued entry{.peers = peers_of(messages)};
  entry.needed = needed_of(entry.peers, messages);
  entry.large = std::ranges::any_of(messages, [](const auto& own) { return own.bytes > kLarge; });
  return entry;
}

class StreamEngine final : public ProgressEngine {
 public:
  StreamEngine(std::shared_ptr<comm::Link> carrier, const comm::CommunicatorOptions& options,
               AbortFlag flag)
      : ProgressEngine(std::move(carrier), options) {
    watchdog_->link = link;
    watchdog_->barrier_tokens = barrier_tokens;
    watchdog_->abort_flag = std::move(flag);
    watchdog_->timeout = timeout;
    thread_ = std::thread([watchdog = watchdog_, device = local] {
      device->adopt_thread();
      watchdog->run();
    });
  }
  StreamEngine(const StreamEngine&) = delete;
  StreamEngine& operator=(const StreamEngine&) = delete;
  ~StreamEngine() override {
    std::unique_lock lock(watchdog_->mutex);
    watchdog_->forget_ended();
    watchdog_->closed = true;
    const bool ends = watchdog_->queued.empty() || watchdog_->aborted;
    lock.unlock();
    watchdog_->changed.notify_one();
    if (ends) {
      thread_.join();
    } else {
      thread_.detach();
    }
  }

  void check() const override {
    ProgressEngine::check();
    const std::scoped_lock lock(watchdog_->mutex);
    if (watchdog_->lost) throw Error(*watchdog_->lost);
  }

 private:
  /// Loading the reduction's kernel may wait for the first messages, so those are watched by then.
  void start(std::uint64_t number, Steps steps, Stream stream) override {
    queue(number, steps.first, stream);
    for (const ReduceJob& job : steps.reductions) local->run(job, stream);
    if (!steps.reductions.empty() || !steps.last.empty()) queue(number, steps.last, stream);
  }

  [[nodiscard]] bool lost() const {
    const std::scoped_lock lock(watchdog_->mutex);
    return watchdog_->lost.has_value();
  }

  void queue(std::uint64_t number, std::span<const comm::Message> messages, Stream stream) {
    if (replays && local->capturing(stream)) return capture(messages, stream);
    LinkWatchdog::Queued entry = entry_for(messages);
    entry.number = number;
    entry.started = local->record_event(stream);
    // Once the link is lost nothing more is sent, and finish() reports it.
    try {
      if (!messages.empty() && !lost()) link->post(messages, stream);
    } catch (...) {
      if (!lost()) throw;
    }
    entry.ended = local->record_event(stream);
    const std::scoped_lock lock(watchdog_->mutex);
    watchdog_->queued.push_back(std::move(entry));
    watchdog_->changed.notify_one();
  }

  void capture(std::span<const comm::Message> messages, Stream stream) {
    link->post(messages, stream);
    const std::scoped_lock lock(watchdog_->mutex);
    watchdog_->replays = replays;
    watchdog_->captured = entry_for(messages);
    watchdog_->changed.notify_one();
  }

  /// The deadline is the watchdog's, since it runs only from when the GPU gets to the messages.
  void finish(std::uint64_t number) override {
    LinkWatchdog& watchdog = *watchdog_;
    poll_until(Deadline::max(), [&] {
      const std::scoped_lock lock(watchdog.mutex);
      watchdog.forget_ended();
      return watchdog.lost || watchdog.queued.empty() || watchdog.queued.front().number > number;
    });
    poll_until(deadline_after(timeout), [&] {
      const std::scoped_lock lock(watchdog.mutex);
      return !watchdog.lost || watchdog.aborted;
    });
    check();
  }

  std::shared_ptr<LinkWatchdog> watchdog_ = std::make_shared<LinkWatchdog>();
  std::thread thread_;
};

}  // namespace

std::shared_ptr<ProgressEngine> make_stream_engine(std::shared_ptr<comm::Link> link,
                                                   const comm::CommunicatorOptions& options,
                                                   AbortFlag flag) {
  return std::make_shared<StreamEngine>(std::move(link), options, std::move(flag));
}

}  // namespace evenmoe::detail
