// The grouped matmul's driver. One thread computes a tile from start to end:
//
//   for each stretch of the depth:
//     gather the tile's input rows and stage them as words                       (loader)
//     many rows: stage the weights a panel at a time, and multiply each panel    (micro-kernels)
//     few rows:  stream the weights through registers
//   add the bias, activate and round                                             (epilogue)
//
// A thread's scratch is [panel][staged inputs][fp32 sums]. A row of sums holds the tile's channels
// in one run, or in two where the up channels follow the gates; runs are padded to whole panels.
//
// The order in which an output is summed depends on its group's size and on the depth, never on
// the tile that it falls in. So tiles may follow the thread count, and the bits do not.
#include "cpu/matmul.hpp"

#include <algorithm>
#include <span>

#include "cpu/elements.hpp"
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
constexpr int kBandChannels = 4 * kPanelChannels;
constexpr int kTilesPerThread = 8;
constexpr std::int64_t kProductsPerThread = 1 << 19;
constexpr int kPanelWords = kPanelChannels * kPanelSteps;

constexpr int sum_words(int tile_rows) { return (tile_rows + 1) * (kTileChannels + kSumPadding); }

constexpr std::int64_t scratch_words(int tile_rows) {
  return kPanelWords + (tile_rows * kPanelSteps) + sum_words(tile_rows);
}

constexpr int threads_that_fit(int tile_rows) {
  return static_cast<int>(kMatmulScratchBytes / sizeof(float) / scratch_words(tile_rows));
}

/// Computes tiles in one thread's scratch.
class Worker {
 public:
  Worker(const MatmulJob& job, const Routines& routines, int tile_rows, int thread)
      : job_(&job),
        routines_(&routines),
        panel_(static_cast<float*>(job.scratch) + (thread * scratch_words(tile_rows))),
        inputs_(panel_ + kPanelWords),
        sums_(inputs_ + (std::int64_t{tile_rows} * kPanelSteps)),
        element_bytes_(size_of(job.input.dtype)),
        runs_(job.activation.gated && !job.activation.interleaved ? 2 : 1) {}

  void compute(const Tile& tile) {
    const int spread = job_->activation.interleaved ? 2 : 1;
    tile_ = tile;
    first_channel_ = tile.first_column * spread;
    run_channels_ = tile.columns * spread;
    run_pitch_ = round_up(run_channels_, kPanelChannels);
    sum_stride_ = (runs_ * run_pitch_) + kSumPadding;
    std::fill_n(sums_, (tile.rows + 1) * sum_stride_, 0.0F);

    const ExpertWeights& weights = job_->weights;
    const bool contiguous = weights.depth_stride == 1 || weights.channel_stride == 1;
    if (contiguous && tile.group->rows <= routines_->stream_rows) {
      stream_weights();
    } else {
      multiply_panels();
    }
    finish();
  }

 private:
  void stream_weights() const {
    const int stretch = kStreamSteps * routines_->step_depth;
    for (int k = 0; k < job_->depth; k += stretch) {
      load_inputs(k, kStreamSteps);
      for (int run = 0; run < runs_; ++run) {
        const int column = run * run_pitch_;
        routines_->multiply_stream(weights_at(column, run_channels_, k, stretch), rows_at(column));
      }
    }
  }

  void multiply_panels() const {
    const int stretch = kPanelSteps * routines_->step_depth;
    for (int k = 0; k < job_->depth; k += stretch) {
      load_inputs(k, kPanelSteps);
      for (int column = 0; column < runs_ * run_pitch_; column += kPanelChannels) {
        const WeightBlock block = weights_at(column, kPanelChannels, k, stretch);
        routines_->load_panel(block, panel_);
        routines_->multiply_panel(panel_, block.channels, block.depth, rows_at(column),
                                  upcoming(column, k, stretch));
      }
    }
  }

  void load_inputs(int k, std::int64_t steps) const {
    const Matrix& input = job_->input;
    const int depth = std::min(static_cast<int>(steps) * routines_->step_depth, job_->depth - k);
    for (int index = 0; index < tile_.rows; ++index) {
      int row = tile_.first_row + index;
      if (job_->slots_per_input != 0) row = job_->layout.row_slot[row] / job_->slots_per_input;
      routines_->load_input(element(input.data, input.offset(row, k)), input.column_stride, depth,
                            inputs_ + (index * steps));
    }
  }

  void finish() const {
    float* bias = sums_ + (tile_.rows * sum_stride_);
    for (int run = 0; job_->bias.data != nullptr && run < runs_; ++run) {
      const std::int64_t first = channel_of(run * run_pitch_);
      for (int n = 0; n < run_channels_; ++n) {
        bias[(run * run_pitch_) + n] =
            float_at(job_->bias_of(tile_.group->source), tile_.group->weight_index, first + n);
      }
    }
    const std::int64_t corner = (std::int64_t{tile_.first_row} * job_->width) + tile_.first_column;
    void* pre_activation = job_->pre_activation;
    if (pre_activation != nullptr) {
      const std::int64_t first =
          (std::int64_t{tile_.first_row} * job_->channels()) + tile_.first_column;
      pre_activation = static_cast<std::byte*>(pre_activation) + (first * element_bytes_);
    }
    routines_->finish({.sums = sums_,
                       .bias = bias,
                       .output = static_cast<std::byte*>(job_->output) + (corner * element_bytes_),
                       .pre_activation = pre_activation,
                       .sum_stride = sum_stride_,
                       .output_stride = job_->width,
                       .rows = tile_.rows,
                       .width = tile_.columns,
                       .up_column = run_pitch_,
                       .activation = job_->activation});
  }

  /// The channel of the weights that a column of the sums stands for.
  [[nodiscard]] std::int64_t channel_of(int column) const {
    return first_channel_ + (column / run_pitch_ * job_->width) + (column % run_pitch_);
  }

  /// The weights from a column of the sums and from depth k on, cut at the edges of the run and of
  /// the matrix. Empty past the end of the depth.
  [[nodiscard]] WeightBlock weights_at(int column, int channels, int k, int depth) const {
    if (k >= job_->depth) return {};
    const ExpertWeights& weights = job_->weights;
    const std::int64_t offset =
        (channel_of(column) * weights.channel_stride) + (k * weights.depth_stride);
    return {
        .data = element(job_->matrix_of(tile_.group->source, tile_.group->weight_index), offset),
        .channel_stride = weights.channel_stride,
        .depth_stride = weights.depth_stride,
        .channels = std::min(channels, run_channels_ - (column % run_pitch_)),
        .depth = std::min(depth, job_->depth - k)};
  }

  /// What to prefetch during one panel: its share of the next band of panels. Memory is fastest in
  /// long stretches, so where channels are contiguous a band is several panels wide.
  [[nodiscard]] WeightBlock upcoming(int column, int k, int stretch) const {
    const int band = job_->weights.channel_stride == 1 ? kBandChannels : kPanelChannels;
    const int in_run = column % run_pitch_;
    const int in_band = in_run % band;
    const int width = std::min(band, run_pitch_ - (in_run - in_band));
    const int next = (column - in_band + width) % (runs_ * run_pitch_);
    const int share = ceil_div(stretch, width / kPanelChannels);
    const int first = k + (next == 0 ? stretch : 0) + (in_band / kPanelChannels * share);
    return weights_at(next, band, first, share);
  }

  [[nodiscard]] Rows rows_at(int column) const {
    return {
        .inputs = inputs_, .sums = sums_ + column, .sum_stride = sum_stride_, .count = tile_.rows};
  }

  [[nodiscard]] const void* element(const void* base, std::int64_t offset) const {
    return static_cast<const std::byte*>(base) + (offset * element_bytes_);
  }

  const MatmulJob* job_;
  const Routines* routines_;
  float* panel_;
  float* inputs_;
  float* sums_;
  int element_bytes_;
  int runs_;

  Tile tile_;
  int first_channel_ = 0;
  int run_channels_ = 0;
  int run_pitch_ = 0;
  std::int64_t sum_stride_ = 0;
};

struct Schedule {
  int threads = 0;
  TileLimits limits;
};

Schedule schedule_for(const MatmulJob& job, Stream stream) {
  std::int64_t rows = 0;
  std::int64_t row_tiles = 0;
  for (const Group& group : std::span(job.layout.groups, job.layout.max_groups)) {
    if (group.rows == 0) break;
    // Fetching a weight takes about as long as multiplying it by this many rows.
    rows += std::max(group.rows, kMaxStreamRows);
    row_tiles += ceil_div(group.rows, kMaxTileRows);
  }
  const std::int64_t matrix =
      std::min(std::int64_t{job.channels()} * job.depth, std::int64_t{1} << 31);
  const std::int64_t most_tiles = row_tiles * ceil_div(job.width, kPanelChannels);
  const int threads = static_cast<int>(
      std::clamp<std::int64_t>(most_tiles, 1,
                               std::min(team_size(stream, rows * matrix, kProductsPerThread),
                                        threads_that_fit(kMinTileRows))));

  int tile_rows = kMaxTileRows;
  while (threads > threads_that_fit(tile_rows)) tile_rows /= 2;
  const auto panels = static_cast<int>(
      std::clamp<std::int64_t>(most_tiles / (threads == 1 ? 1 : threads * kTilesPerThread), 1,
                               kMaxTileColumns / kPanelChannels));
  return {.threads = threads,
          .limits = {
              .rows = tile_rows, .columns = panels * kPanelChannels, .sums = sum_words(tile_rows)}};
}

}  // namespace

void matmul(const MatmulJob& job, const Routines& routines, Stream stream) {
  const Schedule schedule = schedule_for(job, stream);
  std::atomic<std::int64_t> counter = 0;
  run_team(schedule.threads, [&](int thread, int /*threads*/) {
    Worker worker(job, routines, schedule.limits.rows, thread);
    TileQueue queue(job, schedule.limits, counter);
    while (const std::optional<Tile> tile = queue.claim()) worker.compute(*tile);
  });
}

}  // namespace evenmoe::detail::cpu
