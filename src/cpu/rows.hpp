// The kernels of core/jobs/rows.hpp.
#pragma once

#include "core/jobs/rows.hpp"
#include "evenmoe/kernel.hpp"

namespace evenmoe::detail::cpu {

void swiglu(const SwigluJob& job, Kernel kernel, Stream stream);
void shuffle(const ShuffleJob& job, Stream stream);

}  // namespace evenmoe::detail::cpu
