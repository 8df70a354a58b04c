// How rows and replicas get from rank to rank. ep::Buffer validates, and a transport moves.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>

#include "comm/bootstrap/status_board.hpp"
#include "ep/call.hpp"
#include "ep/jobs.hpp"

namespace evenmoe::detail {

/// This rank's part of a buffer.
struct Regions {
  std::byte* rows = nullptr;
  std::byte* scales = nullptr;
  std::byte* weights = nullptr;
};

enum class PoolHalf : std::uint8_t { kWeights, kGradients };

/// Bytes on each rank.
struct PoolSize {
  std::size_t weights = 0;
  std::size_t gradients = 0;

  [[nodiscard]] std::size_t of(PoolHalf half) const {
    return half == PoolHalf::kGradients ? gradients : weights;
  }
};

struct Pool {
  PoolSize size;
  std::byte* weights = nullptr;
  std::byte* gradients = nullptr;
};

/// Per-expert tensors, and the slots that serve them.
struct Replicas {
  const std::int32_t* experts_to_copy = nullptr;
  /// Pooled: `experts` are this rank's, and `slots` its own, in the pool; the transport finds the
  /// other ranks'. Otherwise the caller can address all that it names.
  std::span<const SlotTensor> tensors;
  bool pooled = false;
  bool planned = true;  ///< The table is the latest plan's, not one that a caller gave.

  /// Every rank's slots that hold this rank's experts.
  [[nodiscard]] SlotTable own_experts(const Geometry& geometry) const {
    return {.experts = experts_to_copy,
            .entries = geometry.ranks * geometry.slots,
            .slots = geometry.slots,
            .first_expert = geometry.first_expert(geometry.rank),
            .expert_count = geometry.local_experts};
  }

  /// One rank's slots, whatever they hold.
  [[nodiscard]] SlotTable slots_of(int rank, const Geometry& geometry) const {
    return {.experts = experts_to_copy + (std::ptrdiff_t{rank} * geometry.slots),
            .entries = geometry.slots,
            .slots = geometry.slots,
            .expert_count = geometry.experts};
  }
};

class Exchange {
 public:
  Exchange() = default;
  Exchange(const Exchange&) = delete;
  Exchange(Exchange&&) = delete;
  Exchange& operator=(const Exchange&) = delete;
  Exchange& operator=(Exchange&&) = delete;
  /// Waits for no peer.
  virtual ~Exchange() = default;

  [[nodiscard]] virtual const Regions& regions() const = 0;
  [[nodiscard]] virtual const Pool& pool() const = 0;
  [[nodiscard]] virtual std::size_t memory_bytes() const = 0;
  [[nodiscard]] virtual std::shared_ptr<const void> keep_alive() const = 0;
  [[nodiscard]] virtual bool capturing(Stream stream) const = 0;
  /// Whether all calls are known to be over. Never waits.
  [[nodiscard]] virtual bool idle() const = 0;
  /// Names the latest plan, or is 0.
  [[nodiscard]] virtual std::uint64_t plan_number() const { return 0; }
  /// Throws if a peer has been lost, and DroppedCall for a call that was dropped since restart().
  virtual void check_peers() const = 0;

  /// Collective. Replaces the pool with a larger one.
  virtual void grow_pool(PoolSize size) = 0;

  /// Begins every public operation that queues work.
  virtual void begin(const Call& call) = 0;
  /// Follows a DroppedCall, or takes the place of a call that this rank has `refused`. It waits
  /// for no peer.
  virtual void restart(const Reason& reason, bool refused, Stream stream) = 0;
  /// Later work starts once every rank's earlier work is done.
  virtual void meet(Stream stream) = 0;
  /// The same, as far as ranks touch each other's memory.
  virtual void barrier(Stream stream) = 0;
  /// Has the effect of a barrier too.
  virtual void plan(const PlanRequest& request, Stream stream) = 0;
  /// Into the regions. The slots of up to Replicating::kMaxTensors tensors are filled meanwhile.
  virtual void dispatch(const DispatchRequest& request, const Replicas& replicas,
                        Stream stream) = 0;
  /// From the regions, which peers may still be reading afterwards.
  virtual void combine(const CombineRequest& request, Stream stream) = 0;
  /// These two fill in the job's peers or control.
  virtual void copy_rows(CopyRowsJob job, Stream stream) = 0;
  virtual void poison(PoisonJob job, Stream stream) = 0;
  virtual void fill_slots(const Replicas& replicas, Stream stream) = 0;
  virtual void reduce_slots(const Replicas& gradients, Stream stream) = 0;

  /// Ends every public operation that queued work.
  virtual void finish(Stream stream) = 0;
  virtual void synchronize(Stream stream) = 0;
  /// Waits for the device.
  virtual void close() = 0;
  /// After close(): waits on the host until all ranks have closed.
  virtual void part() = 0;
};

/// Over memory that all ranks address. Collective; the ranks have agreed on the options.
std::unique_ptr<Exchange> make_symmetric_transport(std::shared_ptr<comm::Team> team,
                                                   const std::shared_ptr<WaitSite>& site,
                                                   const ep::BufferOptions& options,
                                                   const Geometry& geometry, int local_sms);

/// Over the team's link. Collective likewise.
std::unique_ptr<Exchange> make_collective_transport(comm::Team& team,
                                                    const std::shared_ptr<WaitSite>& site,
                                                    const ep::BufferOptions& options,
                                                    const Geometry& geometry, int local_sms);

/// The bytes of one row in each region.
struct RowBytes {
  explicit RowBytes(const ep::BufferOptions& options);

  bool scaled;
  DType combined_type;
  std::int64_t dispatched;
  std::int64_t combined;
  std::int64_t scales;

  /// Of the region of rows.
  [[nodiscard]] std::size_t region_bytes(std::size_t capacity) const;
  /// Where a dispatch puts elements and scales. Quantized rows in a wider buffer follow their
  /// scales in the region of rows.
  [[nodiscard]] std::array<Plane, kPlanes> planes(const Regions& regions, std::size_t capacity,
                                                  bool quantized) const;

 private:
  std::int64_t hidden_;
};

}  // namespace evenmoe::detail
