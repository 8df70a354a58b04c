// Descriptions of communication, which a Communicator posts. A device's id is its rank there, and
// a team is an ordered list of distinct ids.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "evenmoe/link.hpp"

namespace evenmoe::comm {

/// Distinct ranks, arranged row-major on a grid.
class DeviceMesh {
 public:
  /// Without a shape it has one axis.
  explicit DeviceMesh(std::vector<int> ranks, std::vector<int> shape = {});

  [[nodiscard]] const std::vector<int>& ranks() const { return ranks_; }
  [[nodiscard]] const std::vector<int>& shape() const { return shape_; }
  [[nodiscard]] bool contains(int rank) const;
  [[nodiscard]] std::vector<int> coordinates(int rank) const;
  /// The ranks whose coordinates differ from this one's along `axis` alone, itself included.
  [[nodiscard]] std::vector<int> team(int rank, int axis) const;

  friend bool operator==(const DeviceMesh&, const DeviceMesh&) = default;

 private:
  std::vector<int> ranks_;
  std::vector<int> shape_;
};

/// Slices follow the team's order, have equal shapes, and lie along axis 0 unless told otherwise.
enum class CollectiveType : std::uint8_t {
  kBroadcast,      ///< The root's input to all.
  kGather,         ///< Member i's input to the root's slice i.
  kAllgather,      ///< The same, on every member.
  kScatter,        ///< The root's slice i to member i.
  kReduce,         ///< The elementwise reduction, to the root.
  kAllreduce,      ///< The same, on every member.
  kReduceScatter,  ///< Slice i of the reduction, along scattered_axis, to member i.
  kSendRecv,       ///< From the root to the other member, or to itself in a team of one.
};

/// Terms are taken in the team's order: floats in fp32, rounding once, and integers in 64 bits,
/// wrapping round. An integer average is truncated, and kMin and kMax keep a NaN.
enum class ReduceOp : std::uint8_t { kSum, kAvg, kProduct, kMin, kMax, kAnd, kOr, kXor };

struct CollectiveOptions {
  /// A rank in the team. Exactly for Broadcast, Gather, Scatter, Reduce and SendRecv.
  std::optional<int> root = std::nullopt;
  std::optional<ReduceOp> op = std::nullopt;         ///< Exactly for the three reductions.
  std::optional<int> scattered_axis = std::nullopt;  ///< Exactly for ReduceScatter.
  /// The root holds none of the data: it has no slice in a Gather or Scatter, no term in a Reduce
  /// and no output in a Broadcast.
  bool root_outside = false;

  friend bool operator==(const CollectiveOptions&, const CollectiveOptions&) = default;
};

class Collective {
 public:
  /// Throws kInvalidArgument unless the team and the options suit the type.
  Collective(CollectiveType type, std::vector<int> team, const CollectiveOptions& options = {});

  [[nodiscard]] CollectiveType type() const { return type_; }
  [[nodiscard]] const std::vector<int>& team() const { return team_; }
  [[nodiscard]] const CollectiveOptions& options() const { return options_; }

  friend bool operator==(const Collective&, const Collective&) = default;

 private:
  CollectiveType type_;
  std::vector<int> team_;
  CollectiveOptions options_;
};

/// One side of a transfer, with tag 0. The peer is checked when it is posted.
struct PointToPoint {
  Direction direction = Direction::kSend;
  int peer = 0;
};

std::string_view to_string(CollectiveType type);
std::string_view to_string(ReduceOp op);
std::string to_string(const DeviceMesh& mesh);
/// "Reduce(team=[2, 0, 1], root=0, op=sum)"
std::string to_string(const Collective& collective);
std::string to_string(const PointToPoint& transfer);

}  // namespace evenmoe::comm
