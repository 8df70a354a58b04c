#include "ep/executor.hpp"

#include <algorithm>
#include <memory>
#include <type_traits>

#include "comm/memory/cuda/release.hpp"
#include "core/backend.hpp"
#include "core/math.hpp"
#include "cuda/kernels.hpp"
#include "ep/cuda/jobs.hpp"

namespace evenmoe::detail {
namespace gpu {
namespace {

using OwnedEvent = std::unique_ptr<std::remove_pointer_t<cudaEvent_t>, Release<cudaEventDestroy>>;

cudaStream_t handle_of(Stream stream) { return static_cast<cudaStream_t>(stream.handle); }

/// An H100's NVLink is full from about 15 of its SMs, and the others then multiply.
constexpr int kSmsPerSender = 9;

class StreamExecutor final : public Executor {
 public:
  StreamExecutor(const ep::BufferOptions& options, int local_sms)
      : device_(cuda_backend(options.device.index).info()),
        link_sms_(options.sms),
        local_sms_(local_sms > 0 ? local_sms : device_.processors),
        overlap_launches_(options.overlap_launches),
        signals_(nullptr, {options.device.index}),
        finished_(nullptr, {options.device.index}) {
    const DeviceScope scope(device_.device.index);
    void* signals = nullptr;
    check(cudaHostAlloc(&signals, sizeof(Signals), cudaHostAllocMapped | cudaHostAllocPortable),
          "cudaHostAlloc");
    signals_.reset(new (signals) Signals{});
    cudaEvent_t event = nullptr;
    check(cudaEventCreateWithFlags(&event, cudaEventDisableTiming), "cudaEventCreateWithFlags");
    finished_.reset(event);
  }

  void run(const ExchangeJob& job, Stream stream) override {
    const DeviceScope scope(device_.device.index);
    ExchangeQueue queue{queue_for(device_, stream)};
    queue.overlap_launches = queue.overlap_launches && overlap_launches_;
    queue.link_blocks = std::min(link_sms_, queue.sms);
    queue.local_blocks = std::min(local_sms_, queue.sms);
    queue.overlapped_blocks = std::min(link_sms_, round_up(ceil_div(queue.sms, kSmsPerSender), 2));
    std::visit([&](const auto& typed) { gpu::run(typed, queue); }, job);
  }

  [[nodiscard]] int sms_to_overlap_on(Stream stream, bool shares_gpu) const override {
    const DeviceScope scope(device_.device.index);
    const Queue queue = queue_for(device_, stream);
    const bool has_own_sms = !shares_gpu || queue.sms < device_.processors;
    return queue.overlap_launches && overlap_launches_ && has_own_sms ? queue.sms : 0;
  }

  [[nodiscard]] bool capturing(Stream stream) const override {
    const DeviceScope scope(device_.device.index);
    cudaStreamCaptureStatus status{};
    check(cudaStreamIsCapturing(handle_of(stream), &status), "cudaStreamIsCapturing");
    return status != cudaStreamCaptureStatusNone;
  }

  void synchronize(Stream stream) override {
    const DeviceScope scope(device_.device.index);
    check(cudaStreamSynchronize(handle_of(stream)), "cudaStreamSynchronize");
  }

  void synchronize_device() override {
    const DeviceScope scope(device_.device.index);
    check(cudaDeviceSynchronize(), "cudaDeviceSynchronize");
  }

  void record_end(Stream stream) override {
    const DeviceScope scope(device_.device.index);
    if (capturing(stream)) {
      captured = true;
    } else {
      check(cudaEventRecord(finished_.get(), handle_of(stream)), "cudaEventRecord");
    }
  }

  /// Any thread may ask, even one that has no context, or while another captures a graph. In the
  /// default mode a query would invalidate that capture.
  [[nodiscard]] bool idle() const override {
    if (captured) return false;
    bool over = false;
    try_on_device(device_.device.index, [&] {
      cudaStreamCaptureMode mode = cudaStreamCaptureModeRelaxed;
      cudaThreadExchangeStreamCaptureMode(&mode);
      over = cudaEventQuery(finished_.get()) == cudaSuccess;
      if (!over) cudaGetLastError();
      cudaThreadExchangeStreamCaptureMode(&mode);
    });
    return over;
  }

  [[nodiscard]] Signals* signals() override { return signals_.get(); }

 private:
  const DeviceInfo& device_;
  int link_sms_;
  int local_sms_;
  bool overlap_launches_;
  std::unique_ptr<Signals, Release<cudaFreeHost>> signals_;
  OwnedEvent finished_;
};

}  // namespace
}  // namespace gpu

std::unique_ptr<Executor> make_cuda_executor(const ep::BufferOptions& options, int local_sms) {
  return std::make_unique<gpu::StreamExecutor>(options, local_sms);
}

}  // namespace evenmoe::detail
