// What an exchange asks of a device. Each job is one kernel, or one CPU function. Of those here,
// only BarrierJob and BalanceJob wait for peers. Once a wait fails, jobs leave the peers alone.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/jobs/forward.hpp"
#include "core/overlap.hpp"
#include "ep/barrier.hpp"

namespace evenmoe::detail {

/// What a rank sends in the collective transport's handshake.
struct CallHeader {
  Signature call;
  bool knows_route;  ///< Of the call's plan.
  Reason reason;     ///< Empty, unless the rank refuses the call.
};

/// Completes a header, and lets the handshake's number stand for a barrier's.
struct HeaderJob {
  Peers peers;
  CallHeader header;
  CallHeader* to;
  std::uint32_t number;

  EVENMOE_HOST_DEVICE void write(std::uint32_t subject) const {
    *to = header;
    to->call.subject = subject;
    peers.control->barriers = number;
  }
};

/// If the call has failed, fills these with NaN, so that none passes for a result.
struct PoisonJob {
  static constexpr int kMaxOutputs = 8;

  struct Output {
    std::byte* data = nullptr;
    std::int64_t bytes = 0;
  };

  Peers peers;
  Output outputs[kMaxOutputs];
  int count = 0;
};

struct RowRange {
  int first;
  int count;
};

/// A primary row, and the run of dup_loffs that lists its duplicates.
struct Duplicates {
  int primary;
  int start;
  int count;
};

/// See ep::Plan.
struct PlanArrays {
  static constexpr std::uint64_t kLatest = UINT64_MAX;

  std::int32_t* dst = nullptr;
  std::int32_t* cu_seqlens = nullptr;
  std::int32_t* experts_to_copy = nullptr;
  std::int32_t* zero_fill_ranges = nullptr;
  std::int32_t* remote_stats = nullptr;
  std::int32_t* dup_groups = nullptr;
  std::int32_t* dup_loffs = nullptr;
  std::int32_t* dup_counts = nullptr;
  std::uint64_t number = kLatest;

  [[nodiscard]] EVENMOE_HOST_DEVICE const std::int32_t* used_rows(const Geometry& geometry) const {
    return cu_seqlens + geometry.listed_groups() - 1;
  }
  /// Tells this plan from others, and is the same on all ranks. At most half the rows are
  /// primaries with duplicates, so the last entry is free, and copies of the plan take it along.
  [[nodiscard]] EVENMOE_HOST_DEVICE std::int32_t* stamp(const Geometry& geometry) const {
    return dup_groups + ((3 * std::int64_t{geometry.capacity}) - 1);
  }
  [[nodiscard]] EVENMOE_HOST_DEVICE RowRange padding(std::int64_t group) const {
    return {.first = zero_fill_ranges[2 * group], .count = zero_fill_ranges[(2 * group) + 1]};
  }
  [[nodiscard]] EVENMOE_HOST_DEVICE Duplicates duplicates(std::int64_t index) const {
    const std::int32_t* entry = dup_groups + (3 * index);
    return {.primary = entry[0], .start = entry[1], .count = entry[2]};
  }
  EVENMOE_HOST_DEVICE void set_duplicates(std::int64_t index, const Duplicates& group) const {
    std::int32_t* entry = dup_groups + (3 * index);
    entry[0] = group.primary;
    entry[1] = group.start;
    entry[2] = group.count;
  }
  /// The primary is member 0.
  [[nodiscard]] EVENMOE_HOST_DEVICE int member(const Duplicates& group, int index) const {
    return index == 0 ? group.primary : dup_loffs[group.start + index - 1];
  }
};

/// What a plan is made from, and into.
struct PlanRequest {
  Matrix ids;
  int tokens = 0;
  PlanArrays plan;
  Layout layout;  ///< If it has groups, they receive this rank's.
  /// The Layout's weights are this rank's m experts and the pool, not one [E + B] range.
  bool pooled = false;
  bool by_pick = false;  ///< For a combine with CombineRequest::by_pick.
  /// [m], or null: whether other ranks compute some rows of each of this rank's experts.
  std::int32_t* exported = nullptr;
  /// [m], or null: 1 for the last of the others, as many as it takes for their gradients to be
  /// computed while those of the replicas travel.
  std::int32_t* postponed = nullptr;
  std::int32_t* stamp = nullptr;  ///< If not null, it receives the plan's too.
};

/// A run of this rank's sorted picks, of one expert, that go to consecutive rows of one rank.
struct alignas(16) Segment {
  int end;  ///< In sorted rows.
  int rank;
  int shift;  ///< From a sorted row to the rank's.
  int next;
};

inline constexpr int kSegmentsPerExpert = 4;  ///< Room for, on average.

/// The counters of a call whose transfers overlap its products; see ep/symmetric/delivery.hpp and
/// GatherJob. Each plan resets them.
struct Progress {
  static constexpr int kMaxStages = 9;
  static constexpr int kMaxSlabs = 4;

  struct Delivery {
    std::uint32_t claimed_units[kMaxStages];
    std::uint32_t sent_units[kMaxStages];
    std::int32_t arrived_rows;  ///< See Overlap.
  };

  std::int32_t busiest_rows;  ///< Of any rank, so it is the same on all.
  Delivery deliveries[2];     ///< A backward pass has two.
  /// The bytes of each row that a slab's GatherJob and those before it sum, plus 1; 0 until that
  /// is decided.
  std::int32_t gathered[kMaxSlabs];
};

struct Planning {
  Peers peers;
  PlanRequest request;
  SortJob sort;                      ///< Of this rank's picks; already run unless there are none.
  std::int32_t* counts = nullptr;    ///< Symmetric, [R, E]: each rank's picks of each expert.
  std::int32_t* next_row = nullptr;  ///< Symmetric, [C]: the same token's next row on this rank.
  std::uint8_t* fanout = nullptr;    ///< Symmetric, [C]: how many duplicates a primary has; else 0.
  /// Symmetric, [C]: the primary of each row. Null unless the Layout's matmuls gather by it.
  std::int32_t* primary_row = nullptr;
  Progress* progress = nullptr;
  std::int32_t* linked_rows = nullptr;  ///< How much of `fanout` the last plan may have written.
  Segment* segments = nullptr;          ///< Those of expert e start at index e.
  std::int32_t* scratch = nullptr;      ///< planner_scratch_size() integers.
};

/// Sends the counts to all, waits for all, and decides how many rows of what each rank computes.
struct BalanceJob : Planning {
  /// Without symmetric memory it runs in halves, between which the counts travel.
  enum class Part : std::uint8_t { kWhole, kCounting, kSharing };
  Part part = Part::kWhole;

  /// By the thread that counts the barriers. A plan that failed matches no other rank's.
  EVENMOE_HOST_DEVICE void stamp(bool arrived) const {
    const auto value = static_cast<std::int32_t>(peers.control->barriers % INT32_MAX);
    std::int32_t& own = *request.plan.stamp(peers.geometry);
    own = arrived ? value : ~peers.geometry.rank;
    if (request.stamp != nullptr) *request.stamp = own;
  }
};
/// Gives each pick its row, and tells the row's rank about duplicates.
struct AssignJob : Planning {};
/// After a barrier: lists this rank's duplicate groups.
struct CollectJob : Planning {};

/// Rows of bytes. Null data means absent.
struct Plane {
  std::byte* data = nullptr;
  std::int64_t stride = 0;

  [[nodiscard]] EVENMOE_HOST_DEVICE std::byte* row(std::int64_t index) const {
    return data + (index * stride);
  }
};

/// A run of entries of experts_to_copy, and the experts among them that this rank acts for.
struct SlotTable {
  const std::int32_t* experts = nullptr;
  int entries = 0;
  int slots = 0;  ///< Entry i is slot i % slots of rank i / slots.
  int first_expert = 0;
  int expert_count = 0;

  /// Counting from first_expert; -1 for an idle slot or another's expert.
  [[nodiscard]] EVENMOE_HOST_DEVICE int expert_at(int entry) const {
    const int expert = experts[entry];
    return expert >= first_expert && expert - first_expert < expert_count ? expert - first_expert
                                                                          : -1;
  }
};

/// One tensor's experts and slots.
struct SlotTensor {
  Plane experts;
  Plane slots;  ///< The first rank's.
  std::int64_t rank_stride = 0;
  std::int64_t bytes = 0;  ///< Of one expert.

  [[nodiscard]] EVENMOE_HOST_DEVICE std::byte* slot(const SlotTable& table, int entry) const {
    return slots.row(entry % table.slots) + (entry / table.slots * rank_stride);
  }
};

struct Replicating {
  static constexpr int kMaxTensors = 8;

  Peers peers;
  SlotTable table;
  SlotTensor tensors[kMaxTensors];
  int count = 0;
};

/// Copies the table's experts into their slots.
struct FillSlotsJob : Replicating {};
/// Adds fp32 slots into their experts, by ascending entry.
struct AddSlotsJob : Replicating {
  bool overlapped = false;  ///< A product follows, beside it.
};
/// Zeroes the slots that the table uses.
struct ClearSlotsJob : Replicating {};

/// A token's elements, and its scales.
inline constexpr int kPlanes = 2;

struct DispatchRequest {
  PlanArrays plan;
  int tokens = 0;
  Plane sources[kPlanes];
  Matrix weights;  ///< [tokens, K]
  bool with_weights = false;
  bool zero_padding = true;
  bool quantized = false;  ///< The sources are fp8 rows and scales, though the buffer is wider.
};

struct Dispatching {
  Peers peers;
  DispatchRequest request;
  Plane rows[kPlanes];  ///< Symmetric and contiguous: the stride is a row's bytes.
  float* row_weights = nullptr;
};

/// Writes each primary row, and every pick's weight, to its rank, and fills slots meanwhile.
struct SendJob : Dispatching {
  Replicating replicas;
  std::int64_t pitch = 0;  ///< If not 0, the rows of both planes lie this far apart.

  [[nodiscard]] EVENMOE_HOST_DEVICE std::byte* target(const Plane& plane,
                                                      const Destination& to) const {
    return peers.on(to.rank, plane.data + (to.row * (pitch != 0 ? pitch : plane.stride)));
  }
};
/// After a barrier: copies primaries to their duplicates, and zeroes the padding. If one has
/// failed on a GPU, and the caller will see the rows, it fills them with NaN.
struct DuplicateJob : Dispatching {};

struct CombineRequest {
  PlanArrays plan;
  int tokens = 0;
  Matrix out;
  float* weights_out = nullptr;
  bool apply_weights = false;
  /// Each pick's row returns by itself, and the token's rank sums them exactly as a CombineJob
  /// would. The result then does not depend on the plan.
  bool by_pick = false;
};

/// A run of each row's bytes.
struct Slab {
  int begin = 0;
  int end = 0;

  [[nodiscard]] EVENMOE_HOST_DEVICE int bytes() const { return end - begin; }
};

struct Combining {
  Peers peers;
  CombineRequest request;
  Plane rows;  ///< Symmetric and contiguous, of the output's type.
  const float* row_weights = nullptr;

  [[nodiscard]] EVENMOE_HOST_DEVICE Slab whole_rows() const {
    return {.end = static_cast<int>(rows.stride)};
  }
  [[nodiscard]] EVENMOE_HOST_DEVICE bool needs_weights() const {
    return request.apply_weights || request.weights_out != nullptr;
  }
  [[nodiscard]] EVENMOE_HOST_DEVICE std::byte* out_row(std::int64_t token) const {
    return static_cast<std::byte*>(request.out.data) +
           (token * request.out.row_stride * size_of(request.out.dtype));
  }
};

/// Sums each duplicate group over its primary.
struct LocalReduceJob : Combining {
  Slab slab;
};

/// Sums each token's primaries or, by pick, all its rows.
///
/// The last slab's job follows a barrier, and sums all that is left. If a barrier has failed on a
/// GPU, it writes NaN. The job of an earlier slab tells the peers that this rank has finished that,
/// and sums what all of them have finished. It never has to wait, so ranks need not agree on slabs.
struct GatherJob : Combining {
  Progress* progress = nullptr;
  int slab = 0;
  int finished_bytes = 0;
  std::int64_t patience_ns = 0;  ///< For there to be something to sum.
  bool overlapped = false;       ///< A product follows, beside it.

  [[nodiscard]] EVENMOE_HOST_DEVICE bool is_last() const { return finished_bytes == rows.stride; }
  [[nodiscard]] EVENMOE_HOST_DEVICE int gathered_before() const {
    return slab == 0 ? 0 : progress->gathered[slab - 1] - 1;
  }
  [[nodiscard]] EVENMOE_HOST_DEVICE FinishedColumns* notice_on(int rank) const {
    return peers.on(rank, &peers.control->finished[peers.geometry.rank]);
  }
};

/// Copies this rank's used rows between the buffer and a contiguous tensor. After a failure it
/// writes NaN.
struct CopyRowsJob {
  Plane from;
  std::byte* to = nullptr;
  const std::int32_t* used_rows = nullptr;
  int capacity = 0;
  bool zero_rest = false;
  const Control* control = nullptr;
};

}  // namespace evenmoe::detail
