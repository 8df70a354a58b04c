#pragma once

#include <cstddef>
#include <memory>
#include <span>
#include <vector>

#include "evenmoe/link.hpp"
#include "evenmoe/tensor.hpp"

namespace evenmoe::detail {
class StatusBoard;
}  // namespace evenmoe::detail

namespace evenmoe::comm {

inline constexpr int kMaxRanks = 256;
inline constexpr double kDefaultTimeout = 600.0;  ///< Seconds. A peer may be saving a checkpoint.

/// One rank's handle on the ranks that it works with. They use it to set things up, on the host.
/// Derive from it to bootstrap over anything that can all-gather.
class Team {
 public:
  Team() = default;
  Team(const Team&) = delete;
  Team& operator=(const Team&) = delete;
  virtual ~Team() = default;

  [[nodiscard]] virtual int rank() const = 0;
  [[nodiscard]] virtual int size() const = 0;

  /// Blocks until `all` holds every rank's `own`, in order of rank; all pass as many bytes. Throws
  /// kPeerTimeout after `timeout` seconds, naming the missing ranks if it can tell.
  virtual void all_gather(std::span<const std::byte> own, std::span<std::byte> all,
                          double timeout) = 0;

  /// Whether the ranks are threads of this process.
  [[nodiscard]] virtual bool in_one_process() const { return false; }

  /// Collective: a new link for tensors on `device`. By default threads copy from each other,
  /// other ranks on GPUs use NCCL, and the rest throw kUnavailable.
  virtual std::shared_ptr<Link> connect(Device device, double timeout);

  /// For evenmoe's own teams: what tells a waiting rank that a peer will never come.
  [[nodiscard]] virtual std::shared_ptr<detail::StatusBoard> board() const { return nullptr; }
  /// Likewise: takes part in an all_gather() without waiting for it.
  virtual void contribute(std::span<const std::byte> own) {
    std::vector<std::byte> all(own.size() * size());
    all_gather(own, all, 0);
  }
};

/// Collective: a link over NCCL, with a GPU for each rank. It loads libnccl.so.2, and throws
/// kUnavailable if that fails, or if this build had no nccl.h.
std::shared_ptr<Link> make_nccl_link(Team& team, Device device, double timeout = kDefaultTimeout);

/// The handles of `ranks` ranks that will run as threads of this process, one thread each.
std::vector<std::shared_ptr<Team>> make_thread_team(int ranks);

/// Streams for ranks that share one GPU, each on its own equal share of the SMs (a
/// green context). They last as long as the process; the same arguments give the same streams.
std::vector<Stream> partition_gpu(Device device, int parts);

}  // namespace evenmoe::comm
