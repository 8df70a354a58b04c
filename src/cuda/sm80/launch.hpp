// The mma.sync kernels' entry points. Their instances are spread over files, to compile side by
// side.
#pragma once

#include "cuda/common/runtime.hpp"
#include "cuda/sm80/tiles.hpp"

namespace evenmoe::detail::sm80 {

/// kType is that of the output, and of 16-bit operands.
template <DType kType, Operands kOperands>
void matmul(const MatmulJob& job, const gpu::Queue& queue);

/// Runs the job, with plain weights, and returns true if the fused kernel takes it.
bool try_down_backward(const DownBackwardJob& job, const gpu::Queue& queue);

void weight_gradient(const WeightGradientJob& job, const gpu::Queue& queue);

}  // namespace evenmoe::detail::sm80
