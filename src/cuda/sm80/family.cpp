// The portable family: the tuned mma.sync kernels, and the general one for the jobs that they
// leave.
#include <limits>

#include "cuda/families.hpp"
#include "cuda/operands/checks.hpp"
#include "cuda/sm80/general/tiles.hpp"
#include "cuda/sm80/tiles.hpp"

namespace evenmoe::detail::portable {
namespace {

/// The two sum in different orders, so the rows must not decide between them.
Unmet supports(const MatmulJob& job) {
  return job.bitwise_invariance && sm80::check(with_usual_rows(job)).empty() ? sm80::check(job)
                                                                             : "";
}

Fusions fusions(const MatmulJob& job) {
  return {.adds_update =
              job.input.dtype == job.output_dtype && takes_update(job) && sm80::check(job).empty()};
}

std::variant<LaunchPlan, BadSetting> plan(const MatmulJob& job, const DeviceInfo& device) {
  const auto planned = plan_launch(job, device.processors);
  if (const auto* refusal = std::get_if<BadSetting>(&planned)) return *refusal;
  if (sm80::check(job).empty()) {
    const sm80::Launch tuned = sm80::plan_launch(job, device, device.processors);
    return LaunchPlan{.tile_rows = tuned.config.rows(),
                      .tile_channels = tuned.config.channels(),
                      .tile_depth = tuned.config.depth(),
                      .grid = tuned.grid};
  }
  const auto& launch = std::get<Launch>(planned);
  return LaunchPlan{.tile_rows = launch.tile.m,
                    .tile_channels = launch.tile.n,
                    .tile_depth = launch.tile.k,
                    .grid = launch.grid};
}

/// A family with the GPU's own instructions is faster. Among its own tiles, tiles.cpp chooses.
double cost(const MatmulJob& /*job*/, const DeviceInfo& /*device*/) {
  return std::numeric_limits<double>::max();
}

}  // namespace

constinit const KernelFamily kFamily{.kernel = Kernel::kPortable,
                                     .name = "portable",
                                     .min_capability = 80,
                                     .supports = supports,
                                     .cost = cost,
                                     .fusions = fusions,
                                     .plan = plan,
                                     .launch = &kLaunchers};

}  // namespace evenmoe::detail::portable
