#pragma once

#include "core/jobs/backward.hpp"
#include "evenmoe/kernel.hpp"
#include "ops/check.hpp"

namespace evenmoe::detail {

/// The kernel for a matmul: a pure function of the job's shapes, strides and alignments and of
/// the device. Anything but kAuto is returned as it is, or refused through `check` with the reason.
Kernel choose_kernel(const MatmulJob& job, const DeviceInfo& device, Kernel requested,
                     const Checker& check);

/// Whether both projections of a forward pass, which have their picks, go to Kernel::kHopperToken.
bool takes_token_kernel(const MatmulJob& gate_up, const MatmulJob& down, const DeviceInfo& device,
                        Kernel requested, const Checker& check);

/// Whether quantised rows should be written once for each pick, so that the kernel need not gather.
bool wants_sorted_input(const MatmulJob& job, Kernel kernel);

/// Whether the kernel can fill MatmulJob::quantized.
bool quantizes_output(const MatmulJob& job, Kernel kernel);

/// Whether it should be given MatmulJob::picks.
bool sorts_picks(const MatmulJob& job, Kernel kernel);

Kernel choose_kernel(const DownBackwardJob& job, const DeviceInfo& device, Kernel requested,
                     const Checker& check);
/// Hopper has one kernel for this, whether the narrow, medium or wide one is asked for.
Kernel choose_kernel(const WeightGradientJob& job, const DeviceInfo& device, Kernel requested,
                     const Checker& check);

}  // namespace evenmoe::detail
