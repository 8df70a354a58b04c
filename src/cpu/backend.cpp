#include "core/backend.hpp"

#include "cpu/kernels.hpp"
#include "cpu/processor.hpp"
#include "cpu/threads.hpp"

namespace evenmoe::detail {

const cpu::Routines& cpu::widest_routines(DType dtype) {
  return routines_for(cpu_backend().info().kernels.back(), dtype);
}

void cpu::run(const CombineJob& job, Stream stream) {
  constexpr std::int64_t kPerThread = 1 << 16;
  const Routines& routines = widest_routines(job.out.dtype);
  const std::int64_t elements = job.tokens * std::max(job.top_k, 1) * job.width;
  parallel_for(team_size(stream, elements, kPerThread), job.tokens,
               [&](std::int64_t token) { routines.combine(job, token); });
  if (job.recompute != nullptr) run(*job.recompute, stream);
}

namespace {

class CpuBackend final : public Backend {
 public:
  [[nodiscard]] const DeviceInfo& info() const override { return info_; }

  [[nodiscard]] std::size_t matmul_scratch_bytes() const override {
    return cpu::kMatmulScratchBytes;
  }

  void matmul(const MatmulJob& job, Kernel kernel, Stream stream) const override {
    cpu::matmul(job, cpu::routines_for(kernel, job.product_dtype()), stream);
  }

  void down_backward(const DownBackwardJob& job, Kernel kernel, Stream stream) const override {
    cpu::down_backward(job, cpu::routines_for(kernel, job.matmul.input.dtype), stream);
  }

  void weight_gradient(const WeightGradientJob& job, Kernel kernel, Stream stream) const override {
    cpu::weight_gradient(job, cpu::routines_for(kernel, job.sorted.dtype), stream);
  }

 private:
  void dispatch(AnyJob job, Stream stream) const override {
    std::visit([&](const auto* each) { cpu::run(*each, stream); }, job);
  }

  DeviceInfo info_ = cpu::describe_processor();
};

}  // namespace

const Backend& cpu_backend() {
  static const CpuBackend backend;
  return backend;
}

}  // namespace evenmoe::detail
