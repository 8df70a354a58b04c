#pragma once

#include <memory>

#include "evenmoe/team.hpp"

namespace evenmoe::detail {

/// What make_thread_team() returns. After one failed round every later one fails alike, since a
/// late rank could not tell which round it joins.
class ThreadTeam final : public comm::Team {
 public:
  struct Room;

  ThreadTeam(std::shared_ptr<Room> room, int rank) : room_(std::move(room)), rank_(rank) {}
  ThreadTeam(const ThreadTeam&) = delete;
  ThreadTeam(ThreadTeam&&) = delete;
  ThreadTeam& operator=(const ThreadTeam&) = delete;
  ThreadTeam& operator=(ThreadTeam&&) = delete;
  ~ThreadTeam() override { leave(); }

  [[nodiscard]] int rank() const override { return rank_; }
  [[nodiscard]] int size() const override;
  [[nodiscard]] bool in_one_process() const override { return true; }
  void all_gather(std::span<const std::byte> own, std::span<std::byte> all,
                  double timeout) override;

  /// Says that this rank will not come again, so that its peers need not wait out their time.
  void leave();

 private:
  std::shared_ptr<Room> room_;
  int rank_;
};

}  // namespace evenmoe::detail
