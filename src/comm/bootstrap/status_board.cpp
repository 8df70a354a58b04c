#include "comm/bootstrap/status_board.hpp"

#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <csignal>
#include <cstdlib>
#include <fstream>
#include <functional>
#include <utility>

#include "comm/posix.hpp"
#include "core/message.hpp"

namespace evenmoe::detail {
namespace {

/// A status takes up to so many intervals to come from another process.
constexpr int kDeliveryChecks = 6;
/// Ranks that wait for each other for so many are not merely passing.
constexpr std::uint64_t kDeadlockChecks = 10;

constexpr int kBootstrap = 0;  // A site's number.

constexpr std::string_view kDeadlock = "expected all ranks to make the same call";

std::atomic<std::uint64_t> interrupt_count = 0;
std::atomic<void (*)()> interrupt_check = nullptr;

std::string first_line(const std::string& path) {
  std::string line;
  std::getline(std::ifstream(path), line);
  return line;
}

/// Processes with the same one know each other by the same ids. It is never destroyed, since a
/// watchdog may run while the process exits.
const std::string& pid_space() {
  static const auto* const space = new std::string([] {
    const std::string boot = this_host().data();
    // /proc may be another namespace's, and machines restored from one image share a boot id.
    const bool ours = first_line("/proc/self/stat").starts_with(concat(getpid(), " "));
    std::array<char, 256> host{};
    struct stat pids{};
    if (boot.empty() || !ours || stat("/proc/self/ns/pid", &pids) != 0 ||
        gethostname(host.data(), host.size() - 1) != 0) {
      return std::string();
    }
    return concat(host.data(), "/", boot, "/", pids.st_ino, "/");
  }());
  return *space;
}

bool has_ended(const std::string& process) {
  if (pid_space().empty() || !process.starts_with(pid_space())) return false;
  const auto pid = static_cast<pid_t>(std::strtol(&process[pid_space().size()], nullptr, 10));
  if (pid <= 0) return false;
  if (kill(pid, 0) != 0) return errno == ESRCH;
  // Its parent may not have collected it. The state follows the name, which may hold anything.
  const std::string fields = first_line(concat("/proc/", pid, "/stat"));
  const std::size_t name_end = fields.rfind(')');
  return name_end != std::string::npos && fields.compare(name_end, 3, ") Z") == 0;
}

Diagnosis absent(int rank, std::string_view reason) {
  return {.error = {ErrorCode::kPeerTimeout, concat("rank ", rank, " ", reason)}, .rank = rank};
}

/// A rank that a peer takes out of a deadlock will not come to the deadlock's other sites either,
/// and the ranks that wait for it there may never have seen the whole cycle.
void pass_on_deadlock(StatusBoard& board, const RankStatus& peer, const std::string& reason) {
  if (reason.find(kDeadlock) == std::string::npos) return;
  for (const auto& [site, other] : peer.quit) {
    if (other == reason) board.quit(site, reason);
  }
}

}  // namespace

void interrupt_stalled_waits() noexcept { ++interrupt_count; }
void set_interrupt_check(void (*check)()) { interrupt_check = check; }

void check_for_interrupt() {
  if (auto* const check = interrupt_check.load()) check();
}

std::string this_process() { return pid_space().empty() ? "" : concat(pid_space(), getpid()); }

RankStatus StatusBoard::status(int of) const {
  const std::scoped_lock lock(table_->mutex);
  return table_->statuses[of];
}

RankStatus StatusBoard::ask_about(int peer) {
  const bool left = has_left && has_left(peer);
  const std::scoped_lock lock(table_->mutex);
  if (left) table_->statuses[peer].quit.emplace(RankStatus::kEverywhere, "left the team");
  wanted_.insert(peer);
  return table_->statuses[peer];
}

std::set<int> StatusBoard::take_wanted() {
  const std::scoped_lock lock(table_->mutex);
  return std::exchange(wanted_, {});
}

void StatusBoard::set_status(int of, RankStatus status) {
  const std::scoped_lock lock(table_->mutex);
  table_->statuses[of] = std::move(status);
}

void StatusBoard::quit(int site, const std::string& reason, bool failed) {
  const std::scoped_lock lock(table_->mutex);
  RankStatus& own = table_->statuses[rank];
  if (own.quit.emplace(site, reason).second) own.failed = own.failed || failed;
}

bool StatusBoard::has_ended(int of) const { return detail::has_ended(status(of).process); }

std::shared_ptr<WaitSite> StatusBoard::bootstrap_site() {
  return std::make_shared<WaitSite>(shared_from_this(), kBootstrap,
                                    "a set-up step of its team, as for a new buffer", true);
}

std::shared_ptr<WaitSite> StatusBoard::add_site(const std::string& name, bool ordered) {
  const std::scoped_lock lock(table_->mutex);
  ++added_;
  auto site = std::make_shared<WaitSite>(shared_from_this(), added_,
                                         concat("a call on ", name, " #", added_), ordered);
  std::erase_if(sites_, std::mem_fn(&std::weak_ptr<WaitSite>::expired));
  sites_.push_back(site);
  return site;
}

std::vector<std::shared_ptr<WaitSite>> StatusBoard::sites() const {
  std::vector<std::shared_ptr<WaitSite>> alive;
  const std::scoped_lock lock(table_->mutex);
  for (const std::weak_ptr<WaitSite>& entry : sites_) {
    if (std::shared_ptr<WaitSite> site = entry.lock()) alive.push_back(std::move(site));
  }
  return alive;
}

bool StatusBoard::is_serial() const {
  std::set<std::size_t> lanes{0};
  for (const std::shared_ptr<WaitSite>& site : sites()) lanes.insert(site->lane);
  return lanes.size() <= 2;
}

bool StatusBoard::has_queued_calls() const {
  return std::ranges::any_of(sites(), [](const std::shared_ptr<WaitSite>& site) {
    const std::scoped_lock lock(site->mutex);
    return site->idle && !site->idle();
  });
}

void WaitSite::give_up(std::string_view cause) const {
  board->quit(number, concat("gave up: ", cause));
}

Stall::Stall(std::shared_ptr<WaitSite> site, std::uint64_t interrupts_before)
    : site_(std::move(site)), interrupts_(interrupts_before) {}

Stall::~Stall() {
  if (number_ == 0) return;
  StatusBoard& board = *site_->board;
  const std::scoped_lock lock(board.table_->mutex);
  RankStatus& own = board.table_->statuses[board.rank];
  if (own.wait == number_) own.awaits = -1;
}

std::uint64_t Stall::interrupts() { return interrupt_count; }

std::optional<Diagnosis> Stall::check(std::span<const int> missing, std::span<const int> suspects,
                                      bool moving) {
  if (interrupts() != interrupts_)
    return Diagnosis{.error = {ErrorCode::kPeerTimeout, "a wait for a peer was interrupted"}};
  if (!site_) return std::nullopt;
  if (number_ == 0) {
    static std::atomic<std::uint64_t> last = 0;
    number_ = ++last;
  }
  std::optional<Diagnosis> diagnosis = find_absent(missing, suspects);
  return diagnosis || moving ? diagnosis : find_deadlock(missing);
}

/// A rank that gave up here may only have lost another, so one that has gone comes first.
std::optional<Diagnosis> Stall::find_absent(std::span<const int> missing,
                                            std::span<const int> suspects) {
  std::optional<Diagnosis> gave_up;
  std::optional<int> dead;
  for (const bool needed : {true, false}) {
    for (const int rank : needed ? missing : suspects) {
      const RankStatus status = site_->board->ask_about(rank);
      if (const auto here = status.quit.find(site_->number); here != status.quit.end()) {
        if (!gave_up) gave_up = absent(rank, here->second);
        if (needed) pass_on_deadlock(*site_->board, status, here->second);
      } else if (const auto all = status.quit.find(RankStatus::kEverywhere);
                 all != status.quit.end()) {
        if (needed || status.failed) return absent(rank, all->second);
      } else if (needed && !dead && has_ended(status.process)) {
        dead = rank;
      }
    }
  }
  if (!dead) return gave_up;
  // Its last status may still be on its way.
  if (++checks_since_death_ <= kDeliveryChecks) return std::nullopt;
  return absent(*dead, "has gone: its process has ended");
}

std::optional<Diagnosis> Stall::find_deadlock(std::span<const int> missing) {
  StatusBoard& board = *site_->board;
  if (missing.empty() || !site_->ordered || !board.is_serial()) return std::nullopt;
  // A host that waits for its team does not hold up its device.
  if (site_->number == kBootstrap && board.has_queued_calls()) return std::nullopt;
  const auto elsewhere = std::ranges::find_if(missing, [&](int rank) {
    const RankStatus status = board.status(rank);
    return status.awaits >= 0 && status.site != site_->number;
  });
  const int awaited = elsewhere == missing.end() ? missing.front() : *elsewhere;
  {
    const std::scoped_lock lock(board.table_->mutex);
    RankStatus& own = board.table_->statuses[board.rank];
    if (own.awaits >= 0 && own.wait != number_) return std::nullopt;  // An earlier wait is shown.
    own.awaits = awaited;
    own.site = site_->number;
    own.site_name = site_->name;
    own.wait = number_;
    ++own.checks;
  }

  // Follows the waits until they come round to this rank.
  std::map<int, RankStatus> cycle;
  bool lasting = elsewhere != missing.end();
  for (int rank = awaited; rank != board.rank;) {
    const RankStatus status = board.ask_about(rank);
    if (status.awaits < 0 || cycle.contains(rank)) return std::nullopt;
    const auto before = cycle_.find(rank);
    const bool same = before != cycle_.end() && before->second.wait == status.wait;
    const RankStatus& first = cycle[rank] = same ? before->second : status;
    lasting = lasting && status.checks >= first.checks + kDeadlockChecks;
    rank = status.awaits;
  }
  cycle_ = std::move(cycle);
  if (!lasting) return std::nullopt;

  const std::string message =
      concat(kDeadlock, ", got rank ", board.rank, " waiting in ", site_->name, " and rank ",
             awaited, " in ", cycle_[awaited].site_name);
  // Its own site comes first, so that a peer who sees any other sees that too.
  const std::string reason = concat("gave up: ", message);
  board.quit(site_->number, reason);
  for (const int rank : missing) {
    const RankStatus status = board.status(rank);
    if (status.awaits == board.rank || cycle_.contains(status.awaits))
      board.quit(status.site, reason);
  }
  for (const auto& [rank, status] : cycle_) board.quit(status.site, reason);
  return Diagnosis{.error = {ErrorCode::kInvalidArgument, message}};
}

}  // namespace evenmoe::detail
