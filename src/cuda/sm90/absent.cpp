// For a build without these kernels.
#include "cuda/families.hpp"

namespace evenmoe::detail::sm90 {

constinit const gpu::Launchers kTileLaunchers{};
constinit const gpu::Launchers kTokenLaunchers{};

}  // namespace evenmoe::detail::sm90
