// The part of a pass that involves other ranks: the plan, the rows' travel and the replicas. The
// matmuls read the dispatched rows in the buffer, and write over them in place.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include "ep/state.hpp"
#include "layer/backward_jobs.hpp"
#include "layer/forward_jobs.hpp"

namespace evenmoe::detail::layer {

/// One rank's end of one pass. While it exists, the buffer refuses other threads.
class Ranks {
 public:
  /// Makes room in the slot pool for these tensors, as ep::Buffer::reserve() does. `gradients` are
  /// wanted for them even if the experts are frozen.
  using Reserve = std::function<void(std::span<const TensorView>, bool gradients)>;

  /// `operation` is kExperts or kExpertsBackward. Without `reserve`, the pool must have room.
  Ranks(const ep::Buffer& buffer, Call::Operation operation, const ep::LayerCall& identity = {},
        Reserve reserve = {});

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
  void choose_path();
  /// Reserves the pool if asked to, and then finds the replicas' slots.
  void locate_replicas();
  [[nodiscard]] bool sends_fp8() const;
  /// Lets a matmul find the replicas of its weights, scales and bias.
  void read_replicas(MatmulJob& job, const ProjectionNames& names) const;
  void read_replicas(std::optional<AdapterJobs>& jobs) const;
  void read_replicas(std::optional<QuantizeJob>& job, const Projection& projection) const;
  /// The same jobs for the replicas, into their slots in the pool.
  [[nodiscard]] ParameterJobs for_replicas(ParameterJobs jobs, const Projection& projection,
                                           std::span<const SlotTensor> slots) const;
  [[nodiscard]] DispatchRequest dispatch_of(const Plane& rows) const;
  [[nodiscard]] Replicas replicas() const;
  [[nodiscard]] bool copies_experts() const { return state_.geometry.balance != ep::Balance::kOff; }

  const BufferState& state_;
  Call call_;
  Entry check_;
  Reserve reserve_;
  std::int32_t* stamp_ = nullptr;

  const Request* request_ = nullptr;
  std::optional<Request> received_;
  bool pooled_ = false;  ///< The weights are this rank's experts, not the [E + B] range.
  Plane x_;
  Plane x_scales_;  ///< Of rows that come quantised.
  Plane grad_out_;
  PlanRequest planning_;
  std::vector<NamedTensor> parameters_;  ///< What travels with a replica; nothing if none does.
  std::size_t factors_ = 0;              ///< How many of those, at the end, belong to adapters.
  std::vector<SlotTensor> slots_;        ///< One for each of those.
  std::vector<NamedTensor> parameter_gradients_;
};

}  // namespace evenmoe::detail::layer
