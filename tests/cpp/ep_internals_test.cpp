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

/// Both ranks pick expert 0, so rank 1 gets a replica of each of rank 0's tensors.
void dispatch_many_tensors(const std::shared_ptr<comm::Team>& team, ep::Transport transport) {
  constexpr int kTensors = detail::Replicating::kMaxTensors + 3;
  const detail::BufferState state(team, {.max_tokens = 1,
                                         .hidden = 1,
                                         .top_k = 1,
                                         .experts = 2,
                                         .token_padding = 1,
                                         .dtype = DType::kFloat32,
                                         .transport = transport});
  state.transport->grow_pool({.weights = kTensors * sizeof(int)});
  auto* const slots = reinterpret_cast<int*>(state.transport->pool().memory.data);
  std::array<int, kTensors> experts{};
  std::iota(experts.begin(), experts.end(), 1 + (100 * team->rank()));
  std::vector<detail::SlotTensor> tensors;
  tensors.reserve(kTensors);
  for (int index = 0; index < kTensors; ++index) {
    tensors.push_back({.experts = {.data = reinterpret_cast<std::byte*>(&experts.at(index))},
                       .slots = {.data = reinterpret_cast<std::byte*>(slots + index)},
                       .bytes = sizeof(int)});
  }

  std::array<std::array<std::int32_t, 8>, 8> arrays{};
  const detail::PlanArrays plan{arrays[0].data(), arrays[1].data(), arrays[2].data(),
                                arrays[3].data(), arrays[4].data(), arrays[5].data(),
                                arrays[6].data(), arrays[7].data()};
  std::int32_t zero = 0;  // The id, and the row.
  state.exchange(
      detail::Call(detail::Call::Operation::kDispatch), {}, [&](detail::Exchange& exchange) {
        exchange.plan({.ids = {.data = &zero, .dtype = DType::kInt32}, .tokens = 1, .plan = plan},
                      {});
        exchange.dispatch(
            {.plan = plan, .tokens = 1, .sources = {{reinterpret_cast<std::byte*>(&zero)}}},
            {.experts_to_copy = plan.experts_to_copy, .tensors = tensors, .pooled = true}, {});
      });
  for (int index = 0; index < kTensors; ++index)
    EXPECT_EQ(slots[index], team->rank() * (index + 1));
}

TEST(Exchange, ADispatchCarriesAnyNumberOfTensors) {
  for (const ep::Transport transport : {ep::Transport::kSymmetric, ep::Transport::kCollective}) {
    std::vector<std::jthread> threads;
    for (const auto& team : comm::make_thread_team(2))
      threads.emplace_back(dispatch_many_tensors, team, transport);
  }
}

TEST(Topology, TellsHostsApart) {
  const detail::Topology::Place here = detail::Topology::Place::of();
  const detail::Topology one_host{{here, {here.host}, here}};
  const detail::Topology two_hosts{{here, {{'x'}}}};
  EXPECT_TRUE(one_host.on_one_host());
  EXPECT_FALSE(two_hosts.on_one_host());
}

}  // namespace
}  // namespace evenmoe::testing
