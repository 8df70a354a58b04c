// What this processor can run.
#pragma once

#include "cpu/routines.hpp"
#include "evenmoe/kernel.hpp"

namespace evenmoe::detail::cpu {

DeviceInfo describe_processor();

/// `kernel` is one of those that describe_processor() lists.
const Routines& routines_for(Kernel kernel, DType dtype);
/// Those of its widest instruction set, for the jobs that have no choice of kernel.
const Routines& widest_routines(DType dtype);

}  // namespace evenmoe::detail::cpu
