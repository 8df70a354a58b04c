#include <cpuid.h>
#include <omp.h>

#include <array>
#include <bit>
#include <string>

#include "cpu/processor.hpp"

namespace evenmoe::detail::cpu {
namespace {

/// eax, ebx, ecx and edx; zeros for a leaf that the processor lacks.
std::array<unsigned, 4> cpuid(unsigned leaf) {
  std::array<unsigned, 4> registers{};
  auto& [eax, ebx, ecx, edx] = registers;
  __get_cpuid(leaf, &eax, &ebx, &ecx, &edx);
  return registers;
}

std::string brand() {
  const auto text = std::bit_cast<std::array<char, 48>>(
      std::array{cpuid(0x80000002U), cpuid(0x80000003U), cpuid(0x80000004U)});
  std::string name(text.begin(), text.end());
  name.erase(name.find_last_not_of(std::string_view(" \0", 2)) + 1);
  name.erase(0, name.find_first_not_of(' '));
  return name.empty() ? "x86-64" : name;
}

}  // namespace

DeviceInfo describe_processor() {
  DeviceInfo info{
      .name = brand(), .processors = omp_get_num_procs(), .kernels = {Kernel::kCpuGeneric}};
  // Unlike bare cpuid bits, these also require that the system saves the wide registers.
  __builtin_cpu_init();
  const bool f16c = (cpuid(1)[2] & bit_F16C) != 0;
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma") || !f16c) return info;
  info.kernels.push_back(Kernel::kCpuAvx2);
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512dq")) {
    info.kernels.push_back(Kernel::kCpuAvx512);
  }
  return info;
}

const Routines& routines_for(Kernel kernel, DType dtype) {
  if (kernel == Kernel::kCpuAvx512) {
    const bool paired = dtype == DType::kBFloat16 && __builtin_cpu_supports("avx512bf16");
    return paired ? avx512_bf16_routines() : avx512_routines(dtype);
  }
  return kernel == Kernel::kCpuAvx2 ? avx2_routines(dtype) : generic_routines(dtype);
}

}  // namespace evenmoe::detail::cpu
