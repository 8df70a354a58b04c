// The GPU's kernel families. This header needs no CUDA toolkit.
#pragma once

#include <span>

#include "core/kernel_family.hpp"

namespace evenmoe::detail {

namespace gpu {
struct Queue;

/// A family's entry points. They are all null in a build without its kernels.
struct Launchers {
  void (*matmul)(const MatmulJob&, Kernel, const Queue&) = nullptr;
  /// The matmul and the activation's backward, for a job of which nothing is quantised.
  void (*down_backward)(const DownBackwardJob&, Kernel, const Queue&) = nullptr;
  /// Of the experts that have rows.
  void (*weight_gradient)(const WeightGradientJob&, const Queue&) = nullptr;
};

/// The most general first.
std::span<const KernelFamily* const> families();

/// Fills in the kernels that this build has for the device's compute capability.
void list_kernels(DeviceInfo& device);

/// Of one SM, for DeviceInfo::flops_per_second. No attribute of a device gives it.
int flops_per_clock(const DeviceInfo& device);
}  // namespace gpu

// Each folder's family.cpp defines its families, and its launch.cpp or absent.cpp their launchers.
namespace portable {
extern const KernelFamily kFamily;
extern const gpu::Launchers kLaunchers;
}  // namespace portable

namespace sm90 {
extern const KernelFamily kNarrow, kMedium, kWide;
extern const gpu::Launchers kTileLaunchers, kTokenLaunchers;
}  // namespace sm90

namespace token {
extern const KernelFamily kPortable, kHopper;
extern const gpu::Launchers kLaunchers;
void matmul(const MatmulJob& job, Kernel kernel, const gpu::Queue& queue);
}  // namespace token

}  // namespace evenmoe::detail
