// The Layout: which rows belong to which expert.
//
// Slot s = t * K + j is pick j of token t. Sorting the live slots stably by expert numbers the
// rows. Everything here lives on the device, and its size depends on shapes alone.
#pragma once

#include <algorithm>
#include <cstdint>

#include "core/portability.hpp"

namespace evenmoe::detail {

/// Row and slot numbers are int32, with room for kernels to step past the end.
inline constexpr std::int64_t kMaxRows = (std::int64_t{1} << 31) - (std::int64_t{1} << 20);

/// Keeps every product of a row number and a width, in bytes, inside 64 bits.
inline constexpr std::int64_t kMaxWidth = std::int64_t{1} << 24;

/// The pool holds replicas of other ranks' experts.
enum class WeightSource : std::int32_t { kParameters, kPool };

/// A run of rows that share one weight matrix. Sixteen bytes, so that one load reads it.
struct alignas(16) Group {
  std::int32_t first_row;
  std::int32_t rows;  ///< Without padding.
  std::int32_t weight_index;
  WeightSource source;
};

/// Two matmuls on one Layout may overlap.
inline constexpr int kClaimCounters = 2;

struct Layout {
  /// The non-empty groups by ascending row; then, up to max_groups, empty ones whose first_row is
  /// the padded end of the last.
  Group* groups = nullptr;
  /// The slot of each row; padding rows are left unwritten. May be null if nothing gathers.
  std::int32_t* row_slot = nullptr;
  std::int32_t* slot_row = nullptr;  ///< The row of each slot, -1 if skipped. May be null.
  /// Counters with which GPU matmuls deal out their tiles; zero between matmuls. May be null.
  std::uint32_t* claims = nullptr;
  std::int32_t max_groups = 0;
  std::int32_t padding = 1;  ///< Every group starts at a multiple of this.

  /// Null for a row of no group.
  [[nodiscard]] EVENMOE_HOST_DEVICE const Group* group_of(int row) const {
    int first = 0;
    for (int count = max_groups; count > 1; count -= count / 2) {
      if (groups[first + (count / 2)].first_row <= row) first += count / 2;
    }
    const Group& group = groups[first];
    return row >= group.first_row && row - group.first_row < group.rows ? &group : nullptr;
  }

  // Each group is cut into blocks of `height` rows. Their numbers start at one that the group's own
  // entry gives, so no sum over the groups is needed; and some numbers have no rows.

  [[nodiscard]] int max_blocks(int max_rows, int height) const {
    return (max_rows / height) + max_groups;
  }
  [[nodiscard]] EVENMOE_HOST_DEVICE int first_block(int group, int height) const {
    return (groups[group].first_row / height) + group;
  }
  /// `group` is the last whose first_block() is at most `index`.
  [[nodiscard]] EVENMOE_HOST_DEVICE Group block_in(int group, int index, int height) const {
    Group block = groups[group];
    const std::int64_t skipped = std::int64_t{index - first_block(group, height)} * height;
    if (skipped < 0 || skipped >= block.rows) return {};
    block.first_row += static_cast<int>(skipped);
    block.rows -= static_cast<int>(skipped);
    if (block.rows > height) block.rows = height;
    return block;
  }
  [[nodiscard]] Group block(int index, int height) const {
    int group = 0;
    for (int count = max_groups; count > 1; count -= count / 2) {
      if (first_block(group + (count / 2), height) <= index) group += count / 2;
    }
    return block_in(group, index, height);
  }
};

constexpr std::int32_t max_groups(std::int64_t slots, std::int64_t experts) {
  return static_cast<std::int32_t>(std::min(slots, experts));
}

/// An upper bound on a matmul's units of work, whatever the routing.
constexpr std::int64_t max_units(const Layout& layout, int rows, int unit_rows, int channel_tiles) {
  return (std::int64_t{layout.max_groups} + ((rows - layout.max_groups) / unit_rows)) *
         channel_tiles;
}

}  // namespace evenmoe::detail
