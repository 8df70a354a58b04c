// From a product's kernel and types to the file that was compiled for them.
#include "cuda/kernels.hpp"
#include "cuda/sm90/launch.hpp"

namespace evenmoe::detail::gpu {
namespace {

using sm90::Operands;
using sm90::Problem;

template <DType kType>
auto hopper_launcher(const DownBackwardJob& job) {
  constexpr DType kBf16 = DType::kBFloat16;
  switch (sm90::operands_of(job.matmul)) {
    case Operands::kMxfp4:
      return sm90::matmul<Problem{.type = kBf16, .operands = Operands::kMxfp4}>;
    case Operands::kFp8Weights:
      return sm90::matmul<Problem{.type = kBf16, .operands = Operands::kFp8Weights}>;
    case Operands::kFp8: return sm90::matmul<Problem{.type = kBf16, .operands = Operands::kFp8}>;
    case Operands::kPlain: break;
  }
  return job.dots != nullptr ? sm90::matmul<Problem{.type = kType, .backward = true}>
                             : sm90::matmul<Problem{.type = kType}>;
}

void multiply(const DownBackwardJob& job, Kernel kernel, const Queue& queue) {
  with_float_type(job.matmul.product_dtype(), [&]<DType kType>() {
    if constexpr (size_of(kType) == 2) {
      if (kernel != Kernel::kPortable) return hopper_launcher<kType>(job)(job, kernel, queue);
    }
    portable::matmul<kType>(job.matmul, queue);
  });
}

}  // namespace

void matmul(const DownBackwardJob& job, Kernel kernel, const Queue& queue) {
  if (kernel == Kernel::kHopperToken) return sm90::token_matmul(job.matmul, queue);
  // Hopper's backward epilogue knows no quantised activation.
  const bool fuses = kernel != Kernel::kPortable && job.quantized.elements == nullptr;
  multiply(fuses ? job : DownBackwardJob{.matmul = job.matmul}, kernel, queue);
  if (job.dots == nullptr) return;
  if (!fuses) activation_backward(job, queue);
  screen_rows(job, queue);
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
