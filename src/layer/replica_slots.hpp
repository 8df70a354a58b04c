// What of a layer travels with a replica, where it lies in the pool, and how the jobs find it.
//
// A backward pass is done with each projection's weights before it computes their gradient, and
// sends down's gradients home before it computes gate_up's. So the three take turns:
//
//   weights               | all that is small | gate_up | down |
//   down's gradients                                    |  fp32     |
//   gate_up's gradients   |  fp32                                 |
//
// For gated 16-bit experts that is 4/3 of the weights' bytes, where side by side it would be 3.
//
// A 16-bit gradient must round once, after the replicas' shares have joined the owner's. So the
// owner leaves its share in fp32 scratch, which the two projections use in turn. Where its kernel
// can, it does that only for the experts that have replicas.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "ep/pool.hpp"
#include "ep/state.hpp"
#include "layer/backward_jobs.hpp"
#include "layer/forward_jobs.hpp"

namespace evenmoe::detail::layer {

/// What a pass does if the pool is too small.
enum class PoolGrowth : std::uint8_t {
  kNone,      ///< It is refused.
  kAsNeeded,  ///< For this pass, and for the gradients of any adapters.
  kToTrain,   ///< Also for those of the experts, since a pool that is outgrown stays mapped.
};

class ReplicaSlots {
 public:
  ReplicaSlots(const BufferState& state, const Checker& check) : state_(state), check_(check) {}

  // These check and borrow their arguments, and tell the call what the ranks must agree on.
  /// Unless `pooled`, the weights are the [E + B] range.
  void accept(const Request& request, bool pooled, Call& call);
  void accept(const Gradients& gradients, Call& call);

  /// The next locate() uses the scratch of the latest call.
  void take_scratch(Arena& arena);

  /// Before all that follows.
  void locate(PoolGrowth growth, Stream stream);

  [[nodiscard]] std::span<const SlotTensor> weights() const { return weights_.slots; }
  /// Empty if none is wanted, or there are no replicas.
  [[nodiscard]] std::span<const SlotTensor> gradients_of(const Projection& projection) const {
    return gradients_.at(index_of(projection)).slots;
  }
  [[nodiscard]] bool has_gradients() const {
    return !gradients_[kOfGateUp].named.empty() || !gradients_[kOfDown].named.empty();
  }
  /// Whether those may lie where Buffer::replica_gradients() promises zeros.
  [[nodiscard]] bool must_leave_zeros() const {
    return state_.transport->pool().sizes.gradients > 0;
  }
  /// The gradients of all parameters.
  [[nodiscard]] std::vector<PoisonJob::Output> outputs() const;

  /// Lets the jobs find the replicas of their weights, scales and biases.
  void serve(ForwardJobs& jobs) const;
  void serve(BackwardJobs& jobs) const;
  /// Has the owner's job leave room for the replicas' shares, given PlanRequest::exported. Returns
  /// what must run once they are added.
  [[nodiscard]] std::optional<RoundGradientJob> postpone_rounding(
      ParameterJobs& jobs, const std::int32_t* exported) const;
  /// The same jobs for the replicas, which add to their slots.
  [[nodiscard]] ParameterJobs for_replicas(ParameterJobs jobs, const Projection& projection) const;

 private:
  struct Tensors {
    /// Where the slots of the tensor of this name start. Without one, nowhere.
    [[nodiscard]] Plane slots_of(std::string_view name) const;

    /// Of the gradients of a projection: that of its weights, if that is 16-bit. Otherwise null.
    [[nodiscard]] const TensorView* short_matrices() const;

    std::vector<NamedTensor> named;
    SlotLayout layout;
    std::vector<SlotTensor> slots;  ///< One for each, once they are located.
  };

  static constexpr int kOfGateUp = 0;
  static constexpr int kOfDown = 1;

  [[nodiscard]] int index_of(const Projection& projection) const {
    return &projection == &request_->down ? kOfDown : kOfGateUp;
  }
  [[nodiscard]] bool copies_experts() const { return state_.geometry.balance != ep::Balance::kOff; }
  [[nodiscard]] bool uses_pool() const { return pooled_ && copies_experts(); }
  /// Where down's weights start.
  [[nodiscard]] std::size_t down_offset() const {
    return weights_.layout.bytes_before(weights_.named.size() - 1);
  }
  /// The bytes of a projection's gradient slots, in this pass or in the one that is to follow.
  [[nodiscard]] std::size_t gradient_bytes(const Projection& projection, PoolGrowth growth) const;

  void serve(MatmulJob& job, const ProjectionNames& names) const;
  void serve(std::optional<AdapterJobs>& jobs) const;
  void serve(std::optional<QuantizeJob>& job, const Projection& projection) const;

  const BufferState& state_;
  const Checker& check_;
  const Request* request_ = nullptr;
  bool pooled_ = false;
  Tensors weights_;
  std::array<Tensors, 2> gradients_;
  float* scratch_ = nullptr;
};

}  // namespace evenmoe::detail::layer
