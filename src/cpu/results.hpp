// What becomes of a matmul's accumulators.
#pragma once

#include <cstdint>

#include "core/jobs/forward.hpp"
#include "cpu/encoder.hpp"
#include "cpu/routines.hpp"
#include "cpu/tiles.hpp"

namespace evenmoe::detail::cpu {

/// Where the channels behind some columns of the output lie in a row of accumulators: in one range,
/// or in two where the up channels follow the gates. Ranges are padded to whole panels.
struct AccumulatorLayout {
  AccumulatorLayout() = default;
  AccumulatorLayout(const MatmulJob& job, int first_column, int columns)
      : spread(job.activation.interleaved ? 2 : 1),
        ranges(job.in_halves() ? 2 : 1),
        first_channel(first_column * spread),
        range_channels(columns * spread),
        range_pitch(round_up(range_channels, kPanelChannels)),
        range_distance(job.width) {}

  /// The channel of the weights that a column of the accumulators stands for.
  [[nodiscard]] int channel_of(int column) const {
    return first_channel + (column / range_pitch * range_distance) + (column % range_pitch);
  }
  [[nodiscard]] int columns() const { return ranges * range_pitch; }
  [[nodiscard]] std::int64_t stride() const { return columns() + kAccumulatorPadding; }

  int spread = 1;  ///< Channels of a range for each column of the output.
  int ranges = 1;
  int first_channel = 0;
  int range_channels = 0;
  int range_pitch = 0;
  int range_distance = 0;
};

/// Lays a group's bias out like a row of accumulators. Does nothing if the job has none.
void load_bias(const MatmulJob& job, const Group& group, const AccumulatorLayout& layout,
               float* bias);

/// The job's terms for one row.
Factors factors_of(const MatmulJob& job, int row);

/// One thread's stores of finished tiles.
class TileWriter {
 public:
  /// `spare` has room for three rows of the widest tile.
  TileWriter(const MatmulJob& job, const IsaRoutines& routines, float* spare);

  /// The tile's rows of accumulators are followed by one of zeros.
  void store(const Tile& tile, const AccumulatorLayout& layout, float* accumulators);

  void publish() const { encoder_.publish(); }

 private:
  void store_partials(const Tile& tile, const AccumulatorLayout& layout,
                      const float* accumulators) const;
  void store_rows(Epilogue epilogue, int row, int column);

  const MatmulJob* job_;
  RowEncoder encoder_;
  bool encoded_;  ///< Results pass through `spare_` in fp32, and then through the encoder.
  void (*finish_)(const Epilogue& epilogue);
  float* spare_;
};

}  // namespace evenmoe::detail::cpu
