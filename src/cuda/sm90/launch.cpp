// From a job's types to the file that was compiled for them.
#include "cuda/sm90/launch.hpp"

#include "cuda/families.hpp"

namespace evenmoe::detail::sm90 {
namespace {

constexpr DType kBf16 = DType::kBFloat16;
constexpr DType kFp16 = DType::kFloat16;

void launch_matmul(const MatmulJob& job, Kernel kernel, const gpu::Queue& queue) {
  if (takes_transposed(job)) {
    if (job.output_dtype == kBf16) return transposed_matmul<kBf16>(job, queue);
    return transposed_matmul<kFp16>(job, queue);
  }
  with_operands(job, [&]<DType kType, Operands kOperands>() {
    matmul<kType, kOperands>(job, kernel, queue);
  });
}

void launch_down_backward(const DownBackwardJob& job, Kernel kernel, const gpu::Queue& queue) {
  if (job.matmul.input.dtype == kBf16) return down_backward<kBf16>(job, kernel, queue);
  down_backward<kFp16>(job, kernel, queue);
}

void launch_weight_gradient(const WeightGradientJob& job, const gpu::Queue& queue) {
  if (job.of_codes) return fp8_weight_gradient(job, queue);
  if (job.sorted.dtype == kBf16) return weight_gradient<kBf16>(job, queue);
  weight_gradient<kFp16>(job, queue);
}

}  // namespace

bool streams_weights(const MatmulJob& job, int tile_rows, int l2_bytes) {
  // Memory is fetched 256 bytes at a time. Where most of that is for later steps, it would be gone
  // by then; and plain weights gain nothing once other kernels have filled L2.
  const Operands operands = operands_of(job);
  if (!is_packed(operands) && operands != Operands::kFp8) return false;
  // Both halves of L2 keep a copy of the input.
  const std::int64_t bytes = (2 * job.input_rows * job.depth * size_of(job.input.dtype)) +
                             (std::int64_t{job.max_rows} * job.width * size_of(job.output_dtype));
  return job.expected_group_rows <= tile_rows && bytes <= l2_bytes / 5 * 3;
}

constinit const gpu::Launchers kTileLaunchers{.matmul = launch_matmul,
                                              .down_backward = launch_down_backward,
                                              .weight_gradient = launch_weight_gradient};
constinit const gpu::Launchers kTokenLaunchers{.matmul = token::matmul};

}  // namespace evenmoe::detail::sm90
