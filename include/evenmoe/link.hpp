// All that a back end does for a Communicator: move batches of messages between ranks.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string>

#include "evenmoe/tensor.hpp"

namespace evenmoe::detail {
class WaitSite;
}  // namespace evenmoe::detail

namespace evenmoe::comm {

enum class Direction : std::uint8_t { kSend, kReceive };

/// Between two ranks, the sends and receives of one tag match in the order of posting.
struct Message {
  Direction direction = Direction::kSend;
  int peer = 0;  ///< Never this rank.
  int tag = 0;   ///< 0 for point-to-point, and 1 or 2 for the rounds of a collective.
  std::byte* data = nullptr;
  std::size_t bytes = 0;  ///< Positive.
};

/// Messages in flight on the host. Destroying it withdraws them, as far as the back end can.
class Batch {
 public:
  Batch() = default;
  Batch(const Batch&) = delete;
  Batch& operator=(const Batch&) = delete;
  virtual ~Batch() = default;

  /// Called once at most. Throws kPeerTimeout after `timeout` seconds, naming a missing rank.
  virtual void wait(double timeout) = 0;
};

class Link {
 public:
  Link() = default;
  Link(const Link&) = delete;
  Link& operator=(const Link&) = delete;
  virtual ~Link() = default;

  [[nodiscard]] virtual std::string name() const = 0;
  [[nodiscard]] virtual int rank() const = 0;
  [[nodiscard]] virtual int size() const = 0;
  /// Whose memory it moves.
  [[nodiscard]] virtual Device device() const { return Device::cpu(); }

  /// Starts all the messages at once, so that none waits for another. A link on a GPU puts them in
  /// the stream's order, may ignore their tags, and returns null.
  virtual std::unique_ptr<Batch> post(std::span<const Message> messages, Stream stream) = 0;

  /// On a GPU: ends the queued work that waits for a peer. Another thread calls it at a time-out,
  /// and ignores a std::exception. It must throw nothing else.
  virtual void abort() {}

  std::shared_ptr<detail::WaitSite> site;  ///< evenmoe's own. It may be null.
};

}  // namespace evenmoe::comm
