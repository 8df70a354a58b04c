// The balancer across hosts. Threads stand in for a GPU's lanes, so ThreadSanitizer sees a missing
// sync_warp().
#include <algorithm>
#include <atomic>
#include <barrier>
#include <numeric>
#include <thread>

#include "ep/options.hpp"
#include "ep/planner/balancer.hpp"
#include "support.hpp"

namespace evenmoe::testing {
namespace {

using detail::Choice;
using detail::Geometry;
using Integers = std::vector<std::int32_t>;

constexpr int kLanes = 3;
constexpr int kWarps = 2;

/// What the threads of a block share. A GPU's reductions order no memory, so these are relaxed.
struct Meeting {
  struct Warp {
    std::barrier<> barrier{kLanes};
    /// By the parity of the round, since no lane can be two ahead: a round's number, and a value.
    std::array<std::array<std::atomic<std::int64_t>, kLanes>, 2> offers{};
  };
  std::array<Warp, kWarps> warps;
  std::barrier<> barrier{std::ptrdiff_t{kLanes} * kWarps};
};

class ThreadBlock {
 public:
  ThreadBlock(Meeting& meeting, int thread) : meeting_(meeting), thread_(thread) {}

  [[nodiscard]] int lane() const { return thread_ % kLanes; }
  static constexpr int lanes() { return kLanes; }
  [[nodiscard]] int warp() const { return thread_ / kLanes; }
  static constexpr int warps() { return kWarps; }
  [[nodiscard]] int thread() const { return thread_; }
  static constexpr int threads() { return kLanes * kWarps; }
  void sync() const { meeting_.barrier.arrive_and_wait(); }
  void sync_warp() const { meeting_.warps.at(warp()).barrier.arrive_and_wait(); }

  [[nodiscard]] Choice best(Choice own) const {
    const int value = std::ranges::max(offers(own.value));
    return {.value = value,
            .index = std::ranges::min(offers(own.value == value ? own.index : INT_MAX))};
  }
  [[nodiscard]] int sum(int own) const {
    const std::array<int, kLanes> all = offers(own);
    return std::reduce(all.begin(), all.end());
  }

 private:
  [[nodiscard]] std::array<int, kLanes> offers(int own) const {
    auto& words = meeting_.warps.at(warp()).offers.at(++round_ % 2);
    words.at(lane()).store((round_ << 32) | static_cast<std::uint32_t>(own),
                           std::memory_order_relaxed);
    std::array<int, kLanes> all{};
    std::ranges::transform(words, all.begin(), [&](const std::atomic<std::int64_t>& word) {
      while (word.load(std::memory_order_relaxed) >> 32 != round_) std::this_thread::yield();
      return static_cast<int>(word.load(std::memory_order_relaxed));
    });
    return all;
  }

  Meeting& meeting_;
  int thread_;
  mutable std::int64_t round_ = 0;
};

struct Sharing {
  Sharing(const Geometry& geometry, const detail::Shares& shares)
      : kept(shares.kept, shares.kept + geometry.experts),
        moved(shares.moved, shares.moved + geometry.experts),
        exporter(shares.exporter, shares.exporter + geometry.ranks) {}
  friend bool operator==(const Sharing&, const Sharing&) = default;

  Integers kept;
  Integers moved;
  Integers exporter;
};

Sharing share(const Geometry& geometry, const Integers& totals) {
  Integers scratch(detail::Balancer<detail::SerialBlock>::scratch_size(geometry));
  const detail::SerialBlock block;
  return {geometry, detail::Balancer(block, geometry, totals.data(), scratch.data()).run()};
}

Sharing share_by_warps(const Geometry& geometry, const Integers& totals) {
  Integers scratch(detail::Balancer<ThreadBlock>::scratch_size(geometry));
  Meeting meeting;
  const auto run = [&](int thread) {
    const ThreadBlock block(meeting, thread);
    return detail::Balancer(block, geometry, totals.data(), scratch.data()).run();
  };
  std::vector<std::jthread> threads;
  for (int thread = 1; thread < ThreadBlock::threads(); ++thread) threads.emplace_back(run, thread);
  return {geometry, run(0)};
}

Geometry geometry_of(int ranks, int per_host, int own, int rows, int copy_cost, int padding = 1,
                     std::optional<int> max_replicas = std::nullopt) {
  return detail::geometry_for({.max_tokens = rows,
                               .top_k = 1,
                               .experts = ranks * own,
                               .token_padding = padding,
                               .balance = ep::Balance::kAuto,
                               .copy_cost = copy_cost,
                               .max_replicas = max_replicas},
                              0, ranks, per_host);
}

/// Skewed, and no more than the ranks can send.
Integers random_totals(const Geometry& geometry, std::mt19937& engine) {
  std::lognormal_distribution<double> popularity(0,
                                                 0.1 + (0.5 * static_cast<double>(engine() % 4)));
  std::vector<double> odds(geometry.experts);
  std::ranges::generate(odds, [&] { return popularity(engine); });
  const double picks = geometry.ranks * geometry.picks * (engine() % 2 == 0 ? 1.0 : 0.6);
  const double scale = picks / std::reduce(odds.begin(), odds.end());
  Integers totals;
  for (const double own : odds) totals.push_back(static_cast<int>(own * scale));
  return totals;
}

// Ranks 0 and 3 are busy, and 1 and 2 idle. Pairing the busiest with the idlest would cross twice.
TEST(Balancer, ReplicasStayOnTheirHost) {
  const Integers totals{170, 40, 30, 160};
  EXPECT_EQ(share(geometry_of(4, 1, 1, 110, 10), totals).exporter, (Integers{-1, 3, 0, -1}));
  EXPECT_EQ(share(geometry_of(4, 2, 1, 110, 10), totals).exporter, (Integers{-1, 0, 3, -1}));
}

// Crossing saves the first host's ranks 50 rows each.
TEST(Balancer, ReplicasCrossIfThatPaysOrNothingElseFits) {
  const Integers totals{150, 150, 50, 50};
  const Integers crossing{-1, -1, 0, 1};
  EXPECT_EQ(share(geometry_of(4, 2, 1, 200, 49), totals).exporter, crossing);
  EXPECT_EQ(share(geometry_of(4, 2, 1, 200, 51), totals).exporter, Integers(4, -1));
  EXPECT_EQ(share(geometry_of(4, 2, 1, 100, 51), totals).exporter, crossing);
}

/// Checks that every pick has a row, and every replica a slot. Returns the busiest rank's rows.
int busiest_rows(const Geometry& geometry, const Integers& totals) {
  const auto [kept, moved, exporter] = share(geometry, totals);
  const int own = geometry.local_experts;
  Integers placed = kept;
  Integers rows(geometry.ranks);
  Integers replicas(geometry.ranks);
  for (int replica = 0; replica < geometry.experts; ++replica) {
    const int rank = replica / own;
    for (const int group : {kept[replica], moved[replica]})
      rows[rank] += detail::round_up(group, geometry.padding);
    EXPECT_NE(exporter[rank], rank);
    if (moved[replica] == 0) continue;
    placed.at((exporter[rank] * own) + (replica % own)) += moved[replica];
    ++replicas[rank];
  }
  EXPECT_GE(std::min(std::ranges::min(kept), std::ranges::min(moved)), 0);
  EXPECT_EQ(placed, totals);
  EXPECT_LE(std::ranges::max(replicas), geometry.slots);
  return std::ranges::max(rows);
}

int one_of(std::mt19937& engine, std::initializer_list<int> values) {
  return values.begin()[engine() % values.size()];
}

TEST(Balancer, EveryPickHasARowThatFits) {
  std::mt19937 engine(1);  // NOLINT(bugprone-random-generator-seed)
  for (int trial = 0; trial < 2000 && !HasFailure(); ++trial) {
    const int per_host = one_of(engine, {2, 3, 8});
    const Geometry geometry = geometry_of(per_host * one_of(engine, {2, 3, 5}), per_host,
                                          one_of(engine, {1, 2, 5}), one_of(engine, {1, 50, 4000}),
                                          one_of(engine, {0, 20, 3000}), one_of(engine, {1, 16}));
    EXPECT_LE(busiest_rows(geometry, random_totals(geometry, engine)), geometry.capacity) << trial;
  }
}

// The worst routings spread evenly over many experts, and leave other ranks without picks.
TEST(Balancer, FewSlotsLeaveNoPickWithoutARow) {
  std::mt19937 engine(3);  // NOLINT(bugprone-random-generator-seed)
  for (int trial = 0; trial < 3000 && !HasFailure(); ++trial) {
    const int per_host = one_of(engine, {1, 1, 2});
    const int own = one_of(engine, {2, 5, 12, 32});
    const Geometry geometry = geometry_of(per_host * one_of(engine, {2, 3, 4, 8}), per_host, own,
                                          one_of(engine, {7, 960}), one_of(engine, {0, 3000}),
                                          one_of(engine, {1, 1, 16}), 1 + (engine() % own));
    Integers totals = random_totals(geometry, engine);
    if (trial % 3 != 0) {
      const int used = 1 + static_cast<int>(engine() % geometry.experts);
      for (int expert = 0; expert < geometry.experts; ++expert)
        totals[expert] = expert < used ? ((geometry.ranks * geometry.picks) + expert) / used : 0;
    }
    EXPECT_LE(busiest_rows(geometry, totals), geometry.capacity) << trial;
  }
}

TEST(Balancer, RowsWithoutASlotStayAtHome) {
  const Geometry geometry = geometry_of(2, 1, 4, 100, 0, 1, 1);
  EXPECT_EQ(geometry.capacity, 175);
  EXPECT_EQ(busiest_rows(geometry, {50, 50, 50, 50, 0, 0, 0, 0}), 150);
}

TEST(Balancer, WarpsShareAsOneLaneDoes) {
  std::mt19937 engine(2);  // NOLINT(bugprone-random-generator-seed)
  for (const int per_host : {1, 2, 4}) {
    const Geometry geometry = geometry_of(8, per_host, 4, 500, 40, 8);
    const Integers totals = random_totals(geometry, engine);
    EXPECT_TRUE(share_by_warps(geometry, totals) == share(geometry, totals)) << per_host;
  }
}

}  // namespace
}  // namespace evenmoe::testing
