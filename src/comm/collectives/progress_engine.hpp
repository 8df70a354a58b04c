// Runs schedules over a link, in order, and keeps the deadlines.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>

#include "comm/collectives/steps.hpp"
#include "comm/exclusive_use.hpp"

namespace evenmoe::detail {

class ProgressEngine : public std::enable_shared_from_this<ProgressEngine> {
 public:
  ProgressEngine(std::shared_ptr<comm::Link> carrier, const comm::CommunicatorOptions& options);
  ProgressEngine(const ProgressEngine&) = delete;
  ProgressEngine(ProgressEngine&&) = delete;
  ProgressEngine& operator=(const ProgressEngine&) = delete;
  ProgressEngine& operator=(ProgressEngine&&) = delete;
  virtual ~ProgressEngine() = default;

  /// Starts it, or adds it to what is being coalesced.
  comm::Work post(Steps steps, Stream stream);
  void wait(std::uint64_t number);
  [[nodiscard]] ExclusiveUse acquire() const { return {user_, "Communicator", "the communicator"}; }
  /// Throws the first failure, if there has been one.
  virtual void check() const;

  const std::shared_ptr<comm::Link> link;
  const RankInfo self;
  const double timeout;
  const std::shared_ptr<const DeviceOps> local;
  const std::shared_ptr<std::byte> barrier_tokens;
  std::optional<Steps> coalesced;

 private:
  /// Makes sure that the steps sees the results of those before it, and disturbs none.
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

/// For a link on the CPU.
std::shared_ptr<ProgressEngine> make_host_engine(std::shared_ptr<comm::Link> link,
                                                 const comm::CommunicatorOptions& options);
/// For a link on a GPU.
std::shared_ptr<ProgressEngine> make_stream_engine(std::shared_ptr<comm::Link> link,
                                                   const comm::CommunicatorOptions& options);

}  // namespace evenmoe::detail
