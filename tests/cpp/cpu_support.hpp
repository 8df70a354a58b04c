// For tests of the CPU's vector code below the public API.
#pragma once

#include "core/message.hpp"
#include "cpu/kernels.hpp"
#include "cpu/processor.hpp"
#include "ops/arena.hpp"
#include "support.hpp"

namespace evenmoe::testing {

namespace cpu = detail::cpu;
using detail::concat;

/// Calls visit(routines) for each table that this processor can run.
template <class Visit>
void for_each_table(DType dtype, Visit visit) {
  for (const Kernel kernel : device_info(Device::cpu()).kernels) {
    SCOPED_TRACE(concat(to_string(kernel), " ", to_string(dtype)));
    visit(cpu::routines_for(kernel, dtype));
#ifdef __x86_64__
    if (kernel == Kernel::kCpuAvx512 && dtype == DType::kBFloat16) {
      SCOPED_TRACE("without the bf16 dot product");
      visit(cpu::avx512_routines(dtype));
    }
#endif
  }
}

/// Full of NaN at each call, so that a kernel that counts on what it never wrote fails.
inline void* matmul_scratch() {
  static std::vector<std::byte> scratch(cpu::kMatmulScratchBytes + detail::Arena::kAlignment);
  constexpr std::size_t kTouchedByTwoThreads = 1 << 20;
  std::fill_n(scratch.begin(), kTouchedByTwoThreads, std::byte{0xFF});
  return detail::Arena({.data = scratch.data()}).take(0);
}

}  // namespace evenmoe::testing
