#include "ep/routes.hpp"

#include <algorithm>
#include <atomic>
#include <numeric>
#include <random>

#include "core/math.hpp"
#include "core/message.hpp"
#include "evenmoe/error.hpp"

namespace evenmoe::detail {
namespace {

constexpr std::int64_t kBulkAlignment = 16;
constexpr std::int64_t kPickBytes = 4;  // Of a weight, and of a label's entry.

std::int64_t most_sent(const Geometry& geometry) {
  return std::int64_t{geometry.picks} / geometry.top_k * std::min(geometry.top_k, geometry.ranks);
}

std::int64_t most_received(const Geometry& geometry) {
  const std::int64_t tokens = geometry.picks / geometry.top_k;
  return std::min<std::int64_t>(geometry.capacity, (geometry.ranks - 1) * tokens);
}

TensorView rows_of(const Plane& plane, int first, int count, Device device) {
  return {plane.row(first), DType::kUInt8, {count, plane.stride}, device};
}

}  // namespace

std::int64_t most_parcels(const Geometry& geometry) {
  return most_sent(geometry) + most_received(geometry);
}

/// Long rows start on a cache line.
std::int64_t ParcelFormat::bytes() const {
  constexpr std::int64_t kLine = 128;
  const std::int64_t used =
      round_up(elements, kBulkAlignment) + scales + (kPickBytes * top_k * (labelled ? 2 : 1));
  return round_up(used, used >= 32 * kLine ? kLine : kBulkAlignment);
}

Parcels ParcelFormat::in(std::byte* array, int first) const {
  const auto at = [&](std::int64_t offset) {
    return Plane{.data = array + (first * bytes()) + offset, .stride = bytes()};
  };
  const std::int64_t tail = round_up(elements, kBulkAlignment);
  return {.elements = at(0),
          .scales = scales > 0 ? at(tail) : Plane{},
          .weights = at(tail + scales),
          .labels = labelled ? at(tail + scales + (kPickBytes * top_k)) : Plane{}};
}

std::vector<int> turns_of(const Geometry& geometry) {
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
  if (std::ranges::min(received_) < 0 || foreign > most_received(geometry)) {
    throw Error(ErrorCode::kInvalidArgument,
                concat("expected the ranks' plans to send rank ", geometry.rank, " at most ",
                       most_received(geometry), " rows, got ", foreign));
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

std::uint64_t Routes::add(const Route& route) {
  constexpr std::size_t kMostKept = 1024;
  // From a random start, in case a plan comes from another process.
  static std::atomic<std::uint64_t> last = std::uint64_t{std::random_device()()} << 30;
  if (routes_.size() == kMostKept) routes_.erase(routes_.begin());
  return routes_.emplace(++last, route).first->first;
}

const Route* Routes::find(std::uint64_t number) const {
  const auto found = routes_.find(number);
  return found == routes_.end() ? nullptr : &found->second;
}

}  // namespace evenmoe::detail
