// The activation's backward as a kernel of its own, where no matmul fuses it. A warp takes a row,
// unless it is padding, which nothing has written. Nothing is shared.
#include <cstdint>

#include "cuda/common/derivative.cuh"
#include "cuda/kernels.hpp"
#include "cuda/ptx/grid.cuh"

namespace evenmoe::detail::gpu {
namespace {

constexpr int kWarps = 4;

template <DType kType, int kCount, bool kQuantized>
__global__ void __launch_bounds__(kWarps* ptx::kWarpSize)
    activation_backward_kernel(const __grid_constant__ DownBackwardJob job) {
  using Elements = typename Derivative<kType, kCount>::Elements;
  // In this order, since a matmul that follows counts on all before this kernel being over.
  ptx::wait_for_predecessor();
  ptx::release_successor();
  const MatmulJob& matmul = job.matmul;
  const int row = (ptx::block_index() * kWarps) + ptx::warp_index();
  if (group_with_row(matmul.layout, row).rows == 0) return;

  const auto* gradients =
      static_cast<const Element<kType>*>(matmul.output) + (std::int64_t{row} * matmul.width);
  const float weight = load_weight(job.weights, matmul.layout, row);
  float dot = 0;
  for (int column = ptx::lane_index() * kCount; column < matmul.width;
       column += ptx::kWarpSize * kCount) {
    Derivative<kType, kCount> derivative;
    derivative.load(job, row, column);
    dot += derivative.template finish<kQuantized>(
        job, row, column, weight, *reinterpret_cast<const Elements*>(gradients + column));
  }
  dot = ptx::sum_over_lanes(dot);
  const int parts = dot_parts(matmul.width);
  for (int part = ptx::lane_index(); part < parts; part += ptx::kWarpSize) {
    job.dots[(std::int64_t{row} * parts) + part] = part == 0 ? dot : 0.0F;
  }
}

}  // namespace

void activation_backward(const DownBackwardJob& job, const Queue& queue) {
  with_float_type(job.matmul.input.dtype, [&]<DType kType>() {
    constexpr int kCount = 16 / size_of(kType);
    const bool vectors = job.matmul.width % kCount == 0 && is_aligned(job.pre_activation, 16);
    const auto kernel = [&]<bool kQuantized>() {
      return vectors ? activation_backward_kernel<kType, kCount, kQuantized>
                     : activation_backward_kernel<kType, 1, kQuantized>;
    };
    launch(
        job.quantized.elements != nullptr ? kernel.template operator()<true>()
                                          : kernel.template operator()<false>(),
        {.grid = dim3(ceil_div(job.matmul.max_rows, kWarps)), .threads = kWarps * ptx::kWarpSize},
        queue, job);
  });
}

}  // namespace evenmoe::detail::gpu
