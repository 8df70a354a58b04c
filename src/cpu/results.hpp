// What becomes of a matmul's sums.
#pragma once

#include <cstdint>

#include "core/jobs/forward.hpp"
#include "cpu/encoder.hpp"
#include "cpu/routines.hpp"
#include "cpu/tiles.hpp"

namespace evenmoe::detail::cpu {

/// Where the channels behind some columns of the output lie in a row of sums: in one run, or in two
/// where the up channels follow the gates. Runs are padded to whole panels.
struct SumLayout {
  SumLayout() = default;
  SumLayout(const MatmulJob& job, int first_column, int columns)
      : spread(job.activation.interleaved ? 2 : 1),
        runs(job.activation.gated && !job.activation.interleaved ? 2 : 1),
        first_channel(first_column * spread),
        run_channels(columns * spread),
        run_pitch(round_up(run_channels, kPanelChannels)),
        run_distance(job.width) {}

  /// The channel of the weights that a column of the sums stands for.
  [[nodiscard]] int channel_of(int column) const {
    return first_channel + (column / run_pitch * run_distance) + (column % run_pitch);
  }
  [[nodiscard]] int columns() const { return runs * run_pitch; }
  [[nodiscard]] std::int64_t stride() const { return columns() + kSumPadding; }

  int spread = 1;  ///< Channels of a run for each column of the output.
  int runs = 1;
  int first_channel = 0;
  int run_channels = 0;
  int run_pitch = 0;
  int run_distance = 0;
};

/// Lays a group's bias out like a row of sums. Does nothing if the job has none.
void load_bias(const MatmulJob& job, const Group& group, const SumLayout& layout, float* bias);

/// The job's terms for one row.
Factors factors_of(const MatmulJob& job, int row);

/// One thread's stores of finished tiles.
class TileWriter {
 public:
  /// `spare` has room for three rows of the widest tile.
  TileWriter(const MatmulJob& job, const IsaRoutines& routines, float* spare);

  /// The tile's rows of sums are followed by one of zeros.
  void store(const Tile& tile, const SumLayout& layout, float* sums);

  void publish() const { encoder_.publish(); }

 private:
  void store_partials(const Tile& tile, const SumLayout& layout, const float* sums) const;
  void store_rows(Epilogue epilogue, int row, int column);

  const MatmulJob* job_;
  RowEncoder encoder_;
  bool encoded_;  ///< Results pass through `spare_` in fp32, and then through the encoder.
  void (*finish_)(const Epilogue& epilogue);
  float* spare_;
};

}  // namespace evenmoe::detail::cpu
