// The Hopper matmul's entry. One file instantiates each Problem, so that they compile side by side.
#pragma once

#include "core/jobs/backward.hpp"
#include "cuda/common/runtime.hpp"
#include "cuda/sm90/tiles.hpp"

namespace evenmoe::detail::sm90 {

/// What a Hopper matmul multiplies. The weights are wgmma's A, the rows its B.
struct Problem {
  DType type;  ///< Of the output, and of 16-bit operands.
  Operands operands = Operands::kPlain;
  bool backward = false;  ///< A DownBackwardJob.
};

template <Problem kProblem>
void matmul(const DownBackwardJob& job, Kernel kernel, const gpu::Queue& queue);

/// Kernel::kHopperToken.
void token_matmul(const MatmulJob& job, const gpu::Queue& queue);

}  // namespace evenmoe::detail::sm90
