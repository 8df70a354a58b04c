// Runs the steps of operations over a link, in order, and keeps the deadlines.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>

#include "comm/collectives/replay_progress.hpp"
#include "comm/collectives/steps.hpp"
#include "comm/exclusive_use.hpp"

namespace evenmoe::detail {

class ProgressEngine : public std::enable_shared_from_this<ProgressEngine> {
 public:
  ProgressEngine(std::shared_ptr<comm::Link> carrier, const comm::CommunicatorOptions& options);
  ProgressEngine(const ProgressEngine&) = delete;
  ProgressEngine& operator=(const ProgressEngine&) = delete;
  virtual ~ProgressEngine() = default;

  /// Starts them, or adds them to what is being coalesced.
  comm::Work post(Steps steps, Stream stream);
  void wait(std::uint64_t number);
  [[nodiscard]] ExclusiveUse acquire() const { return {user_, "Communicator", "the communicator"}; }
  [[nodiscard]] bool stream_ordered() const { return link->device().type == DeviceType::kCuda; }
  [[nodiscard]] Steps barrier_steps() const;
  /// Throws the first failure, if there has been one.
  virtual void check() const;

  const std::shared_ptr<comm::Link> link;
  const RankInfo self;
  const double timeout;
  const std::shared_ptr<const DeviceOps> local;
  const std::shared_ptr<std::byte> barrier_tokens;
  std::optional<Steps> coalesced;
  /// If set, a graph may capture what is posted over a link on a GPU, and keeps these counts.
  std::shared_ptr<ReplayProgress> replays;

 private:
  /// Makes sure that these steps see the results of earlier ones, and disturb none.
  virtual void make_way(const Steps& /*steps*/) {}
  /// All but the copies. It has messages, and numbers ascend.
  virtual void start(std::uint64_t number, Steps steps, Stream stream) = 0;
  /// Up to and including that one.
  virtual void finish(std::uint64_t number) = 0;
  /// Withdraws what is in flight, whose memory the caller may now free.
  virtual void withdraw() {}

  void give_up(const Error& error);
  template <class Body>
  void guarded(Body body);

  mutable User user_;
  std::uint64_t posted_ = 0;
  std::optional<Error> failure_;
};

/// Collective: checks the options on all ranks, and makes the team's link for them. Its waits
/// are at the given site, or else at one of its own.
std::shared_ptr<comm::Link> connect_link(comm::Team& team, const comm::CommunicatorOptions& options,
                                         std::shared_ptr<WaitSite> site = nullptr);

/// An abort lets the GPU's queued work go on. The engine first sets such a flag on the host to 1.
using AbortFlag = std::shared_ptr<std::uint32_t>;

/// Collective for a link on a GPU.
std::shared_ptr<ProgressEngine> make_progress_engine(std::shared_ptr<comm::Link> link,
                                                     const comm::CommunicatorOptions& options,
                                                     AbortFlag flag = nullptr);
std::shared_ptr<ProgressEngine> make_host_engine(std::shared_ptr<comm::Link> link,
                                                 const comm::CommunicatorOptions& options);
std::shared_ptr<ProgressEngine> make_stream_engine(std::shared_ptr<comm::Link> link,
                                                   const comm::CommunicatorOptions& options,
                                                   AbortFlag flag);

}  // namespace evenmoe::detail
