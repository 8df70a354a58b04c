#pragma once

#include "core/jobs.hpp"
#include "evenmoe/kernel.hpp"

namespace evenmoe::detail {

/// Of the Hopper kernels, all of which take any routing, the one that is likely to be fastest.
Kernel fastest_hopper_kernel(const MatmulJob& job);

}  // namespace evenmoe::detail
