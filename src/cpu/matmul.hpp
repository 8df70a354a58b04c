#pragma once

#include <cstddef>

#include "core/jobs/forward.hpp"
#include "cpu/routines.hpp"

namespace evenmoe::detail::cpu {

/// Shared out among the threads, each of which touches less than half a MiB of it.
inline constexpr std::size_t kMatmulScratchBytes = std::size_t{15} << 20;

void matmul(const MatmulJob& job, const Routines& routines, Stream stream);

}  // namespace evenmoe::detail::cpu
