// The barrier and the strategies, in states that ep::Buffer's own calls do not readily reach.
#include <array>
#include <atomic>
#include <numeric>

#include "ep/state.hpp"
#include "ep/symmetric/watchdog.hpp"
#include "ep_support.hpp"

namespace evenmoe::testing {
namespace {

/// Rank 1 arrives at a barrier that has stalled, just after the watchdog has given up on it.
TEST(Watchdog, GivesUpOneWaitAlone) {
  std::array<detail::Control, 2> controls{};
  std::array<detail::Signals, 2> signals{};
  const auto peers = [&](int rank) {
    return detail::Peers{.geometry = {.rank = rank, .ranks = 2},
                         .rank_stride = sizeof(detail::Control),
                         .control = &controls.at(rank),
                         .signals = &signals.at(rank),
                         .timeout_ns = UINT64_MAX};
  };
  {
    const auto board = std::make_shared<detail::StatusBoard>(0);
    board->set_status(1, {.quit = {{detail::RankStatus::kEverywhere, "left the team"}}});
    signals[0].stalled[1] = controls[0].wait();
    const detail::Watchdog watchdog(peers(0), board->add_site("test", true), 1);
    while (std::atomic_ref(signals[0].give_up[1]).load() == 0) std::this_thread::yield();
  }
  controls[0].barriers = controls[1].barriers = 1;

  const std::jthread late([&] {
    // Until rank 0 has found it missing in the next wait, or has failed.
    while (std::atomic_ref(signals[0].stalled[1]).load() != controls[1].wait()) {
      if (std::atomic_ref(signals[0].failed).load() != 0) return;
      std::this_thread::yield();
    }
    detail::make_cpu_executor()->run(detail::BarrierJob{peers(1)}, {});
  });
  detail::make_cpu_executor()->run(detail::BarrierJob{peers(0)}, {});
  EXPECT_EQ(controls[0].barriers, 2U);
}

}  // namespace
}  // namespace evenmoe::testing
