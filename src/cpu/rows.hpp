// The kernels of core/row_jobs.hpp.
#pragma once

#include "core/row_jobs.hpp"
#include "evenmoe/kernel.hpp"

namespace evenmoe::detail::cpu {

void swiglu(const SwigluJob& job, Kernel kernel, Stream stream);
void shuffle(const ShuffleJob& job, Stream stream);

}  // namespace evenmoe::detail::cpu
