// The backward pass's jobs, wherever their rows come from. The down projection's output is never
// needed: a routing weight's gradient is the dot product of the activation with its own gradient.
#pragma once

#include <optional>
#include <utility>

#include "core/jobs/backward.hpp"
#include "core/jobs/formats.hpp"
#include "evenmoe/backward.hpp"
#include "layer/stages.hpp"

namespace evenmoe::detail {

struct BackwardRows {
  Rows rows;
  RowSource grad_out;
  RowSource x;
  RowWeights weights;
  void* grad_rows = nullptr;      ///< For each row's share of x's gradient; else from the arena.
  float* grad_weights = nullptr;  ///< See RoutingGradientJob.
};

/// The gradients of one projection's parameters.
struct ProjectionGradients {
  /// Of a quantised input: the values that the forward pass multiplied by.
  std::optional<std::pair<QuantizeJob, DequantizeJob>> rounding;
  std::optional<WeightGradientJob> weights;
  Kernel kernel = Kernel::kAuto;
  std::optional<BiasGradientJob> bias;

  void run(const Backend& backend, Stream stream) const;
};

/// What no gradient needs is absent.
struct BackwardJobs {
  std::optional<DownBackwardJob> down;
  std::optional<MatmulJob> gate_up;
  std::optional<RoutingGradientJob> routing;
  ProjectionGradients of_gate_up;
  ProjectionGradients of_down;
  ExpertsPlan plan;
};

/// The tensors have passed check_experts(). Nothing may be taken from the arena afterwards.
BackwardJobs prepare_backward(const Checker& check, Arena& arena, const ExpertsTensors& tensors,
                              const ExpertsGradients& gradients,
                              const ExpertsBackwardOptions& options, const BackwardRows& rows);

/// Also that no two gradients share memory.
void check_workspace(const Checker& check, Workspace workspace, const ExpertsPlan& plan,
                     const ExpertsTensors& tensors, const ExpertsGradients& gradients);

}  // namespace evenmoe::detail
