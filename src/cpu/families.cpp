#include "cpu/families.hpp"

#include <array>

namespace evenmoe::detail::cpu {
namespace {

std::variant<LaunchPlan, BadSetting> plan(const MatmulJob& job, const DeviceInfo& device) {
  return LaunchPlan{.tile_rows = job.tuning.block_m,
                    .tile_depth = job.tuning.block_k,
                    .grid = device.processors - job.tuning.idle_sms};
}

/// Each takes any job, and the widest vectors are always the fastest.
template <int kVectorBits>
constexpr KernelFamily family(Kernel kernel, std::string_view name) {
  return {.kernel = kernel,
          .name = name,
          .cost = [](const MatmulJob&, const DeviceInfo&) { return 1.0 / kVectorBits; },
          .plan = plan};
}

constexpr KernelFamily kGeneric = family<128>(Kernel::kCpuGeneric, "cpu_generic");
constexpr KernelFamily kAvx2 = family<256>(Kernel::kCpuAvx2, "cpu_avx2");
constexpr KernelFamily kAvx512 = family<512>(Kernel::kCpuAvx512, "cpu_avx512");
constexpr std::array kFamilies{&kGeneric, &kAvx2, &kAvx512};

}  // namespace

std::span<const KernelFamily* const> families() { return kFamilies; }

}  // namespace evenmoe::detail::cpu
