// Rounds the operands of an fp8 weight gradient. A block takes up to 128 rows that share scales,
// and walks along them in tiles of 32 lanes' columns. Each of its eight warps keeps 16 rows of a
// tile in registers, so that every element is read once.
//
// Shared memory holds each warp's amax of each column. One barrier follows their writing, and
// another their reading.
#include <algorithm>
#include <cstdint>

#include "cuda/common/numeric.cuh"
#include "cuda/common/row_blocks.cuh"
#include "cuda/kernels.hpp"
#include "cuda/ptx/grid.cuh"
#include "cuda/quantize/fp8_rows.cuh"

namespace evenmoe::detail::gpu {
namespace {

constexpr int kWarps = 8;
constexpr int kWarpRows = kFp8Block / kWarps;

/// Each lane takes kCount columns, which divide the width.
template <DType kType, int kCount>
__global__ void __launch_bounds__(kWarps* ptx::kWarpSize, size_of(kType) == 2 ? 3 : 2)
    round_columns_kernel(const __grid_constant__ RoundColumnsJob job) {
  using T = Element<kType>;
  using Elements = Words<kType, kCount>;
  constexpr int kTileColumns = ptx::kWarpSize * kCount;
  __shared__ float amaxes[kWarps][kCount][ptx::kWarpSize];
  // In this order, since a kernel that follows may count on all before this one being over.
  ptx::wait_for_predecessor();
  ptx::release_successor();
  const Group block = find_block(job.layout, ptx::block_index(), kFp8Block);
  if (block.rows == 0) return;

  const int lane = ptx::lane_index();
  const int first_row = block.first_row + (ptx::warp_index() * kWarpRows);
  const int rows = block.first_row + block.rows - first_row;
  const int own_source =
      lane < min(rows, kWarpRows) ? job.from.row_of(job.layout, first_row + lane) : -1;
  const std::int64_t width = job.from.width;
  for (std::int64_t tile = blockIdx.y; tile * kTileColumns < width; tile += gridDim.y) {
    const std::int64_t column = (tile * kTileColumns) + (lane * kCount);
    Elements kept[kWarpRows] = {};
#pragma unroll
    for (int row = 0; row < kWarpRows; ++row) {
      const int source = __shfl_sync(ptx::kAllLanes, own_source, row);
      if (source < 0 || column >= width) continue;
      kept[row] = *reinterpret_cast<const Elements*>(static_cast<const T*>(job.from.matrix.data) +
                                                     (source * width) + column);
    }
#pragma unroll
    for (int at = 0; at < kCount; ++at) {
      float amax = 0;
#pragma unroll
      for (const Elements& row : kept) amax = max_or_nan(amax, fabsf(row[at]));
      amaxes[ptx::warp_index()][at][lane] = amax;
    }
#pragma unroll
    for (Elements& row : kept) row.forget_widened();
    __syncthreads();
    float scales[kCount];
#pragma unroll
    for (int at = 0; at < kCount; ++at) {
      float amax = 0;
#pragma unroll
      for (const auto& of_warp : amaxes) amax = max_or_nan(amax, of_warp[at][lane]);
      scales[at] =
          Fp8Scale(amax, fp8_traits(DType::kFloat8E4M3).largest, ScaleFormat::kUe8m0).value();
    }
    __syncthreads();

#pragma unroll
    for (int row = 0; row < kWarpRows; row += 2) {
      float2 pairs[kCount];
#pragma unroll
      for (int at = 0; at < kCount; ++at) {
        const float values[] = {kept[row][at], kept[row + 1][at]};
        pairs[at] = quantize_chunk(values, Fp8Scale(scales[at])).values(0);
      }
      const auto store = [&](int to, auto value) {
        if (to >= rows || column >= width) return;
        *reinterpret_cast<Elements*>(static_cast<T*>(job.to) + ((first_row + to) * width) +
                                     column) = Elements::of(value);
      };
      store(row, [&](int at) { return pairs[at].x; });
      store(row + 1, [&](int at) { return pairs[at].y; });
    }
  }
}

template <DType kType>
void launch_for(const RoundColumnsJob& job, const Queue& queue) {
  constexpr int kCount = 4;  // More would not fit the registers.
  constexpr int kMaxGridRows = 65535;
  const bool vectors = job.from.width % kCount == 0;
  const int tiles = ceil_div(job.from.width, ptx::kWarpSize * (vectors ? kCount : 1));
  launch(vectors ? round_columns_kernel<kType, kCount> : round_columns_kernel<kType, 1>,
         {.grid = dim3(job.max_blocks(), std::min(tiles, kMaxGridRows)),
          .threads = kWarps * ptx::kWarpSize},
         queue, job);
}

}  // namespace

void run(const RoundColumnsJob& job, const Queue& queue) {
  if (job.as_codes) return write_code_tiles(job, queue);
  if (job.from.matrix.dtype == DType::kFloat32) return launch_for<DType::kFloat32>(job, queue);
  launch_for<DType::kBFloat16>(job, queue);
}

}  // namespace evenmoe::detail::gpu
