// The launchers behind the CUDA backend. See core/jobs.hpp for what each computes.
#pragma once

#include "core/backward_jobs.hpp"
#include "cuda/runtime.hpp"

namespace evenmoe::detail {

namespace gpu {
void route(const RouteJob& job, const Queue& queue);
void sort(const SortJob& job, const Queue& queue);
void batch(const BatchJob& job, const Queue& queue);
void block_view(const BlockViewJob& job, const Queue& queue);
void combine(const CombineJob& job, const Queue& queue);

void route_backward(const RouteBackwardJob& job, const Queue& queue);
/// All of the job but its matmul, whose output it overwrites.
void activation_backward(const DownBackwardJob& job, const Queue& queue);
void routing_gradient(const RoutingGradientJob& job, const Queue& queue);
void bias_gradient(const BiasGradientJob& job, const Queue& queue);
/// Unless the output accumulates: zeroes the experts that no group names.
void zero_idle_experts(const Layout& layout, const GradientOutput& out, const Queue& queue);
}  // namespace gpu

// One file instantiates each type, so that they compile side by side.
namespace portable {
template <DType kType>
void matmul(const MatmulJob& job, const gpu::Queue& queue);
template <DType kType>
void weight_gradient(const WeightGradientJob& job, const gpu::Queue& queue);
}  // namespace portable

namespace sm90 {
/// A job that has nothing but its matmul is a forward one.
template <DType kType>
void matmul(const DownBackwardJob& job, Kernel kernel, const gpu::Queue& queue);
template <DType kType>
void weight_gradient(const WeightGradientJob& job, const gpu::Queue& queue);
}  // namespace sm90

}  // namespace evenmoe::detail
