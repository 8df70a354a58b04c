// An exchange is a strategy for moving rows and replicas between ranks: the order of device jobs,
// barriers and messages. ep::Buffer validates, an Exchange schedules, and a Transport provides the
// memory, the topology and the waits. Any number of strategies can share one transport.
//
// A new strategy implements plan(), dispatch() and combine(). The rest have defaults for memory
// that the ranks share.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <span>

#include "ep/transport.hpp"

namespace evenmoe::detail {

/// Per-expert tensors of any type, and the slots that serve them.
struct Replicas {
  const std::int32_t* experts_to_copy = nullptr;
  /// Pooled: `experts` are this rank's, and `slots` its own, in the pool; the exchange finds the
  /// other ranks'. Otherwise the caller can address all that it names.
  std::span<const SlotTensor> tensors;
  bool pooled = false;
  bool planned = true;  ///< The table is the latest plan's, not one that a caller gave.
};

/// The layer's last matmul, whose rows a combine returns.
struct Product {
  std::function<void(const Overlap&, Columns)> run;
  bool overlaps = false;  ///< If not, run() takes only the defaults.
  int depth = 0;
};

class Exchange {
 public:
  explicit Exchange(Transport& base) : transport(base), geometry_(base.config.geometry) {}
  Exchange(const Exchange&) = delete;
  Exchange& operator=(const Exchange&) = delete;
  virtual ~Exchange() = default;

  /// Has the effect of a barrier too. Returns what becomes ep::Plan::number.
  virtual std::uint64_t plan(const PlanRequest& request, Stream stream) = 0;
  /// Into the regions. The slots are filled meanwhile.
  virtual void dispatch(const DispatchRequest& request, const Replicas& replicas,
                        Stream stream) = 0;
  /// From the regions, which peers may still be reading afterwards.
  virtual void combine(const CombineRequest& request, Stream stream) = 0;

  // For the layer, whose products a strategy may run beside its transfers. `overlaps` says that one
  // comes next which can do that, and it must be given the result. By default they take turns.

  /// For each row, the primary that holds its token. Null if deliver() writes duplicates too.
  [[nodiscard]] virtual std::int32_t* primary_rows() const { return nullptr; }
  /// A dispatch for the latest plan, which has a Layout. A plan serves two.
  virtual Overlap deliver(const DispatchRequest& request, const Replicas& replicas,
                          bool /*overlaps*/, Stream stream) {
    dispatch(request, replicas, stream);
    return {};
  }
  virtual void multiply_and_combine(const Product& product, const Overlap& overlap,
                                    const CombineRequest& request, Stream stream) {
    product.run(overlap, {});
    combine(request, stream);
  }
  /// Whether a product that can run beside a transfer would.
  [[nodiscard]] virtual bool overlaps_on(Stream /*stream*/) const { return false; }
  /// reduce_slots() in two halves, between which the gradients and their slots are left alone.
  virtual Overlap start_reducing(const Replicas& /*gradients*/, bool /*overlaps*/,
                                 Stream /*stream*/) {
    return {};
  }
  virtual void finish_reducing(const Replicas& gradients, Stream stream) {
    reduce_slots(gradients, stream);
  }

  /// Later work starts once no peer's earlier work uses this rank's memory.
  virtual void barrier(Stream stream) { transport.barrier(stream); }
  virtual void fill_slots(const Replicas& replicas, Stream stream);
  /// Between two barriers, owners fill every rank's slots, all of which the caller can address.
  void push_slots(const Replicas& replicas, Stream stream);
  /// Between two barriers, owners add the slots that hold their experts.
  virtual void reduce_slots(const Replicas& gradients, Stream stream);
  /// Those in use.
  void clear_own_slots(const Replicas& gradients, Stream stream) const;

  Transport& transport;

 protected:
  /// Sorts this rank's picks by expert. Returns what the planner's jobs share.
  Planning start_planning(const PlanRequest& request, Stream stream) const;
  [[nodiscard]] Dispatching dispatching(const DispatchRequest& request, const Peers& peers) const;
  [[nodiscard]] Combining combining(const CombineRequest& request, const Peers& peers) const;

  /// Every rank's slots that hold this rank's experts.
  [[nodiscard]] SlotTable slots_of_own_experts(const Replicas& replicas) const;
  /// One rank's slots, whatever they hold.
  [[nodiscard]] SlotTable slots_on(int rank, const Replicas& replicas) const;
  /// Owners push into the pool; from a shared range, each rank pulls its own.
  [[nodiscard]] SlotTable slots_to_fill(const Replicas& replicas) const;
  /// For up to kMaxTensors. `first_rank` owns the table's first entry.
  [[nodiscard]] Replicating replicating(const Replicas& replicas, const SlotTable& table,
                                        int first_rank = 0) const;

  /// One job for as many tensors as it takes.
  template <class Job>
  void run_on_slots(const Replicas& replicas, const SlotTable& table, Stream stream,
                    int first_rank = 0) const {
    Replicas batch = replicas;
    for (auto rest = replicas.tensors; !rest.empty(); rest = rest.subspan(batch.tensors.size())) {
      batch.tensors = rest.first(std::min<std::size_t>(rest.size(), Replicating::kMaxTensors));
      transport.run(Job{replicating(batch, table, first_rank)}, stream);
    }
  }

  const Geometry& geometry_;
};

/// Marks a call's contiguous outputs as NaN if it fails after the host has moved on.
void poison_outputs(const Exchange& exchange, std::span<const PoisonJob::Output> outputs,
                    Stream stream);

}  // namespace evenmoe::detail
