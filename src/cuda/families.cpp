#include "cuda/families.hpp"

#include <array>
#include <string>

namespace evenmoe::detail::gpu {

std::span<const KernelFamily* const> families() {
  static constexpr std::array kFamilies{&portable::kFamily, &sm90::kNarrow,    &sm90::kMedium,
                                        &sm90::kWide,       &token::kPortable, &token::kHopper};
  return kFamilies;
}

void list_kernels(DeviceInfo& device) {
  for (const KernelFamily* family : families()) {
    if (family->launch->matmul != nullptr && device.compute_capability >= family->min_capability &&
        device.compute_capability <= family->max_capability) {
      (family->whole_layer ? device.layer_kernels : device.kernels).push_back(family->kernel);
    }
  }
}

int flops_per_clock(const DeviceInfo& device) {
  const int capability = device.compute_capability;
  if (capability == 80) return 2048;
  // About 62% of an H100's peak. The rest needs wgmma there, and tcgen05 on a B200.
  if (capability >= 90 && capability < 110) return 2560;
  return device.name.find("GeForce") != std::string::npos ? 512 : 1024;  // Halved with fp32 sums.
}

}  // namespace evenmoe::detail::gpu
