// One projection of the layer by itself, for gates that no kernel fuses: the caller applies its
// own gate between two calls.
#pragma once

#include <cstddef>
#include <optional>

#include "evenmoe/operand.hpp"
#include "evenmoe/tensor.hpp"

namespace evenmoe::detail {

/// Without weights, the way up:  x [T, depth],     out [T * K, N], with zeros for skipped ids.
/// With weights, the way down:   x [T * K, depth], out [T, N], the weighted sum.
struct ProjectTensors {
  TensorView x;
  TensorView ids;                     ///< [T, K]
  std::optional<TensorView> weights;  ///< [T, K]
  Operand matrices;                   ///< [E, N, depth]
  std::optional<TensorView> bias;     ///< [E, N]
  TensorView out;
};

std::size_t project_workspace_bytes(const ProjectTensors& tensors);

void project(const ProjectTensors& tensors, Workspace workspace, Stream stream);

}  // namespace evenmoe::detail
