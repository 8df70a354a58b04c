#include "comm/bootstrap/thread_team.hpp"

#include <algorithm>
#include <condition_variable>
#include <cstdint>
#include <map>
#include <mutex>
#include <numeric>
#include <optional>

#include "comm/bootstrap/bootstrap.hpp"
#include "comm/bootstrap/deadline.hpp"
#include "core/message.hpp"
#include "evenmoe/error.hpp"

namespace evenmoe {
namespace detail {

struct ThreadTeam::Round {
  std::vector<std::byte> all;
  std::vector<int> missing;
};

struct ThreadTeam::Room {
  explicit Room(int ranks) : size(ranks) {}

  [[noreturn]] void fail(ErrorCode code, const std::string& message) {
    if (!failure) failure.emplace(code, message);
    changed.notify_all();
    throw Error(*failure);
  }

  const int size;
  const std::shared_ptr<StatusBoard::Table> table = std::make_shared<StatusBoard::Table>();
  std::mutex mutex;
  std::condition_variable changed;
  std::map<std::uint64_t, std::shared_ptr<Round>> open;
  std::optional<Error> failure;
};

ThreadTeam::ThreadTeam(std::shared_ptr<Room> room, int rank)
    : room_(std::move(room)), board_(std::make_shared<StatusBoard>(rank, room_->table)) {}

int ThreadTeam::size() const { return room_->size; }

std::shared_ptr<ThreadTeam::Round> ThreadTeam::enter(std::span<const std::byte> own) {
  Room& room = *room_;
  if (room.failure) throw Error(*room.failure);
  if (waiting_) {
    room.fail(ErrorCode::kInvalidArgument,
              concat("all_gather: expected one thread a rank, got two on rank ", rank()));
  }
  std::shared_ptr<Round>& entry = room.open[++rounds_];
  if (!entry) {
    entry = std::make_shared<Round>(std::vector<std::byte>(own.size() * size()),
                                    std::vector<int>(size()));
    std::iota(entry->missing.begin(), entry->missing.end(), 0);
  }
  std::shared_ptr<Round> round = entry;
  if (round->all.size() != own.size() * size()) {
    room.fail(ErrorCode::kInvalidArgument,
              concat("all_gather: expected own to have ", round->all.size() / size(),
                     " bytes as on other ranks, got ", own.size(), " on rank ", rank()));
  }
  std::ranges::copy(own, round->all.data() + (rank() * own.size()));
  std::erase(round->missing, rank());
  if (round->missing.empty()) {
    room.open.erase(rounds_);
    room.changed.notify_all();
  }
  return round;
}

void ThreadTeam::await(const Round& round, std::unique_lock<std::mutex>& lock, double timeout) {
  Room& room = *room_;
  const Deadline deadline = deadline_after(timeout);
  Stall stall(board_->set_up_site());
  while (!room.changed.wait_until(lock, next_check(deadline),
                                  [&] { return round.missing.empty() || room.failure; })) {
    if (const auto diagnosis = stall.check(round.missing))
      room.fail(diagnosis->error.code(), diagnosis->error.what());
    if (Deadline::clock::now() < deadline) continue;
    room.fail(ErrorCode::kPeerTimeout,
              concat(ranks_text(round.missing), " did not arrive within ", timeout, " s"));
  }
  if (room.failure && !round.missing.empty()) throw Error(*room.failure);
}

void ThreadTeam::all_gather(std::span<const std::byte> own, std::span<std::byte> all,
                            double timeout) {
  std::unique_lock lock(room_->mutex);
  if (all.size() != own.size() * size()) {
    room_->fail(ErrorCode::kInvalidArgument,
                concat("all_gather: expected all to have ", own.size() * size(), " bytes, got ",
                       all.size(), " on rank ", rank()));
  }
  const std::shared_ptr<const Round> round = enter(own);
  waiting_ = true;
  await(*round, lock, timeout);
  waiting_ = false;
  std::ranges::copy(round->all, all.begin());
}

void ThreadTeam::contribute(std::span<const std::byte> own) {
  const std::scoped_lock lock(room_->mutex);
  enter(own);
}

}  // namespace detail

std::vector<std::shared_ptr<comm::Team>> comm::make_thread_team(int ranks) {
  if (ranks < 1 || ranks > kMaxRanks) {
    throw Error(ErrorCode::kInvalidArgument,
                detail::concat("make_thread_team: expected ranks to be from 1 to ", kMaxRanks,
                               ", got ", ranks));
  }
  const auto room = std::make_shared<detail::ThreadTeam::Room>(ranks);
  std::vector<std::shared_ptr<Team>> team;
  team.reserve(ranks);
  for (int rank = 0; rank < ranks; ++rank) {
    team.push_back(std::make_shared<detail::ThreadTeam>(room, rank));
  }
  return team;
}

}  // namespace evenmoe
