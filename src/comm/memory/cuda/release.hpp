// Frees what the runtime made, from any thread.
#pragma once

#include "cuda/common/runtime.hpp"
#include "evenmoe/error.hpp"

namespace evenmoe::detail::gpu {

/// On a thread with no context, the runtime would first make one on GPU 0, and keep it.
template <class Work>
void try_on_device(int device, Work work) noexcept {
  try {
    const DeviceScope scope(device);
    work();
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): the runtime is gone, and all it held.
  }
}

template <auto kRelease>
struct Release {
  int device = 0;

  void operator()(auto* handle) const {
    try_on_device(device, [&] { kRelease(handle); });
  }
};

}  // namespace evenmoe::detail::gpu
