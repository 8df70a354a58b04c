// The hierarchical transport: which ranks count as a host, and what crosses between hosts.
#include <algorithm>
#include <atomic>
#include <chrono>
#include <set>

#include "comm/bootstrap/topology.hpp"
#include "comm/memory/host_team.hpp"
#include "ep_support.hpp"

namespace evenmoe::testing {
namespace {

/// Each letter is a rank's host. A capital is the same one in another network namespace.
int ranks_per_host(std::string_view hosts) {
  detail::Topology topology;
  for (const char host : hosts) {
    topology.places.push_back(
        {.host = {static_cast<char>(host | ' ')}, .network = host < 'a' ? 2U : 1U});
  }
  return topology.ranks_per_host();
}

TEST(Hosts, AreEqualRunsOfRanksThatCanShareMemory) {
  EXPECT_EQ(ranks_per_host("aaaa"), 4);
  EXPECT_EQ(ranks_per_host("aaabbb"), 3);
  EXPECT_EQ(ranks_per_host("aaAA"), 2);
  EXPECT_EQ(ranks_per_host("aaaabb"), 2);
  EXPECT_EQ(ranks_per_host("aabbaabb"), 2);
  EXPECT_EQ(ranks_per_host("aaabb"), 1);
  EXPECT_EQ(ranks_per_host("abab"), 1);
}

TEST(Hosts, DecideTheTransportAndTheCostOfACopy) {
  using enum ep::Transport;
  const auto expect = [](int per_host, ep::Transport asked, ep::Transport chosen, int copy_cost) {
    const DeclaredHosts hosts(per_host);
    on_ranks(6, {.max_tokens = 1, .hidden = 1, .top_k = 1, .experts = 6, .transport = asked},
             [&](ep::Buffer& buffer) {
               EXPECT_EQ(buffer.options().transport, chosen) << per_host;
               EXPECT_EQ(buffer.options().copy_cost, copy_cost) << per_host;
             });
  };
  expect(6, kAuto, kSymmetric, 1667);
  expect(6, kHierarchical, kHierarchical, 1667);
  expect(4, kAuto, kHierarchical, 12000);
  expect(6, kCollective, kCollective, 1667);
  expect(3, kCollective, kCollective, 12000);
  expect(5, kAuto, kCollective, 12000);
  expect(5, kHierarchical, kCollective, 12000);
}

TEST(Hosts, MemoryThatFailsOnOneFailsOnAll) {
  on_threads(4, [](comm::Team& team) {
    const std::size_t page = comm::granularity(Device::cpu());
    const auto share = [&](std::size_t bytes) {
      return detail::share_within_hosts(team, 2, "test", {.chunk_bytes = bytes});
    };
    EXPECT_TRUE(throws(ErrorCode::kInvalidArgument, {"test", "chunk_bytes", "ranks 2 and 3"},
                       [&] { share(team.rank() == 3 ? 1 : page); }));

    const auto memory = share(page);
    memory->data()[team.rank() % 2 * page] = static_cast<std::byte>(team.rank());
    barrier(team);
    EXPECT_EQ(std::to_integer<int>(memory->data()[(1 - (team.rank() % 2)) * page]),
              team.rank() ^ 1);
  });
}

// Every token picks the next rank's expert twice, and every rank holds a replica of that expert.
TEST(Hosts, DuplicatesAndReplicasWaitForASlowRank) {
  const DeclaredHosts hosts(2);
  const ep::BufferOptions options{.max_tokens = 3, .hidden = 1, .top_k = 2, .experts = 4};
  for (const int slow : {0, 1}) {
    const auto delay = [&](int rank, auto /*batch*/) {
      if (rank == slow) std::this_thread::sleep_for(std::chrono::milliseconds(2));
    };
    on_watched_ranks(4, options, delay, [](ep::Buffer& buffer) {
      const int next = (buffer.rank() + 1) % 4;
      const Ids table{1, 2, 3, 0};
      const TensorView copies(table.data(), DType::kInt32, {4, 1});
      float expert = 0;
      const std::array parameters{TensorView(&expert, DType::kFloat32, {1, 1})};
      buffer.reserve(parameters, true);
      for (int step = 0; step < 3; ++step) {
        const OwnedPlan owned(buffer, Ids(6, next));
        EXPECT_EQ(OwnedPlan::values(owned.plan.dup_counts), (Ids{3, 3}));

        expert = static_cast<float>(buffer.rank() + step);
        buffer.push_replicas(copies, parameters);
        EXPECT_EQ(*buffer.replicas(parameters)[0].data<float>(), next + step);
        *buffer.replica_gradients(parameters)[0].data<float>() += 10;
        buffer.reduce_replica_gradients(copies, parameters);
        EXPECT_EQ(expert, buffer.rank() + step + 10);
      }
    });
  }
}

struct Crossings {
  std::size_t bytes = 0;
  std::size_t rows = 0;  ///< Pairs of a token and a remote run of `ranks_per_row` that it goes to.
};

constexpr int kRanks = 8;
constexpr int kPerHost = 4;
constexpr int kTopK = 8;
constexpr int kHidden = 256;

/// What a dispatch and a combine send between the hosts, but for their handshakes.
Crossings count_crossings(ep::Transport transport, ep::Balance balance, int ranks_per_row) {
  constexpr int kTokens = 32;
  constexpr int kExperts = 64;
  constexpr DType kType = DType::kBFloat16;
  const DeclaredHosts hosts(kPerHost);
  std::array<int, kRanks> batches{};  // Since each rank's call began.
  std::atomic<std::size_t> bytes = 0;
  std::atomic<std::size_t> rows = 0;
  batches.fill(INT32_MIN);
  const auto watch = [&](int rank, std::span<const comm::Message> batch) {
    if (batch.empty() || batches.at(rank)++ <= 0) return;
    for (const comm::Message& message : batch) {
      if (message.direction == comm::Direction::kSend && message.peer / kPerHost != rank / kPerHost)
        bytes += message.bytes;
    }
  };
  const ep::BufferOptions options{.max_tokens = kTokens,
                                  .hidden = kHidden,
                                  .top_k = kTopK,
                                  .experts = kExperts,
                                  .balance = balance,
                                  .transport = transport};
  on_watched_ranks(kRanks, options, watch, [&](ep::Buffer& buffer) {
    const int rank = buffer.rank();
    std::mt19937 engine(rank);
    Ids ids(std::size_t{kTokens} * kTopK);
    std::ranges::generate(ids, [&] { return static_cast<int>(engine() % kExperts); });
    const OwnedPlan owned(buffer, ids);
    std::set<std::pair<int, int>> pairs;
    for (int slot = 0; const std::int32_t entry : OwnedPlan::values(owned.plan.dst)) {
      const int to = (entry < 0 ? ~entry : entry) / buffer.capacity();
      if (to / kPerHost != rank / kPerHost) pairs.emplace(slot / kTopK, to / ranks_per_row);
      ++slot;
    }
    rows += pairs.size();
    const Floats x = Floats::random(kType, std::int64_t{kTokens} * kHidden, 1, engine);
    batches.at(rank) = 0;
    buffer.dispatch(owned.plan, {.x = x.view({kTokens, kHidden})});
    batches.at(rank) = 0;
    buffer.combine(owned.plan, {.rows = buffer.combine_rows(), .out = x.view({kTokens, kHidden})});
  });
  return {.bytes = bytes, .rows = rows};
}

TEST(Hosts, ATokenCrossesOnceForEachHost) {
  // A row and K weights go each way, and K labels go out.
  constexpr std::size_t kRoundTrip = (2 * 2 * kHidden) + (3 * 4 * kTopK);
  for (const ep::Balance balance : {ep::Balance::kExact, ep::Balance::kOff}) {
    const Crossings by_host = count_crossings(ep::Transport::kHierarchical, balance, kPerHost);
    const Crossings by_rank = count_crossings(ep::Transport::kCollective, balance, 1);
    EXPECT_EQ(by_host.bytes, by_host.rows * kRoundTrip);
    EXPECT_EQ(by_rank.bytes, by_rank.rows * kRoundTrip);
    EXPECT_GT(by_rank.bytes, 2 * by_host.bytes);
  }
}

}  // namespace
}  // namespace evenmoe::testing
