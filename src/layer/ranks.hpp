// The part of a pass that involves other ranks: the plan, the rows' travel and the replicas. The
// matmuls read the dispatched rows in the buffer, and write over them in place.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <span>
#include <string_view>

#include "ep/state.hpp"
#include "layer/backward_jobs.hpp"
#include "layer/forward_jobs.hpp"
#include "layer/replica_slots.hpp"

namespace evenmoe::detail::layer {

/// One rank's end of one pass. While it exists, the buffer refuses other threads.
class Ranks {
 public:
  /// `operation` is kExperts or kExpertsBackward.
  Ranks(const ep::Buffer& buffer, Call::Operation operation, const ep::LayerCall& identity = {},
        PoolGrowth growth = PoolGrowth::kNone);

  [[nodiscard]] const Checker& checker() const { return check_; }
  /// Checks against the buffer what check_request() has passed, and borrows it. Returns the axis of
  /// the buffer's rows.
  Axis accept(const Request& request);
  void accept(const Gradients& gradients);
  /// That a tensor lies outside the memory that peers write.
  void check_outside(std::string_view name, const TensorView& view) const;

  /// Takes the plan's tables from the arena. The next run() uses those of the latest call.
  Rows take_rows(Arena& arena);
  [[nodiscard]] int max_tokens() const { return state_.options.max_tokens; }
  // This rank's part of the buffer.
  [[nodiscard]] RowSource rows() const;
  /// The same as a product's input, which may have to gather the duplicates.
  [[nodiscard]] RowSource delivered_rows() const;
  [[nodiscard]] QuantizedRows quantized_rows() const;
  [[nodiscard]] RowWeights row_weights() const;

  /// What this rank runs as if on one device, if the call takes the latency path. Otherwise null.
  [[nodiscard]] const Request* received() const { return received_ ? &*received_ : nullptr; }
  [[nodiscard]] int expected_group_rows() const;
  /// On that path. multiply() runs the received picks up to the output of `down`.
  void run(const MatmulJob& down, const std::function<void()>& multiply, const TensorView& out,
           Stream stream);

  void run(ForwardJobs& jobs, const TensorView& out, Stream stream);
  void run(BackwardJobs& jobs, const Gradients& gradients, Stream stream);

 private:
  /// What the call needs and only a plan provides. Empty if nothing.
  [[nodiscard]] std::string_view obstacle_to_latency_path() const;
  void choose_path();
  [[nodiscard]] bool sends_fp8() const;
  [[nodiscard]] DispatchRequest dispatch_of(const Plane& rows) const;
  [[nodiscard]] Replicas replicas(std::span<const SlotTensor> slots) const;
  /// What the Layout gathers by, or null.
  [[nodiscard]] std::int32_t* primary_rows() const;
  Overlap deliver(Exchange& exchange, const DispatchRequest& request, const Replicas& replicas,
                  bool overlaps, Stream stream) const;
  /// The same jobs as for this rank's own experts, for the replicas.
  void compute_replica_gradients(const Exchange& exchange, const ParameterJobs& jobs,
                                 const Projection& projection, Stream stream) const;
  /// The two halves of their way home. The second has the effect of a barrier too.
  Overlap send_gradients_home(Exchange& exchange, const Projection& projection, bool overlaps,
                              Stream stream) const;
  void wait_for_gradients(Exchange& exchange, const Projection& projection, Stream stream) const;
  /// Of its parameters, from x's rows to the replicas' shares at home.
  void compute_gate_up_gradients(Exchange& exchange, BackwardJobs& jobs, Stream stream) const;

  const BufferState& state_;
  Call call_;
  Entry check_;
  PoolGrowth growth_;
  ReplicaSlots slots_{state_, check_};
  std::int32_t* stamp_ = nullptr;

  const Request* request_ = nullptr;
  std::optional<Request> received_;
  bool pooled_ = false;  ///< The weights are this rank's experts, not the [E + B] range.
  Plane x_;
  Plane x_scales_;  ///< Of rows that come quantised.
  Plane grad_out_;
  PlanRequest planning_;
};

}  // namespace evenmoe::detail::layer
