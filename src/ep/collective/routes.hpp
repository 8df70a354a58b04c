// What the host knows of a plan over the collective transport: how many packets go where.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "ep/collective/packets.hpp"
#include "evenmoe/communicator.hpp"

namespace evenmoe::detail {

/// The most packets that a rank's array holds.
std::int64_t max_packets(const Geometry& geometry);

/// The bytes of a packet's parts.
struct PacketFormat {
  std::int64_t elements = 0;
  std::int64_t scales = 0;
  int top_k = 0;
  bool labelled = false;

  [[nodiscard]] std::int64_t bytes() const;
  /// Those of an array, from index `first` on.
  [[nodiscard]] Packets in(std::byte* array, int first = 0) const;
};

/// Ranks take turns from the next one on, so this rank's is the last.
std::vector<int> ring_order(const Geometry& geometry);

class Route {
 public:
  /// The packets to each rank, and from each, by turn. Throws if no plan has so many.
  Route(const Geometry& geometry, std::span<const std::int32_t> sent,
        std::span<const std::int32_t> received);

  /// The run of packets that this rank opens.
  [[nodiscard]] RowRange opened() const { return {.first = away_, .count = own_ + foreign_}; }

  /// For an array with a row for each packet: the way out, and the replies' way back.
  [[nodiscard]] comm::AllToAllTensors outward(const Plane& plane, Device device) const;
  [[nodiscard]] comm::AllToAllTensors homeward(const Plane& plane, Device device) const;

 private:
  std::vector<std::int64_t> sent_;
  std::vector<std::int64_t> received_;
  int away_ = 0;
  int own_ = 0;
  int foreign_ = 0;
};

/// The all-gather of the planner's counts. On the CPU each rank adds how many packets it has for
/// each home, so a plan that copies no expert needs no exchange of sizes. A GPU's host would have
/// to wait once more to learn that.
class CountsGather {
 public:
  /// This rank's counts are in place.
  CountsGather(const Planning& job, Device device);

  /// Of one rank's message.
  static std::size_t bytes(const Geometry& geometry, Device device);

  void post(comm::Communicator& communicator);
  /// After the exchange: puts all ranks' counts in place.
  void deliver() const;
  /// After the planner.
  [[nodiscard]] std::optional<Route> route() const;

 private:
  [[nodiscard]] std::int64_t row_of(std::int64_t rank) const { return rank * width_; }

  const Planning& job_;
  const Geometry& geometry_;
  Device device_;
  int width_;
  std::vector<std::int32_t> rows_;  ///< [R, E + R] on the CPU; else empty.
};

/// The routes of the latest plans. All ranks add, and forget, the same ones. Their memory is taken
/// at the start: small blocks that outlived a step would each pin a freed workspace in the heap.
class Routes {
 public:
  explicit Routes(const Geometry& geometry);

  /// Returns its number, which no other buffer's plan has.
  std::uint64_t add(const Route& route);
  /// Null for a number that is unknown.
  [[nodiscard]] const Route* find(std::uint64_t number) const;

 private:
  std::vector<std::uint64_t> numbers_;
  std::vector<Route> routes_;
  std::size_t oldest_ = 0;
};

}  // namespace evenmoe::detail
