// The launchers behind the CUDA backend. See core/jobs for what each computes.
#pragma once

#include "core/jobs/adapter.hpp"
#include "core/jobs/backward.hpp"
#include "core/jobs/formats.hpp"
#include "core/jobs/general.hpp"
#include "core/jobs/routing.hpp"
#include "core/jobs/rows.hpp"
#include "cuda/common/runtime.hpp"

namespace evenmoe::detail {

namespace gpu {
void run(const RouteJob& job, const Queue& queue);
void run(const SortJob& job, const Queue& queue);
void run(const BatchJob& job, const Queue& queue);
void run(const BlockViewJob& job, const Queue& queue);
void run(const CombineJob& job, const Queue& queue);
void run(const QuantizeJob& job, const Queue& queue);
void run(const RefreshJob& job, const Queue& queue);
void run(const DequantizeJob& job, const Queue& queue);
void run(const RelayoutJob& job, const Queue& queue);
void run(const GroupsJob& job, const Queue& queue);
void run(const FinishJob& job, const Queue& queue);
void run(const SelectJob& job, const Queue& queue);
void run(const RoutingTablesJob& job, const Queue& queue);
void run(const SwigluJob& job, const Queue& queue);
void run(const ShuffleJob& job, const Queue& queue);
void run(const RouteBackwardJob& job, const Queue& queue);
void run(const RoutingGradientJob& job, const Queue& queue);
void run(const BiasGradientJob& job, const Queue& queue);
void run(const RoundGradientJob& job, const Queue& queue);
void run(const RowWeightsJob& job, const Queue& queue);
void run(const RoundColumnsJob& job, const Queue& queue);
void run(const UpdateJob& job, const Queue& queue);
void run(const LiveRowsJob& job, const Queue& queue);
void run(const ActivationBackwardJob& job, const Queue& queue);

void matmul(const MatmulJob& job, Kernel kernel, const Queue& queue);
void down_backward(const DownBackwardJob& job, Kernel kernel, const Queue& queue);
void weight_gradient(const WeightGradientJob& job, Kernel kernel, const Queue& queue);

/// After the kernel that adds the sums. `job` may be null.
void recompute_unless_fused(const RecomputeJob* job, const Queue& queue);
/// A QuantizeJob into Format::kFp8Row.
void quantize_rows(const QuantizeJob& job, const Queue& queue);
/// Each runs the job and returns true if it is of the kind that it is written for: a QuantizeJob
/// into Format::kFp8Block, and a DequantizeJob from Format::kFp8Row, both of aligned lines.
bool try_quantize_blocks(const QuantizeJob& job, const Queue& queue);
bool try_dequantize_rows(const DequantizeJob& job, const Queue& queue);
/// Likewise for the products of an adapter.
bool try_thin_matmul(const MatmulJob& job, const Queue& queue);
bool try_thin_gradient(const WeightGradientJob& job, const Queue& queue);
/// What follows the job's matmul, whose output it overwrites.
void activation_backward(const DownBackwardJob& job, const Queue& queue);
/// The same for a job that writes codes; and a RoundColumnsJob that does.
void write_code_tiles(const ActivationBackwardJob& job, const Queue& queue);
void write_code_tiles(const RoundColumnsJob& job, const Queue& queue);
/// What follows the activation's backward: the job's dead rows and, if it `repairs`, its overflows.
void screen_rows(const DownBackwardJob& job, bool repairs, const Queue& queue);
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
