#include "comm/thread_team.hpp"

#include <algorithm>
#include <condition_variable>
#include <cstdint>
#include <mutex>
#include <optional>

#include "comm/deadline.hpp"
#include "comm/meeting.hpp"
#include "core/message.hpp"
#include "evenmoe/error.hpp"

namespace evenmoe {
namespace detail {

struct ThreadTeam::Room {
  struct Seat {
    std::uint64_t rounds = 0;  ///< That the rank has entered.
    bool left = false;
  };

  explicit Room(int ranks) : seats(ranks) {}

  template <class Predicate>
  [[nodiscard]] std::vector<int> ranks_where(Predicate predicate) const {
    std::vector<int> ranks;
    for (int rank = 0; rank < std::ssize(seats); ++rank) {
      if (predicate(seats[rank])) ranks.push_back(rank);
    }
    return ranks;
  }

  [[noreturn]] void fail(ErrorCode code, const std::string& message) {
    if (!failure) failure.emplace(code, message);
    changed.notify_all();
    throw Error(*failure);
  }

  std::mutex mutex;
  std::condition_variable changed;
  std::vector<Seat> seats;
  std::uint64_t finished = 0;  ///< Rounds.
  int arrived = 0;
  bool deserted = false;
  std::vector<std::byte> filling;
  /// Of the last finished round. The next cannot finish before every rank has read this.
  std::vector<std::byte> result;
  std::optional<Error> failure;
};

int ThreadTeam::size() const { return static_cast<int>(room_->seats.size()); }

void ThreadTeam::all_gather(std::span<const std::byte> own, std::span<std::byte> all,
                            double timeout) {
  const Deadline deadline = deadline_after(timeout);
  Room& room = *room_;
  std::unique_lock lock(room.mutex);
  if (room.failure) throw Error(*room.failure);
  if (all.size() != own.size() * size()) {
    room.fail(ErrorCode::kInvalidArgument,
              concat("all_gather: expected all to have ", own.size() * size(), " bytes, got ",
                     all.size(), " on rank ", rank_));
  }
  if (room.seats[rank_].rounds != room.finished) {
    room.fail(ErrorCode::kInvalidArgument,
              concat("all_gather: expected one thread a rank, got two on rank ", rank_));
  }
  if (room.arrived == 0) room.filling.resize(all.size());
  if (room.filling.size() != all.size()) {
    room.fail(ErrorCode::kInvalidArgument,
              concat("all_gather: expected own to have ", room.filling.size() / size(),
                     " bytes as on other ranks, got ", own.size(), " on rank ", rank_));
  }
  std::ranges::copy(own, room.filling.data() + (rank_ * own.size()));
  const std::uint64_t round = ++room.seats[rank_].rounds;
  if (++room.arrived == size()) {
    room.result.swap(room.filling);
    room.arrived = 0;
    room.finished = round;
    room.changed.notify_all();
  }

  room.changed.wait_until(lock, deadline,
                          [&] { return room.finished == round || room.deserted || room.failure; });
  if (room.finished == round) {
    std::ranges::copy(room.result, all.begin());
  } else if (room.deserted) {
    room.fail(ErrorCode::kPeerTimeout,
              concat(ranks_text(room.ranks_where(std::mem_fn(&Room::Seat::left))),
                     " left the team without arriving"));
  } else {
    const auto missing = room.ranks_where([&](Room::Seat seat) { return seat.rounds < round; });
    room.fail(ErrorCode::kPeerTimeout,
              concat(ranks_text(missing), " did not arrive within ", timeout, " s"));
  }
}

void ThreadTeam::leave() {
  const std::scoped_lock lock(room_->mutex);
  room_->seats[rank_].left = true;
  room_->deserted = true;
  room_->changed.notify_all();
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
