// Collective set-up in steps, each of which succeeds on all ranks or throws on all.
#pragma once

#include <cstddef>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <type_traits>
#include <vector>

#include "comm/bootstrap/status_board.hpp"
#include "core/message.hpp"
#include "evenmoe/error.hpp"
#include "evenmoe/team.hpp"

namespace evenmoe::detail {

/// "rank 3", or "ranks 0, 1 and 5"; a long list is cut short.
std::string ranks_text(std::span<const int> ranks);

/// Runs `work`, and begins the message of any Error from it with the operation's name.
template <class Work>
auto in_operation(std::string_view operation, Work work) {
  try {
    return work();
  } catch (const Error& error) {
    throw Error(error.code(), concat(operation, ": ", error.what()));
  }
}

/// See StatusBoard::add_site().
inline std::shared_ptr<WaitSite> add_site(const comm::Team& team, const std::string& name,
                                          bool ordered) {
  const std::shared_ptr<StatusBoard> board = team.board();
  return (board ? board : std::make_shared<StatusBoard>(team.rank()))->add_site(name, ordered);
}

class Bootstrap {
 public:
  /// Errors begin with `operation`. Each wait may last `timeout` seconds.
  Bootstrap(comm::Team& team, std::string_view operation, double timeout)
      : team_(team), operation_(operation), timeout_(timeout) {}

  [[nodiscard]] int rank() const { return team_.rank(); }
  [[nodiscard]] int size() const { return team_.size(); }
  [[nodiscard]] double timeout() const { return timeout_; }
  [[nodiscard]] bool in_one_process() const { return team_.in_one_process(); }

  /// Runs `work` and waits for all ranks. If it threw on any, all throw and name those ranks.
  void step(const std::function<void()>& work) { all_gather(work, {}, {}); }

  /// A step whose results are returned by rank.
  template <class Work, class Result = std::invoke_result_t<Work>>
  std::vector<Result> gather(Work work) {
    static_assert(std::is_trivially_copyable_v<Result>);
    Result own{};
    std::vector<Result> all(size());
    all_gather([&] { own = work(); }, std::as_bytes(std::span(&own, 1)),
               std::as_writable_bytes(std::span(all)));
    return all;
  }

  /// Runs `work` on what was gathered. All ranks come to the same end, so it needs no all-gather.
  template <class Work>
  auto conclude(Work work) const {
    return in_operation(operation_, work);
  }

  /// For ranks in one process: a step whose results, which may be null, all ranks come to own.
  std::vector<std::shared_ptr<void>> share(const std::function<std::shared_ptr<void>()>& work);

 private:
  void all_gather(const std::function<void()>& work, std::span<const std::byte> own,
                  std::span<std::byte> all);

  comm::Team& team_;
  std::string_view operation_;
  double timeout_;
};

}  // namespace evenmoe::detail
