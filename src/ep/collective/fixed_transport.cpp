#include "ep/collective/fixed_transport.hpp"

#include <atomic>
#include <utility>

#include "comm/bootstrap/bootstrap.hpp"

namespace evenmoe::detail {

FixedTransport::FixedTransport(const TransportConfig& agreed)
    : MessageTransport(agreed), LatencyExchange(static_cast<Transport&>(*this)) {
  Bootstrap(*config.team, "Buffer", config.options.timeout).step([&] {
    status_ = keep<CallStatus>(1, /*on_host=*/true);
  });
  allocate_buffer([&](Arena& arena) {
    inbox = take_inbox(arena, config);
    inbox.own_ids = inbox.ids;  // No peer writes here.
    outbox = take_outbox(arena, config);
    envelopes_ = arena.take<Envelope>(config.geometry.ranks);
  });
  connect({status_, &status_->aborted});
  engine_->replays = {status_, &status_->progress};
}

void FixedTransport::barrier(Stream stream) {
  send({}, stream);
  return_rows(stream);
}

void FixedTransport::check_peers() const {
  const std::uint32_t faulty = std::atomic_ref(status_->faulty).load();
  if (faulty == 0) return engine_->check();
  const int rank = static_cast<int>(faulty) - 1;
  if (status_->theirs.failed != 0)
    throw Error(ErrorCode::kPeerTimeout, concat("rank ", rank, " had given up on the call"));
  throw Error(ErrorCode::kInvalidArgument,
              difference({.call = status_->own.call, .rank = config.geometry.rank},
                         {.call = status_->theirs.call, .rank = rank}));
}

void FixedTransport::announce_restart(const Reason& /*reason*/, bool /*refused*/,
                                      Stream /*stream*/) {
  throw Error(ErrorCode::kInvalidArgument, "the fixed transport cannot go on");
}

void FixedTransport::deliver(const SendTokensJob& job, Stream stream) const {
  take_step(EnvelopeJob::Step::kStart, stream);
  run(job, stream);
  const std::size_t top_k = config.geometry.top_k;
  Steps batch;
  add_array(batch, inbox.ids, outbox.ids, top_k * sizeof(std::int32_t));
  add_array(batch, inbox.weights, outbox.weights, top_k * sizeof(float));
  add_array(batch, inbox.rows.data, outbox.rows, inbox.rows.stride);
  transfer(std::move(batch), stream);
}

void FixedTransport::deliver(const ReturnRowsJob& job, Stream stream) const {
  run(job, stream);
  return_rows(stream);
}

void FixedTransport::return_rows(Stream stream) const {
  take_step(EnvelopeJob::Step::kSeal, stream);
  Steps batch;
  batch.all_gather(engine_->self, envelopes_, sizeof(Envelope));
  add_array(batch, inbox.returned.data, outbox.rows, inbox.returned.stride);
  transfer(std::move(batch), stream);
  take_step(EnvelopeJob::Step::kCheck, stream);
  if (stream_ordered()) return;
  device_->synchronize(stream);
  check_peers();
}

void FixedTransport::take_step(EnvelopeJob::Step step, Stream stream) const {
  run(EnvelopeJob{.peers = peers(), .step = step, .envelopes = envelopes_, .status = status_.get()},
      stream);
}

void FixedTransport::add_array(Steps& batch, void* in_inbox, void* in_outbox,
                               std::size_t place_bytes) const {
  const Geometry& geometry = config.geometry;
  const std::size_t bytes = inbox.tokens * place_bytes;
  for (int position = 0; position < geometry.ranks - 1; ++position) {
    const int peer = geometry.ring_rank(position);
    batch.receive(peer, static_cast<std::byte*>(in_inbox) + (peer * bytes), bytes);
    batch.send(peer, static_cast<std::byte*>(in_outbox) + (peer * bytes), bytes);
  }
}

}  // namespace evenmoe::detail
