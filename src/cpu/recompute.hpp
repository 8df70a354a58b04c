#pragma once

#include "core/jobs/forward.hpp"

namespace evenmoe::detail::cpu {

void recompute(const RecomputeJob& job, Stream stream);

}  // namespace evenmoe::detail::cpu
