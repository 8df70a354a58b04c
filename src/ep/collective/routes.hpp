// What the host knows of a plan that travels as packets: how many go where.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "comm/collectives/steps.hpp"
#include "ep/collective/packets.hpp"

namespace evenmoe::detail {

/// For the bounds on packets: with a packet for each pick, every pick counts as a token.
Geometry with_packets_by_pick(Geometry geometry, bool by_pick);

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

class Route {
 public:
  enum class Way : std::uint8_t { kOut, kBack };

  /// An empty one.
  explicit Route(const Geometry& geometry) : peers_(geometry.hosts() - 1) {}
  /// The packets to each host, and from each, in ring order. Throws if no plan has so many.
  Route(const Geometry& geometry, std::span<const std::int32_t> sent,
        std::span<const std::int32_t> received);

  /// The run of packets that this rank unpacks, its own included.
  [[nodiscard]] RowRange received() const { return {.first = away_, .count = own_ + foreign_}; }
  /// For an array with a row for each packet.
  [[nodiscard]] Steps messages(const Plane& plane, Way way) const;

 private:
  struct Traffic {
    int peer = 0;
    int sent = 0;
    int received = 0;
  };

  std::vector<Traffic> peers_;  ///< In ring order.
  int away_ = 0;
  int own_ = 0;
  int foreign_ = 0;
};

/// What the ranks all-gather for the planner: their counts of picks. On the CPU each adds how many
/// packets it has for each host's experts, so a plan that copies none between hosts needs no
/// exchange of sizes. A GPU's host would have to wait once more to learn that.
class CountsGather {
 public:
  /// This rank's counts are in place.
  CountsGather(const Planning& job, bool on_gpu);

  [[nodiscard]] std::int32_t* data() { return rows_.empty() ? job_.counts : rows_.data(); }
  /// Of one rank's part.
  [[nodiscard]] std::size_t bytes() const { return width_ * sizeof(std::int32_t); }
  /// After the all-gather: puts all ranks' counts in place.
  void deliver() const;
  /// After the planner.
  [[nodiscard]] std::optional<Route> route() const;

 private:
  [[nodiscard]] std::int64_t row_of(std::int64_t rank) const { return rank * width_; }

  const Planning& job_;
  const Geometry& geometry_;
  int width_;
  std::vector<std::int32_t> rows_;  ///< [R, E + hosts] on the CPU; else empty.
};

/// The routes of the latest plans. All ranks add, and forget, the same ones. Their memory is taken
/// at the start: small blocks that outlived a step would each pin a freed workspace in the heap.
class RouteCache {
 public:
  explicit RouteCache(const Geometry& geometry)
      : numbers_(kCapacity), routes_(kCapacity, Route(geometry)) {}

  /// Returns its number, which no other buffer's plan has.
  std::uint64_t add(const Route& route);
  /// Null for a number that is unknown.
  [[nodiscard]] const Route* find(std::uint64_t number) const;

 private:
  static constexpr std::size_t kCapacity = 1024;

  std::vector<std::uint64_t> numbers_;
  std::vector<Route> routes_;
  std::size_t oldest_ = 0;
};

}  // namespace evenmoe::detail
