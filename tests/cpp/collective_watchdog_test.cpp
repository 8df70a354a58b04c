// The deadline of a graph's replay, which the test stands in for: it only keeps the counts.
#include <atomic>
#include <chrono>
#include <future>
#include <thread>

#include "comm/collectives/link_watchdog.hpp"
#include "support.hpp"

namespace evenmoe::testing {
namespace {

using detail::LinkWatchdog;

class AbortedLink final : public comm::Link {
 public:
  [[nodiscard]] std::string name() const override { return "a test's link"; }
  [[nodiscard]] int rank() const override { return 0; }
  [[nodiscard]] int size() const override { return 2; }
  std::unique_ptr<comm::Batch> post(std::span<const comm::Message> /*messages*/,
                                    Stream /*stream*/) override {
    return nullptr;
  }
  void abort() override { aborted = true; }

  std::atomic<bool> aborted = false;
};

class Replays : public ::testing::Test {
 public:
  static constexpr std::chrono::milliseconds kTimeout{500};

  Replays() {
    watchdog.link = link;
    watchdog.abort_flag = std::make_shared<std::uint32_t>();
    watchdog.timeout = std::chrono::duration<double>(kTimeout).count();
    watchdog.replays = std::make_shared<detail::ReplayProgress>();
    watchdog.captured = {.peers = {1}, .needed = {1}};
  }

  void start() { std::atomic_ref(watchdog.replays->started).fetch_add(1); }
  void finish() { std::atomic_ref(watchdog.replays->finished).fetch_add(1); }

  std::shared_ptr<AbortedLink> link = std::make_shared<AbortedLink>();
  LinkWatchdog watchdog;
};

TEST_F(Replays, OneThatStallsEndsTheLinkThoughBatchesAreQueuedBehindIt) {
  const auto never = [] { return false; };
  watchdog.queued.push_back({.number = 1, .started = never, .ended = never, .peers = {1}});
  start();
  watchdog.run();
  EXPECT_TRUE(link->aborted);
  EXPECT_EQ(*watchdog.abort_flag, 1U);
  EXPECT_TRUE(throws(ErrorCode::kPeerTimeout, {"rank 1 did not arrive within 0.5 s"}, [&] {
    if (watchdog.lost) throw Error(*watchdog.lost);
  }));
}

// The device is in some replay whenever the watchdog looks, and then in none.
TEST_F(Replays, NeitherABusyDeviceNorAnIdleOneHasStalled) {
  start();
  const auto watching = std::async(std::launch::async, [&] { watchdog.run(); });
  const auto end = std::chrono::steady_clock::now() + (3 * kTimeout / 2);
  while (std::chrono::steady_clock::now() < end) {
    start();
    finish();
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
  finish();
  std::this_thread::sleep_for(3 * kTimeout / 2);
  {
    const std::scoped_lock lock(watchdog.mutex);
    watchdog.closed = true;
  }
  watching.wait();
  EXPECT_FALSE(link->aborted);
}

}  // namespace
}  // namespace evenmoe::testing
