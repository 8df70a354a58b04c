#pragma once

#include <cstdint>
#include <memory>
#include <mutex>

#include "comm/bootstrap/status_board.hpp"
#include "evenmoe/team.hpp"

namespace evenmoe::detail {

/// What make_thread_team() returns. After one failed round every later one fails alike, since a
/// late rank could not tell which round it joins.
class ThreadTeam final : public comm::Team {
 public:
  struct Room;

  ThreadTeam(std::shared_ptr<Room> room, int rank);
  ThreadTeam(const ThreadTeam&) = delete;
  ThreadTeam(ThreadTeam&&) = delete;
  ThreadTeam& operator=(const ThreadTeam&) = delete;
  ThreadTeam& operator=(ThreadTeam&&) = delete;
  ~ThreadTeam() override { board_->quit(board_->set_up_site()->number, "left the team"); }

  [[nodiscard]] int rank() const override { return board_->rank; }
  [[nodiscard]] int size() const override;
  [[nodiscard]] bool in_one_process() const override { return true; }
  [[nodiscard]] std::shared_ptr<StatusBoard> board() const override { return board_; }
  void all_gather(std::span<const std::byte> own, std::span<std::byte> all,
                  double timeout) override;

  /// Takes part in an all_gather() without waiting for it.
  void contribute(std::span<const std::byte> own);

 private:
  struct Round;

  /// With the room's lock.
  std::shared_ptr<Round> enter(std::span<const std::byte> own);
  void await(const Round& round, std::unique_lock<std::mutex>& lock, double timeout);

  std::shared_ptr<Room> room_;
  std::shared_ptr<StatusBoard> board_;
  std::uint64_t rounds_ = 0;  ///< That this rank has entered.
  bool waiting_ = false;
};

}  // namespace evenmoe::detail
