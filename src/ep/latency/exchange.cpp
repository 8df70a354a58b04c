#include "ep/latency/exchange.hpp"

namespace evenmoe::detail {
namespace {

std::int64_t places_of(const TransportConfig& config) {
  return std::int64_t{config.geometry.ranks} * config.options.max_tokens;
}

}  // namespace

bool LatencyExchange::suits(const TransportConfig& config) {
  // Every rank has room for all picks of all ranks, and sorts them.
  constexpr int kMaxTokens = 128;
  constexpr int kMaxPlaces = 1024;
  const Geometry& geometry = config.geometry;
  const std::int64_t places = places_of(config);
  // A replica takes at most one row of each token off its owner.
  const bool copies = geometry.balance == ep::Balance::kExact ||
                      (geometry.balance == ep::Balance::kAuto && places > geometry.copy_cost);
  return !copies && config.options.max_tokens <= kMaxTokens && places <= kMaxPlaces &&
         size_of(config.options.dtype) > 1;
}

Inbox LatencyExchange::take_inbox(Arena& arena, const TransportConfig& config) {
  const std::size_t places = places_of(config);
  const std::size_t picks = places * config.geometry.top_k;
  const std::int64_t row_bytes = RowBytes(config.options).combined;
  return {.tokens = config.options.max_tokens,
          .dtype = config.options.dtype,
          .rows = {.data = arena.take(places * row_bytes), .stride = row_bytes},
          .ids = arena.take<std::int32_t>(picks),
          .weights = arena.take<float>(picks),
          .own_ids = arena.take<std::int32_t>(picks),
          .returned = {.data = arena.take(places * row_bytes), .stride = row_bytes},
          .finished_blocks = arena.take<std::uint32_t>(1)};
}

Outbox LatencyExchange::take_outbox(Arena& arena, const TransportConfig& config) {
  const std::size_t places = places_of(config);
  return {.rows = arena.take(places * RowBytes(config.options).combined),
          .ids = arena.take<std::int32_t>(places * config.geometry.top_k),
          .weights = arena.take<float>(places * config.geometry.top_k)};
}

void LatencyExchange::send(const LatencyRequest& request, Stream stream) const {
  deliver(SendTokensJob{job_for(request)}, stream);
}

void LatencyExchange::combine(const LatencyRequest& request, Stream stream) const {
  const LatencyJob job = job_for(request);
  deliver(ReturnRowsJob{job}, stream);
  if (request.tokens > 0) transport_.run(SumReturnedJob{job}, stream);
}

LatencyJob LatencyExchange::job_for(const LatencyRequest& request) const {
  return {.peers = transport_.peers(), .inbox = inbox, .outbox = outbox, .request = request};
}

}  // namespace evenmoe::detail
