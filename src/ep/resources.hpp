// What the transports share: their memory's layout and lifetime.
#pragma once

#include <algorithm>
#include <memory>
#include <vector>

#include "ep/exchange.hpp"
#include "ep/executor.hpp"
#include "ep/symmetric/watchdog.hpp"
#include "ops/arena.hpp"

namespace evenmoe::detail {

/// All that queued work may touch.
struct Resources {
  std::unique_ptr<Executor> executor;
  std::vector<std::shared_ptr<const void>> memories;
  std::unique_ptr<Watchdog> watchdog;  ///< Goes before the executor's signals.
};

/// Keeps the resources of a buffer that was dropped while its work might still wait for a peer.
/// Freeing would wait for that work, so it is left to a call that waits for the device anyway.
void retire(Resources resources);
void release_retired();

Regions carve_regions(Arena& arena, const RowBytes& bytes, std::size_t rows);
/// The planner's tables, for the geometry of `planning.peers`.
void carve_planning(Planning& planning, Arena& arena);
Planning planning_for(const Planning& carved, const PlanRequest& request);

/// Calls visit(batch) with as many of the tensors as one job takes.
template <class Visit>
void in_batches(const Replicas& replicas, Visit visit) {
  Replicas batch = replicas;
  for (auto rest = replicas.tensors; !rest.empty(); rest = rest.subspan(batch.tensors.size())) {
    batch.tensors = rest.first(std::min<std::size_t>(rest.size(), Replicating::kMaxTensors));
    visit(batch);
  }
}

}  // namespace evenmoe::detail
