// From a product's kernel and types to the file that was compiled for them.
#include "cuda/kernels.hpp"

namespace evenmoe::detail::gpu {

void matmul(const DownBackwardJob& job, Kernel kernel, const Queue& queue) {
  with_float_type(job.matmul.product_dtype(), [&]<DType kType>() {
    if constexpr (size_of(kType) == 2) {
      if (kernel != Kernel::kPortable) return sm90::matmul<kType>(job, kernel, queue);
    }
    portable::matmul<kType>(job.matmul, queue);
    if (job.dots != nullptr) activation_backward(job, queue);
  });
}

void weight_gradient(const WeightGradientJob& job, Kernel kernel, const Queue& queue) {
  zero_idle_experts(job.layout, job.out, queue);
  if (job.layout.max_groups == 0) return;
  with_float_type(job.sorted.dtype, [&]<DType kType>() {
    if constexpr (size_of(kType) == 2) {
      if (kernel != Kernel::kPortable) return sm90::weight_gradient<kType>(job, queue);
    }
    portable::weight_gradient<kType>(job, queue);
  });
}

}  // namespace evenmoe::detail::gpu
