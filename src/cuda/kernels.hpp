// The launchers behind the CUDA backend. See core/jobs for what each computes.
#pragma once

#include "core/jobs/backward.hpp"
#include "core/jobs/formats.hpp"
#include "core/jobs/general.hpp"
#include "core/jobs/routing.hpp"
#include "core/jobs/rows.hpp"
#include "cuda/common/runtime.hpp"

namespace evenmoe::detail {

namespace gpu {
void route(const RouteJob& job, const Queue& queue);
void sort(const SortJob& job, const Queue& queue);
void batch(const BatchJob& job, const Queue& queue);
void block_view(const BlockViewJob& job, const Queue& queue);
void combine(const CombineJob& job, const Queue& queue);
void recompute(const RecomputeJob& job, const Queue& queue);
void matmul(const MatmulJob& job, Kernel kernel, const Queue& queue);

/// For Format::kFp8Row; quantize() takes the others.
void quantize_rows(const QuantizeJob& job, const Queue& queue);
void quantize(const QuantizeJob& job, const Queue& queue);
void dequantize(const DequantizeJob& job, const Queue& queue);
void relayout(const RelayoutJob& job, const Queue& queue);
void groups(const GroupsJob& job, const Queue& queue);
void finish(const FinishJob& job, const Queue& queue);

void select(const SelectJob& job, const Queue& queue);
void routing_tables(const RoutingTablesJob& job, const Queue& queue);
void swiglu(const SwigluJob& job, const Queue& queue);
void shuffle(const ShuffleJob& job, const Queue& queue);

void down_backward(const DownBackwardJob& job, Kernel kernel, const Queue& queue);
void weight_gradient(const WeightGradientJob& job, Kernel kernel, const Queue& queue);
void route_backward(const RouteBackwardJob& job, const Queue& queue);
/// What follows the job's matmul, whose output it overwrites.
void activation_backward(const DownBackwardJob& job, const Queue& queue);
/// What follows that: the job's dead rows and overflows.
void screen_rows(const DownBackwardJob& job, const Queue& queue);
void routing_gradient(const RoutingGradientJob& job, const Queue& queue);
void bias_gradient(const BiasGradientJob& job, const Queue& queue);
/// Unless the output accumulates: zeroes the experts that no group names.
void zero_idle_experts(const Layout& layout, const GradientOutput& out, const Queue& queue);
}  // namespace gpu

// One file instantiates each type's matmul, so that they compile side by side.
namespace portable {
template <DType kType>
void matmul(const MatmulJob& job, const gpu::Queue& queue);
template <DType kType>
void weight_gradient(const WeightGradientJob& job, const gpu::Queue& queue);
}  // namespace portable

}  // namespace evenmoe::detail
