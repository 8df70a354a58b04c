// The gradients that need no matmul: of the routing weights, of the biases, and of idle experts.
// Also the rounding of those that were summed across ranks. Every sum runs in a fixed order.
#include <algorithm>
#include <cstddef>
#include <cstdint>

#include "cuda/common/derivative.cuh"
#include "cuda/kernels.hpp"
#include "cuda/ptx/grid.cuh"

namespace evenmoe::detail::gpu {
namespace {

constexpr int kThreads = 256;

/// kLanes threads take an entry: a warp if there is a bias to multiply by.
template <int kLanes>
__global__ void __launch_bounds__(kThreads)
    routing_kernel(const __grid_constant__ RoutingGradientJob job) {
  ptx::release_successor();
  ptx::wait_for_predecessor();
  const MatmulJob& down = job.down;
  const int entry = (ptx::block_index() * (kThreads / kLanes)) + (ptx::thread_index() / kLanes);
  if (entry >= down.max_rows) return;
  const int lane = ptx::thread_index() % kLanes;
  const int row = job.row_of(entry);
  const Group group = group_with_row(down.layout, row);
  const int parts = group.rows > 0 ? dot_parts(down.width) : 0;
  float sum = 0;
  for (int part = lane; part < parts; part += kLanes)
    sum += job.dots[(std::int64_t{row} * parts) + part];
  if (kLanes > 1 && group.rows > 0) {
    const Matrix bias = down.bias_of(group.source);
#pragma unroll 4
    for (int column = lane; column < down.depth; column += kLanes) {
      sum += load_float(down.input, job.input_of(entry), column) *
             load_float(bias, group.weight_index, column);
    }
  }
  sum = ptx::sum_over_lanes<kLanes>(sum);
  if (lane == 0) job.out[entry] = sum;
}

constexpr int kBiasWarps = 32;
constexpr int kLaneColumns = 4;
constexpr int kBiasColumns = kLaneColumns * ptx::kWarpSize;

/// A block takes some columns of a group. Its warps take the rows in turn, and meet once.
template <class T>
__global__ void __launch_bounds__(kBiasWarps* ptx::kWarpSize)
    bias_kernel(const BiasGradientJob job) {
  __shared__ float partial[kBiasWarps][kBiasColumns];
  ptx::release_successor();
  ptx::wait_for_predecessor();
  const Group group = job.layout.groups[blockIdx.y];
  if (group.rows == 0 || group.source != job.out.source) return;
  const int first_column = ptx::block_index() * kBiasColumns;
  const Matrix& rows = job.rows.matrix;
  float sums[kLaneColumns] = {};
#pragma unroll 2
  for (int row = group.first_row + ptx::warp_index(); row < group.first_row + group.rows;
       row += kBiasWarps) {
    const float weight =
        job.weights.matrix.data == nullptr ? 1.0F : load_weight(job.weights, job.layout, row);
    const int source = job.rows.row_of(job.layout, row);
#pragma unroll
    for (int index = 0; index < kLaneColumns; ++index) {
      const int column =
          min(first_column + (index * ptx::kWarpSize) + ptx::lane_index(), job.rows.width - 1);
      const auto value =
          static_cast<float>(static_cast<const T*>(rows.data)[rows.offset(source, column)]);
      sums[index] = fmaf(value == 0 ? 0.0F : weight, weight == 0 ? 0.0F : value, sums[index]);
    }
  }
#pragma unroll
  for (int index = 0; index < kLaneColumns; ++index) {
    partial[ptx::thread_index() / ptx::kWarpSize][(index * ptx::kWarpSize) + ptx::lane_index()] =
        sums[index];
  }
  __syncthreads();
  const int column = first_column + ptx::thread_index();
  if (ptx::thread_index() >= kBiasColumns || column >= job.rows.width) return;
  float sum = 0;
  for (const auto& of_warp : partial) sum += of_warp[ptx::thread_index()];
  const std::int64_t at = (group.weight_index * job.out.expert_elements) + column;
  if (job.out.accumulate) sum += static_cast<const float*>(job.out.data)[at];
  store_float(job.out.data, job.out.dtype, at, sum);
}

struct IdleExperts {
  Layout layout;
  GradientOutput out;
};

/// A row of the grid takes an expert, and bisects the groups for it. Nothing is shared.
__global__ void __launch_bounds__(kThreads) zero_kernel(const IdleExperts job) {
  ptx::release_successor();
  ptx::wait_for_predecessor();
  const auto expert = static_cast<int>(blockIdx.y);
  for (int low = 0, high = min(job.layout.max_groups, expert + 1); low < high;) {
    // From the top first: if no earlier expert is idle, that is the one.
    const int middle = low == 0 && high == expert + 1 ? expert : (low + high) / 2;
    const Group group = job.layout.groups[middle];
    const bool own = group.rows > 0 && group.source == WeightSource::kParameters;
    if (own && group.weight_index == expert) return;
    const bool below = own && group.weight_index < expert;
    low = below ? middle + 1 : low;
    high = below ? high : middle;
  }
  const bool is_fp32 = job.out.is_fp32(expert);
  const std::int64_t bytes = job.out.expert_elements * (is_fp32 ? 4 : 2);
  void* const data = is_fp32 ? job.out.data : job.out.short_data();
  std::byte* const first = static_cast<std::byte*>(data) + (expert * bytes);
  const auto fill = [&]<class Unit>(Unit zero) {
    for (std::int64_t index = (blockIdx.x * kThreads) + threadIdx.x;
         index < bytes / std::int64_t{sizeof zero}; index += std::int64_t{gridDim.x} * kThreads) {
      reinterpret_cast<Unit*>(first)[index] = zero;
    }
  };
  if (is_aligned(first, sizeof(uint4)) && bytes % sizeof(uint4) == 0) {
    fill(uint4{});
  } else {
    fill(std::uint16_t{});
  }
}

/// A row of the grid takes an expert, and a thread kCount elements at a time.
template <DType kType, int kCount>
__global__ void __launch_bounds__(kThreads) round_kernel(const RoundGradientJob job) {
  ptx::release_successor();
  ptx::wait_for_predecessor();
  const auto expert = static_cast<int>(blockIdx.y);
  if (!job.from.is_fp32(expert)) return;
  const std::int64_t pieces = job.from.expert_elements / kCount;
  const auto* __restrict__ from =
      static_cast<const Vector<float, kCount>*>(job.from.data) + (expert * pieces);
  auto* __restrict__ to = static_cast<Words<kType, kCount>*>(job.to) + (expert * pieces);
#pragma unroll 4
  for (std::int64_t index = (blockIdx.x * kThreads) + threadIdx.x; index < pieces;
       index += std::int64_t{gridDim.x} * kThreads) {
    const Vector<float, kCount> values = from[index];
    to[index] = Words<kType, kCount>::of([&](int at) { return values.at[at]; });
  }
}

dim3 grid_over(const GradientOutput& out, int max_blocks) {
  constexpr std::int64_t kElementsPerBlock = 1 << 17;
  return dim3(std::clamp<std::int64_t>(out.expert_elements / kElementsPerBlock, 1, max_blocks),
              out.experts);
}

}  // namespace

void run(const RoundGradientJob& job, const Queue& queue) {
  constexpr int kCount = 4;
  constexpr int kBlocksPerSm = 4;  // Often a single expert has any work.
  const bool vectors = job.from.expert_elements % kCount == 0 && is_aligned(job.to, 2 * kCount);
  with_float_type(job.dtype, [&]<DType kType>() {
    launch(vectors ? round_kernel<kType, kCount> : round_kernel<kType, 1>,
           {.grid = grid_over(job.from, kBlocksPerSm * queue.sms), .threads = kThreads}, queue,
           job);
  });
}

void run(const RoutingGradientJob& job, const Queue& queue) {
  const bool biased = job.down.bias.data != nullptr;
  launch(biased ? routing_kernel<ptx::kWarpSize> : routing_kernel<1>,
         {.grid = dim3(ceil_div(job.down.max_rows, biased ? kThreads / ptx::kWarpSize : kThreads)),
          .threads = kThreads},
         queue, job);
}

void run(const BiasGradientJob& job, const Queue& queue) {
  zero_idle_experts(job.layout, job.out, queue);
  if (job.layout.max_groups == 0) return;
  with_float_type(job.rows.matrix.dtype, [&]<DType kType>() {
    launch(bias_kernel<Element<kType>>,
           {.grid = dim3(ceil_div(job.rows.width, kBiasColumns), job.layout.max_groups),
            .threads = kBiasWarps * ptx::kWarpSize},
           queue, job);
  });
}

void zero_idle_experts(const Layout& layout, const GradientOutput& out, const Queue& queue) {
  if (out.accumulate) return;
  launch(zero_kernel, {.grid = grid_over(out, queue.sms), .threads = kThreads}, queue,
         IdleExperts{.layout = layout, .out = out});
}

}  // namespace evenmoe::detail::gpu
