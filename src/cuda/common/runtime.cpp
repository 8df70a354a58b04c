#include "cuda/common/runtime.hpp"

#include <cudaTypedefs.h>

#include <array>
#include <mutex>
#include <optional>
#include <set>
#include <utility>

#include "core/message.hpp"
#include "cuda/common/compatibility.hpp"
#include "evenmoe/error.hpp"

namespace evenmoe::detail::gpu {
namespace {

/// Null for an ordinary stream.
CUgreenCtx green_context_of(cudaStream_t stream) {
  static const auto query =
      reinterpret_cast<PFN_cuStreamGetGreenCtx_v12040>(driver_function("cuStreamGetGreenCtx"));
  CUgreenCtx context = nullptr;
  return query(stream, &context) == CUDA_SUCCESS ? context : nullptr;
}

using ContextId = unsigned long long;  // Never used again, unlike a context's address.

/// Empty if this thread has no context yet.
std::optional<ContextId> current_context() {
  static const auto query = reinterpret_cast<PFN_cuCtxGetId_v12000>(driver_function("cuCtxGetId"));
  ContextId id = 0;
  return query(nullptr, &id) == CUDA_SUCCESS ? std::optional(id) : std::nullopt;
}

/// Lets a kernel use all the shared memory that a block can have. Setting that may load the kernel,
/// which waits for a GPU that may be waiting for another thread's launch. So no lock is held
/// meanwhile, and threads that race set the same. The limit belongs to the current context.
void allow_shared_bytes(const void* kernel, std::size_t bytes) {
  // The default limit of 48 KiB includes static shared memory, of which no kernel has more than 16.
  constexpr std::size_t kAlwaysAllowed = std::size_t{32} * 1024;
  if (bytes <= kAlwaysAllowed) return;
  const std::optional<ContextId> context = current_context();
  static std::mutex mutex;
  static std::set<std::pair<ContextId, const void*>> allowed;
  if (const std::scoped_lock lock(mutex); context && allowed.contains({*context, kernel})) return;
  int device = 0;
  int most = 0;
  cudaFuncAttributes attributes{};
  check(cudaGetDevice(&device), "cudaGetDevice");
  check(cudaDeviceGetAttribute(&most, cudaDevAttrMaxSharedMemoryPerBlockOptin, device),
        "cudaDeviceGetAttribute");
  check(cudaFuncGetAttributes(&attributes, kernel), "cudaFuncGetAttributes");
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                             most - static_cast<int>(attributes.sharedSizeBytes)),
        "cudaFuncSetAttribute");
  // Kernels overlap on an SM only if they agree on how its memory is divided.
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributePreferredSharedMemoryCarveout,
                             cudaSharedmemCarveoutMaxShared),
        "cudaFuncSetAttribute");
  const std::scoped_lock lock(mutex);
  if (context) allowed.emplace(*context, kernel);
}

}  // namespace

void check(cudaError_t status, std::string_view call) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // Reported here, so the caller's next check must not meet it again.
  // A driver compiles no PTX that is newer than itself.
  const char* cure = status == cudaErrorUnsupportedPtxVersion
                         ? ". Update the driver, or build evenmoe again with this GPU in "
                           "TORCH_CUDA_ARCH_LIST or CMAKE_CUDA_ARCHITECTURES"
                         : "";
  throw Error(ErrorCode::kDevice, concat(call, " failed: ", cudaGetErrorString(status), " (",
                                         cudaGetErrorName(status), ")", cure));
}

void check(CUresult status, std::string_view call) {
  if (status != CUDA_SUCCESS)
    throw Error(ErrorCode::kDevice, concat(call, " failed with driver error ", status));
}

const Architectures& architectures() {
  static const Architectures built{.cubins = {EVENMOE_CUBINS}, .ptx = {EVENMOE_PTX}};
  return built;
}

void require_driver() {
  int driver = 0;
  if (cudaDriverGetVersion(&driver) != cudaSuccess) cudaGetLastError();  // The toolkit's stub.
  require_driver(driver, CUDART_VERSION);
}

void* driver_function(const char* name) {
  require_driver();
  void* function = nullptr;
  cudaDriverEntryPointQueryResult found{};
  check(cudaGetDriverEntryPointByVersion(name, &function, kOldestDriver, cudaEnableDefault, &found),
        name);
  if (found != cudaDriverEntryPointSuccess) {
    throw Error(ErrorCode::kUnavailable, concat("the CUDA driver has no ", name));
  }
  return function;
}

DeviceScope::DeviceScope(int device) {
  static const auto query =
      reinterpret_cast<PFN_cuCtxGetCurrent_v4000>(driver_function("cuCtxGetCurrent"));
  int current = 0;
  check(cudaGetDevice(&current), "cudaGetDevice");
  check(query(&previous_), "cuCtxGetCurrent");
  // A new thread has no context, and the driver's calls do not make one as the runtime's do.
  if (previous_ != nullptr && current == device) return;
  // The way back is not cudaSetDevice, which would give such a thread a context on GPU 0.
  if (previous_ != nullptr || device != 0)
    restore_ = reinterpret_cast<PFN_cuCtxSetCurrent_v4000>(driver_function("cuCtxSetCurrent"));
  check(cudaSetDevice(device), "cudaSetDevice");
}

DeviceScope::~DeviceScope() {
  if (restore_ != nullptr) restore_(previous_);
}

Queue queue_for(const DeviceInfo& device, Stream stream) {
  const bool from_sm90 = architectures().code_for(device.compute_capability) >= 90;
  Queue queue{.stream = static_cast<cudaStream_t>(stream.handle),
              .device = &device,
              .sms = device.processors,
              .overlap_launches = from_sm90,
              .bulk_copies = from_sm90 && device.compute_capability < 110};
  if (CUgreenCtx context = green_context_of(queue.stream)) {
    static const auto query = reinterpret_cast<PFN_cuGreenCtxGetDevResource_v12040>(
        driver_function("cuGreenCtxGetDevResource"));
    CUdevResource resource{};
    check(query(context, &resource, CU_DEV_RESOURCE_TYPE_SM), "cuGreenCtxGetDevResource");
    queue.sms = static_cast<int>(resource.sm.smCount);
  }
  return queue;
}

void launch_kernel(const void* kernel, const LaunchShape& shape, const Queue& queue,
                   void* argument) {
  allow_shared_bytes(kernel, shape.shared_bytes);
  std::array<cudaLaunchAttribute, 2> attributes{};
  unsigned count = 0;
  if (queue.overlap_launches) {
    cudaLaunchAttribute& overlap = attributes.at(count++);
    overlap.id = cudaLaunchAttributeProgrammaticStreamSerialization;
    overlap.val.programmaticStreamSerializationAllowed = 1;
  }
  if (shape.cluster > 1) {
    cudaLaunchAttribute& cluster = attributes.at(count++);
    cluster.id = cudaLaunchAttributeClusterDimension;
    cluster.val.clusterDim = {.x = static_cast<unsigned>(shape.cluster), .y = 1, .z = 1};
  }
  const cudaLaunchConfig_t config{.gridDim = shape.grid,
                                  .blockDim = dim3(shape.threads),
                                  .dynamicSmemBytes = shape.shared_bytes,
                                  .stream = queue.stream,
                                  .attrs = attributes.data(),
                                  .numAttrs = count};
  check(cudaLaunchKernelExC(&config, kernel, &argument), "a kernel launch");
}

}  // namespace evenmoe::detail::gpu
