// The grouped matmul's driver. One thread computes a tile from start to end:
//
//   for each k-block of the depth:
//     gather the tile's input rows and stage them as words                       (loader)
//     many rows: stage the weights a panel at a time, and multiply each panel    (micro-kernels)
//     few rows:  stream the weights through registers
//   add the bias, activate and round                                             (epilogue)
//
// A thread's scratch is [panel][staged inputs][fp32 accumulators]. Narrow operands are widened as
// they are staged or streamed, so no more than a panel of the weights is ever expanded.
//
// The order in which an output is summed depends on its group's size, the depth and its cuts,
// never on the tile that it falls in. So tiles may follow the thread count, and the bits do not.
#include "cpu/kernels.hpp"

#include <algorithm>
#include <utility>

#include "cpu/groups.hpp"
#include "cpu/results.hpp"
#include "cpu/threads.hpp"
#include "cpu/tiles.hpp"

namespace evenmoe::detail::cpu {
namespace {

/// Tiles are as tall as the scratch allows, within these. The tallest still fits a 512 KiB L2.
constexpr int kMinTileRows = kMaxStreamRows * kStreamSteps / kPanelSteps;
constexpr int kMaxTileRows = 256;
/// The channels that the tallest tile has room for.
constexpr int kTileChannels = 4 * kPanelChannels;
constexpr int kMaxTileColumns = 1024;
constexpr int kPrefetchChannels = 4 * kPanelChannels;
constexpr int kTilesPerThread = 8;
constexpr std::int64_t kProductsPerThread = 1 << 19;
constexpr int kPanelWords = kPanelChannels * kPanelSteps;
constexpr int kStreamWords = kMaxStreamRows * kStreamSteps;
static_assert(3 * kMaxTileColumns <= kPanelWords, "the TileWriter borrows the panel");

constexpr int accumulator_words(int tile_rows) {
  return (tile_rows + 1) * (kTileChannels + kAccumulatorPadding);
}

constexpr std::int64_t scratch_words(int tile_rows) {
  return kPanelWords + (tile_rows * kPanelSteps) + accumulator_words(tile_rows);
}

constexpr int threads_that_fit(int tile_rows) {
  return static_cast<int>(kMatmulScratchBytes / sizeof(float) / scratch_words(tile_rows));
}

bool is_narrow(DType dtype) { return size_of(dtype) == 1; }

/// One expert's matrix, and which way it lies.
struct Weights {
  StoredMatrix matrix;
  bool rows_are_depth = false;
};

/// Turns the matrix so that its rows are contiguous, if its scales can be read either way.
Weights weights_of(const MatmulJob& job, const Group& group) {
  Weights weights{.matrix = job.stored_weights(group.source, group.weight_index),
                  .rows_are_depth = job.weights.rows_are_depth};
  Matrix& elements = weights.matrix.elements;
  Encoding& encoding = weights.matrix.encoding;
  if (traits_of(encoding.format).is_transposable() && elements.row_stride == 1 &&
      elements.column_stride != 1) {
    std::swap(elements.row_stride, elements.column_stride);
    std::swap(encoding.scales.row_stride, encoding.scales.column_stride);
    weights.rows_are_depth = !weights.rows_are_depth;
  }
  return weights;
}

/// Computes tiles in one thread's scratch.
class Worker {
 public:
  Worker(const MatmulJob& job, const Routines& routines, int tile_rows, int thread)
      : job_(&job),
        routines_(&routines),
        isa_(&routines.isa()),
        panel_(static_cast<float*>(job.scratch) + (thread * scratch_words(tile_rows))),
        inputs_(panel_ + kPanelWords),
        accumulators_(inputs_ + (std::int64_t{tile_rows} * kPanelSteps)),
        narrow_(is_narrow(job.weights.dtype)),
        writer_(job, *isa_, panel_) {}

  void compute(const Tile& tile) {
    tile_ = tile;
    layout_ = AccumulatorLayout(*job_, tile.first_column, tile.columns);
    weights_ = weights_of(*job_, *tile.group);
    take_split();
    std::fill_n(accumulators_, (tile.rows + 1) * layout_.stride(), 0.0F);

    // Streaming sums in another order. A fixed tile height rules that out too.
    const bool few = !job_->bitwise_invariance && job_->tuning.block_m == 0 &&
                     tile.group->rows <= routines_->stream_rows;
    const bool contiguous = weights_.matrix.elements.column_stride == 1;
    if (few && contiguous && !narrow_) {
      stream_weights();
    } else if (few && contiguous && !weights_.rows_are_depth &&
               has_simple_blocks(weights_.matrix.encoding)) {
      stream_narrow_weights();
    } else {
      multiply_panels();
    }
    writer_.store(tile, layout_, accumulators_);
  }

  void publish() const { writer_.publish(); }

 private:
  /// Splits take whole steps, which are whole MX blocks.
  void take_split() {
    const int splits = job_->partials == nullptr ? 1 : job_->splits;
    const int step = block_k_or(kMxBlock);
    const std::int64_t steps = ceil_div(job_->depth, step);
    begin_ = static_cast<int>(steps * tile_.split / splits) * step;
    end_ = std::min(static_cast<int>(steps * (tile_.split + 1) / splits) * step, job_->depth);
  }

  [[nodiscard]] int block_k_or(int usual) const {
    return job_->tuning.block_k > 0 ? job_->tuning.block_k : usual;
  }

  void stream_weights() const {
    const int block_k = block_k_or(kStreamSteps * routines_->step_depth);
    for (int k = begin_; k < end_; k += block_k) {
      load_inputs(k, block_k, kStreamSteps);
      for (int column = 0; column < layout_.columns(); column += layout_.range_pitch) {
        routines_->multiply_stream(wide(weights_at(column, layout_.range_channels, k, block_k)),
                                   rows_at(column));
      }
    }
  }

  /// A narrow channel is few cache lines long, so a k-block is as deep as the rows leave room for.
  void stream_narrow_weights() const {
    if (begin_ >= end_) return;
    const int deepest = kStreamWords / tile_.rows / kMxBlock * kMxBlock;
    const int depth = end_ - begin_;
    const int block_k = block_k_or(round_up(ceil_div(depth, ceil_div(depth, deepest)), kMxBlock));
    for (int k = begin_; k < end_; k += block_k) {
      load_inputs(k, block_k, block_k);
      for (int row = 0; row < tile_.rows; ++row) {
        isa_->arrange_input(job_->weights.dtype, std::min(block_k, end_ - k),
                            inputs_ + (row * block_k));
      }
      for (int column = 0; column < layout_.columns(); column += layout_.range_pitch) {
        isa_->multiply_stream(weights_at(column, layout_.range_channels, k, block_k),
                              rows_at(column), block_k);
      }
    }
  }

  void multiply_panels() const {
    const int block_k = block_k_or(kPanelSteps * routines_->step_depth);
    for (int k = begin_; k < end_; k += block_k) {
      load_inputs(k, block_k, kPanelSteps);
      for (int column = 0; column < layout_.columns(); column += kPanelChannels) {
        const StoredBlock block = weights_at(column, kPanelChannels, k, block_k);
        if (narrow_) {
          isa_->load_panel(block, weights_.rows_are_depth, panel_);
        } else {
          routines_->load_panel(wide(block), panel_);
        }
        routines_->multiply_panel(panel_, weights_.rows_are_depth ? block.columns : block.rows,
                                  std::min(block_k, end_ - k), rows_at(column),
                                  region_of(upcoming(column, k, block_k)));
      }
    }
  }

  void load_inputs(int k, int block_k, std::int64_t pitch) const {
    const StoredMatrix input = job_->stored_input();
    const Matrix& elements = input.elements;
    const int bytes = size_of(elements.dtype);
    const int depth = std::min(block_k, end_ - k);
    for (int index = 0; index < tile_.rows; ++index) {
      int row = tile_.first_row + index;
      if (job_->slots_per_input != 0) row = job_->layout.row_slot[row] / job_->slots_per_input;
      float* words = inputs_ + (index * pitch);
      if (bytes == 1) {
        isa_->load_row(input, row, k, depth, words);
      } else {
        routines_->load_input(input.bytes() + (elements.offset(row, k) * bytes),
                              elements.column_stride, depth, words);
      }
    }
  }

  /// The weights from a column of the accumulators and from depth k on, cut at the edges of the
  /// range and of the split. Empty past the split's end.
  [[nodiscard]] StoredBlock weights_at(int column, int channels, int k, int depth) const {
    StoredBlock block{
        .matrix = &weights_.matrix,
        .row = layout_.channel_of(column),
        .rows = std::min(channels, layout_.range_channels - (column % layout_.range_pitch)),
        .column = k,
        .columns = std::clamp(end_ - k, 0, depth),
        .product = job_->product_dtype()};
    if (weights_.rows_are_depth) {
      std::swap(block.row, block.column);
      std::swap(block.rows, block.columns);
    }
    return block;
  }

  /// What to prefetch during one panel: its share of the next group of panels. Memory is fastest in
  /// long contiguous reads, so where channels are contiguous a group is several panels wide.
  [[nodiscard]] StoredBlock upcoming(int column, int k, int block_k) const {
    const int group_width = weights_.rows_are_depth ? kPrefetchChannels : kPanelChannels;
    const int in_range = column % layout_.range_pitch;
    const int in_group = in_range % group_width;
    const int width = std::min(group_width, layout_.range_pitch - (in_range - in_group));
    const int next = (column - in_group + width) % layout_.columns();
    const int share = ceil_div(block_k, width / kPanelChannels);
    const int first = k + (next == 0 ? block_k : 0) + (in_group / kPanelChannels * share);
    return weights_at(next, group_width, first, share);
  }

  [[nodiscard]] WeightBlock wide(const StoredBlock& block) const {
    const Matrix& elements = weights_.matrix.elements;
    const bool swap = weights_.rows_are_depth;
    return {.data = weights_.matrix.bytes() +
                    (elements.offset(block.row, block.column) * size_of(elements.dtype)),
            .channel_stride = swap ? elements.column_stride : elements.row_stride,
            .depth_stride = swap ? elements.row_stride : elements.column_stride,
            .channels = swap ? block.columns : block.rows,
            .depth = swap ? block.rows : block.columns};
  }

  /// None unless the block's rows are contiguous.
  [[nodiscard]] PrefetchRegion region_of(const StoredBlock& block) const {
    const Matrix& elements = weights_.matrix.elements;
    if (block.rows == 0 || block.columns == 0 || elements.column_stride != 1) return {};
    const int bytes = size_of(elements.dtype);
    const int packing = weights_.matrix.encoding.traits.packing;
    return {.data = weights_.matrix.bytes() +
                    (elements.offset(block.row, block.column / packing) * bytes),
            .stride = elements.row_stride * bytes,
            .bytes = ceil_div(block.columns, packing) * bytes,
            .count = block.rows};
  }

  [[nodiscard]] Rows rows_at(int column) const {
    return {.inputs = inputs_,
            .accumulators = accumulators_ + column,
            .accumulator_stride = layout_.stride(),
            .count = tile_.rows};
  }

  const MatmulJob* job_;
  const Routines* routines_;
  const IsaRoutines* isa_;
  float* panel_;
  float* inputs_;
  float* accumulators_;
  bool narrow_;
  TileWriter writer_;

  Tile tile_;
  AccumulatorLayout layout_;
  Weights weights_;
  int begin_ = 0;  ///< The tile's part of the depth.
  int end_ = 0;
};

struct Schedule {
  int threads = 0;
  int scratch_rows = 0;  ///< The tile height that scratch is shared out for.
  TileLimits limits;
};

Schedule schedule_for(const MatmulJob& job, Stream stream) {
  const Tuning& tuning = job.tuning;
  const int tallest = tuning.block_m > 0 ? tuning.block_m : kMaxTileRows;
  const int splits = job.partials == nullptr ? 1 : job.splits;
  if (tuning.persistent.value_or(true)) {
    stream.threads = std::max(team_size(stream, kMaxThreads, 1) - tuning.idle_sms, 1);
  }
  std::int64_t rows = 0;
  std::int64_t row_tiles = 0;
  for (const Group& group : live_groups(job.layout)) {
    // Fetching a weight takes about as long as multiplying it by this many rows.
    rows += std::max(group.rows, kMaxStreamRows);
    row_tiles += ceil_div(group.rows, tallest);
  }
  const std::int64_t matrix =
      std::min(std::int64_t{job.channels()} * job.depth, std::int64_t{1} << 31);
  const std::int64_t max_tiles = row_tiles * ceil_div(job.width, kPanelChannels) * splits;
  const int threads = static_cast<int>(
      std::clamp<std::int64_t>(max_tiles, 1,
                               std::min(team_size(stream, rows * matrix, kProductsPerThread),
                                        threads_that_fit(kMinTileRows))));

  int tile_rows = kMaxTileRows;
  while (threads > threads_that_fit(tile_rows)) tile_rows /= 2;
  const auto panels = static_cast<int>(
      std::clamp<std::int64_t>(max_tiles / (threads == 1 ? 1 : threads * kTilesPerThread), 1,
                               kMaxTileColumns / kPanelChannels));
  return {.threads = threads,
          .scratch_rows = tile_rows,
          .limits = {.rows = std::min(tile_rows, tallest),
                     .columns = panels * kPanelChannels,
                     .accumulators = accumulator_words(tile_rows),
                     .splits = splits}};
}

}  // namespace

void matmul(const MatmulJob& job, const Routines& routines, Stream stream) {
  const Schedule schedule = schedule_for(job, stream);
  const bool narrow = is_narrow(job.input.dtype) || is_narrow(job.weights.dtype);
  const Routines& chosen = narrow ? routines.isa().widened(job.product_dtype()) : routines;
  const bool walks = job.tuning.persistent.value_or(false);
  std::atomic<std::int64_t> counter = 0;
  run_team(schedule.threads, [&](int thread, int threads) {
    Worker worker(job, chosen, schedule.scratch_rows, thread);
    TileQueue queue(job, schedule.limits,
                    {.counter = walks ? nullptr : &counter, .next = thread, .step = threads});
    while (const std::optional<Tile> tile = queue.claim()) worker.compute(*tile);
    worker.publish();
  });
}

}  // namespace evenmoe::detail::cpu
