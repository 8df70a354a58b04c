#pragma once

#include <optional>

namespace evenmoe {

/// How a grouped matmul is launched. None of this changes a result beyond rounding. What is left
/// at 0, or empty, the library chooses. On the CPU, processors are threads.
struct Tuning {
  int block_m = 0;           ///< Rows in a tile: 16, 32, 64 or 128.
  int block_k = 0;           ///< Depth of a step: 32, 64 or 128.
  int num_stages = 0;        ///< Steps in flight on a GPU: 2 to 4.
  int epilogue_subtile = 0;  ///< A tile is stored in 1, 2 or 4 slices of columns.
  /// A grid of min(processors - idle_sms, tiles) that walks the tiles, or else a block a tile.
  std::optional<bool> persistent = std::nullopt;
  int idle_sms = 0;         ///< Processors that a persistent grid leaves to other work.
  bool allow_tf32 = false;  ///< Lets a GPU round fp32 operands to TF32.
};

}  // namespace evenmoe
