// The kernels behind the CPU backend. See core/jobs for what each computes.
#pragma once

#include <cstddef>

#include "core/backend.hpp"
#include "cpu/routines.hpp"

namespace evenmoe::detail::cpu {

/// Shared out among the threads, each of which touches less than half a MiB of it.
inline constexpr std::size_t kMatmulScratchBytes = std::size_t{15} << 20;

void matmul(const MatmulJob& job, const Routines& routines, Stream stream);
void down_backward(const DownBackwardJob& job, const Routines& routines, Stream stream);
void weight_gradient(const WeightGradientJob& job, const Routines& routines, Stream stream);

void run(const RouteJob& job, Stream stream);
void run(const SortJob& job, Stream stream);
void run(const BatchJob& job, Stream stream);
void run(const BlockViewJob& job, Stream stream);
void run(const CombineJob& job, Stream stream);
void run(const RecomputeJob& job, Stream stream);
void run(const QuantizeJob& job, Stream stream);
void run(const RefreshJob& job, Stream stream);
void run(const DequantizeJob& job, Stream stream);
void run(const RelayoutJob& job, Stream stream);
void run(const GroupsJob& job, Stream stream);
void run(const FinishJob& job, Stream stream);
void run(const SelectJob& job, Stream stream);
void run(const RoutingTablesJob& job, Stream stream);
void run(const SwigluJob& job, Stream stream);
void run(const ShuffleJob& job, Stream stream);
void run(const RouteBackwardJob& job, Stream stream);
void run(const RoutingGradientJob& job, Stream stream);
void run(const BiasGradientJob& job, Stream stream);
void run(const RoundGradientJob& job, Stream stream);
void run(const RowWeightsJob& job, Stream stream);
void run(const RoundColumnsJob& job, Stream stream);
void run(const UpdateJob& job, Stream stream);
void run(const LiveRowsJob& job, Stream stream);
void run(const ActivationBackwardJob& job, Stream stream);

}  // namespace evenmoe::detail::cpu
