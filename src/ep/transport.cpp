#include "ep/transport.hpp"

#include <algorithm>
#include <list>
#include <mutex>
#include <utility>

#include "core/formats/numbers.hpp"
#include "core/math.hpp"
#include "ep/planner/planner.hpp"
#include "ops/arena.hpp"

namespace evenmoe::detail {
namespace {

Regions take_regions(Arena& arena, const RowBytes& bytes, std::size_t rows) {
  const std::size_t quantized =
      round_up(rows * bytes.scales, Arena::kAlignment) + (rows * bytes.quantized);
  return {.rows = arena.take(std::max(rows * bytes.combined, quantized)),
          .scales = bytes.scaled ? arena.take(rows * bytes.scales) : nullptr,
          .weights = arena.take(rows * sizeof(float))};
}

void take_tables(Arena& arena, Planning& planning) {
  const Geometry& geometry = planning.peers.geometry;
  const std::size_t experts = geometry.experts;
  planning.counts = arena.take<std::int32_t>(experts * geometry.ranks);
  planning.next_row = arena.take<std::int32_t>(geometry.capacity);
  planning.fanout = arena.take<std::uint8_t>(geometry.capacity);
  planning.linked_rows = arena.take<std::int32_t>(1);
  planning.segments = arena.take<Segment>(experts * kSegmentsPerExpert);
  planning.scratch = arena.take<std::int32_t>(planner_scratch_size(geometry));
  planning.sort = {.top_k = geometry.top_k,
                   .experts = geometry.experts,
                   .layout = {.groups = arena.take<Group>(experts),
                              .slot_row = arena.take<std::int32_t>(geometry.picks)},
                   .scratch = arena.take<std::int32_t>(sort_scratch_size(geometry.experts))};
}

}  // namespace

RowBytes::RowBytes(const ep::BufferOptions& options)
    : scaled(size_of(options.dtype) == 1),
      combined_type(scaled ? DType::kBFloat16 : options.dtype),
      quantized(options.hidden),
      dispatched(quantized * size_of(options.dtype)),
      combined(quantized * size_of(combined_type)),
      scales(ceil_div<std::int64_t>(options.hidden, kFp8Block) * size_of(DType::kFloat32)) {}

std::array<Plane, kPlanes> RowBytes::planes(const Regions& regions, std::size_t capacity,
                                            bool as_fp8) const {
  if (!as_fp8 || scaled) return {{{regions.rows, dispatched}, {regions.scales, scales}}};
  return {{{regions.rows + round_up(capacity * scales, Arena::kAlignment), quantized},
           {regions.rows, scales}}};
}

/// Of buffers that were dropped while their work might still wait for a peer. Freeing would wait
/// for that work, so it is left to the next buffer that is made or destroyed.
struct Transport::Retired {
  std::mutex mutex;
  std::list<Resources> resources;
};

Transport::Retired& Transport::retired() {
  static auto* const instance = new Retired;  // Never destroyed: the driver may be gone first.
  return *instance;
}

void Transport::release_retired() {
  std::list<Resources> freed;
  {
    const std::scoped_lock lock(retired().mutex);
    freed.swap(retired().resources);
  }
  // Only while its watchdog lives does a barrier end early, for a lost peer or Ctrl-C.
  for (const Resources& resources : freed) {
    try {
      resources.executor->synchronize_device();
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch): the device's next user reports it.
    }
  }
}

Transport::Transport(TransportConfig agreed)
    : config(std::move(agreed)), row_bytes(config.options) {
  if (on_gpu()) release_retired();
}

Transport::~Transport() {
  if (closed_ || !resources_.executor || executor().idle()) return;
  const std::scoped_lock lock(retired().mutex);
  retired().resources.push_back(std::move(resources_));
}

void Transport::make_executor(const ep::BufferOptions& options) {
  resources_.executor =
      on_gpu() ? make_cuda_executor(options, config.local_sms) : make_cpu_executor();
}

void Transport::allocate_buffer(const std::function<void(Arena&)>& take_more) {
  constexpr double kNanoseconds = 1e9;
  Peers& peers = planning_.peers;
  peers = {.geometry = config.geometry,
           .signals = executor().signals(),
           .timeout_ns = static_cast<std::uint64_t>(config.options.timeout * kNanoseconds),
           .link_ns_per_byte =
               config.link_gigabytes > 0 ? 1 / static_cast<float>(config.link_gigabytes) : 0};
  const auto lay_out = [&](Arena arena) {
    peers.control = arena.take<Control>(1);
    regions_ = take_regions(arena, row_bytes, config.geometry.capacity);
    take_tables(arena, planning_);
    if (take_more) take_more(arena);
    return arena.bytes();
  };
  const Allocation memory = allocate("Buffer", lay_out(Arena()));
  lay_out(Arena({.data = memory.data}));
  peers.rank_stride = memory.rank_stride;
}

void Transport::begin(const Call& call) {
  planning_.peers.call = call.signature();
  planning_.peers.subject = {.data = call.subject(), .count = call.subject_count()};
  ++calls_;
}

void Transport::restart(const Reason& reason, bool refused, Stream stream) {
  announce_restart(reason, refused, stream);
  ++epoch_;
  end(stream);
}

void Transport::grow_pool(const PoolSizes& sizes) {
  const Allocation memory = allocate("reserve", sizes.weights + sizes.gradients + sizes.inbox);
  pool_ = {.sizes = sizes, .memory = memory};
}

void Transport::close() {
  executor().synchronize_device();
  closed_ = true;
  if (on_gpu()) release_retired();
}

std::shared_ptr<const void> Transport::keep_alive() const {
  return std::make_shared<std::vector<std::shared_ptr<const void>>>(resources_.memories);
}

}  // namespace evenmoe::detail
