// GPUs as their data sheets describe them, for the tests of kernel choice.
#pragma once

#include <string>
#include <utility>
#include <vector>

#include "cuda/families.hpp"

namespace evenmoe::testing {

inline DeviceInfo gpu(std::string name, int capability, int sms, int shared_kib, int l2_mib,
                      double gigahertz, double gigabytes_per_second) {
  DeviceInfo info{.device = Device::cuda(),
                  .name = std::move(name),
                  .processors = sms,
                  .compute_capability = capability,
                  .kernels = {Kernel::kPortable},
                  .layer_kernels = {Kernel::kPortableToken},
                  .l2_bytes = l2_mib << 20,
                  .shared_bytes = shared_kib << 10,
                  .clock_hertz = 1e9 * gigahertz,
                  .bytes_per_second = 1e9 * gigabytes_per_second};
  info.flops_per_second = detail::gpu::flops_per_clock(info) * sms * info.clock_hertz;
  return info;
}

inline DeviceInfo a100() { return gpu("NVIDIA A100-SXM4-80GB", 80, 108, 164, 40, 1.41, 2039); }
inline DeviceInfo l40s() { return gpu("NVIDIA L40S", 89, 142, 100, 96, 2.52, 864); }
inline DeviceInfo rtx4090() { return gpu("NVIDIA GeForce RTX 4090", 89, 128, 100, 72, 2.52, 1008); }
inline DeviceInfo rtx5090() {
  return gpu("NVIDIA GeForce RTX 5090", 120, 170, 100, 96, 2.41, 1792);
}
inline DeviceInfo b200() { return gpu("NVIDIA B200", 100, 148, 228, 126, 1.97, 7700); }

inline DeviceInfo h100() {
  DeviceInfo info = gpu("NVIDIA H100 80GB HBM3", 90, 132, 228, 50, 1.98, 3350);
  info.kernels = {Kernel::kPortable, Kernel::kHopperNarrow, Kernel::kHopperMedium,
                  Kernel::kHopperWide};
  info.layer_kernels = {Kernel::kPortableToken, Kernel::kHopperToken};
  return info;
}

inline std::vector<DeviceInfo> gpus() {
  return {a100(), l40s(), rtx4090(), rtx5090(), b200(), h100()};
}

}  // namespace evenmoe::testing
