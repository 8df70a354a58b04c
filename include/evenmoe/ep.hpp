// Expert parallelism that keeps every rank equally loaded.
//
// R ranks each hold up to S tokens and m = E / R experts; expert e lives on rank e / m. A plan
// sends each (token, pick) to a row on some rank, and lets lightly loaded ranks compute for hot
// experts, whose weights are copied into B slots. A rank's rows form E + B groups, back to back:
// group e is expert e, and group E + b is slot b.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include "evenmoe/backward.hpp"
#include "evenmoe/experts.hpp"
#include "evenmoe/team.hpp"
#include "evenmoe/tensor.hpp"

namespace evenmoe::detail {
class BufferState;
namespace layer {
class Ranks;
}  // namespace layer
}  // namespace evenmoe::detail

namespace evenmoe::ep {

inline constexpr int kMaxTopK = 32;
inline constexpr std::int32_t kSkipped = INT32_MIN;

enum class Balance : std::uint8_t {
  kExact,  ///< Rows per rank differ by at most 1.
  kAuto,   ///< Copies an expert only where that is estimated to save time.
  kOff,    ///< Copies nothing, and has room for every row on one rank.
};

enum class Transport : std::uint8_t {
  /// Symmetric if the ranks can share memory with native atomics; else collective on GPUs, and
  /// hierarchical on the CPU.
  kAuto,
  kSymmetric,  ///< Ranks read and write each other's memory.
  /// Messages over the team's link, with the same results. It waits for the device once a call,
  /// and cannot be captured in a graph.
  kCollective,
  /// The same between hosts, which a token reaches once each, and shared memory within them. It
  /// becomes kCollective unless the ranks divide into equal runs of several that share a host.
  kHierarchical,
  /// For decoding: messages that always have room for S tokens, so that over NCCL a call only
  /// queues work and can be captured. It serves barrier(), and experts() on this rank's experts
  /// without a pre_activation, a quantised x or bitwise_invariance. It makes no replicas. A call
  /// that is refused, or differs between ranks, cannot be dropped: every later one throws too.
  kFixed,
};

/// Ranks must agree on all that comes before `timeout`, but for the device's index.
struct BufferOptions {
  int max_tokens = 0;                       ///< S, on each rank.
  int hidden = 0;                           ///< H
  int top_k = 0;                            ///< K
  int experts = 0;                          ///< E, over all ranks.
  std::optional<int> slots = std::nullopt;  ///< B; m by default.
  int token_padding = 128;                  ///< P: groups are padded to multiples of it.
  /// Of dispatched rows. With fp8, scales travel too, and combine() takes bfloat16.
  DType dtype = DType::kBFloat16;
  Device device;
  Balance balance = Balance::kExact;
  Transport transport = Transport::kAuto;
  /// For kAuto: the rows that a rank multiplies while the slowest link copies one expert. For
  /// 16-bit weights of any shape that is FLOP/s over bytes/s. The default is 600e12 / 360e9, or
  /// 600e12 / 50e9 for messages between hosts.
  std::optional<int> copy_cost = std::nullopt;
  /// For matmuls over [m + B, ...] weights, which needs B >= m. A plan then lists just this rank's
  /// experts and its slots, replicas take the slots by ascending expert, and the capacity is
  /// rounded up to a multiple of P.
  bool local_groups = false;
  /// For kAuto, in the place of `slots`: no plan gives a rank more replicas. Below m this shrinks
  /// the slot pool, and the buffer gains room for the rows that may then have to stay at home.
  std::optional<int> max_replicas = std::nullopt;

  double timeout = comm::kDefaultTimeout;  ///< Seconds that any wait for a peer may last.
  int sms = 32;                            ///< SMs for traffic between ranks.
  bool overlap_launches = true;            ///< Programmatic dependent launch.
};

/// Caller-owned, contiguous int32 tensors, with N = S * K and C = Buffer::capacity(). With
/// local_groups, read m + B for E + B.
struct Plan {
  int tokens = 0;  ///< Set by Buffer::plan().
  /// Likewise. By it the collective transport knows a plan again, which saves an exchange and a
  /// wait. To change a plan's tensors, make it 0.
  std::uint64_t number = 0;
  /// [N]: v = rank * C + row. Of a token's picks bound for one rank, only the first (the primary)
  /// carries the row, and the others hold -v - 1. kSkipped for a skipped or absent pick.
  TensorView dst;
  TensorView cu_seqlens;        ///< [E + B]: each group's padded end.
  TensorView experts_to_copy;   ///< [R, B]: the expert in each slot, or -1. The same on all ranks.
  TensorView zero_fill_ranges;  ///< [E + B, 2]: first padding row and count, or (0, 0).
  /// [2]: foreign experts computed here, and slots anywhere that hold this rank's experts.
  TensorView remote_stats;
  /// [C, 3]: primary row, and start and count in dup_loffs; by row. Its last integer, which no
  /// group needs, is a stamp by which the ranks know that they pass the same plan.
  TensorView dup_groups;
  TensorView dup_loffs;   ///< [C]: the duplicates of a primary, by pick within a group.
  TensorView dup_counts;  ///< [2]: the used lengths of those two. The rest is not written.
};

/// An absent output leaves the result in the buffer's view alone.
struct DispatchTensors {
  TensorView x;  ///< [T, H] with contiguous rows, of the buffer's type or that of fp8_rows().
  std::optional<TensorView> scales =
      std::nullopt;  ///< [T, ceil(H / 128)] fp32, with fp8 rows only.
  std::optional<TensorView> weights = std::nullopt;      ///< [T, K], any float type and strides.
  std::optional<TensorView> rows_out = std::nullopt;     ///< Output: [C, H], contiguous.
  std::optional<TensorView> scales_out = std::nullopt;   ///< Output: [C, ceil(H / 128)] fp32.
  std::optional<TensorView> weights_out = std::nullopt;  ///< Output: [C] fp32.
};

/// An input that is the buffer's own view is used in place, and rows are then overwritten.
struct CombineTensors {
  TensorView rows;                                   ///< [C, H], contiguous.
  std::optional<TensorView> weights = std::nullopt;  ///< [C] fp32.
  TensorView out;                                    ///< Output: [T, H] with contiguous rows.
  std::optional<TensorView> weights_out =
      std::nullopt;  ///< Output: [T, K] fp32, bit for bit; 0 if skipped.
};

struct DispatchOptions {
  /// Wait first until no peer uses its rows. plan() has that effect too.
  bool inter_rank_sync = true;
};

struct CombineOptions {
  bool inter_rank_sync = true;  ///< Wait before and after, until no peer reads this rank's rows.
  bool apply_weights = false;   ///< Multiply each row by its weight, in fp32.
};

/// One tensor's gradients, for reduce_gradients(). Both are fp32.
struct Gradients {
  TensorView experts;  ///< [E + B, ...], or just this rank's [m, ...]; contiguous.
  TensorView slots;    ///< [R, B, ...], contiguous within each rank.
};

/// What tells one call of the layer from another of the same shapes. The ranks compare it.
struct LayerCall {
  static constexpr std::uint32_t kUnnamed = UINT32_MAX;

  std::uint32_t layer = kUnnamed;
  std::uint32_t copy = 0;  ///< Tells a layer's copies apart.
  /// [1] int32. experts() writes it, and experts_backward() reads it, so the ranks know that theirs
  /// belong to the same forward pass, in graph replays too.
  std::optional<TensorView> stamp = std::nullopt;
};

/// One rank's end of the exchange. All ranks make the same calls in the same order, one at a
/// time: an operation that begins during another thread's is refused, and the caller orders those
/// on different streams. On a GPU, over the symmetric transport, the operations only queue work,
/// allocate nothing and can be captured in a graph.
///
/// If the ranks differ in their operation, layer or plan, or one refuses its arguments, the call is
/// dropped: every rank throws once, its peers kInvalidArgument, and their next calls match as
/// usual. If a peer has gone, or the time-out passes, every call but destroy() throws kPeerTimeout
/// from then on. Where a call only queues work, its results are NaN and a later call, or
/// synchronize(), throws.
class Buffer {
 public:
  /// Collective.
  Buffer(std::shared_ptr<comm::Team> team, const BufferOptions& options);
  Buffer(const Buffer&) = delete;
  Buffer& operator=(const Buffer&) = delete;
  /// Waits for no peer. Memory that queued work may still use is kept until the next buffer is
  /// made or destroyed.
  ~Buffer();

  /// Collective: waits for the device and the ranks, then frees. Repeating it does nothing.
  void destroy();
  [[nodiscard]] bool destroyed() const;

  /// With `slots` and `copy_cost` filled in, and the transport that was chosen.
  [[nodiscard]] const BufferOptions& options() const;
  [[nodiscard]] int rank() const;
  [[nodiscard]] int ranks() const;
  /// Rows on each rank: N + 2m(P - 1), or RN + m(P - 1) with Balance::kOff. See local_groups
  /// and max_replicas too.
  [[nodiscard]] int capacity() const;
  /// What this rank has allocated, slot pool included.
  [[nodiscard]] std::size_t memory_bytes() const;

  // Views of the buffer, which any dispatch or combine may overwrite.
  [[nodiscard]] TensorView dispatch_rows() const;  ///< [C, H] of the options' dtype.
  [[nodiscard]] TensorView combine_rows() const;   ///< The same memory; bfloat16 if those are fp8.
  /// dispatch_rows() if those are fp8; else e4m3 rows, which share that memory with their scales.
  [[nodiscard]] TensorView fp8_rows() const;
  [[nodiscard]] TensorView row_scales() const;   ///< [C, ceil(H / 128)] fp32, of fp8_rows().
  [[nodiscard]] TensorView row_weights() const;  ///< [C] fp32.
  /// Keeps the views handed out so far, the pool's too, mapped past destroy().
  [[nodiscard]] std::shared_ptr<const void> keep_alive() const;

  /// `ids` is [T, K], int32 or int64, with T from 0 to S. One outside [0, E) is skipped.
  void plan(const TensorView& ids, Plan& plan, Stream stream = {});

  /// Sends each row once to each of its ranks, which duplicate it for further picks and zero their
  /// padding. Rows past the last group are unspecified; with T = S, an output has zeros there.
  void dispatch(const Plan& plan, const DispatchTensors& tensors,
                const DispatchOptions& options = {}, Stream stream = {});

  /// Sums each token's rows, in fp32 by ascending pick: first on each rank that has several,
  /// rounding once, then over the ranks. For Transport::kHierarchical, read hosts for ranks.
  void combine(const Plan& plan, const CombineTensors& tensors, const CombineOptions& options = {},
               Stream stream = {});

  /// For each [E + B, ...] tensor, copies expert experts_to_copy[rank, b] to E + b. Each expert's
  /// elements must be dense in memory, in any order of axes. Waits for no peer.
  void prefetch(const TensorView& experts_to_copy, std::span<const TensorView> tensors,
                Stream stream = {});

  /// Between two barriers, owners write their contiguous [m, ...] parameters into the slots that
  /// the plan gives them. For each parameter, `slots` has every rank's as one [R, B, ...] tensor in
  /// shared memory, contiguous within each rank.
  void push_experts(const TensorView& experts_to_copy, std::span<const TensorView> parameters,
                    std::span<const TensorView> slots, Stream stream = {});

  /// Once all ranks have arrived, each adds slots[r, b] into its expert experts_to_copy[r, b], by
  /// ascending (r, b). Once all have done so, each zeroes its own used slots.
  void reduce_gradients(const TensorView& experts_to_copy, std::span<const Gradients> gradients,
                        Stream stream = {});

  // The slot pool serves ordinary parameters: [m, ...] tensors of any type, each expert dense.
  // It needs B >= m, or max_replicas. All layers share it.

  /// Collective, unless the pool is large enough already; not under graph capture. A pool that is
  /// outgrown stays mapped, since captured graphs may use it. `gradients` adds fp32 slots.
  void reserve(std::span<const TensorView> parameters, bool gradients = false, Stream stream = {});
  /// This rank's [B, ...] slots for these parameters, with their strides.
  [[nodiscard]] std::vector<TensorView> replicas(std::span<const TensorView> parameters) const;
  /// Owners write their experts into the slots that the plan gives them, between two barriers.
  void push_replicas(const TensorView& experts_to_copy, std::span<const TensorView> parameters,
                     Stream stream = {});
  /// This rank's [B, ...] fp32 slots for tensors of these shapes. They start as zeros.
  [[nodiscard]] std::vector<TensorView> replica_gradients(
      std::span<const TensorView> parameters) const;
  /// reduce_gradients() from the pool's slots, into contiguous fp32 [m, ...] tensors.
  void reduce_replica_gradients(const TensorView& experts_to_copy,
                                std::span<const TensorView> gradients, Stream stream = {});

  /// Later work on the stream starts once every rank's earlier work is done.
  void barrier(Stream stream = {});
  /// Waits for the stream, then throws if a call has been dropped or a peer lost.
  void synchronize(Stream stream = {});
  /// In place of a call that this rank cannot make: the peers drop theirs, and report the cause. It
  /// waits for none. An operation that throws has done this already.
  void refuse(std::string_view cause, Stream stream = {});

  /// The layer across ranks: plans, dispatches while replicas travel, multiplies in the buffer
  /// and combines with the weights. Ids are global. The weights and biases are either this rank's
  /// m experts, for which reserve() must have been called (with any biases, scales, zeros or
  /// global scales, input scales and adapters' factors), or all [E + B, ...] tensors as prefetch()
  /// takes them. A pre_activation has capacity() rows.
  void experts(const ExpertsTensors& tensors, const ExpertsOptions& options, Workspace workspace,
               Stream stream = {}, const LayerCall& call = {});
  /// Checks the arguments and says what experts() would do. The workspace does not depend on T.
  [[nodiscard]] ExpertsPlan plan_experts(const ExpertsTensors& tensors,
                                         const ExpertsOptions& options = {}) const;

  /// Its backward pass, for this rank's m experts. It plans again, which gives the same plan, and
  /// copies the replicas again, since other layers share the pool. The replicas' gradients go to
  /// their owners, so an expert's is the sum over all ranks' tokens; nothing is divided by R.
  ///
  /// The gradients of x and of the weights must be given, as every rank computes for its peers.
  /// x's is written before x is read. Those of the parameters are contiguous fp32, or for the two
  /// matrices of x's type, which is faster and has the bits of fp32 rounded once. All ranks ask for
  /// the same ones; if for any, reserve() must have been called with `gradients`.
  void experts_backward(const ExpertsTensors& tensors, const ExpertsGradients& gradients,
                        const ExpertsBackwardOptions& options, Workspace workspace,
                        Stream stream = {}, const LayerCall& call = {});
  [[nodiscard]] ExpertsPlan plan_experts_backward(const ExpertsTensors& tensors,
                                                  const ExpertsGradients& gradients,
                                                  const ExpertsBackwardOptions& options = {}) const;

 private:
  friend class detail::layer::Ranks;

  std::unique_ptr<detail::BufferState> state_;
};

}  // namespace evenmoe::ep
