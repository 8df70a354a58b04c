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
  launchers_of(kernel).matmul(job, kernel, queue);
}

void down_backward(const DownBackwardJob& job, Kernel kernel, const Queue& queue) {
  const Launchers& launch = launchers_of(kernel);
  if (launch.down_backward != nullptr && job.quantized.elements == nullptr) {
    launch.down_backward(job, kernel, queue);
  } else {
    launch.matmul(job.matmul, kernel, queue);
    activation_backward(job, queue);
  }
  screen_rows(job, /*repairs=*/true, queue);
}

void run(const ActivationBackwardJob& job, const Queue& queue) {
  activation_backward(job.down, queue);
  screen_rows(job.down, /*repairs=*/false, queue);
}

void weight_gradient(const WeightGradientJob& job, Kernel kernel, const Queue& queue) {
  zero_idle_experts(job.layout, job.out, queue);
  if (job.layout.max_groups > 0) launchers_of(kernel).weight_gradient(job, queue);
}

}  // namespace evenmoe::detail::gpu
