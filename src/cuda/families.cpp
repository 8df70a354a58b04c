#include "cuda/families.hpp"

#include <array>

namespace evenmoe::detail::gpu {

std::span<const KernelFamily* const> families() {
  static constexpr std::array kFamilies{&portable::kFamily, &sm90::kNarrow, &sm90::kMedium,
                                        &sm90::kWide, &sm90::kToken};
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

}  // namespace evenmoe::detail::gpu
