// Rows by an adapter's factor, down to its rank.
//
// Layout. A block takes 64 of a group's rows. A stage holds 64 of their depth, and of the factor's,
// which may be contiguous along either axis.
//
// Warps. All copy, and each multiplies 16 rows, as mma.sync's A. A sum takes its slices in
// ascending order, so a row's bits depend on no other row.
//
// Barriers. Those of run_steps().
#include <cstdint>
#include <type_traits>

#include "cuda/adapters/thin.cuh"
#include "cuda/common/numeric.cuh"
#include "cuda/common/row_blocks.cuh"
#include "cuda/kernels.hpp"
#include "cuda/operands/checks.hpp"

namespace evenmoe::detail {
namespace thin {
namespace {

constexpr int kRows = 16 * kWarps;
constexpr int kDepth = 64;
using RowBox = Box<kRows, kDepth>;
constexpr int kRowsAtOnce = kThreads / RowBox::kChunks;

template <int kRank>
constexpr int kStageBytes = RowBox::kBytes + Box<kRank, kDepth>::kBytes;

template <DType kType, int kRank, bool kTransposed>
__global__ void __launch_bounds__(kThreads) matmul_kernel(const __grid_constant__ MatmulJob job) {
  using FactorBox = std::conditional_t<kTransposed, Box<kDepth, kRank>, Box<kRank, kDepth>>;
  // In this order, since a kernel that follows may count on all before this one being over.
  ptx::wait_for_predecessor();
  ptx::release_successor();
  const Group block = gpu::find_block(job.layout, ptx::block_index(), kRows);
  if (block.rows == 0) return;

  const int line = ptx::thread_index() / RowBox::kChunks;
  const int chunk = ptx::thread_index() % RowBox::kChunks;
  const std::uint16_t* sources[kRows / kRowsAtOnce];
#pragma unroll
  for (int index = 0; index < kRows / kRowsAtOnce; ++index) {
    int row = block.first_row + min(line + (index * kRowsAtOnce), block.rows - 1);
    if (job.slots_per_input > 0) row = job.layout.row_slot[row] / job.slots_per_input;
    sources[index] =
        static_cast<const std::uint16_t*>(job.input.data) + job.input.offset(row, chunk * kChunk);
  }
  const auto* factor =
      static_cast<const std::uint16_t*>(job.matrix_of(block.source, block.weight_index));
  const auto copy = [&](std::uint32_t stage, int step) {
    const int done = step * kDepth;
    const int left = job.depth - done;
#pragma unroll
    for (int index = 0; index < kRows / kRowsAtOnce; ++index) {
      const int row = line + (index * kRowsAtOnce);
      ptx::copy_async_if(row < block.rows, stage + RowBox::place(row, chunk), sources[index] + done,
                         chunk * kChunk < left);
    }
    const ExpertWeights& weights = job.weights;
    FactorBox::copy(stage + RowBox::kBytes, factor + (done * weights.depth_stride),
                    kTransposed ? weights.depth_stride : weights.channel_stride,
                    kTransposed ? left : job.width, kTransposed ? job.width : left);
  };

  const int first_row = 16 * ptx::warp_index();
  float sums[kRank / 8][4] = {};
  run_steps<kStageBytes<kRank>>(ceil_div(job.depth, kDepth), copy, [&](std::uint32_t stage) {
#pragma unroll
    for (int depth = 0; depth < kDepth; depth += 16) {
      std::uint32_t rows[4];
      RowBox::load<false>(rows, stage, first_row, depth / kChunk, true);
#pragma unroll
      for (int first = 0; first < kRank; first += 16) {
        std::uint32_t channels[4];
        FactorBox::template load<kTransposed>(channels, stage + RowBox::kBytes,
                                              kTransposed ? depth : first,
                                              (kTransposed ? first : depth) / kChunk, kTransposed);
        ptx::mma_sync<kType>(sums[first / 8], rows, channels[0], channels[1]);
        ptx::mma_sync<kType>(sums[(first / 8) + 1], rows, channels[2], channels[3]);
      }
    }
  });

#pragma unroll
  for (int index = 0; index < kRank / 4; ++index) {
    const int row = first_row + (index % 2 * 8) + (ptx::lane_index() / 4);
    const int column = (index / 2 * 8) + (ptx::lane_index() % 4 * 2);
    if (row >= block.rows || column >= job.width) continue;
    const float* pair = &sums[index / 2][index % 2 * 2];
    const std::int64_t at = (std::int64_t{block.first_row + row} * job.width) + column;
    static_cast<std::uint32_t*>(job.output)[at / 2] = gpu::pack<kType>(pair[0], pair[1]);
  }
}

}  // namespace
}  // namespace thin

bool gpu::try_thin_matmul(const MatmulJob& job, const Queue& queue) {
  if (job.width > thin::kHighRank || !check_tuned(job).empty()) return false;
  thin::with_rank(job.output_dtype, job.width, [&]<DType kType, int kRank>() {
    launch(job.weights.depth_stride == 1 ? thin::matmul_kernel<kType, kRank, false>
                                         : thin::matmul_kernel<kType, kRank, true>,
           {.grid = dim3(job.layout.max_blocks(job.max_rows, thin::kRows)),
            .threads = thin::kThreads,
            .shared_bytes = std::size_t{thin::kStages} * thin::kStageBytes<kRank>},
           queue, job);
  });
  return true;
}

}  // namespace evenmoe::detail
