// A team of threads. After one failed all-gather every later one fails alike, since a late rank
// could not tell which round it joins.
#include <algorithm>
#include <condition_variable>
#include <cstdint>
#include <map>
#include <mutex>
#include <numeric>
#include <optional>

#include "comm/bootstrap/bootstrap.hpp"
#include "comm/bootstrap/deadline.hpp"
#include "ops/check.hpp"

namespace evenmoe {
namespace detail {
namespace {

struct Round {
  std::vector<std::byte> all;
  std::vector<int> missing;
};

struct SharedState {
  [[noreturn]] void fail(ErrorCode code, const std::string& message) {
    if (!failure) failure.emplace(code, message);
    changed.notify_all();
    throw Error(*failure);
  }

  const int size;
  const std::shared_ptr<StatusBoard::Table> statuses = std::make_shared<StatusBoard::Table>();
  std::mutex mutex;
  std::condition_variable changed;
  std::map<std::uint64_t, std::shared_ptr<Round>> open;
  std::optional<Error> failure;
};

class ThreadTeam final : public comm::Team {
 public:
  ThreadTeam(std::shared_ptr<SharedState> shared, int rank)
      : shared_(std::move(shared)),
        board_(std::make_shared<StatusBoard>(rank, shared_->statuses)) {}
  ~ThreadTeam() override { board_->quit(board_->bootstrap_site()->number, "left the team"); }

  [[nodiscard]] int rank() const override { return board_->rank; }
  [[nodiscard]] int size() const override { return shared_->size; }
  [[nodiscard]] bool in_one_process() const override { return true; }
  [[nodiscard]] std::shared_ptr<StatusBoard> board() const override { return board_; }

  void all_gather(std::span<const std::byte> own, std::span<std::byte> all,
                  double timeout) override {
    std::unique_lock lock(shared_->mutex);
    if (all.size() != own.size() * size()) {
      shared_->fail(ErrorCode::kInvalidArgument,
                    concat("all_gather: expected all to have ", own.size() * size(), " bytes, got ",
                           all.size(), " on rank ", rank()));
    }
    const std::shared_ptr<const Round> round = enter(own);
    waiting_ = true;
    wait(*round, lock, timeout);
    waiting_ = false;
    std::ranges::copy(round->all, all.begin());
  }

  void contribute(std::span<const std::byte> own) override {
    const std::scoped_lock lock(shared_->mutex);
    enter(own);
  }

 private:
  /// With the lock.
  std::shared_ptr<Round> enter(std::span<const std::byte> own) {
    SharedState& shared = *shared_;
    if (shared.failure) throw Error(*shared.failure);
    if (waiting_) {
      shared.fail(ErrorCode::kInvalidArgument,
                  concat("all_gather: expected one thread a rank, got two on rank ", rank()));
    }
    std::shared_ptr<Round>& entry = shared.open[++rounds_];
    if (!entry) {
      entry = std::make_shared<Round>(std::vector<std::byte>(own.size() * size()),
                                      std::vector<int>(size()));
      std::iota(entry->missing.begin(), entry->missing.end(), 0);
    }
    std::shared_ptr<Round> round = entry;
    if (round->all.size() != own.size() * size()) {
      shared.fail(ErrorCode::kInvalidArgument,
                  concat("all_gather: expected own to have ", round->all.size() / size(),
                         " bytes as on other ranks, got ", own.size(), " on rank ", rank()));
    }
    std::ranges::copy(own, round->all.data() + (rank() * own.size()));
    std::erase(round->missing, rank());
    if (round->missing.empty()) {
      shared.open.erase(rounds_);
      shared.changed.notify_all();
    }
    return round;
  }

  void wait(const Round& round, std::unique_lock<std::mutex>& lock, double timeout) {
    SharedState& shared = *shared_;
    const Deadline deadline = deadline_after(timeout);
    Stall stall(board_->bootstrap_site());
    while (!shared.changed.wait_until(lock, next_check(deadline),
                                      [&] { return round.missing.empty() || shared.failure; })) {
      if (const auto diagnosis = stall.check(round.missing))
        shared.fail(diagnosis->error.code(), diagnosis->error.what());
      if (Deadline::clock::now() < deadline) continue;
      shared.fail(ErrorCode::kPeerTimeout,
                  concat(ranks_text(round.missing), " did not arrive within ", timeout, " s"));
    }
    if (shared.failure && !round.missing.empty()) throw Error(*shared.failure);
  }

  std::shared_ptr<SharedState> shared_;
  std::shared_ptr<StatusBoard> board_;
  std::uint64_t rounds_ = 0;  ///< That this rank has entered.
  bool waiting_ = false;
};

}  // namespace
}  // namespace detail

std::vector<std::shared_ptr<comm::Team>> comm::make_thread_team(int ranks) {
  detail::Checker("make_thread_team", "", {}).range("ranks", ranks, 1, kMaxRanks);
  const auto shared = std::make_shared<detail::SharedState>(ranks);
  std::vector<std::shared_ptr<Team>> team;
  team.reserve(ranks);
  for (int rank = 0; rank < ranks; ++rank)
    team.push_back(std::make_shared<detail::ThreadTeam>(shared, rank));
  return team;
}

}  // namespace evenmoe
