#include <limits>

#include "cuda/families.hpp"
#include "cuda/sm80/tiles.hpp"

namespace evenmoe::detail::portable {
namespace {

std::variant<LaunchPlan, BadSetting> plan(const MatmulJob& job, int sms) {
  const auto planned = plan_launch(job, sms);
  if (const auto* refusal = std::get_if<BadSetting>(&planned)) return *refusal;
  const auto& launch = std::get<Launch>(planned);
  return LaunchPlan{.tile_rows = launch.tile.m,
                    .tile_channels = launch.tile.n,
                    .tile_depth = launch.tile.k,
                    .grid = launch.grid};
}

/// It takes any job, but any tuned family that takes one is faster.
double cost(const MatmulJob& /*job*/) { return std::numeric_limits<double>::max(); }

}  // namespace

constinit const KernelFamily kFamily{.kernel = Kernel::kPortable,
                                     .name = "portable",
                                     .min_capability = 80,
                                     .cost = cost,
                                     .plan = plan,
                                     .launch = &kLaunchers};

}  // namespace evenmoe::detail::portable
