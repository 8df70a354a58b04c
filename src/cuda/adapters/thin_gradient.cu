// The gradient of an adapter's factor.
//
// Layout. A block takes 128 columns of the wide operand, for all of a group's rows. A stage holds
// 32 rows of those and of the thin operand. Dead rows, and those past the group's end, are zeros.
//
// Warps. All copy, four lanes to a row. Each multiplies 32 columns, transposed, as mma.sync's A.
//
// Barriers. Those of run_steps().
#include <cstdint>

#include "cuda/adapters/thin.cuh"
#include "cuda/common/numeric.cuh"
#include "cuda/kernels.hpp"
#include "cuda/operands/checks.hpp"

namespace evenmoe::detail {
namespace thin {
namespace {

constexpr int kWarpColumns = 32;
constexpr int kColumns = kWarps * kWarpColumns;
constexpr int kRows = 32;
constexpr int kRowLanes = kThreads / kRows;
using WideBox = Box<kRows, kColumns>;

template <int kRank>
constexpr int kStageBytes = WideBox::kBytes + Box<kRows, kRank>::kBytes;

struct Arguments {
  Layout layout;
  RowSource wide;
  RowSource thin;  ///< By the Layout's row.
  GradientOutput out;
  bool rank_is_inner;
};

template <DType kType, int kRank>
__global__ void __launch_bounds__(kThreads) gradient_kernel(const __grid_constant__ Arguments job) {
  using ThinBox = Box<kRows, kRank>;
  // In this order, since a kernel that follows may count on all before this one being over.
  ptx::wait_for_predecessor();
  ptx::release_successor();
  const Group group = job.layout.groups[blockIdx.y];
  if (group.rows == 0 || group.source != job.out.source) return;

  const int first_column = ptx::block_index() * kColumns;
  const int line = ptx::thread_index() / kRowLanes;
  const auto slot_at = [&](int step) {
    const int row = (step * kRows) + line;
    if (row >= group.rows) return -max(job.wide.slots_per_row, 1);
    return job.wide.slots_per_row == 0 ? group.first_row + row
                                       : job.layout.row_slot[group.first_row + row];
  };
  // Loaded as far ahead as the first copies follow each other.
  int slots[kStages - 1];
#pragma unroll
  for (int step = 0; step < kStages - 1; ++step) slots[step] = slot_at(step);
  const auto copy = [&](std::uint32_t stage, int step) {
    const int source = slots[0] / max(job.wide.slots_per_row, 1);
#pragma unroll
    for (int index = 1; index < kStages - 1; ++index) slots[index - 1] = slots[index];
    slots[kStages - 2] = slot_at(step + kStages - 1);
    const auto* row = static_cast<const std::uint16_t*>(job.wide.matrix.data) +
                      (max(source, 0) * job.wide.matrix.row_stride) + first_column;
#pragma unroll
    for (int first = 0; first < WideBox::kChunks; first += kRowLanes) {
      const int chunk = first + (ptx::thread_index() % kRowLanes);
      ptx::copy_or_zero_async(stage + WideBox::place(line, chunk), row + (chunk * kChunk),
                              source >= 0 && first_column + (chunk * kChunk) < job.wide.width);
    }
    const Matrix& thin = job.thin.matrix;
    ThinBox::copy(stage + WideBox::kBytes,
                  static_cast<const std::uint16_t*>(thin.data) +
                      ((group.first_row + (step * kRows)) * thin.row_stride),
                  thin.row_stride, group.rows - (step * kRows), job.thin.width);
  };

  constexpr int kAtoms = kWarpColumns / 16;
  const int own_column = ptx::warp_index() * kWarpColumns;
  float sums[kAtoms][kRank / 8][4] = {};
  run_steps<kStageBytes<kRank>>(ceil_div(group.rows, kRows), copy, [&](std::uint32_t stage) {
#pragma unroll
    for (int row = 0; row < kRows; row += 16) {
      std::uint32_t columns[kAtoms][4];
#pragma unroll
      for (int atom = 0; atom < kAtoms; ++atom)
        WideBox::load<true>(columns[atom], stage, row, (own_column + (16 * atom)) / kChunk, false);
#pragma unroll
      for (int first = 0; first < kRank; first += 16) {
        std::uint32_t ranks[4];
        ThinBox::template load<true>(ranks, stage + WideBox::kBytes, row, first / kChunk, true);
#pragma unroll
        for (int atom = 0; atom < kAtoms; ++atom) {
          ptx::mma_sync<kType>(sums[atom][first / 8], columns[atom], ranks[0], ranks[1]);
          ptx::mma_sync<kType>(sums[atom][(first / 8) + 1], columns[atom], ranks[2], ranks[3]);
        }
      }
    }
  });

  const std::int64_t column_stride = job.rank_is_inner ? job.thin.width : 1;
  const std::int64_t rank_stride = job.rank_is_inner ? 1 : job.wide.width;
#pragma unroll
  for (int index = 0; index < kAtoms * kRank / 2; ++index) {
    const int atom = index / (kRank / 2);
    const int run = index / 4 % (kRank / 8);
    const int column =
        first_column + own_column + (16 * atom) + (index / 2 % 2 * 8) + (ptx::lane_index() / 4);
    const int rank = (8 * run) + (ptx::lane_index() % 4 * 2) + (index % 2);
    if (column >= job.wide.width || rank >= job.thin.width) continue;
    const std::int64_t at = (group.weight_index * job.out.expert_elements) +
                            (column * column_stride) + (rank * rank_stride);
    const float sum = sums[atom][run][index % 4];
    if (job.out.dtype == DType::kFloat32) {
      float& held = static_cast<float*>(job.out.data)[at];
      held = (job.out.accumulate ? held : 0) + sum;
    } else {
      static_cast<gpu::Element<kType>*>(job.out.data)[at] = sum;
    }
  }
}

}  // namespace
}  // namespace thin

bool gpu::try_thin_gradient(const WeightGradientJob& job, const Queue& queue) {
  const RowSource sorted{.matrix = job.sorted, .width = job.sorted_width};
  const bool sorted_is_thin = job.gathered.slots_per_row > 0 || sorted.width <= job.gathered.width;
  const thin::Arguments arguments{.layout = job.layout,
                                  .wide = sorted_is_thin ? job.gathered : sorted,
                                  .thin = sorted_is_thin ? sorted : job.gathered,
                                  .out = job.out,
                                  .rank_is_inner = sorted_is_thin == job.sorted_is_inner};
  if (arguments.thin.width > thin::kHighRank || !check_tuned_gradient(job).empty()) return false;
  thin::with_rank(job.sorted.dtype, arguments.thin.width, [&]<DType kType, int kRank>() {
    launch(thin::gradient_kernel<kType, kRank>,
           {.grid = dim3(ceil_div(arguments.wide.width, thin::kColumns), job.layout.max_groups),
            .threads = thin::kThreads,
            .shared_bytes = std::size_t{thin::kStages} * thin::kStageBytes<kRank>},
           queue, arguments);
  });
  return true;
}

}  // namespace evenmoe::detail
