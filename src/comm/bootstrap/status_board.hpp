// What ends a wait before its time-out: a peer that will never come, ranks that wait for each other
// in different places, or Ctrl-C. Only a wait that has stalled looks, so the rest pay nothing.
#pragma once

#include <atomic>
#include <chrono>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <set>
#include <span>
#include <string>
#include <vector>

#include "evenmoe/error.hpp"

namespace evenmoe::detail {

/// Between two checks of a stalled wait, and before the first.
inline constexpr std::chrono::milliseconds kStallInterval(50);

/// Ends the waits that are stalled now. A signal handler may call it.
void interrupt_stalled_waits() noexcept;
/// The function is called by a thread that blocks for a peer, at each interval. It may throw.
void set_interrupt_check(void (*check)());
void check_for_interrupt();

/// What a rank tells its peers.
struct RankStatus {
  static constexpr int kEverywhere = -1;

  std::string process;  ///< See this_process().
  /// The sites that it will not come to again, and why, in words that follow "rank 3 ".
  std::map<int, std::string> quit;
  bool failed = false;  ///< It has quit everywhere for an error.

  // Its stalled wait, if `awaits` is a rank.
  int awaits = -1;
  int site = 0;
  std::string site_name;
  std::uint64_t wait = 0;
  std::uint64_t checks =
      0;  ///< Rises for as long as that lasts, which shows that it is no old news.
};

/// Names this process to the others on its host. Empty if that cannot be done.
std::string this_process();

class WaitSite;

/// One rank's view of its team's statuses. Threads share them. Between processes, whoever made the
/// team carries them over. Any thread may call.
class StatusBoard : public std::enable_shared_from_this<StatusBoard> {
 public:
  struct Table {
    std::mutex mutex;
    std::map<int, RankStatus> statuses;
  };

  explicit StatusBoard(int own, std::shared_ptr<Table> table = std::make_shared<Table>())
      : rank(own), table_(std::move(table)) {}
  StatusBoard(const StatusBoard&) = delete;
  StatusBoard& operator=(const StatusBoard&) = delete;
  /// It lasts as long as the rank's team and all that was made from that.
  ~StatusBoard() { quit(RankStatus::kEverywhere, "left the team"); }

  [[nodiscard]] RankStatus status(int of) const;
  void set_status(int of, RankStatus status);
  /// The first reason stands.
  void quit(int site, const std::string& reason, bool failed = false);
  /// Whether a rank's process is known to have ended.
  [[nodiscard]] bool has_ended(int of) const;
  /// The ranks about which stalled waits have asked since the last call.
  std::set<int> take_wanted();

  /// Where the team's all_gather() waits.
  std::shared_ptr<WaitSite> bootstrap_site();
  /// All ranks add the same sites in the same order. At an `ordered` one, a rank that waits does
  /// nothing for the others.
  std::shared_ptr<WaitSite> add_site(const std::string& name, bool ordered);

  const int rank;
  /// If set, says whether a peer has left. A stalled wait calls it, on any thread.
  std::function<bool(int peer)> has_left;

 private:
  friend class Stall;

  RankStatus ask_about(int peer);
  /// Whether one thread or stream makes all calls, so that a wait holds up the later ones.
  [[nodiscard]] bool is_serial() const;
  /// Whether a device may yet make calls that the host has queued.
  [[nodiscard]] bool has_queued_calls() const;
  [[nodiscard]] std::vector<std::shared_ptr<WaitSite>> sites() const;

  std::shared_ptr<Table> table_;
  std::vector<std::weak_ptr<WaitSite>> sites_;
  int added_ = 0;
  std::set<int> wanted_;
};

/// Something on which ranks wait for each other: a buffer, a communicator, or their team.
class WaitSite {
 public:
  /// Tells the ranks that wait here.
  void give_up(std::string_view cause) const;

  std::shared_ptr<StatusBoard> board;
  int number = 0;
  std::string name;
  bool ordered = false;
  std::atomic<std::size_t> lane = 0;  ///< Stands for the thread or stream of the latest call.
  std::mutex mutex;
  std::function<bool()> idle;  ///< Under that: whether the calls made here are over.
};

/// Why a wait should end.
struct Diagnosis {
  Error error;
  /// The rank that will not come, if that is why. It may have come just before it said so, so the
  /// diagnosis holds only if it is still missing afterwards.
  std::optional<int> rank = std::nullopt;
};

/// One wait, from its start or from when it stalled.
class Stall {
 public:
  /// Without a site, only an interrupt ends it.
  explicit Stall(std::shared_ptr<WaitSite> site, std::uint64_t interrupts_before = interrupts());
  Stall(const Stall&) = delete;
  Stall& operator=(const Stall&) = delete;
  ~Stall();

  static std::uint64_t interrupts();

  /// At each interval. The wait needs all the `missing` ranks, and may need the `suspects`, which
  /// count only if they have failed. One that may be `moving` data all the while is no deadlock.
  std::optional<Diagnosis> check(std::span<const int> missing, std::span<const int> suspects = {},
                                 bool moving = false);

 private:
  std::optional<Diagnosis> find_absent(std::span<const int> missing, std::span<const int> suspects);
  std::optional<Diagnosis> find_deadlock(std::span<const int> missing);

  std::shared_ptr<WaitSite> site_;
  std::uint64_t interrupts_;
  std::uint64_t number_ = 0;  ///< Once it may be in the rank's status.
  int checks_since_death_ = 0;
  std::map<int, RankStatus> cycle_;  ///< As first seen.
};

}  // namespace evenmoe::detail
