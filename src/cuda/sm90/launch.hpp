// The Hopper kernels' entry points. Their instances are spread over files, to compile side by side.
#pragma once

#include "core/jobs/backward.hpp"
#include "cuda/common/runtime.hpp"
#include "cuda/sm90/tiles.hpp"

namespace evenmoe::detail::sm90 {

/// kType is that of the output, and of 16-bit operands.
template <DType kType, Operands kOperands>
void matmul(const MatmulJob& job, Kernel kernel, const gpu::Queue& queue);

/// For the jobs of takes_transposed().
template <DType kType>
void transposed_matmul(const MatmulJob& job, const gpu::Queue& queue);

template <DType kType>
void down_backward(const DownBackwardJob& job, Kernel kernel, const gpu::Queue& queue);

template <DType kType>
void weight_gradient(const WeightGradientJob& job, const gpu::Queue& queue);

/// For the jobs with WeightGradientJob::of_codes.
void fp8_weight_gradient(const WeightGradientJob& job, const gpu::Queue& queue);

/// Whether the weights should be the first to leave L2. That keeps the rows there, if they fit and
/// no other tile wants these weights.
bool streams_weights(const MatmulJob& job, int tile_rows, int l2_bytes);

}  // namespace evenmoe::detail::sm90
