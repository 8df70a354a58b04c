#include "ep/collective/routes.hpp"

#include <algorithm>
#include <atomic>
#include <numeric>
#include <random>
#include <utility>

#include "core/math.hpp"
#include "core/message.hpp"
#include "evenmoe/error.hpp"

namespace evenmoe::detail {
namespace {

constexpr std::int64_t kBulkAlignment = 16;
constexpr std::int64_t kPickBytes = 4;  // Of a weight, and of a label's entry.

std::int64_t max_sent(const Geometry& geometry) {
  return std::int64_t{geometry.picks} / geometry.top_k * std::min(geometry.top_k, geometry.ranks);
}

std::int64_t max_received(const Geometry& geometry) {
  const std::int64_t tokens = geometry.picks / geometry.top_k;
  return std::min<std::int64_t>(geometry.capacity, (geometry.ranks - 1) * tokens);
}

TensorView rows_of(const Plane& plane, int first, int count, Device device) {
  return {plane.row(first), DType::kUInt8, {count, plane.stride}, device};
}

}  // namespace

std::int64_t max_packets(const Geometry& geometry) {
  return max_sent(geometry) + max_received(geometry);
}

/// Long rows start on a cache line.
std::int64_t PacketFormat::bytes() const {
  constexpr std::int64_t kLine = 128;
  const std::int64_t used =
      round_up(elements, kBulkAlignment) + scales + (kPickBytes * top_k * (labelled ? 2 : 1));
  return round_up(used, used >= 32 * kLine ? kLine : kBulkAlignment);
}

Packets PacketFormat::in(std::byte* array, int first) const {
  const auto at = [&](std::int64_t offset) {
    return Plane{.data = array + (first * bytes()) + offset, .stride = bytes()};
  };
  const std::int64_t tail = round_up(elements, kBulkAlignment);
  return {.elements = at(0),
          .scales = scales > 0 ? at(tail) : Plane{},
          .weights = at(tail + scales),
          .labels = labelled ? at(tail + scales + (kPickBytes * top_k)) : Plane{}};
}

std::vector<int> ring_order(const Geometry& geometry) {
  std::vector<int> ranks(geometry.ranks);
  std::iota(ranks.begin(), ranks.end(), 0);
  std::ranges::rotate(ranks, ranks.begin() + geometry.rank + 1);
  return ranks;
}

Route::Route(const Geometry& geometry, std::span<const std::int32_t> sent,
             std::span<const std::int32_t> received)
    : sent_(sent.begin(), sent.end()), received_(received.begin(), received.end()) {
  own_ = sent.back();
  sent_.back() = received_.back() = 0;
  const std::int64_t foreign = std::reduce(received_.begin(), received_.end());
  if (std::ranges::min(received_) < 0 || foreign > max_received(geometry)) {
    throw Error(ErrorCode::kInvalidArgument,
                concat("expected the ranks' plans to send rank ", geometry.rank, " at most ",
                       max_received(geometry), " rows, got ", foreign));
  }
  away_ = static_cast<int>(std::reduce(sent_.begin(), sent_.end()));
  foreign_ = static_cast<int>(foreign);
}

comm::AllToAllTensors Route::outward(const Plane& plane, Device device) const {
  return {.input = rows_of(plane, 0, away_, device),
          .input_rows = sent_,
          .output = rows_of(plane, away_ + own_, foreign_, device),
          .output_rows = received_};
}

comm::AllToAllTensors Route::homeward(const Plane& plane, Device device) const {
  const auto [input, input_rows, output, output_rows] = outward(plane, device);
  return {.input = output, .input_rows = output_rows, .output = input, .output_rows = input_rows};
}

CountsGather::CountsGather(const Planning& job, Device device)
    : job_(job), geometry_(job.peers.geometry), device_(device), width_(geometry_.experts) {
  if (device.type != DeviceType::kCpu) return;
  const std::int32_t* counts = job.counts + (geometry_.rank * geometry_.experts);
  width_ += geometry_.ranks;
  rows_.resize(row_of(geometry_.ranks));
  std::int32_t* packets = std::copy_n(counts, geometry_.experts, &rows_[row_of(geometry_.rank)]);
  std::vector<int> last_token(geometry_.ranks, -1);
  for (int token = 0; token < job.request.tokens; ++token) {
    for (int pick = 0; pick < geometry_.top_k; ++pick) {
      const int expert = job.sort.expert_of((token * geometry_.top_k) + pick);
      if (expert < 0) continue;
      const int home = expert / geometry_.local_experts;
      packets[home] += std::exchange(last_token[home], token) != token ? 1 : 0;
    }
  }
}

std::size_t CountsGather::bytes(const Geometry& geometry, Device device) {
  return (geometry.experts + (device.type == DeviceType::kCpu ? geometry.ranks : 0)) *
         sizeof(std::int32_t);
}

void CountsGather::post(comm::Communicator& communicator) {
  std::vector<int> ranks(geometry_.ranks);
  std::iota(ranks.begin(), ranks.end(), 0);
  const std::int32_t* all = rows_.empty() ? job_.counts : rows_.data();
  communicator.post(
      {comm::CollectiveType::kAllgather, std::move(ranks)},
      {.input = TensorView(all + row_of(geometry_.rank), DType::kInt32, {width_}, device_),
       .output = TensorView(all, DType::kInt32, {geometry_.ranks, width_}, device_)});
}

void CountsGather::deliver() const {
  for (std::int64_t rank = 0; rank < geometry_.ranks && !rows_.empty(); ++rank) {
    std::copy_n(&rows_[row_of(rank)], geometry_.experts, job_.counts + (rank * geometry_.experts));
  }
}

std::optional<Route> CountsGather::route() const {
  if (rows_.empty()) return std::nullopt;
  std::vector<std::int32_t> sent;
  std::vector<std::int32_t> received;
  for (const int rank : ring_order(geometry_)) {
    // A rank's first import takes its first slot.
    if (job_.request.plan.experts_to_copy[rank * geometry_.slots] >= 0) return std::nullopt;
    sent.push_back(rows_[row_of(geometry_.rank) + geometry_.experts + rank]);
    received.push_back(rows_[row_of(rank) + geometry_.experts + geometry_.rank]);
  }
  return Route(geometry_, sent, received);
}

Routes::Routes(const Geometry& geometry) {
  constexpr std::size_t kMaxKept = 1024;
  const std::vector<std::int32_t> none(geometry.ranks);
  numbers_.resize(kMaxKept);
  routes_.assign(kMaxKept, Route(geometry, none, none));
}

std::uint64_t Routes::add(const Route& route) {
  // From a random start, in case a plan comes from another process.
  static std::atomic<std::uint64_t> last = std::uint64_t{std::random_device()()} << 30;
  const std::size_t index = std::exchange(oldest_, (oldest_ + 1) % routes_.size());
  routes_[index] = route;
  return numbers_[index] = ++last;
}

const Route* Routes::find(std::uint64_t number) const {
  const auto found = std::ranges::find(numbers_, number);
  return number == 0 || found == numbers_.end() ? nullptr : &routes_[found - numbers_.begin()];
}

}  // namespace evenmoe::detail
