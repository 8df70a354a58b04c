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
  return std::int64_t{geometry.picks} / geometry.top_k * std::min(geometry.top_k, geometry.hosts());
}

std::int64_t max_received(const Geometry& geometry) {
  const std::int64_t tokens = geometry.picks / geometry.top_k;
  return std::min<std::int64_t>(geometry.among_hosts().capacity, (geometry.hosts() - 1) * tokens);
}

}  // namespace

Geometry with_packets_by_pick(Geometry geometry, bool by_pick) {
  if (by_pick) geometry.top_k = 1;
  return geometry;
}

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

Route::Route(const Geometry& geometry, std::span<const std::int32_t> sent,
             std::span<const std::int32_t> received)
    : Route(geometry) {
  const auto others = received.first(peers_.size());
  const std::int64_t foreign = std::accumulate(others.begin(), others.end(), std::int64_t{0});
  const bool negative = std::ranges::any_of(others, [](int count) { return count < 0; });
  if (negative || foreign > max_received(geometry)) {
    throw Error(ErrorCode::kInvalidArgument,
                concat("expected the ranks' plans to send rank ", geometry.rank, " at most ",
                       max_received(geometry), " rows, got ", foreign));
  }
  for (int position = 0; position < std::ssize(peers_); ++position) {
    peers_[position] = {.peer = geometry.ring_rank(position),
                        .sent = sent[position],
                        .received = received[position]};
    away_ += sent[position];
  }
  own_ = sent.back();
  foreign_ = static_cast<int>(foreign);
}

Steps Route::messages(const Plane& plane, Way way) const {
  Steps batch;
  RowRange away{.first = 0, .count = 0};
  RowRange foreign{.first = away_ + own_, .count = 0};
  for (const auto [peer, sent, received] : peers_) {
    away = {.first = away.first + away.count, .count = sent};
    foreign = {.first = foreign.first + foreign.count, .count = received};
    const RowRange in = way == Way::kOut ? foreign : away;
    const RowRange out = way == Way::kOut ? away : foreign;
    batch.receive(peer, plane.row(in.first), in.count * plane.stride);
    batch.send(peer, plane.row(out.first), out.count * plane.stride);
  }
  return batch;
}

CountsGather::CountsGather(const Planning& job, bool on_gpu)
    : job_(job), geometry_(job.peers.geometry), width_(geometry_.experts) {
  if (on_gpu) return;
  const std::int32_t* counts = job.counts + (geometry_.rank * geometry_.experts);
  width_ += geometry_.hosts();
  rows_.resize(row_of(geometry_.ranks));
  std::int32_t* packets = std::copy_n(counts, geometry_.experts, &rows_[row_of(geometry_.rank)]);
  std::vector<int> last_token(geometry_.hosts(), -1);
  for (int token = 0; token < job.request.tokens; ++token) {
    for (int pick = 0; pick < geometry_.top_k; ++pick) {
      const int expert = job.sort.expert_of((token * geometry_.top_k) + pick);
      if (expert < 0) continue;
      const int home = geometry_.host_of(expert / geometry_.local_experts);
      if (job.request.by_pick || std::exchange(last_token[home], token) != token) ++packets[home];
    }
  }
}

void CountsGather::deliver() const {
  for (std::int64_t rank = 0; rank < geometry_.ranks && !rows_.empty(); ++rank) {
    std::copy_n(&rows_[row_of(rank)], geometry_.experts, job_.counts + (rank * geometry_.experts));
  }
}

std::optional<Route> CountsGather::route() const {
  if (rows_.empty()) return std::nullopt;
  for (int rank = 0; rank < geometry_.ranks; ++rank) {
    // A rank imports from one other, and its first import takes its first slot.
    const int expert = job_.request.plan.experts_to_copy[rank * geometry_.slots];
    if (expert >= 0 && !geometry_.shares_a_host(rank, expert / geometry_.local_experts))
      return std::nullopt;
  }
  const auto packets = [&](int from, int to) {
    return rows_[row_of(from) + geometry_.experts + geometry_.host_of(to)];
  };
  std::vector<std::int32_t> sent;
  std::vector<std::int32_t> received;
  for (int position = 0; position < geometry_.hosts(); ++position) {
    sent.push_back(packets(geometry_.rank, geometry_.ring_rank(position)));
    received.push_back(packets(geometry_.ring_rank(position), geometry_.rank));
  }
  return Route(with_packets_by_pick(geometry_, job_.request.by_pick), sent, received);
}

std::uint64_t RouteCache::add(const Route& route) {
  // From a random start, in case a plan comes from another process.
  static std::atomic<std::uint64_t> last = std::uint64_t{std::random_device()()} << 30;
  const std::size_t index = std::exchange(oldest_, (oldest_ + 1) % routes_.size());
  routes_[index] = route;
  return numbers_[index] = ++last;
}

const Route* RouteCache::find(std::uint64_t number) const {
  const auto found = std::ranges::find(numbers_, number);
  return number == 0 || found == numbers_.end() ? nullptr : &routes_[found - numbers_.begin()];
}

}  // namespace evenmoe::detail
