#include "cuda/families.hpp"

namespace evenmoe::detail::token {

constinit const gpu::Launchers kLaunchers{.matmul = matmul};

}  // namespace evenmoe::detail::token
