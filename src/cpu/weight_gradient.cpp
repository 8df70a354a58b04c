// The weight gradient's driver. The output's contiguous axis is called inner and the other outer.
// One thread computes a tile of one expert's gradient from start to end:
//
//   for each k-block of the expert's rows:
//     gather both operands' columns and stage them as words                      (loader)
//     accumulate their outer products; in the last k-block, store them           (micro-kernel)
//
// A thread's scratch is [staged outer][staged inner][fp32 accumulators]. The k-blocks depend on the
// group alone, so tiles may follow the thread count, and the bits do not.
#include <array>
#include <atomic>
#include <cstring>

#include "cpu/groups.hpp"
#include "cpu/kernels.hpp"
#include "cpu/threads.hpp"

namespace evenmoe::detail::cpu {
namespace {

constexpr int kBlockSteps = 64;
constexpr int kMaxStepDepth = 2;
constexpr std::int64_t kProductsPerThread = 1 << 19;

struct TileShape {
  int outer;
  int inner;

  [[nodiscard]] constexpr std::int64_t scratch_words() const {
    return (kBlockSteps * step_pitch(outer)) + ((kBlockSteps + outer) * step_pitch(inner));
  }
  [[nodiscard]] constexpr int threads_that_fit() const {
    return static_cast<int>(kMatmulScratchBytes / sizeof(float) / scratch_words());
  }
};

/// Both are whole register tiles. The large one still fits a 512 KiB L2; the small one leaves
/// scratch for more threads.
constexpr TileShape kLargeTile{.outer = 192, .inner = 384};
constexpr TileShape kSmallTile{.outer = 60, .inner = 192};

/// Computes tiles in one thread's scratch.
class Worker {
 public:
  Worker(const WeightGradientJob& job, const Routines& routines, TileShape shape, int thread)
      : job_(&job),
        routines_(&routines),
        shape_(shape),
        outer_(job.gathered),
        inner_{.matrix = job.sorted, .width = job.sorted_width},
        scratch_(static_cast<float*>(job.scratch) + (thread * shape.scratch_words())) {
    if (!job.sorted_is_inner) std::swap(outer_, inner_);
  }

  [[nodiscard]] std::int64_t tiles_per_expert() const {
    return std::int64_t{ceil_div(outer_.width, shape_.outer)} * inner_tiles();
  }

  void compute(const Group& group, int expert, std::int64_t tile) const {
    const GradientOutput& out = job_->out;
    const int row = static_cast<int>(tile / inner_tiles()) * shape_.outer;
    const int column = static_cast<int>(tile % inner_tiles()) * shape_.inner;
    const std::int64_t corner =
        (expert * out.expert_elements) + (std::int64_t{row} * inner_.width) + column;
    float* inner = scratch_ + (kBlockSteps * step_pitch(shape_.outer));
    OuterProduct product{
        .outer = scratch_,
        .inner = inner,
        .accumulators = inner + (kBlockSteps * step_pitch(shape_.inner)),
        .output = static_cast<std::byte*>(out.data) + (corner * size_of(out.dtype)),
        .output_stride = inner_.width,
        .rows = std::min(shape_.outer, outer_.width - row),
        .columns = std::min(shape_.inner, inner_.width - column),
        .wide = out.dtype == DType::kFloat32,
        .accumulate = out.accumulate};
    if (group.rows == 0 && !out.accumulate) clear(product);

    const int block_k = kBlockSteps * routines_->step_depth;
    for (int k = 0; k < group.rows; k += block_k) {
      product.depth = std::min(block_k, group.rows - k);
      product.first = k == 0;
      product.last = k + product.depth == group.rows;
      stage(outer_, group.first_row + k, product.depth, row, product.rows, scratch_);
      stage(inner_, group.first_row + k, product.depth, column, product.columns, inner);
      routines_->multiply_outer(product);
    }
  }

 private:
  [[nodiscard]] int inner_tiles() const { return ceil_div(inner_.width, shape_.inner); }

  void stage(const RowSource& source, int first_row, int rows, int first_column, int columns,
             float* words) const {
    std::array<std::int64_t, std::size_t{kBlockSteps} * kMaxStepDepth> offsets{};
    for (int row = 0; row < rows; ++row) {
      const int from = source.row_of(job_->layout, first_row + row);
      offsets[row] = source.matrix.offset(std::max(from, 0), first_column);
    }
    routines_->load_rows({.data = source.matrix.data,
                          .row_offsets = offsets.data(),
                          .column_stride = source.matrix.column_stride,
                          .rows = rows,
                          .columns = columns},
                         words);
    for (int row = 0; row < rows; ++row) {
      if (source.row_of(job_->layout, first_row + row) < 0) clear_staged(row, columns, words);
    }
  }

  void clear_staged(int row, int columns, float* words) const {
    const int depth = routines_->step_depth;
    const std::uint32_t kept = depth == 1 ? 0 : 0xFFFF0000U >> (16 * (row % 2));
    float* step = words + (std::int64_t{row / depth} * step_pitch(columns));
    for (int n = 0; n < columns; ++n) step[n] = from_bits(bits_of(step[n]) & kept);
  }

  void clear(const OuterProduct& product) const {
    const std::int64_t bytes = size_of(job_->out.dtype);
    for (int row = 0; row < product.rows; ++row) {
      std::memset(static_cast<std::byte*>(product.output) + (row * product.output_stride * bytes),
                  0, product.columns * bytes);
    }
  }

  const WeightGradientJob* job_;
  const Routines* routines_;
  TileShape shape_;
  RowSource outer_;
  RowSource inner_;
  float* scratch_;
};

}  // namespace

void weight_gradient(const WeightGradientJob& job, const Routines& routines, Stream stream) {
  const std::span<const Group> groups = groups_from(job.layout, job.out.source);
  // Writing an expert's gradient counts as one more row.
  const std::int64_t products = (std::int64_t{end_row(groups)} + job.out.experts) *
                                std::min(job.out.expert_elements, std::int64_t{1} << 30);
  const int threads =
      std::min(team_size(stream, products, kProductsPerThread), kSmallTile.threads_that_fit());
  const TileShape shape = threads <= kLargeTile.threads_that_fit() ? kLargeTile : kSmallTile;
  std::atomic<std::int64_t> counter = 0;
  run_team(threads, [&](int thread, int /*threads*/) {
    const Worker worker(job, routines, shape, thread);
    const std::int64_t tiles = worker.tiles_per_expert();
    const auto claim = [&] { return counter.fetch_add(1, std::memory_order_relaxed); };
    for (std::int64_t number = claim(); number < tiles * job.out.experts; number = claim()) {
      const auto expert = static_cast<int>(number / tiles);
      worker.compute(group_of(groups, expert), expert, number % tiles);
    }
  });
}

}  // namespace evenmoe::detail::cpu
