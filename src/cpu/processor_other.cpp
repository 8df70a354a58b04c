// Any processor but x86-64.
#include <omp.h>

#include "cpu/processor.hpp"

namespace evenmoe::detail::cpu {

DeviceInfo describe_processor() {
  return {.name = "CPU", .processors = omp_get_num_procs(), .kernels = {Kernel::kCpuGeneric}};
}

const Routines& routines_for(Kernel /*kernel*/, DType dtype) { return generic_routines(dtype); }

}  // namespace evenmoe::detail::cpu
