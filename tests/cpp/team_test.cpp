#include <memory>
#include <numeric>
#include <utility>

#include "comm/bootstrap/bootstrap.hpp"
#include "comm/bootstrap/status_board.hpp"
#include "support.hpp"
#include "team_support.hpp"

namespace evenmoe::testing {
namespace {

constexpr double kBrief = 0.05;

std::vector<int> gather(comm::Team& team, int own, double timeout = comm::kDefaultTimeout) {
  std::vector<int> all(team.size());
  team.all_gather(std::as_bytes(std::span(&own, 1)), std::as_writable_bytes(std::span(all)),
                  timeout);
  return all;
}

TEST(ThreadTeam, KeepsRoundsApart) {
  for (const int ranks : {1, 2, 7}) {
    on_threads(ranks, [&](comm::Team& team) {
      EXPECT_TRUE(team.in_one_process());
      std::vector<int> expected(ranks);
      for (int round = 0; round < 200; ++round) {
        std::iota(expected.begin(), expected.end(), round);
        EXPECT_EQ(gather(team, round + team.rank()), expected);
      }
    });
  }
}

TEST(ThreadTeam, NamesTheMissingRanksAndStaysFailed) {
  const auto team = comm::make_thread_team(4);
  EXPECT_TRUE(throws(ErrorCode::kPeerTimeout, {"ranks 0, 2 and 3 did not arrive"},
                     [&] { gather(*team[1], 0, kBrief); }));
  for (const auto& member : team) {
    EXPECT_TRUE(throws(ErrorCode::kPeerTimeout, {"ranks 0, 2 and 3"}, [&] { gather(*member, 0); }));
  }
}

TEST(ThreadTeam, DoesNotWaitForARankThatHasLeft) {
  auto team = comm::make_thread_team(2);
  const std::jthread leaver([member = std::move(team[1])]() mutable {
    gather(*member, 1);
    member.reset();
  });
  EXPECT_EQ(gather(*team[0], 0), (std::vector{0, 1}));
  EXPECT_TRUE(throws(ErrorCode::kPeerTimeout, {"rank 1 left"}, [&] { gather(*team[0], 0); }));
}

TEST(ThreadTeam, RefusesUnequalMessagesOnAllRanks) {
  on_threads(2, [](comm::Team& team) {
    const std::vector<std::byte> own(team.rank() + 1);
    std::vector<std::byte> all(2 * own.size());
    EXPECT_TRUE(throws(ErrorCode::kInvalidArgument, {"all_gather", "as on other ranks"},
                       [&] { team.all_gather(own, all, comm::kDefaultTimeout); }));
  });
}

TEST(ThreadTeam, RefusesBadSizes) {
  for (const int ranks : {0, -1, comm::kMaxRanks + 1}) {
    EXPECT_TRUE(throws(ErrorCode::kInvalidArgument, {"make_thread_team", "from 1 to 256"},
                       [&] { comm::make_thread_team(ranks); }));
  }
}

TEST(Bootstrap, ReportsACauseRatherThanItsSymptoms) {
  on_threads(4, [](comm::Team& team) {
    detail::Bootstrap bootstrap(team, "job", comm::kDefaultTimeout);
    const auto work = [&] {
      if (team.rank() == 0) throw Error(ErrorCode::kPeerTimeout, "symptom");
      if (team.rank() >= 2) throw Error(ErrorCode::kDevice, "cause");
    };
    EXPECT_TRUE(throws(ErrorCode::kDevice, {"job: cause (on ranks 2 and 3)"},
                       [&] { bootstrap.step(work); }));
    EXPECT_EQ(bootstrap.gather([&] { return team.rank(); }), (std::vector{0, 1, 2, 3}));
  });
}

/// Each rank waits at its own choice of site, for the ranks that chose another.
class WaitingRanks {
 public:
  explicit WaitingRanks(const std::vector<int>& choices) : missing_(choices.size()) {
    const auto table = std::make_shared<detail::StatusBoard::Table>();
    for (int rank = 0; std::cmp_less(rank, choices.size()); ++rank) {
      const auto board = std::make_shared<detail::StatusBoard>(rank, table);
      for (int earlier = 0; earlier < choices[rank]; ++earlier) board->add_site("buffer", true);
      stalls_.push_back(std::make_unique<detail::Stall>(board->add_site("buffer", true)));
      for (int peer = 0; std::cmp_less(peer, choices.size()); ++peer) {
        if (choices[peer] != choices[rank]) missing_[rank].push_back(peer);
      }
    }
  }

  /// The reason for which the rank's wait ends now, or nothing.
  std::string check(int rank) {
    const auto diagnosis = stalls_[rank]->check(missing_[rank]);
    return diagnosis ? diagnosis->error.what() : "";
  }

 private:
  std::vector<std::vector<int>> missing_;
  std::vector<std::unique_ptr<detail::Stall>> stalls_;
};

TEST(Stall, ADeadlockThatOneRankFindsEndsEveryWait) {
  for (const std::vector<int>& choices : {std::vector{0, 1, 0}, {0, 1, 0, 1}, {0, 1, 2}}) {
    WaitingRanks ranks(choices);
    const int size = static_cast<int>(choices.size());
    for (int rank = 2; rank < size; ++rank) EXPECT_EQ(ranks.check(rank), "");
    // The others are too slow to find it themselves.
    std::vector<std::string> reasons(size);
    for (int turn = 0; turn < 100; ++turn) {
      for (const int rank : {0, 1}) {
        if (reasons[rank].empty()) reasons[rank] = ranks.check(rank);
      }
    }
    for (int rank = 2; rank < size; ++rank) reasons[rank] = ranks.check(rank);
    for (const std::string& reason : reasons) {
      EXPECT_NE(reason.find("expected all ranks to make the same call"), std::string::npos);
    }
  }
}

}  // namespace
}  // namespace evenmoe::testing
