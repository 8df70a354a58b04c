// How a grouped matmul is cut into tiles, and how threads claim them.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <optional>
#include <utility>

#include "core/jobs/forward.hpp"
#include "core/math.hpp"
#include "cpu/routines.hpp"

namespace evenmoe::detail::cpu {

/// Keeps the rows of a tile's accumulators out of each other's cache sets.
inline constexpr int kAccumulatorPadding = 16;

/// Some rows of one group by some columns of the output, over one split of the depth.
struct Tile {
  const Group* group = nullptr;
  int first_row = 0;
  int rows = 0;
  int first_column = 0;
  int columns = 0;
  int split = 0;
};

struct TileLimits {
  int rows = 0;
  int columns = 0;       ///< Whole panels.
  int accumulators = 0;  ///< The floats that hold a tile's accumulators and one more row, the bias.
  int splits = 1;
};

/// A thread's tile numbers: from a shared counter, so that a slow core or a crowded expert holds
/// nobody up; or, without one, a fixed walk.
struct TileNumbers {
  std::atomic<std::int64_t>* counter = nullptr;
  std::int64_t next = 0;
  int step = 1;

  std::int64_t draw() {
    if (counter != nullptr) return counter->fetch_add(1, std::memory_order_relaxed);
    return std::exchange(next, next + step);
  }
};

/// One thread's view of the tiles, which are numbered by group, then row, column and split.
class TileQueue {
 public:
  TileQueue(const MatmulJob& job, TileLimits limits, TileNumbers numbers)
      : job_(&job), numbers_(numbers), limits_(limits) {}

  std::optional<Tile> claim() {
    const std::int64_t number = numbers_.draw();
    while (number >= end_) {
      if (!enter_next_group()) return std::nullopt;
    }
    const std::int64_t place = (number - begin_) / limits_.splits;
    const int row = static_cast<int>(place / column_tiles_) * rows_;
    const int column = static_cast<int>(place % column_tiles_) * columns_;
    return Tile{.group = group_,
                .first_row = group_->first_row + row,
                .rows = std::min(rows_, group_->rows - row),
                .first_column = column,
                .columns = std::min(columns_, job_->width - column),
                .split = static_cast<int>((number - begin_) % limits_.splits)};
  }

 private:
  /// Cuts the group evenly. The fewer its rows, the wider its tiles.
  bool enter_next_group() {
    const Layout& layout = job_->layout;
    if (next_group_ == layout.max_groups || layout.groups[next_group_].rows == 0) return false;
    group_ = &layout.groups[next_group_++];
    rows_ = ceil_div(group_->rows, ceil_div(group_->rows, limits_.rows));
    const int room = ((limits_.accumulators / (rows_ + 1)) - kAccumulatorPadding) /
                     (job_->activation.gated ? 2 : 1);
    const int widest = std::min(limits_.columns, room / kPanelChannels * kPanelChannels);
    columns_ = round_up(ceil_div(job_->width, ceil_div(job_->width, widest)), kPanelChannels);
    column_tiles_ = ceil_div(job_->width, columns_);
    begin_ = end_;
    end_ += std::int64_t{ceil_div(group_->rows, rows_)} * column_tiles_ * limits_.splits;
    return true;
  }

  const MatmulJob* job_;
  TileNumbers numbers_;
  TileLimits limits_;
  const Group* group_ = nullptr;
  std::int64_t begin_ = 0;  ///< The numbers of group_'s tiles.
  std::int64_t end_ = 0;
  int next_group_ = 0;
  int rows_ = 0;
  int columns_ = 0;
  int column_tiles_ = 0;
};

}  // namespace evenmoe::detail::cpu
