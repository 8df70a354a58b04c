// For a build without these kernels.
#include "cuda/families.hpp"

namespace evenmoe::detail::token {

constinit const gpu::Launchers kLaunchers{};

}  // namespace evenmoe::detail::token
