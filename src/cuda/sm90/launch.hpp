// The Hopper kernels' entry points. Each instance has a file, so that they compile side by side.
#pragma once

#include "core/jobs/backward.hpp"
#include "cuda/common/runtime.hpp"
#include "cuda/sm90/tiles.hpp"

namespace evenmoe::detail::sm90 {

/// kType is that of the output, and of 16-bit operands.
template <DType kType, Operands kOperands>
void matmul(const MatmulJob& job, Kernel kernel, const gpu::Queue& queue);

template <DType kType>
void down_backward(const DownBackwardJob& job, Kernel kernel, const gpu::Queue& queue);

template <DType kType>
void weight_gradient(const WeightGradientJob& job, const gpu::Queue& queue);

void token_matmul(const MatmulJob& job, const gpu::Queue& queue);

}  // namespace evenmoe::detail::sm90
