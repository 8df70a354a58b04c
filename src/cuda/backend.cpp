#include "core/backend.hpp"

#include <algorithm>
#include <map>
#include <mutex>

#include "core/message.hpp"
#include "cuda/common/compatibility.hpp"
#include "cuda/families.hpp"
#include "cuda/kernels.hpp"
#include "evenmoe/error.hpp"

namespace evenmoe {
namespace detail {
namespace {

DeviceInfo describe(int index) {
  gpu::require_driver();
  int count = 0;
  if (const cudaError_t status = cudaGetDeviceCount(&count); status != cudaSuccess) {
    cudaGetLastError();
    throw Error(ErrorCode::kUnavailable, concat("CUDA is unusable: ", cudaGetErrorString(status)));
  }
  if (index < 0 || index >= count) {
    throw Error(ErrorCode::kUnavailable,
                concat("there is no GPU ", index, " among this machine's ", count));
  }
  cudaDeviceProp properties{};
  gpu::check(cudaGetDeviceProperties(&properties, index), "cudaGetDeviceProperties");
  const auto hertz = [&](cudaDeviceAttr clock) {
    int kilohertz = 0;
    gpu::check(cudaDeviceGetAttribute(&kilohertz, clock, index), "cudaDeviceGetAttribute");
    return 1e3 * kilohertz;
  };
  DeviceInfo info{
      .device = Device::cuda(index),
      .name = properties.name,
      .processors = properties.multiProcessorCount,
      .compute_capability = (10 * properties.major) + properties.minor,
      .l2_bytes = properties.l2CacheSize,
      .shared_bytes = static_cast<int>(properties.sharedMemPerMultiprocessor),
      .clock_hertz = hertz(cudaDevAttrClockRate),
      // Two transfers a clock.
      .bytes_per_second = hertz(cudaDevAttrMemoryClockRate) * properties.memoryBusWidth / 4};
#ifdef EVENMOE_SMALL_GPU
  info.processors = std::min(info.processors, 28);
  info.shared_bytes = 100 * 1024;
#endif
  info.flops_per_second = gpu::flops_per_clock(info) * info.processors * info.clock_hertz;
  gpu::architectures().require_code(info.name, info.compute_capability);
  gpu::list_kernels(info);
  return info;
}

class CudaBackend final : public Backend {
 public:
  explicit CudaBackend(int index) : info_(describe(index)) {}

  [[nodiscard]] const DeviceInfo& info() const override { return info_; }
  [[nodiscard]] std::size_t matmul_scratch_bytes() const override { return 0; }

  void matmul(const MatmulJob& job, Kernel kernel, Stream stream) const override {
    launch(stream, gpu::matmul, job, kernel);
  }
  void down_backward(const DownBackwardJob& job, Kernel kernel, Stream stream) const override {
    launch(stream, gpu::down_backward, job, kernel);
  }
  void weight_gradient(const WeightGradientJob& job, Kernel kernel, Stream stream) const override {
    launch(stream, gpu::weight_gradient, job, kernel);
  }

 private:
  void dispatch(AnyJob job, Stream stream) const override {
    launch(stream, [&](const gpu::Queue& queue) {
      std::visit([&](const auto* each) { gpu::run(*each, queue); }, job);
    });
  }

  template <class Launcher, class... Arguments>
  void launch(Stream stream, Launcher launcher, const Arguments&... arguments) const {
    const gpu::DeviceScope scope(info_.device.index);
    launcher(arguments..., gpu::queue_for(info_, stream));
  }

  DeviceInfo info_;
};

}  // namespace

const Backend& cuda_backend(int index) {
  static std::mutex mutex;
  static std::map<int, CudaBackend> backends;
  const std::scoped_lock lock(mutex);
  return backends.try_emplace(index, index).first->second;
}

std::string cuda_version() { return gpu::version_name(CUDART_VERSION); }

}  // namespace detail

int cuda_device_count() {
  int count = 0;
  if (cudaGetDeviceCount(&count) == cudaSuccess) return count;
  cudaGetLastError();
  return 0;
}

}  // namespace evenmoe
