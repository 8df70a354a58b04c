#include "comm/collectives/device_ops.hpp"

#include <sys/mman.h>

#include <algorithm>
#include <cstring>

#include "comm/posix.hpp"
#include "core/math.hpp"
#include "cpu/elements.hpp"
#include "cpu/threads.hpp"

namespace evenmoe::detail {
namespace {

template <class T>
void reduce(const ReduceJob& job, Stream stream) {
  constexpr std::int64_t kBlock = 1024;
  constexpr std::int64_t kTermsPerThread = 1 << 17;
  const auto widen = [](T element) -> Accumulator<T> {
    if constexpr (std::is_integral_v<T>) {
      return element;
    } else {
      return cpu::to_float(element);
    }
  };
  const int threads = cpu::team_size(stream, job.elements * job.count, kTermsPerThread);
  cpu::parallel_for(threads, ceil_div(job.elements, kBlock), [&](std::int64_t block) {
    const std::int64_t first = block * kBlock;
    const std::int64_t count = std::min(kBlock, job.elements - first);
    Accumulator<T> values[kBlock];
    std::transform(job.term<T>(0) + first, job.term<T>(0) + first + count, values, widen);
    for (int index = 1; index < job.count; ++index) {
      const T* term = job.term<T>(index) + first;
      for (std::int64_t at = 0; at < count; ++at)
        values[at] = job.combine(values[at], widen(term[at]));
    }
    T* out = reinterpret_cast<T*>(job.out) + first;
    for (std::int64_t at = 0; at < count; ++at) {
      if constexpr (std::is_integral_v<T>) {
        out[at] = static_cast<T>(job.finish(values[at]));
      } else {
        out[at] = cpu::from_float<T>(job.finish(values[at]));
      }
    }
  });
}

class HostOps final : public DeviceOps {
 public:
  /// Pages come into being when they are first touched.
  [[nodiscard]] std::shared_ptr<std::byte> allocate(std::size_t bytes) const override {
    void* mapped = mmap(nullptr, bytes, PROT_READ | PROT_WRITE,
                        MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (mapped == MAP_FAILED) throw_errno("mmap");
    return {static_cast<std::byte*>(mapped), [bytes](void* address) { munmap(address, bytes); }};
  }
  [[nodiscard]] std::shared_ptr<std::byte> allocate_on_host(std::size_t bytes) const override {
    return allocate(bytes);
  }

  void run(const CopyJob& job, Stream /*stream*/) const override {
    for (std::size_t row = 0; row < job.rows; ++row) {
      std::memcpy(job.to + (row * job.bytes), job.from + (row * job.from_stride), job.bytes);
    }
  }

  void run(const ReduceJob& job, Stream stream) const override {
    switch (job.dtype) {
      case DType::kInt32: return reduce<std::int32_t>(job, stream);
      case DType::kInt64: return reduce<std::int64_t>(job, stream);
      case DType::kUInt8: return reduce<std::uint8_t>(job, stream);
      default: cpu::with_float_type(job.dtype, [&]<class T>(T) { reduce<T>(job, stream); });
    }
  }

  [[nodiscard]] EventQuery record_event(Stream /*stream*/) const override {
    return [] { return true; };
  }
  void synchronize(Stream /*stream*/) const override {}
  [[nodiscard]] bool capturing(Stream /*stream*/) const override { return false; }
};

}  // namespace

std::shared_ptr<const DeviceOps> make_device_ops(Device device) {
  if (device.type == DeviceType::kCuda) return make_cuda_ops(device.index);
  return std::make_shared<HostOps>();
}

}  // namespace evenmoe::detail
