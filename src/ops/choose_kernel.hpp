// Kernel choice: a pure function of a job's shapes, strides and alignments and of the device.
// Anything but kAuto is returned as it is, or refused through `check` with the reason.
#pragma once

#include <optional>

#include "core/kernel_family.hpp"
#include "evenmoe/kernel.hpp"
#include "ops/check.hpp"

namespace evenmoe::detail {

/// Of any kernel but kAuto.
const KernelFamily& family_of(Kernel kernel);

Kernel choose_kernel(const MatmulJob& job, const DeviceInfo& device, Kernel requested,
                     const Checker& check);
Kernel choose_kernel(const DownBackwardJob& job, const DeviceInfo& device, Kernel requested,
                     const Checker& check);
/// The most specialised that supports the job.
Kernel choose_kernel(const WeightGradientJob& job, const DeviceInfo& device, Kernel requested,
                     const Checker& check);

/// The kernel, if any, that takes both projections of a forward pass, which have their picks.
std::optional<Kernel> choose_layer_kernel(const MatmulJob& gate_up, const MatmulJob& down,
                                          const DeviceInfo& device, Kernel requested,
                                          const Checker& check);

}  // namespace evenmoe::detail
