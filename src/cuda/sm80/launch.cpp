// From a job to the kernel that takes it, and to the file that was compiled for its types.
#include "cuda/sm80/launch.hpp"

#include "cuda/families.hpp"
#include "cuda/kernels.hpp"

namespace evenmoe::detail::portable {
namespace {

void launch_matmul(const MatmulJob& job, Kernel /*kernel*/, const gpu::Queue& queue) {
  if (!sm80::check(job).empty()) {
    gpu::with_float_type(job.product_dtype(), [&]<DType kType>() { matmul<kType>(job, queue); });
    return;
  }
  with_operands(job, [&]<DType kType, Operands kOperands>() {
    if constexpr (!is_interleaved(kOperands)) sm80::matmul<kType, kOperands>(job, queue);
  });
}

void launch_down_backward(const DownBackwardJob& job, Kernel kernel, const gpu::Queue& queue) {
  if (sm80::try_down_backward(job, queue)) return;
  launch_matmul(job.matmul, kernel, queue);
  gpu::activation_backward(job, queue);
}

void launch_weight_gradient(const WeightGradientJob& job, const gpu::Queue& queue) {
  if (sm80::check(job).empty()) return sm80::weight_gradient(job, queue);
  gpu::with_float_type(job.sorted.dtype,
                       [&]<DType kType>() { weight_gradient<kType>(job, queue); });
}

}  // namespace

constinit const gpu::Launchers kLaunchers{.matmul = launch_matmul,
                                          .down_backward = launch_down_backward,
                                          .weight_gradient = launch_weight_gradient};

}  // namespace evenmoe::detail::portable
