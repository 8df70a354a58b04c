// Over a link on a GPU. A whole steps is queued when it is posted, each round between two marks.
// The host may never come to wait, so a thread watches the marks, and aborts the link if the first
// has been passed without the second, for too long or while a peer is known to be lost.
#include <algorithm>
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
  Mark started;
  Mark ended;
  std::vector<int> peers;
  /// A link on a GPU does not say whom it waits for, and a peer that has done its part may have
  /// left. But hardly one that is alone, or that both sends and receives.
  std::vector<int> needed;
  bool large = false;
  std::optional<Deadline> deadline;
  Deadline next_check;
};

/// Outlives its engine for as long as queued work may wait for a peer.
struct Watch {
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
  StreamEngine(std::shared_ptr<comm::Link> carrier, const comm::CommunicatorOptions& options)
      : ProgressEngine(std::move(carrier), options) {
    watch_->link = link;
    watch_->barrier_tokens = barrier_tokens;
    watch_->timeout = timeout;
    watcher_ = std::thread([watch = watch_, device = local] {
      device->adopt_thread();
      watch->run();
    });
  }
  StreamEngine(const StreamEngine&) = delete;
  StreamEngine(StreamEngine&&) = delete;
  StreamEngine& operator=(const StreamEngine&) = delete;
  StreamEngine& operator=(StreamEngine&&) = delete;
  ~StreamEngine() override {
    std::unique_lock lock(watch_->mutex);
    watch_->forget_ended();
    watch_->closed = true;
    const bool ends = watch_->queued.empty() || watch_->aborted;
    lock.unlock();
    watch_->changed.notify_one();
    if (ends) {
      watcher_.join();
    } else {
      watcher_.detach();
    }
  }

  void check() const override {
    ProgressEngine::check();
    const std::scoped_lock lock(watch_->mutex);
    if (watch_->lost) throw Error(*watch_->lost);
  }

 private:
  /// Loading the reduction's kernel may wait for the first messages, so those are watched by then.
  void start(std::uint64_t number, Steps steps, Stream stream) override {
    queue(number, steps.first, stream);
    for (const ReduceJob& job : steps.reductions) local->run(job, stream);
    if (!steps.reductions.empty() || !steps.last.empty()) queue(number, steps.last, stream);
  }

  [[nodiscard]] bool lost() const {
    const std::scoped_lock lock(watch_->mutex);
    return watch_->lost.has_value();
  }

  void queue(std::uint64_t number, std::span<const comm::Message> messages, Stream stream) {
    Queued entry{.number = number, .started = local->mark(stream), .peers = peers_of(messages)};
    entry.needed = needed_of(entry.peers, messages);
    constexpr std::size_t kLarge = 1 << 20;
    entry.large = std::ranges::any_of(messages, [](const auto& own) { return own.bytes > kLarge; });
    // Once the link is lost nothing more is sent, and finish() reports it.
    try {
      if (!messages.empty() && !lost()) link->post(messages, stream);
    } catch (...) {
      if (!lost()) throw;
    }
    entry.ended = local->mark(stream);
    const std::scoped_lock lock(watch_->mutex);
    watch_->queued.push_back(std::move(entry));
    watch_->changed.notify_one();
  }

  /// The deadline is the watcher's, since it runs only from when the GPU gets to the messages.
  void finish(std::uint64_t number) override {
    Watch& watch = *watch_;
    poll_until(Deadline::max(), [&] {
      const std::scoped_lock lock(watch.mutex);
      watch.forget_ended();
      return watch.lost || watch.queued.empty() || watch.queued.front().number > number;
    });
    poll_until(deadline_after(timeout), [&] {
      const std::scoped_lock lock(watch.mutex);
      return !watch.lost || watch.aborted;
    });
    check();
  }

  std::shared_ptr<Watch> watch_ = std::make_shared<Watch>();
  std::thread watcher_;
};

}  // namespace

std::shared_ptr<ProgressEngine> make_stream_engine(std::shared_ptr<comm::Link> link,
                                                   const comm::CommunicatorOptions& options) {
  return std::make_shared<StreamEngine>(std::move(link), options);
}

}  // namespace evenmoe::detail
