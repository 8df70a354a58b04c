// Ends a general matmul: adds its splits, sums each token's rows, and encodes the result. A warp
// takes kBatch runs of 32 columns of one output row at a time, a lane one column of each, so a run
// is an MX block. Nothing is shared, and every sum has a fixed order.
#include <algorithm>
#include <cstdint>

#include "cuda/common/terms.cuh"
#include "cuda/kernels.hpp"
#include "cuda/quantize/encoder.cuh"

namespace evenmoe::detail::gpu {
namespace {

constexpr int kWarps = 8;
constexpr int kBatch = 4;
constexpr int kWarpColumns = kBatch * ptx::kWarpSize;

/// The last group that starts at the row or before it.
__device__ Group group_at(const Layout& layout, std::int64_t row) {
  int low = 0;
  for (int high = layout.max_groups; high - low > 1;) {
    const int middle = (low + high) / 2;
    if (layout.groups[middle].first_row <= row) {
      low = middle;
    } else {
      high = middle;
    }
  }
  return layout.groups[low];
}

__device__ bool in_a_group(const Layout& layout, std::int64_t row) {
  const Group group = group_at(layout, row);
  return row >= group.first_row && row - group.first_row < group.rows;
}

__device__ void from_partials(const MatmulJob& job, int row, const int (&columns)[kBatch],
                              float (&values)[kBatch]) {
  const Group group = job.bias.data != nullptr ? group_at(job.layout, row) : Group{};
  const RowFactors factors = load_factors(job, row);
  GateAndUp<int> channels[kBatch];
  Ingredients from[kBatch];
#pragma unroll
  for (int item = 0; item < kBatch; ++item) {
    channels[item] = channels_of(job.activation, columns[item], job.width);
    from[item].bias = load_bias(job, group.source, group.weight_index, channels[item]);
    from[item].factors = factors;
  }
  for (std::int64_t split = 0; split < job.splits; ++split) {
    const float* const sums = job.partials + (((split * job.max_rows) + row) * job.channels());
#pragma unroll
    for (int item = 0; item < kBatch; ++item) {
      from[item].sums.gate += sums[channels[item].gate];
      if (job.activation.gated) from[item].sums.up += sums[channels[item].up];
    }
  }
  evaluate(job.activation, from, values);
}

__device__ void from_output(const MatmulJob& job, std::int64_t row, const int (&columns)[kBatch],
                            float (&values)[kBatch]) {
  const OutputEncoder& encoder = job.encoder;
  const float scale = encoder.expected_scale != nullptr ? *encoder.expected_scale : 1.0F;
#pragma unroll
  for (int item = 0; item < kBatch; ++item) {
    values[item] = read_float(job.output, job.output_dtype, (row * job.width) + columns[item]);
  }
#pragma unroll
  for (int item = 0; item < kBatch; ++item) {
    if (encoder.mx_scales != nullptr) {
      values[item] *= decode_mx_scale(
          encoder.mx_scales[(row * ceil_div(job.width, kMxBlock)) + (columns[item] / kMxBlock)]);
    }
    values[item] *= scale;
  }
}

__host__ __device__ bool has_partials(const MatmulJob& matmul) {
  return matmul.partials != nullptr || matmul.splits == 0;
}

__host__ __device__ bool in_place(const FinishJob& job) {
  return !has_partials(job.matmul) && job.out == job.matmul.output;
}

/// In place most rows need nothing, which one warp finds out for the whole of each.
__host__ __device__ int warps_per_row(const FinishJob& job) {
  return in_place(job) ? 1 : ceil_div(job.matmul.width, kWarpColumns);
}

/// Adds up an output row's columns. Returns false if the row is not to be written.
__device__ bool sum_rows(const FinishJob& job, std::int64_t token, const int (&columns)[kBatch],
                         float (&sums)[kBatch]) {
  const MatmulJob& matmul = job.matmul;
  if (job.top_k == 0 && !in_a_group(matmul.layout, token)) return false;
  for (int pick = 0; pick < max(job.top_k, 1); ++pick) {
    const std::int64_t slot = (token * job.top_k) + pick;
    const int row = job.top_k == 0 ? static_cast<int>(token) : matmul.layout.slot_row[slot];
    if (row < 0) continue;
    if (in_place(job)) return false;
    float values[kBatch];
    if (has_partials(matmul)) {
      from_partials(matmul, row, columns, values);
    } else {
      from_output(matmul, matmul.output_by_slot && job.top_k > 0 ? slot : row, columns, values);
    }
    // Never fused with the product before it, so that every backend adds the same values.
#pragma unroll
    for (int item = 0; item < kBatch; ++item) sums[item] = __fadd_rn(sums[item], values[item]);
  }
  return true;
}

__global__ void __launch_bounds__(kWarps* ptx::kWarpSize)
    finish_kernel(const __grid_constant__ FinishJob job) {
  ptx::wait_for_predecessor();
  ptx::release_successor();
  const int width = job.matmul.width;
  const int per_row = warps_per_row(job);
  Encoder encoder(job.encoder, {.data = job.out, .dtype = job.matmul.output_dtype, .width = width});
  for (std::int64_t unit = (ptx::block_index() * kWarps) + ptx::warp_index();
       unit < job.rows * per_row; unit += ptx::block_count() * kWarps) {
    const std::int64_t token = unit / per_row;
    for (int start = static_cast<int>(unit % per_row) * kWarpColumns; start < width;
         start += per_row * kWarpColumns) {
      const int first = start + ptx::lane_index();
      // Lanes past the width read its last column, and the encoder drops them.
      int columns[kBatch];
#pragma unroll
      for (int item = 0; item < kBatch; ++item)
        columns[item] = min(first + (item * ptx::kWarpSize), width - 1);
      float sums[kBatch] = {};
      if (!sum_rows(job, token, columns, sums)) break;
#pragma unroll
      for (int item = 0; item < kBatch; ++item)
        encoder.store(token, first + (item * ptx::kWarpSize), sums[item], true);
    }
  }
  encoder.report();
}

}  // namespace

void run(const FinishJob& job, const Queue& queue) {
  constexpr std::int64_t kBlocksPerSm = 8;
  const std::int64_t units = job.rows * warps_per_row(job);
  const std::int64_t blocks =
      std::clamp<std::int64_t>(ceil_div<std::int64_t>(units, kWarps), 1, kBlocksPerSm * queue.sms);
  launch(finish_kernel, {.grid = dim3(blocks), .threads = kWarps * ptx::kWarpSize}, queue, job);
}

}  // namespace evenmoe::detail::gpu
