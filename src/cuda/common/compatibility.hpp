// Which GPUs and drivers a build can run on. It needs no CUDA header, so it is tested everywhere.
#pragma once

#include <algorithm>
#include <string>
#include <vector>

#include "core/message.hpp"
#include "evenmoe/error.hpp"

namespace evenmoe::detail::gpu {

/// CUDA 12.8, in the driver's numbering. Its functions are looked up as they were in this version.
inline constexpr int kOldestDriver = 12080;

inline std::string version_name(int version) {
  return concat(version / 1000, ".", version % 1000 / 10);
}

/// A driver runs what any toolkit of its own major version builds. Throws kUnavailable otherwise.
inline void require_driver(int driver, int toolkit) {
  const int needed = std::max(kOldestDriver, toolkit / 1000 * 1000);
  if (driver >= needed) return;
  if (driver == 0) throw Error(ErrorCode::kUnavailable, "this machine has no NVIDIA driver");
  throw Error(ErrorCode::kUnavailable,
              concat("the GPU's driver is for CUDA ", version_name(driver),
                     ", and this build of evenmoe needs one for CUDA ", version_name(needed),
                     ": update the driver",
                     driver >= kOldestDriver ? ", or build evenmoe with that CUDA's nvcc" : ""));
}

/// What the kernels were compiled for, as compute capabilities in rising order: 90 for sm_90.
struct Architectures {
  std::vector<int> cubins;
  std::vector<int> ptx;

  /// That of the code which the driver picks for a GPU; 0 if there is none. Machine code runs
  /// within its major version, and comes before PTX, which runs on all that is later.
  [[nodiscard]] int code_for(int capability) const {
    int best = 0;
    for (const int cubin : cubins) {
      if (cubin <= capability && cubin / 10 == capability / 10) best = cubin;
    }
    if (best != 0) return best;
    for (const int version : ptx) {
      if (version <= capability) best = version;
    }
    return best;
  }

  /// Throws kUnavailable unless there is code for this GPU.
  void require_code(const std::string& gpu, int capability) const {
    if (code_for(capability) != 0) return;
    if (capability < 80) {
      throw Error(ErrorCode::kUnavailable,
                  concat("the kernels need sm_80 or later, and ", gpu, " is sm_", capability,
                         ": use another GPU, or the CPU"));
    }
    std::string built;
    for (const int cubin : cubins) built += concat(" sm_", cubin);
    for (const int version : ptx) built += concat(" compute_", version);
    throw Error(
        ErrorCode::kUnavailable,
        concat(gpu, " is sm_", capability, ", and this build of evenmoe has code only for", built,
               ": build it again with ", capability / 10, ".", capability % 10,
               " in TORCH_CUDA_ARCH_LIST, or ", capability, " in CMAKE_CUDA_ARCHITECTURES"));
  }
};

/// This build's.
const Architectures& architectures();

}  // namespace evenmoe::detail::gpu
