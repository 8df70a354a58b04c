// Adds an adapter's update to a product, and applies the activation. A warp takes a row, unless it
// is padding, and a lane sixteen bytes of its output at a time. Nothing is shared.
#include <cstdint>

#include "cuda/common/activation.cuh"
#include "cuda/common/numeric.cuh"
#include "cuda/kernels.hpp"
#include "cuda/ptx/grid.cuh"

namespace evenmoe::detail::gpu {
namespace {

constexpr int kWarps = 4;

template <DType kType, int kCount>
__global__ void __launch_bounds__(kWarps* ptx::kWarpSize)
    update_kernel(const __grid_constant__ UpdateJob job) {
  using T = Element<kType>;
  using Elements = Words<kType, kCount>;
  // In this order, since a kernel that follows may count on all before this one being over.
  ptx::wait_for_predecessor();
  ptx::release_successor();
  const int row = (ptx::block_index() * kWarps) + ptx::warp_index();
  if (group_with_row(job.layout, row).rows == 0) return;

  const Activation& activation = job.activation;
  const std::int64_t start = std::int64_t{row} * job.channels();
  const auto add = [&](int channel, float* sums) {
    const auto load = [&](const void* from) {
      return *reinterpret_cast<const Elements*>(static_cast<const T*>(from) + start + channel);
    };
    const Elements base = load(job.base);
    const Elements update = load(job.update);
#pragma unroll
    for (int at = 0; at < kCount; ++at) sums[at] = base[at] + update[at];
  };
  const auto store = [](void* to, std::int64_t first, const float (&values)[kCount]) {
    *reinterpret_cast<Elements*>(static_cast<T*>(to) + first) =
        Elements::of([&](int at) { return values[at]; });
  };
  for (int column = ptx::lane_index() * kCount; column < job.width;
       column += ptx::kWarpSize * kCount) {
    float sums[2 * kCount] = {};
    add(activation.interleaved ? 2 * column : column, sums);
    if (activation.gated)
      add(activation.interleaved ? (2 * column) + kCount : job.width + column, sums + kCount);
    float gates[kCount];
    float ups[kCount];
#pragma unroll
    for (int at = 0; at < kCount; ++at) {
      gates[at] = activation.interleaved ? sums[2 * at] : sums[at];
      ups[at] = activation.interleaved ? sums[(2 * at) + 1] : sums[kCount + at];
    }
    if (job.pre_activation != nullptr) {
      store(job.pre_activation, start + column, gates);
      if (activation.gated) store(job.pre_activation, start + job.width + column, ups);
    }
    activate(activation, gates);
    if (activation.gated) multiply_by_ups(activation, gates, ups);
    store(job.output, (std::int64_t{row} * job.width) + column, gates);
  }
}

}  // namespace

void run(const UpdateJob& job, const Queue& queue) {
  with_float_type(job.dtype, [&]<DType kType>() {
    constexpr int kCount = 16 / size_of(kType);
    const bool vectors = job.width % kCount == 0 && is_aligned(job.pre_activation, 16);
    launch(vectors ? update_kernel<kType, kCount> : update_kernel<kType, 1>,
           {.grid = dim3(ceil_div(job.max_rows, kWarps)), .threads = kWarps * ptx::kWarpSize},
           queue, job);
  });
}

}  // namespace evenmoe::detail::gpu
