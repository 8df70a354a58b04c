// Posts collectives. They are built from a link's messages and evenmoe's own reductions, so every
// back end has them all, for any team, with the same results.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <utility>

#include "evenmoe/collective.hpp"
#include "evenmoe/team.hpp"

namespace evenmoe::detail {
class ProgressEngine;
}  // namespace evenmoe::detail

namespace evenmoe::comm {

/// A posted operation. It is empty, and false, if this rank had nothing to send or receive.
class Work {
 public:
  Work() = default;

  explicit operator bool() const { return engine_ != nullptr; }
  /// Blocks until this operation, and all posted before it, are over. Repeating it does nothing.
  void wait() const;

 private:
  friend class detail::ProgressEngine;
  Work(std::shared_ptr<detail::ProgressEngine> engine, std::uint64_t number)
      : engine_(std::move(engine)), number_(number) {}

  std::shared_ptr<detail::ProgressEngine> engine_;
  std::uint64_t number_ = 0;
};

struct CommunicatorOptions {
  Device device;                     ///< Of all tensors. A link on the CPU serves a GPU by copies.
  double timeout = kDefaultTimeout;  ///< Seconds that any wait for a peer may last.
};

/// Contiguous, and of one type. One that this rank has no use for is ignored. The two may overlap
/// only if the smaller is exactly this rank's part of the larger.
struct CollectiveTensors {
  std::optional<TensorView> input = std::nullopt;
  std::optional<TensorView> output = std::nullopt;
};

/// Contiguous and apart. Rows, along axis 0, are packed from the first in the team's order.
struct AllToAllTensors {
  TensorView input;
  std::span<const std::int64_t> input_rows;  ///< For each member.
  TensorView output;
  std::span<const std::int64_t> output_rows;  ///< From each member.
};

/// One rank's end, for one thread at a time: a call during another thread's is refused. Ranks post
/// what they share in the same order, with tensors of matching sizes, and leave those and the
/// workspace alone until the Work is over. Copies are the same end.
///
/// After a time-out, or any other failure of the link, every call throws that error again.
class Communicator {
 public:
  /// Collective.
  explicit Communicator(Team& team, const CommunicatorOptions& options = {});
  explicit Communicator(std::shared_ptr<Link> link, const CommunicatorOptions& options = {});

  [[nodiscard]] std::string name() const;
  [[nodiscard]] int rank() const;
  [[nodiscard]] int size() const;
  /// Whether later work on the stream sees an operation's results without a wait().
  [[nodiscard]] bool stream_ordered() const;
  /// Throws if an operation has failed. Never waits.
  void check() const;

  /// Checks the arguments too. Only reductions need a workspace.
  [[nodiscard]] std::size_t workspace_bytes(const Collective& collective,
                                            const CollectiveTensors& tensors) const;

  // These return without waiting for a peer, and do nothing on a rank outside the team.
  Work post(const Collective& collective, const CollectiveTensors& tensors,
            Workspace workspace = {}, Stream stream = {});
  /// A rank that is its own peer must coalesce the send with the receive.
  Work post(const PointToPoint& transfer, const TensorView& tensor, Stream stream = {});
  Work all_to_all(std::span<const int> team, const AllToAllTensors& tensors, Stream stream = {});
  /// Over once all ranks have posted it.
  Work barrier(Stream stream = {});

  /// The posts between these two return empty handles, and start together at the end, on its
  /// stream. None may use another's result, and a collective's members all coalesce it alike.
  void start_coalescing();
  Work end_coalescing(Stream stream = {});
  /// Ends coalescing, and forgets those posts.
  void cancel_coalescing();

 private:
  std::shared_ptr<detail::ProgressEngine> engine_;
};

}  // namespace evenmoe::comm
