#include "ep/resources.hpp"

#include <list>
#include <mutex>
#include <utility>

#include "core/formats/numbers.hpp"
#include "core/math.hpp"
#include "ep/planner/planner.hpp"

namespace evenmoe::detail {
namespace {

struct Retired {
  std::mutex mutex;
  std::list<Resources> resources;
};

/// Never destroyed: at exit the driver may be gone first.
Retired& retired() {
  static auto* const instance = new Retired;
  return *instance;
}

}  // namespace

void retire(Resources resources) {
  const std::scoped_lock lock(retired().mutex);
  retired().resources.push_back(std::move(resources));
}

void release_retired() {
  std::list<Resources> freed;
  const std::scoped_lock lock(retired().mutex);
  freed.swap(retired().resources);
}

RowBytes::RowBytes(const ep::BufferOptions& options)
    : scaled(size_of(options.dtype) == 1),
      combined_type(scaled ? DType::kBFloat16 : options.dtype),
      dispatched(std::int64_t{options.hidden} * size_of(options.dtype)),
      combined(std::int64_t{options.hidden} * size_of(combined_type)),
      scales(ceil_div<std::int64_t>(options.hidden, kFp8Block) * size_of(DType::kFloat32)),
      hidden_(options.hidden) {}

std::size_t RowBytes::region_bytes(std::size_t capacity) const {
  return std::max(capacity * combined,
                  round_up(capacity * scales, Arena::kAlignment) + (capacity * hidden_));
}

std::array<Plane, kPlanes> RowBytes::planes(const Regions& regions, std::size_t capacity,
                                            bool quantized) const {
  if (!quantized || scaled) {
    return {
        {{.data = regions.rows, .stride = dispatched}, {.data = regions.scales, .stride = scales}}};
  }
  return {
      {{.data = regions.rows + round_up(capacity * scales, Arena::kAlignment), .stride = hidden_},
       {.data = regions.rows, .stride = scales}}};
}

Regions carve_regions(Arena& arena, const RowBytes& bytes, std::size_t rows) {
  return {.rows = arena.take(bytes.region_bytes(rows)),
          .scales = bytes.scaled ? arena.take(rows * bytes.scales) : nullptr,
          .weights = arena.take(rows * sizeof(float))};
}

void carve_planning(Planning& planning, Arena& arena) {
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

Planning planning_for(const Planning& carved, const PlanRequest& request) {
  Planning job = carved;
  job.request = request;
  job.sort.ids = request.ids;
  job.sort.slots = request.tokens * job.sort.top_k;
  job.sort.layout.max_groups = max_groups(job.sort.slots, job.sort.experts);
  return job;
}

}  // namespace evenmoe::detail
