// Hands a product to its kernel family, and runs round it what the family does not fuse.
#include <algorithm>

#include "cuda/families.hpp"
#include "cuda/kernels.hpp"

namespace evenmoe::detail::gpu {
namespace {

const Launchers& launchers_of(Kernel kernel) {
  return *(*std::ranges::find(families(), kernel, &KernelFamily::kernel))->launch;
}

}  // namespace

void matmul(const MatmulJob& job, Kernel kernel, const Queue& queue) {
  if (job.of_adapter && try_thin_matmul(job, queue)) return;
  launchers_of(kernel).matmul(job, kernel, queue);
}

void down_backward(const DownBackwardJob& job, Kernel kernel, const Queue& queue) {
  const Launchers& launch = launchers_of(kernel);
  if (job.quantized.elements == nullptr && job.matmul.weights.encoding.format == Format::kNone) {
    launch.down_backward(job, kernel, queue);
  } else {
    launch.matmul(job.matmul, kernel, queue);
    activation_backward(job, queue);
  }
  screen_rows(job, /*repairs=*/job.matmul.update.rank == 0, queue);
}

void run(const ActivationBackwardJob& job, const Queue& queue) {
  if (job.writes_codes) {
    write_code_tiles(job, queue);
  } else {
    activation_backward(job.down, queue);
  }
  screen_rows(job.down, /*repairs=*/false, queue);
}

void weight_gradient(const WeightGradientJob& job, Kernel kernel, const Queue& queue) {
  if (job.layout.max_groups > 0 && !(job.of_adapter && try_thin_gradient(job, queue)))
    launchers_of(kernel).weight_gradient(job, queue);
  // Last, or it would part a transfer from that.
  if (job.part == 0) zero_idle_experts(job.layout, job.out, queue);
}

}  // namespace evenmoe::detail::gpu
