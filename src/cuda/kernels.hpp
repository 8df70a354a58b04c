// The launchers behind the CUDA backend. See core/jobs.hpp for what each computes.
#pragma once

#include "core/jobs.hpp"
#include "cuda/runtime.hpp"

namespace evenmoe::detail {

namespace gpu {
void route(const RouteJob& job, const Queue& queue);
void sort(const SortJob& job, const Queue& queue);
void batch(const BatchJob& job, const Queue& queue);
void block_view(const BlockViewJob& job, const Queue& queue);
void combine(const CombineJob& job, const Queue& queue);
}  // namespace gpu

// One file instantiates each type, so that they compile side by side.
namespace portable {
template <DType kType>
void matmul(const MatmulJob& job, const gpu::Queue& queue);
}  // namespace portable

namespace sm90 {
template <DType kType>
void matmul(const MatmulJob& job, Kernel kernel, const gpu::Queue& queue);
}  // namespace sm90

}  // namespace evenmoe::detail
