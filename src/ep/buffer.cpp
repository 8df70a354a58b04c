// ep::Buffer's life, views and waits.
#include <array>
#include <utility>

#include "ep/state.hpp"

namespace evenmoe::ep {
namespace {

const detail::Regions& regions_of(const detail::BufferState& state, std::string_view view) {
  static_cast<void>(state.enter(view));
  return state.transport->regions();
}

std::array<detail::Plane, detail::kPlanes> fp8_planes(const detail::BufferState& state,
                                                      std::string_view view) {
  return state.bytes.planes(regions_of(state, view), state.geometry.capacity, /*as_fp8=*/true);
}

}  // namespace

Buffer::Buffer(std::shared_ptr<comm::Team> team, const BufferOptions& options) {
  const int own = team == nullptr ? 0 : team->rank();
  try {
    state_ = std::make_unique<detail::BufferState>(std::move(team), options);
  } catch (const Error& error) {
    if (error.code() != ErrorCode::kPeerTimeout) throw;
    throw Error(error.code(), detail::concat("Buffer on rank ", own, ": ", error.what()));
  }
}

Buffer::~Buffer() = default;

void Buffer::destroy() {
  const detail::ExclusiveUse use = state_->acquire("destroy");
  if (!destroyed()) state_->destroy();
}

bool Buffer::destroyed() const { return state_->transport == nullptr; }
const BufferOptions& Buffer::options() const { return state_->options; }
int Buffer::rank() const { return state_->geometry.rank; }
int Buffer::ranks() const { return state_->geometry.ranks; }
int Buffer::capacity() const { return state_->geometry.capacity; }
std::size_t Buffer::memory_bytes() const { return state_->memory_bytes(); }

std::shared_ptr<const void> Buffer::keep_alive() const {
  return destroyed() ? nullptr : state_->transport->keep_alive();
}

TensorView Buffer::dispatch_rows() const {
  return {regions_of(*state_, "dispatch_rows").rows,
          options().dtype,
          {capacity(), options().hidden},
          options().device};
}

TensorView Buffer::combine_rows() const {
  return {regions_of(*state_, "combine_rows").rows,
          state_->bytes.combined_type,
          {capacity(), options().hidden},
          options().device};
}

TensorView Buffer::fp8_rows() const {
  return {fp8_planes(*state_, "fp8_rows")[0].data,
          state_->bytes.scaled ? options().dtype : DType::kFloat8E4M3,
          {capacity(), options().hidden},
          options().device};
}

TensorView Buffer::row_scales() const {
  return {fp8_planes(*state_, "row_scales")[1].data,
          DType::kFloat32,
          {capacity(), state_->bytes.scales / size_of(DType::kFloat32)},
          options().device};
}

TensorView Buffer::row_weights() const {
  return {
      regions_of(*state_, "row_weights").weights, DType::kFloat32, {capacity()}, options().device};
}

void Buffer::barrier(Stream stream) {
  state_->queue(detail::Call(detail::Call::Operation::kBarrier), stream,
                [&] { state_->transport->barrier(stream); });
}

void Buffer::synchronize(Stream stream) {
  const detail::ExclusiveUse use = state_->acquire("synchronize");
  if (!destroyed()) state_->transport->executor().synchronize(stream);
  const detail::Entry entry = state_->enter("synchronize");
  state_->with_peers("synchronize", stream, [] {});
}

void Buffer::refuse(std::string_view cause, Stream stream) { state_->refuse(cause, stream); }

}  // namespace evenmoe::ep
