// Meshes and descriptors: their checks, and how they print.
#include "evenmoe/collective.hpp"

#include <algorithm>
#include <array>
#include <utility>

#include "comm/collectives/steps.hpp"
#include "core/message.hpp"

namespace evenmoe {
namespace {

using detail::Checker;
using detail::concat;

std::string list_text(std::span<const int> values) {
  std::string text;
  for (const int value : values) text += concat(text.empty() ? "" : ", ", value);
  return "[" + text + "]";
}

constexpr auto kTypeNames =
    std::to_array<std::string_view>({"Broadcast", "Gather", "Allgather", "Scatter", "Reduce",
                                     "Allreduce", "ReduceScatter", "SendRecv"});
constexpr auto kOpNames =
    std::to_array<std::string_view>({"sum", "avg", "product", "min", "max", "and", "or", "xor"});

template <class Enum>
std::string_view name_of(Enum value, std::span<const std::string_view> names) {
  const auto index = static_cast<std::size_t>(value);
  return index < names.size() ? names[index] : "unknown";
}

}  // namespace

void detail::check_ranks(const Checker& check, std::string_view name, std::span<const int> ranks,
                         int size) {
  if (ranks.empty()) check.fail(name, "hold a rank", "[]");
  std::vector<int> sorted(ranks.begin(), ranks.end());
  std::ranges::sort(sorted);
  if (sorted.front() < 0) check.fail(name, "hold no negative rank", list_text(ranks));
  if (sorted.back() >= size) check.fail(name, concat("hold ranks below ", size), list_text(ranks));
  if (std::ranges::adjacent_find(sorted) != sorted.end()) {
    check.fail(name, "hold each rank once", list_text(ranks));
  }
}

namespace comm {

DeviceMesh::DeviceMesh(std::vector<int> ranks, std::vector<int> shape)
    : ranks_(std::move(ranks)), shape_(std::move(shape)) {
  const Checker check("DeviceMesh", "", {});
  detail::check_ranks(check, "ranks", ranks_);
  if (shape_.empty()) shape_ = {static_cast<int>(ranks_.size())};
  std::size_t rest = ranks_.size();
  for (const int size : shape_) rest = size > 0 && rest % size == 0 ? rest / size : 0;
  if (rest != 1) check.fail("shape", concat("cover ", ranks_.size(), " ranks"), list_text(shape_));
}

bool DeviceMesh::contains(int rank) const {
  return std::ranges::find(ranks_, rank) != ranks_.end();
}

std::vector<int> DeviceMesh::coordinates(int rank) const {
  if (!contains(rank)) {
    Checker("DeviceMesh", "", {}).fail("rank", "be one of " + list_text(ranks_), concat(rank));
  }
  auto index = static_cast<int>(std::ranges::find(ranks_, rank) - ranks_.begin());
  std::vector<int> place(shape_.size());
  for (std::size_t axis = shape_.size(); axis-- > 0; index /= shape_[axis]) {
    place[axis] = index % shape_[axis];
  }
  return place;
}

std::vector<int> DeviceMesh::team(int rank, int axis) const {
  Checker("DeviceMesh", "", {}).range("axis", axis, 0, std::ssize(shape_) - 1);
  std::vector<int> place = coordinates(rank);
  std::vector<int> members;
  for (place[axis] = 0; place[axis] < shape_[axis]; ++place[axis]) {
    int index = 0;
    for (std::size_t at = 0; at < shape_.size(); ++at) index = (index * shape_[at]) + place[at];
    members.push_back(ranks_[index]);
  }
  return members;
}

Collective::Collective(CollectiveType type, std::vector<int> team, const CollectiveOptions& options)
    : type_(type), team_(std::move(team)), options_(options) {
  using enum CollectiveType;
  Checker("Collective", "", {}).range("type", static_cast<int>(type), 0, kTypeNames.size() - 1);
  const Checker check(to_string(type), "", {});
  detail::check_ranks(check, "team", team_);
  const auto exactly = [&](std::string_view name, bool given, bool needed) {
    if (given != needed)
      check.fail(name, needed ? "be given" : "be absent", given ? "one" : "none");
  };
  const bool rooted = type != kAllgather && type != kAllreduce && type != kReduceScatter;
  exactly("root", options.root.has_value(), rooted);
  exactly("op", options.op.has_value(),
          type == kReduce || type == kAllreduce || type == kReduceScatter);
  exactly("scattered_axis", options.scattered_axis.has_value(), type == kReduceScatter);
  check.range("op", static_cast<int>(options.op.value_or(ReduceOp::kSum)), 0, kOpNames.size() - 1);
  check.range("scattered_axis", options.scattered_axis.value_or(0), 0, TensorView::kMaxRank - 1);
  if (rooted && std::ranges::find(team_, *options.root) == team_.end()) {
    check.fail("root", "be in the team " + list_text(team_), concat(*options.root));
  }
  if (type == kSendRecv && team_.size() > 2) {
    check.fail("team", "have one or two members", list_text(team_));
  }
  if (!options.root_outside) return;
  if (!rooted || type == kSendRecv) check.fail("root_outside", "be false", "true");
  if (team_.size() == 1)
    check.fail("team", "have a member beside an outside root", "the root alone");
}

std::string_view to_string(CollectiveType type) { return name_of(type, kTypeNames); }
std::string_view to_string(ReduceOp op) { return name_of(op, kOpNames); }

std::string to_string(const DeviceMesh& mesh) {
  return concat("DeviceMesh(", list_text(mesh.ranks()), ", shape=", list_text(mesh.shape()), ")");
}

std::string to_string(const Collective& collective) {
  const auto& [root, op, axis, outside] = collective.options();
  return concat(to_string(collective.type()), "(team=", list_text(collective.team()),
                root ? concat(", root=", *root, outside ? " (outside)" : "") : "",
                op ? concat(", op=", to_string(*op)) : "",
                axis ? concat(", scattered_axis=", *axis) : "", ")");
}

std::string to_string(const PointToPoint& transfer) {
  return concat(transfer.direction == Direction::kSend ? "Send" : "Recv", "(peer=", transfer.peer,
                ")");
}

}  // namespace comm
}  // namespace evenmoe
