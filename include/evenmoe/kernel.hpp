#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "evenmoe/tensor.hpp"

namespace evenmoe {

/// The grouped-matmul kernels. All give the same result within rounding.
enum class Kernel : std::uint8_t {
  kAuto,
  kCpuGeneric,     ///< Any processor.
  kCpuAvx2,        ///< AVX2, FMA and F16C.
  kCpuAvx512,      ///< AVX-512 F, BW, VL and DQ; uses the bf16 dot product where there is one.
  kPortable,       ///< Any GPU from sm_80; slowly, any type, stride and width.
  kHopperNarrow,   ///< A few rows an expert: streams the weights at memory speed.
  kHopperMedium,   ///< Up to some dozens of rows an expert.
  kHopperWide,     ///< Many rows an expert: keeps the tensor cores busy.
  kHopperToken,    ///< One token at a time, in two launches. See DeviceInfo::layer_kernels.
  kPortableToken,  ///< The same, on any GPU. kPortable includes it.
};

/// "auto", "cpu_generic", "hopper_medium" and so on.
std::string_view to_string(Kernel kernel);
/// The inverse of to_string. Throws on an unknown name.
Kernel kernel_from_string(std::string_view name);

/// All that kernel choice knows about a device.
struct DeviceInfo {
  Device device;
  std::string name;
  int processors = 0;           ///< SMs, or hardware threads.
  int compute_capability = 0;   ///< 90 for sm_90; 0 on the CPU.
  std::vector<Kernel> kernels;  ///< Those that run here, the most general first.
  /// Further ones, only for experts() on one device without a pre-activation.
  std::vector<Kernel> layer_kernels;
  // The rest are 0 on the CPU.
  int l2_bytes = 0;
  int shared_bytes = 0;  ///< Of an SM. The system takes 1 KiB of it for each block.
  double clock_hertz = 0;
  double bytes_per_second = 0;  ///< The memory's peak.
  double flops_per_second = 0;  ///< The peak of mma.sync on 16-bit operands, with fp32 sums.
};

/// Throws kUnavailable for a device that this build or machine lacks.
const DeviceInfo& device_info(Device device);

/// 0 without a GPU, a driver or a CUDA build.
int cuda_device_count();

struct BuildInfo {
  std::string_view version;
  std::string cuda_version;  ///< Of the toolkit; empty in a CPU-only build.
};

BuildInfo build_info();

}  // namespace evenmoe
