// The Hopper kernels' entry points. Their instances are spread over files, to compile side by side.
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

/// Calls visit<type, operands>() for those of a job that the kernels take.
template <class Visit>
auto with_operands(const MatmulJob& job, Visit visit) {
  const auto with_type = [&]<Operands kOperands>() {
    if (job.output_dtype == DType::kBFloat16)
      return visit.template operator()<DType::kBFloat16, kOperands>();
    return visit.template operator()<DType::kFloat16, kOperands>();
  };
  using enum Operands;
  switch (operands_of(job)) {
    case kFp8Weights: return with_type.template operator()<kFp8Weights>();
    case kFp8: return with_type.template operator()<kFp8>();
    case kFp8Channel: return with_type.template operator()<kFp8Channel>();
    case kInt8Channel: return with_type.template operator()<kInt8Channel>();
    case kScaledFp8: return with_type.template operator()<kScaledFp8>();
    case kMxfp4: return with_type.template operator()<kMxfp4>();
    case kNvfp4: return with_type.template operator()<kNvfp4>();
    case kInt4: return with_type.template operator()<kInt4>();
    case kInt4Symmetric: return visit.template operator()<DType::kBFloat16, kInt4Symmetric>();
    case kInt4Mixed: return with_type.template operator()<kInt4Mixed>();
    case kMxfp4ByFp8: return with_type.template operator()<kMxfp4ByFp8>();
    case kInt4ByFp8: return with_type.template operator()<kInt4ByFp8>();
    case kPlain: break;
  }
  return with_type.template operator()<kPlain>();
}

/// Whether the weights should be the first to leave L2. That keeps the rows there, if they fit and
/// no other tile wants these weights.
bool streams_weights(const MatmulJob& job, int tile_rows, int l2_bytes);

void token_matmul(const MatmulJob& job, const gpu::Queue& queue);

}  // namespace evenmoe::detail::sm90
