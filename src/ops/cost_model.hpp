#pragma once

#include "core/jobs/forward.hpp"
#include "evenmoe/kernel.hpp"

namespace evenmoe::detail {

/// Of the Hopper kernels, all of which take any routing, the one that is likely to be fastest.
Kernel fastest_hopper_kernel(const MatmulJob& job);

/// Of a gate+up projection with its picks.
bool token_kernel_is_fastest(const MatmulJob& job);

/// Of a projection whose kernel could sort the picks for itself.
bool own_sort_pays(const MatmulJob& job);

/// Of one that gathers fp8 rows.
bool sorting_input_pays(const MatmulJob& job);

}  // namespace evenmoe::detail
