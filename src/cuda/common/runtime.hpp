// The host's view of a GPU: errors, properties, the driver and kernel launches.
#pragma once

#include <cuda.h>
#include <cuda_runtime_api.h>

#include <cstddef>
#include <string_view>

#include "evenmoe/kernel.hpp"

namespace evenmoe::detail::gpu {

/// Throws kDevice, naming `call`, unless the status is success.
void check(cudaError_t status, std::string_view call);
void check(CUresult status, std::string_view call);

/// Throws kUnavailable unless there is a driver that can run this build.
void require_driver();

/// A driver function, through the runtime, so that the library loads where there is no driver.
void* driver_function(const char* name);

/// Makes a device current for a scope.
class DeviceScope {
 public:
  explicit DeviceScope(int device);
  DeviceScope(const DeviceScope&) = delete;
  DeviceScope(DeviceScope&&) = delete;
  DeviceScope& operator=(const DeviceScope&) = delete;
  DeviceScope& operator=(DeviceScope&&) = delete;
  ~DeviceScope();

 private:
  CUcontext previous_ = nullptr;
  CUresult (*restore_)(CUcontext) = nullptr;
};

/// Where kernels are queued. Its device is current. A feature needs both the GPU and the code that
/// runs on it, which may have been compiled for an older one.
struct Queue {
  cudaStream_t stream = nullptr;
  const DeviceInfo* device = nullptr;
  int sms = 0;
  bool overlap_launches = false;  ///< Programmatic dependent launch, from sm_90.
  bool bulk_copies = false;       ///< TMA, and 227 KiB of shared memory for it.
};

/// On a green context's stream, `sms` counts that context's alone.
Queue queue_for(const DeviceInfo& device, Stream stream);

/// Calls visit<type>() for a float type that is known only at run time.
template <class Visit>
void with_float_type(DType dtype, Visit visit) {
  switch (dtype) {
    case DType::kFloat16: return visit.template operator()<DType::kFloat16>();
    case DType::kBFloat16: return visit.template operator()<DType::kBFloat16>();
    default: return visit.template operator()<DType::kFloat32>();
  }
}

struct LaunchShape {
  dim3 grid;
  int threads = 0;
  std::size_t shared_bytes = 0;
  int cluster = 1;
};

void launch_kernel(const void* kernel, const LaunchShape& shape, const Queue& queue,
                   void* argument);

/// A kernel may start before its predecessor on the stream ends, so it must call
/// ptx::wait_for_predecessor() before it touches global memory. A job's follows_matmul or
/// follows_sort names what may be touched earlier; the kernel still waits before it ends.
template <class Argument>
void launch(void (*kernel)(Argument), const LaunchShape& shape, const Queue& queue,
            Argument argument) {
  launch_kernel(reinterpret_cast<const void*>(kernel), shape, queue, &argument);
}

}  // namespace evenmoe::detail::gpu
