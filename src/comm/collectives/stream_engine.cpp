// Over a link on a GPU. All steps are queued when they are posted, each round between two events.
// The host may never come to wait, so a thread watches the events, and aborts the link if the first
// has been passed without the second, for too long or while a peer is known to be lost.
#include <algorithm>
#include <atomic>
#include <condition_variable>
#include <deque>
#include <exception>
#include <iterator>
#include <map>
#include <mutex>
#include <thread>
#include <utility>
#include <vector>

#include "comm/bootstrap/bootstrap.hpp"
#include "comm/bootstrap/deadline.hpp"
#include "comm/collectives/progress_engine.hpp"

namespace evenmoe::detail {
namespace {

struct Queued {
  std::uint64_t number;
  EventQuery started;
  EventQuery ended;
  std::vector<int> peers;
  /// A link on a GPU does not say whom it waits for, and a peer that has done its part may have
  /// left. But hardly one that is alone, or that both sends and receives.
  std::vector<int> needed;
  bool large = false;
  std::optional<Deadline> deadline;
  Deadline next_check;
};

/// Outlives its engine for as long as queued work may wait for a peer.
struct LinkWatchdog {
  void forget_ended() {
    while (!lost && !queued.empty() && queued.front().ended()) {
      queued.pop_front();
      stall.reset();
      diagnoses = 0;
    }
  }

  void run() {
    constexpr std::chrono::milliseconds kInterval(10);
    std::unique_lock lock(mutex);
    while (!lost) {
      changed.wait(lock, [&] { return closed || !queued.empty(); });
      forget_ended();
      if (queued.empty() && closed) return;
      if (!queued.empty()) inspect(queued.front());
      changed.wait_for(lock, kInterval, [&] { return lost || (closed && queued.empty()); });
    }
    stall.reset();
    if (link->site) link->site->give_up(lost->what());
    lock.unlock();
    if (abort_flag) std::atomic_ref(*abort_flag).store(1);
    try {
      link->abort();
    } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): callers get `lost`.
    }
    lock.lock();
    aborted = true;
  }

  void inspect(Queued& oldest) {
    if (oldest.peers.empty()) return;
    if (!oldest.deadline && oldest.started()) {
      oldest.deadline = deadline_after(timeout);
      oldest.next_check = next_check(*oldest.deadline);
      stall.emplace(link->site);
    }
    if (!oldest.deadline || Deadline::clock::now() < oldest.next_check) return;
    oldest.next_check = next_check(*oldest.deadline);
    const std::optional<Diagnosis> diagnosis =
        stall->check(oldest.needed, oldest.peers, oldest.large);
    // What a peer sent before it left may still be landing.
    constexpr int kLandingChecks = 10;
    if (diagnosis && ++diagnoses > (diagnosis->rank ? kLandingChecks : 0) && !oldest.ended())
      lost = diagnosis->error;
    if (lost || Deadline::clock::now() < *oldest.deadline) return;
    lost.emplace(ErrorCode::kPeerTimeout,
                 concat(oldest.peers.size() > 1 ? "one of " : "", ranks_text(oldest.peers),
                        " did not arrive within ", timeout, " s (over ", link->name(), ")"));
  }

  std::shared_ptr<comm::Link> link;
  std::shared_ptr<std::byte> barrier_tokens;
  AbortFlag abort_flag;
  double timeout = 0;

  std::mutex mutex;
  std::condition_variable changed;
  std::deque<Queued> queued;
  std::optional<Stall> stall;  ///< Of the oldest.
  int diagnoses = 0;
  std::optional<Error> lost;
  bool aborted = false;
  bool closed = false;
};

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
    Queued entry{
        .number = number, .started = local->record_event(stream), .peers = peers_of(messages)};
    entry.needed = needed_of(entry.peers, messages);
    constexpr std::size_t kLarge = 1 << 20;
    entry.large = std::ranges::any_of(messages, [](const auto& own) { return own.bytes > kLarge; });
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
