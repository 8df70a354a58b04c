#include "evenmoe/kernel.hpp"

#include <array>

#include "core/backend.hpp"
#include "core/message.hpp"
#include "evenmoe/error.hpp"
#include "ops/check.hpp"

namespace evenmoe {
namespace {

// In the order of the enum.
constexpr auto kKernelNames = std::to_array<std::string_view>(
    {"auto", "cpu_generic", "cpu_avx2", "cpu_avx512", "portable", "hopper_narrow", "hopper_medium",
     "hopper_wide", "hopper_token"});

}  // namespace

std::string_view to_string(Kernel kernel) {
  const auto index = static_cast<std::size_t>(kernel);
  return index < kKernelNames.size() ? kKernelNames.at(index) : "an unknown kernel";
}

Kernel kernel_from_string(std::string_view name) {
  for (std::size_t index = 0; index < kKernelNames.size(); ++index) {
    if (kKernelNames.at(index) == name) return static_cast<Kernel>(index);
  }
  std::string names;
  for (const std::string_view known : kKernelNames) {
    names += detail::concat(names.empty() ? "" : ", ", known);
  }
  throw Error(ErrorCode::kInvalidArgument,
              detail::concat("expected kernel to be one of ", names, ", got '", name, "'"));
}

const DeviceInfo& device_info(Device device) { return detail::backend_for(device).info(); }

BuildInfo build_info() {
  return {.version = EVENMOE_VERSION, .cuda_version = detail::cuda_version()};
}

}  // namespace evenmoe
