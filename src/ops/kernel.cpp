#include "evenmoe/kernel.hpp"

#include "core/backend.hpp"
#include "core/message.hpp"
#include "cpu/families.hpp"
#include "cuda/families.hpp"
#include "evenmoe/error.hpp"
#include "ops/choose_kernel.hpp"

namespace evenmoe {
namespace {

using detail::KernelFamily;

/// Null if there is none.
template <class Predicate>
const KernelFamily* find_family(Predicate matches) {
  for (const auto families : {detail::gpu::families(), detail::cpu::families()}) {
    for (const KernelFamily* family : families) {
      if (matches(*family)) return family;
    }
  }
  return nullptr;
}

const KernelFamily* find_family(Kernel kernel) {
  return find_family([&](const KernelFamily& family) { return family.kernel == kernel; });
}

}  // namespace

const KernelFamily& detail::family_of(Kernel kernel) { return *find_family(kernel); }

std::string_view to_string(Kernel kernel) {
  if (const KernelFamily* family = find_family(kernel)) return family->name;
  return kernel == Kernel::kAuto ? "auto" : "an unknown kernel";
}

Kernel kernel_from_string(std::string_view name) {
  if (name == "auto") return Kernel::kAuto;
  if (const KernelFamily* found =
          find_family([&](const KernelFamily& family) { return family.name == name; })) {
    return found->kernel;
  }
  std::string names = "auto";
  for (const auto families : {detail::cpu::families(), detail::gpu::families()}) {
    for (const KernelFamily* family : families) names += detail::concat(", ", family->name);
  }
  throw Error(ErrorCode::kInvalidArgument,
              detail::concat("expected kernel to be one of ", names, ", got '", name, "'"));
}

const DeviceInfo& device_info(Device device) { return detail::backend_for(device).info(); }

BuildInfo build_info() {
  return {.version = EVENMOE_VERSION, .cuda_version = detail::cuda_version()};
}

}  // namespace evenmoe
