#include "ep/collective/transport.hpp"

#include <algorithm>
#include <cstring>
#include <mutex>
#include <span>
#include <string>
#include <utility>

#include "comm/bootstrap/bootstrap.hpp"
#include "comm/memory/host_team.hpp"
#include "core/math.hpp"

namespace evenmoe::detail {

CollectiveTransport::CollectiveTransport(const TransportConfig& agreed) : MessageTransport(agreed) {
  const ep::BufferOptions& options = config.options;
  const std::size_t ranks = config.geometry.ranks;
  Checker("Buffer", "the buffer", options.device)
      .range("K times the rows in flight", max_packets(config.geometry) * options.top_k, 1,
             kMaxRows);
  Bootstrap(*config.team, "Buffer", options.timeout).step([&] {
    headers_ = keep<CallHeader>(ranks, false).get();
    sizes_ = keep<std::int32_t>(2 * ranks, false).get();
    host_headers_ = keep<CallHeader>(ranks, true).get();
    host_sizes_ = keep<std::int32_t>(2 * ranks, true).get();
    host_table_ = keep<std::int32_t>(ranks * config.geometry.slots, true).get();
    aborted_ = keep<std::uint32_t>(1, true);
  });
  allocate_buffer();
  host_stride_ = std::exchange(planning_.peers.rank_stride, 0);
  connect(aborted_);
}

/// Gloo cannot withdraw a message, and the peers may yet come for the refusals.
CollectiveTransport::~CollectiveTransport() {
  static std::mutex mutex;
  static auto* const kept = new (std::nothrow) std::list<Refusal>;
  const std::scoped_lock lock(mutex);
  if (kept != nullptr) kept->splice(kept->end(), refusals_);
}

Allocation CollectiveTransport::allocate(std::string_view operation, std::size_t bytes) {
  const ep::BufferOptions& options = config.options;
  const Geometry host = config.geometry.within_host();
  if (host.ranks == 1) return MessageTransport::allocate(operation, bytes);
  Bootstrap bootstrap(*config.team, operation, options.timeout);
  std::size_t chunk = 0;
  bootstrap.step([&] { chunk = round_up(bytes, comm::granularity(options.device)); });
  const auto memory = share_within_hosts(
      *config.team, host.ranks, operation,
      {.device = options.device, .chunk_bytes = chunk, .timeout = options.timeout});
  resources_.memories.push_back(memory);
  memory_bytes_ += chunk;
  return {.data = memory->data() + (chunk * host.rank),
          .rank_stride = static_cast<std::int64_t>(chunk)};
}

void CollectiveTransport::barrier(Stream stream) {
  if (call_is_open()) return post(engine_->barrier_steps(), stream);
  open_call(stream);
}

Peers CollectiveTransport::host_peers() const {
  Peers host = peers();
  host.geometry = config.geometry.within_host();
  host.rank_stride = host_stride_;
  return host;
}

Steps CollectiveTransport::with_host_barrier(Steps batch) const {
  const Geometry& geometry = config.geometry;
  std::byte* const tokens = engine_->barrier_tokens.get();
  const int first = geometry.first_rank_of_host();
  for (int peer = first; peer < first + geometry.ranks_per_host; ++peer) {
    if (peer == geometry.rank) continue;
    batch.receive(peer, tokens + peer, 1);
    batch.send(peer, tokens + geometry.rank, 1);
  }
  return batch;
}

void CollectiveTransport::host_barrier(Stream stream) {
  if (config.geometry.ranks_per_host > 1) post(with_host_barrier({}), stream);
}

/// Peers that are still making other calls drop those.
void CollectiveTransport::leave() {
  do {
    begin(Call(Call::Operation::kDestroy));
    try {
      open_call({});
    } catch (const DroppedCall&) {  // NOLINT(bugprone-empty-catch): they have been told.
    }
  } while (!call_is_open());
}

template <class T>
void CollectiveTransport::copy(T* to, const T* from, std::size_t count, Stream stream) const {
  device_->run(CopyJob{.to = reinterpret_cast<std::byte*>(to),
                       .from = reinterpret_cast<const std::byte*>(from),
                       .bytes = count * sizeof(T)},
               stream);
}

void CollectiveTransport::post(Steps batch, Stream stream) {
  transfer(std::move(batch), stream);
  // After an abort the queued jobs go on, and must not trust what has come.
  if (stream_ordered()) copy(&peers().control->failed, aborted_.get(), 1, stream);
}

std::span<const std::int32_t> CollectiveTransport::fetch_slot_table(const std::int32_t* table,
                                                                    Stream stream) const {
  const auto entries = static_cast<std::size_t>(config.geometry.ranks) * config.geometry.slots;
  copy(host_table_, table, entries, stream);
  return {host_table_, entries};
}

void CollectiveTransport::wait_for_device(Stream stream) const {
  device_->synchronize(stream);
  check_peers();
}

bool CollectiveTransport::open_call(Stream stream, bool knows_route) {
  if (call_is_open()) return all_know_route_;
  post_handshake({.call = peers().call, .knows_route = knows_route, .reason = {}}, stream);
  compare_headers(stream);
  return all_know_route_;
}

void CollectiveTransport::open_plan(CountsGather& counts, Stream stream) {
  post_handshake({.call = peers().call, .knows_route = true, .reason = {}}, counts, stream);
  if (!stream_ordered()) compare_headers(stream);
}

Route CollectiveTransport::measure_route(bool by_pick, Stream stream) {
  const std::size_t hosts = config.geometry.hosts();
  post_sizes(stream);
  copy(host_sizes_, sizes_, 2 * hosts, stream);
  compare_headers(stream);  // A plan that only queues its messages learns of them here.
  return {with_packets_by_pick(config.geometry, by_pick),
          {host_sizes_, hosts},
          {host_sizes_ + hosts, hosts}};
}

void CollectiveTransport::announce_restart(const Reason& reason, bool refused, Stream stream) {
  if (!refused) return;  // Every rank has seen the same headers.
  const CallHeader header{.call = {}, .knows_route = false, .reason = reason};
  planning_.peers.subject = {};
  return stream_ordered() ? post_handshake(header, stream) : post_refusal(header);
}

void CollectiveTransport::post_handshake(const CallHeader& header, CountsGather& counts,
                                         Stream stream) {
  CallHeader* const own = headers_ + config.geometry.rank;
  run(HeaderJob{.peers = peers(), .header = header, .to = own, .number = ++handshakes_}, stream);
  for (; !refusals_.empty(); refusals_.pop_front())
    refusals_.front().batch->wait(config.options.timeout);
  Steps batch;
  batch.all_gather(engine_->self, counts.data(), counts.bytes());
  batch.all_gather(engine_->self, headers_, sizeof(CallHeader));
  post(std::move(batch), stream);
  copy(host_headers_, headers_, config.geometry.ranks, stream);
}

/// The messages that a plan posts before its host can know of a difference, with nothing in them.
void CollectiveTransport::post_handshake(const CallHeader& header, Stream stream) {
  CountsGather counts(planning_, on_gpu());
  post_handshake(header, counts, stream);
  if (stream_ordered()) post_sizes(stream);
}

void CollectiveTransport::post_refusal(const CallHeader& header) {
  ++handshakes_;
  const RankInfo& self = engine_->self;
  if (self.size == 1) return;
  const std::size_t count_bytes = CountsGather(planning_, on_gpu()).bytes();
  Refusal refusal{.memory = std::vector<std::byte>(self.size * (count_bytes + sizeof(header)))};
  std::byte* const headers = refusal.memory.data() + (self.size * count_bytes);
  std::memcpy(headers + (self.rank * sizeof(header)), &header, sizeof(header));
  Steps batch;
  batch.all_gather(self, refusal.memory.data(), count_bytes);
  batch.all_gather(self, headers, sizeof(header));
  refusal.batch = engine_->link->post(batch.first, {});
  refusals_.push_back(std::move(refusal));
}

void CollectiveTransport::post_sizes(Stream stream) {
  const Geometry& geometry = config.geometry;
  Steps batch;
  for (int position = 0; position < geometry.hosts(); ++position) {
    const int peer = geometry.ring_rank(position);
    batch.receive(peer, sizes_ + geometry.hosts() + position, sizeof(std::int32_t));
    batch.send(peer, sizes_ + position, sizeof(std::int32_t));
  }
  post(std::move(batch), stream);
}

void CollectiveTransport::compare_headers(Stream stream) {
  wait_for_device(stream);
  const int rank = config.geometry.rank;
  const std::span<const CallHeader> all(host_headers_, config.geometry.ranks);
  for (const CallHeader& header : all) {
    if (!header.reason.text().empty()) throw DroppedCall(std::string(header.reason.text()));
  }
  for (int other = 0; other < std::ssize(all); ++other) {
    if (all[other].call == all[rank].call) continue;
    throw DroppedCall(difference({.call = all[rank].call, .rank = rank},
                                 {.call = all[other].call, .rank = other}));
  }
  all_know_route_ = std::ranges::all_of(all, &CallHeader::knows_route);
  open_call_ = calls();
}

}  // namespace evenmoe::detail
