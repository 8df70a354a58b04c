// What the layer's forward and backward passes across ranks share.
#pragma once

#include <vector>

#include "ep/state.hpp"
#include "layer/stages.hpp"

namespace evenmoe::detail {

/// A checked call's plan, rows and replicas.
struct ParallelCall {
  Call call;
  PlanRequest planning;
  DispatchRequest dispatch;  ///< Of x, with the routing weights.
  Rows rows;
  Matrix buffer;  ///< This rank's rows.
  /// For replicated_tensors(). Empty if nothing is ever copied.
  std::vector<SlotTensor> slots;

  /// Where a projection's slots start, in the pool.
  struct Pooled {
    Plane weights;
    Plane bias;
    Plane scales;
  };
  Pooled pooled_gate_up;
  Pooled pooled_down;

  [[nodiscard]] Replicas replicas() const {
    return {.experts_to_copy = planning.plan.experts_to_copy,
            .tensors = slots,
            .pooled = planning.pooled};
  }

  /// Lets a matmul by gate_up, or by down, find the replicas of its weights, bias and scales.
  void use_pool(MatmulJob& job, bool down, const Geometry& geometry) const;
};

/// Checks it. Null if there is none.
std::int32_t* stamp_of(const Checker& check, const ep::LayerCall& call);

/// Unless the pool must be `reserved`, only sizes are of use.
ParallelCall prepare_exchange(Call::Operation operation, const BufferState& state,
                              const Checker& check, Arena& arena, const ExpertsTensors& tensors,
                              const ExpertsOptions& options, bool reserved);

}  // namespace evenmoe::detail
