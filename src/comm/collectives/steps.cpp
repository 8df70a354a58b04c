// The collectives, as messages. For a reduction, and for a large broadcast, the data is cut into a
// piece for each member, who reduces its piece and passes it on. So no rank sends or receives more
// than about twice the data, however large the team.
#include "comm/collectives/steps.hpp"

#include <algorithm>
#include <cstdint>

#include "core/message.hpp"

namespace evenmoe::detail {
namespace {

using comm::Direction;
using comm::Message;
using enum comm::CollectiveType;

constexpr std::string_view kLeader = "the communicator";
constexpr int kFirstTag = 1;
constexpr int kLastTag = 2;

using Bytes = std::span<std::byte>;

Bytes bytes_of(const TensorView& view) {
  return {view.data<std::byte>(), static_cast<std::size_t>(view.numel() * size_of(view.dtype()))};
}

bool overlap(Bytes one, Bytes other) {
  return !one.empty() && !other.empty() && std::less()(one.data(), other.data() + other.size()) &&
         std::less()(other.data(), one.data() + one.size());
}

void add(std::vector<Message>& round, Direction direction, int peer, int tag, Bytes bytes) {
  if (!bytes.empty()) round.push_back({direction, peer, tag, bytes.data(), bytes.size()});
}

void add_copy(Steps& steps, Bytes to, Bytes from) {
  if (to.empty() || to.data() == from.data()) return;
  steps.copies.push_back({.to = to.data(), .from = from.data(), .bytes = to.size()});
}

void check_buffer(const Checker& check, std::string_view name, const TensorView& view) {
  check.placed(name, view);
  check.contiguous(name, view);
}

void check_same_type(const Checker& check, const TensorView& input, const TensorView& output) {
  if (input.dtype() == output.dtype()) return;
  check.fail("output", concat("be ", to_string(input.dtype()), " like input"),
             to_string(output.dtype()), ErrorCode::kWrongType);
}

std::vector<std::int64_t> shape_of(const TensorView& view) {
  std::vector<std::int64_t> shape(view.rank());
  for (int axis = 0; axis < view.rank(); ++axis) shape[axis] = view.size(axis);
  return shape;
}

/// Whether `whole` is `count` of `slice`, joined along `axis` or stacked on it.
bool is_made_of(const TensorView& whole, const TensorView& slice, int axis, int count) {
  std::vector<std::int64_t> shape = shape_of(slice);
  if (axis >= whole.rank() || axis > slice.rank()) return false;
  if (whole.rank() != slice.rank()) shape.insert(shape.begin() + axis, 1);
  shape[axis] *= count;
  return shape == shape_of(whole);
}

class Builder {
 public:
  Builder(const RankInfo& self, const comm::Collective& collective, Arena& arena)
      : check_(to_string(collective.type()), kLeader, self.device),
        type_(collective.type()),
        options_(collective.options()),
        arena_(arena),
        rank_(self.rank),
        root_(options_.root.value_or(-1)),
        holders_(collective.team()) {
    check_ranks(check_, "team", holders_, self.size);
    const bool sends_away = type_ == kSendRecv && holders_.size() == 2;
    if (options_.root_outside || sends_away) std::erase(holders_, root_);
    count_ = static_cast<int>(holders_.size());
    own_ = static_cast<int>(std::ranges::find(holders_, rank_) - holders_.begin());
  }

  Steps build(const comm::CollectiveTensors& tensors) {
    if (!holds() && rank_ != root_) return {};
    const bool from_root = type_ == kBroadcast || type_ == kScatter || type_ == kSendRecv;
    const bool reads = from_root ? rank_ == root_ : holds();
    const bool writes = from_root ? holds() : receives(rank_);
    if (reads) input_ = take("input", tensors.input);
    if (writes) output_ = take("output", tensors.output);
    const TensorView& either = reads ? *tensors.input : *tensors.output;
    dtype_ = either.dtype();
    if (options_.op) check_op();
    if (type_ == kScatter && reads) check_divisible("input", either, 0);
    if (type_ == kGather && !reads) check_divisible("output", either, 0);
    if (type_ == kReduceScatter) check_divisible("input", either, *options_.scattered_axis);
    if (reads && writes) check_pair(*tensors.input, *tensors.output);

    switch (type_) {
      case kBroadcast:
      case kSendRecv: broadcast(); break;
      case kGather:
      case kAllgather: gather(); break;
      case kScatter: scatter(); break;
      case kReduce:
      case kAllreduce: reduce(); break;
      case kReduceScatter: reduce_scatter(either); break;
    }
    return std::move(steps_);
  }

 private:
  [[nodiscard]] bool holds() const { return own_ < count_; }
  /// The result of a gather or a reduction.
  [[nodiscard]] bool receives(int rank) const { return root_ < 0 || rank == root_; }

  [[nodiscard]] Bytes take(std::string_view name, const std::optional<TensorView>& view) const {
    if (!view) check_.fail(name, concat("be given on rank ", rank_), "none");
    check_buffer(check_, name, *view);
    return bytes_of(*view);
  }

  void check_op() const {
    const bool integer =
        dtype_ == DType::kInt32 || dtype_ == DType::kInt64 || dtype_ == DType::kUInt8;
    const bool bitwise = *options_.op >= comm::ReduceOp::kAnd;
    if (integer || (!bitwise && size_of(dtype_) > 1)) return;
    check_.fail("the tensors",
                concat("be ", bitwise ? "" : "float32, float16, bfloat16, ",
                       "int32, int64 or uint8 for op '", to_string(*options_.op), "'"),
                to_string(dtype_), ErrorCode::kWrongType);
  }

  void check_divisible(std::string_view name, const TensorView& whole, int axis) const {
    if (axis < whole.rank() && whole.size(axis) % count_ == 0) return;
    check_.fail(name, concat("have ", count_, " equal slices along axis ", axis),
                shape_text(whole));
  }

  void check_pair(const TensorView& input, const TensorView& output) const {
    check_same_type(check_, input, output);
    const bool gathers = type_ == kGather || type_ == kAllgather;
    const bool sliced = gathers || type_ == kScatter || type_ == kReduceScatter;
    const int axis = options_.scattered_axis.value_or(0);
    const TensorView& whole = gathers ? output : input;
    const TensorView& part = gathers ? input : output;
    if (sliced ? !is_made_of(whole, part, axis, count_) : shape_of(whole) != shape_of(part)) {
      check_.fail(gathers ? "input" : "output",
                  concat(sliced ? concat("be one of ", count_, " slices along axis ", axis, " of ")
                                : "have the shape of ",
                         gathers ? "output, " : "input, ", shape_text(whole)),
                  shape_text(part));
    }
    const Bytes own_part = sliced ? piece(bytes_of(whole), own_, count_) : input_;
    if (overlap(input_, output_) && (part.data() != own_part.data() || axis > 0)) {
      check_.fail("input and output", "be apart, or exactly in place", "an overlap");
    }
  }

  /// Whole elements, as even as they can be.
  [[nodiscard]] Bytes piece(Bytes whole, std::size_t index, std::size_t count) const {
    const std::size_t element = size_of(dtype_);
    const auto start = [&](std::size_t of) {
      return whole.size() / element * of / count * element;
    };
    return whole.subspan(start(index), start(index + 1) - start(index));
  }

  // This rank's own part is a copy, which the callers make.
  void send(int peer, Bytes bytes, int tag = kFirstTag) {
    post(Direction::kSend, peer, tag, bytes);
  }
  void receive(int peer, Bytes bytes, int tag = kFirstTag) {
    post(Direction::kReceive, peer, tag, bytes);
  }
  void post(Direction direction, int peer, int tag, Bytes bytes) {
    if (peer == rank_) return;
    add(tag == kFirstTag ? steps_.first : steps_.last, direction, peer, tag, bytes);
  }

  void broadcast() {
    constexpr std::size_t kWorthRelaying = std::size_t{1} << 18;
    std::vector<int> others = holders_;
    std::erase(others, root_);
    const std::size_t count = others.size();
    const bool relayed = count > 2 && std::max(input_.size(), output_.size()) >= kWorthRelaying;
    if (rank_ == root_) {
      add_copy(steps_, output_, input_);
      for (std::size_t index = 0; index < count; ++index) {
        send(others[index], relayed ? piece(input_, index, count) : input_);
      }
      return;
    }
    if (!relayed) return receive(root_, output_);
    const Bytes own = piece(output_, std::ranges::find(others, rank_) - others.begin(), count);
    receive(root_, own);
    for (std::size_t index = 0; index < count; ++index) {
      receive(others[index], piece(output_, index, count), kLastTag);
      send(others[index], own, kLastTag);
    }
  }

  /// Each holder's piece of the output, to whoever receives the result.
  void collect(Bytes own, int tag) {
    for (int index = 0; index < count_; ++index) {
      if (receives(rank_)) receive(holders_[index], piece(output_, index, count_), tag);
      if (root_ < 0) send(holders_[index], own, tag);
    }
    if (root_ >= 0) send(root_, own, tag);
  }

  void gather() {
    if (holds() && receives(rank_)) add_copy(steps_, piece(output_, own_, count_), input_);
    collect(input_, kFirstTag);
  }

  void scatter() {
    if (rank_ != root_) return receive(root_, output_);
    if (holds()) add_copy(steps_, output_, piece(input_, own_, count_));
    for (int index = 0; index < count_; ++index)
      send(holders_[index], piece(input_, index, count_));
  }

  /// An empty arena gives no memory, and its steps are only measured.
  Bytes scratch(std::size_t bytes) { return {arena_.take(bytes), bytes}; }

  /// Sends each holder its piece of `terms`, and reduces this rank's into `out`.
  void reduce_pieces(Bytes terms, Bytes out) {
    if (count_ == 1) return add_copy(steps_, out, terms);
    const Bytes received = scratch(out.size() * count_);
    for (int index = 0; index < count_; ++index) {
      receive(holders_[index], piece(received, index, count_));
      send(holders_[index], piece(terms, index, count_));
    }
    if (out.empty()) return;
    steps_.reductions.push_back(
        {.out = out.data(),
         .terms = received.data(),
         .own = piece(terms, own_, count_).data(),
         .elements = static_cast<std::int64_t>(out.size()) / size_of(dtype_),
         .count = count_,
         .own_index = own_,
         .dtype = dtype_,
         .op = *options_.op});
  }

  void reduce() {
    Bytes own;
    if (holds()) {
      own = receives(rank_) ? piece(output_, own_, count_)
                            : scratch(piece(input_, own_, count_).size());
      reduce_pieces(input_, own);
    }
    collect(own, kLastTag);
  }

  void reduce_scatter(const TensorView& input) {
    std::size_t runs = 1;
    for (int axis = 0; axis < *options_.scattered_axis; ++axis) runs *= input.size(axis);
    if (runs == 1 || count_ == 1 || input_.empty()) return reduce_pieces(input_, output_);
    const Bytes packed = scratch(input_.size());
    const std::size_t run = output_.size() / runs;
    for (int index = 0; index < count_; ++index) {
      steps_.copies.push_back({.to = piece(packed, index, count_).data(),
                               .from = input_.data() + (index * run),
                               .bytes = run,
                               .rows = runs,
                               .from_stride = run * count_});
    }
    reduce_pieces(packed, output_);
  }

  Checker check_;
  comm::CollectiveType type_;
  comm::CollectiveOptions options_;
  Arena& arena_;
  int rank_;
  int root_;                  ///< -1 for none.
  std::vector<int> holders_;  ///< The team, without a root that holds no data.
  int count_ = 0;
  int own_ = 0;  ///< Among the holders; their count if this rank is none.
  DType dtype_{};
  Bytes input_;
  Bytes output_;
  Steps steps_;
};

/// Each member's run of rows.
std::vector<Bytes> runs_of(const Checker& check, const std::string& name, const TensorView& view,
                           std::span<const std::int64_t> rows, std::size_t members) {
  check_buffer(check, name, view);
  if (view.rank() == 0) check.fail(name, "have an axis of rows", shape_text(view));
  const std::string counts = name + "_rows";
  if (rows.size() != members) {
    check.fail(counts, concat("have one entry for each of the ", members, " members"),
               concat(rows.size()));
  }
  Bytes rest = bytes_of(view);
  std::int64_t left = view.size(0);
  const std::size_t row_bytes = left == 0 ? 0 : rest.size() / left;
  std::vector<Bytes> runs;
  for (const std::int64_t count : rows) {
    if (count < 0 || count > left) {
      check.fail(counts, concat("be counts within the ", view.size(0), " rows of ", name),
                 concat(count, " after ", view.size(0) - left));
    }
    runs.push_back(rest.first(count * row_bytes));
    rest = rest.subspan(count * row_bytes);
    left -= count;
  }
  return runs;
}

}  // namespace

void Steps::append(const Steps& other) {
  const auto extend = [](auto& list, const auto& more) {
    list.insert(list.end(), more.begin(), more.end());
  };
  extend(copies, other.copies);
  extend(first, other.first);
  extend(reductions, other.reductions);
  extend(last, other.last);
}

void Steps::send(int peer, void* data, std::size_t bytes) {
  add(first, Direction::kSend, peer, kFirstTag, {static_cast<std::byte*>(data), bytes});
}

void Steps::receive(int peer, void* data, std::size_t bytes) {
  add(first, Direction::kReceive, peer, kFirstTag, {static_cast<std::byte*>(data), bytes});
}

void Steps::all_gather(const RankInfo& self, void* all, std::size_t bytes) {
  for (int peer = 0; peer < self.size; ++peer) {
    if (peer == self.rank) continue;
    receive(peer, static_cast<std::byte*>(all) + (peer * bytes), bytes);
    send(peer, static_cast<std::byte*>(all) + (self.rank * bytes), bytes);
  }
}

Steps collective_steps(const RankInfo& self, const comm::Collective& collective,
                       const comm::CollectiveTensors& tensors, Arena& arena) {
  return Builder(self, collective, arena).build(tensors);
}

Steps all_to_all_steps(const RankInfo& self, std::span<const int> team,
                       const comm::AllToAllTensors& tensors) {
  const Checker check("all_to_all", kLeader, self.device);
  check_ranks(check, "team", team, self.size);
  if (std::ranges::find(team, self.rank) == team.end()) return {};
  const auto& [input, input_rows, output, output_rows] = tensors;
  const std::vector<Bytes> sent = runs_of(check, "input", input, input_rows, team.size());
  const std::vector<Bytes> received = runs_of(check, "output", output, output_rows, team.size());
  check_same_type(check, input, output);
  std::vector<std::int64_t> shape = shape_of(input);
  shape[0] = output.size(0);
  if (shape != shape_of(output)) {
    check.fail("output", "have rows like those of input, " + shape_text(input), shape_text(output));
  }
  if (overlap(bytes_of(input), bytes_of(output))) {
    check.fail("input and output", "be apart", "an overlap");
  }
  Steps steps;
  for (std::size_t index = 0; index < team.size(); ++index) {
    if (team[index] != self.rank) {
      add(steps.first, Direction::kReceive, team[index], kFirstTag, received[index]);
      add(steps.first, Direction::kSend, team[index], kFirstTag, sent[index]);
    } else if (input_rows[index] == output_rows[index]) {
      add_copy(steps, received[index], sent[index]);
    } else {
      check.fail("output_rows",
                 concat("take the ", input_rows[index], " rows that this rank keeps"),
                 concat(output_rows[index]));
    }
  }
  return steps;
}

Steps transfer_steps(const RankInfo& self, const comm::PointToPoint& transfer,
                     const TensorView& tensor) {
  const Checker check(transfer.direction == Direction::kSend ? "Send" : "Recv", kLeader,
                      self.device);
  check.range("peer", transfer.peer, 0, self.size - 1);
  check_buffer(check, "tensor", tensor);
  Steps steps;
  add(steps.first, transfer.direction, transfer.peer, 0, bytes_of(tensor));
  return steps;
}

void pair_own_messages(const RankInfo& self, Steps& steps) {
  std::vector<Bytes> sent;
  std::vector<Bytes> received;
  for (const Message& message : steps.first) {
    if (message.peer != self.rank) continue;
    (message.direction == Direction::kSend ? sent : received)
        .emplace_back(message.data, message.bytes);
  }
  const Checker check("PointToPoint", kLeader, self.device);
  if (sent.size() != received.size()) {
    check.fail("a rank's sends to itself", "be coalesced with their receives",
               concat(sent.size(), " and ", received.size()));
  }
  for (std::size_t index = 0; index < sent.size(); ++index) {
    const Bytes to = received[index];
    const Bytes from = sent[index];
    if (to.size() != from.size() || (overlap(to, from) && to.data() != from.data())) {
      check.fail("a receive from this rank", concat("have ", from.size(), " bytes of its own"),
                 to.size() == from.size() ? "an overlap" : concat(to.size()));
    }
    add_copy(steps, to, from);
  }
  std::erase_if(steps.first, [&](const Message& message) { return message.peer == self.rank; });
}

}  // namespace evenmoe::detail
