// reduce_kernel: a thread takes an element, and reduces its terms in order. There is no barrier.
#include <algorithm>
#include <cstdint>
#include <cstring>

#include "comm/collectives/device_ops.hpp"
#include "comm/memory/cuda/release.hpp"
#include "core/backend.hpp"
#include "core/math.hpp"
#include "core/message.hpp"
#include "cuda/common/numeric.cuh"
#include "cuda/common/runtime.hpp"
#include "cuda/ptx/grid.cuh"

namespace evenmoe::detail {
namespace gpu {
namespace {

constexpr int kThreads = 256;

template <class T>
__global__ void __launch_bounds__(kThreads) reduce_kernel(const __grid_constant__ ReduceJob job) {
  ptx::wait_for_predecessor();
  const std::int64_t threads = std::int64_t{ptx::block_count()} * kThreads;
  for (std::int64_t at = (std::int64_t{ptx::block_index()} * kThreads) + ptx::thread_index();
       at < job.elements; at += threads) {
    auto value = static_cast<Accumulator<T>>(job.term<T>(0)[at]);
#pragma unroll 4
    for (int index = 1; index < job.count; ++index) {
      value = job.combine(value, static_cast<Accumulator<T>>(job.term<T>(index)[at]));
    }
    reinterpret_cast<T*>(job.out)[at] = static_cast<T>(job.finish(value));
  }
}

auto kernel_for(DType dtype) {
  switch (dtype) {
    case DType::kInt32: return reduce_kernel<std::int32_t>;
    case DType::kInt64: return reduce_kernel<std::int64_t>;
    case DType::kUInt8: return reduce_kernel<std::uint8_t>;
    case DType::kFloat16: return reduce_kernel<__half>;
    case DType::kBFloat16: return reduce_kernel<__nv_bfloat16>;
    default: return reduce_kernel<float>;
  }
}

cudaStream_t handle_of(Stream stream) { return static_cast<cudaStream_t>(stream.handle); }

class CudaOps final : public DeviceOps {
 public:
  explicit CudaOps(int index) : device_(cuda_backend(index).info()), index_(index) {}

  [[nodiscard]] std::shared_ptr<std::byte> allocate(std::size_t bytes) const override {
    const DeviceScope scope(index_);
    void* memory = nullptr;
    check(cudaMalloc(&memory, bytes), concat("cudaMalloc of ", bytes, " bytes"));
    std::shared_ptr<std::byte> owned(static_cast<std::byte*>(memory), Release<cudaFree>{index_});
    check(cudaMemsetAsync(memory, 0, bytes, cudaStreamPerThread), "cudaMemsetAsync");
    check(cudaStreamSynchronize(cudaStreamPerThread), "cudaStreamSynchronize");
    return owned;
  }

  [[nodiscard]] std::shared_ptr<std::byte> allocate_on_host(std::size_t bytes) const override {
    const DeviceScope scope(index_);
    void* memory = nullptr;
    check(cudaHostAlloc(&memory, bytes, cudaHostAllocPortable), "cudaHostAlloc");
    return {static_cast<std::byte*>(std::memset(memory, 0, bytes)), Release<cudaFreeHost>{index_}};
  }

  void run(const CopyJob& job, Stream stream) const override {
    const DeviceScope scope(index_);
    constexpr std::size_t kMaxPitch = INT32_MAX;
    if (job.rows > 1 && job.from_stride <= kMaxPitch) {
      return check(cudaMemcpy2DAsync(job.to, job.bytes, job.from, job.from_stride, job.bytes,
                                     job.rows, cudaMemcpyDefault, handle_of(stream)),
                   "cudaMemcpy2DAsync");
    }
    for (std::size_t row = 0; row < job.rows; ++row) {
      check(cudaMemcpyAsync(job.to + (row * job.bytes), job.from + (row * job.from_stride),
                            job.bytes, cudaMemcpyDefault, handle_of(stream)),
            "cudaMemcpyAsync");
    }
  }

  void run(const ReduceJob& job, Stream stream) const override {
    constexpr std::int64_t kBlocksPerSm = 8;
    const DeviceScope scope(index_);
    Queue queue = queue_for(device_, stream);
    queue.overlap_launches = false;
    const std::int64_t blocks =
        std::min(ceil_div<std::int64_t>(job.elements, kThreads), kBlocksPerSm * queue.sms);
    launch(kernel_for(job.dtype), {.grid = dim3(blocks), .threads = kThreads}, queue, job);
  }

  [[nodiscard]] EventQuery record_event(Stream stream) const override {
    const DeviceScope scope(index_);
    cudaEvent_t made = nullptr;
    check(cudaEventCreateWithFlags(&made, cudaEventDisableTiming), "cudaEventCreateWithFlags");
    const std::shared_ptr<CUevent_st> event(made, Release<cudaEventDestroy>{index_});
    check(cudaEventRecord(made, handle_of(stream)), "cudaEventRecord");
    // After a fault nothing runs any more, and the next call reports it.
    return [event] {
      if (cudaEventQuery(event.get()) != cudaErrorNotReady) return true;
      cudaGetLastError();
      return false;
    };
  }

  void adopt_thread() const override {
    cudaStreamCaptureMode mode = cudaStreamCaptureModeRelaxed;
    cudaThreadExchangeStreamCaptureMode(&mode);
    cudaSetDevice(index_);
  }

  void synchronize(Stream stream) const override {
    const DeviceScope scope(index_);
    check(cudaStreamSynchronize(handle_of(stream)), "cudaStreamSynchronize");
  }

  [[nodiscard]] bool capturing(Stream stream) const override {
    const DeviceScope scope(index_);
    cudaStreamCaptureStatus status{};
    check(cudaStreamIsCapturing(handle_of(stream), &status), "cudaStreamIsCapturing");
    return status != cudaStreamCaptureStatusNone;
  }

 private:
  const DeviceInfo& device_;
  int index_;
};

}  // namespace
}  // namespace gpu

std::shared_ptr<const DeviceOps> make_cuda_ops(int index) {
  return std::make_shared<gpu::CudaOps>(index);
}

}  // namespace evenmoe::detail
