// A block's next tiles, in shared memory. They are those of gpu::TileScheduler without clusters.
// Finding one takes several divisions and a search, so the first warp finds 32 at a time, one in
// each lane, and the others only read them.
//
// Blocks take the tiles in turn, back and forth. Wide tiles go by descending height, in a pass over
// the groups for each class of heights, so that the blocks' shares add up alike and the last tiles
// are short.
//
// Barriers. None of its own. The table has two halves, and one is filled while the other's last
// tile is taken. So the block must meet after the table is made, and between two calls of next().
#pragma once

#include "cuda/common/tile_scheduler.cuh"
#include "cuda/sm80/shape.cuh"

namespace evenmoe::detail::sm80 {

template <class S>
class TileTable {
  static constexpr int kBatch = ptx::kWarpSize;
  static constexpr int kLaneGroups = 4;
  static constexpr int kWindow = kLaneGroups * ptx::kWarpSize;
  static constexpr int kClasses = S::kRowWarps > 1 ? 4 : 1;

 public:
  /// A tile, until 31 more have been taken.
  class Entry {
   public:
    Entry() = default;
    __device__ explicit Entry(const gpu::WorkTile& tile)
        : fields_{tile.first_row, tile.rows | (static_cast<int>(tile.source) << kSourceShift),
                  tile.weight_index, tile.channel_tile} {}

    [[nodiscard]] __device__ gpu::WorkTile tile() const {
      const int4 fields = fields_;
      return {.first_row = fields.x,
              .rows = fields.y & ((1 << kSourceShift) - 1),
              .weight_index = fields.z,
              .source = static_cast<WeightSource>(fields.y >> kSourceShift),
              .channel_tile = fields.w};
    }

   private:
    static constexpr int kSourceShift = 16;
    int4 fields_;
  };

  __device__ TileTable(const MatmulJob& job, std::byte* memory)
      : job_(job), storage_(*reinterpret_cast<Storage*>(memory)) {
    if (S::warp() == 0) fill(0, {});
  }

  __device__ __forceinline__ const Entry* next() {
    const unsigned index = taken_++;
    if (taken_ % kBatch == 0 && S::warp() == 0) fill(taken_, storage_.window);
    return &storage_.entries[index % (2 * kBatch)];
  }

 private:
  /// Of groups. The search for the next batch starts at the one where the last ended.
  struct Window {
    int first_group;
    int first_unit;
    int height_class;
  };

  struct Storage {
    Entry entries[2 * kBatch];
    Window window;
  };
  static_assert(sizeof(Storage) <= kTileTableBytes);

  static __device__ int from(int lane, int value) {
    return __shfl_sync(ptx::kAllLanes, value, lane);
  }

  static __device__ int row_tiles(int rows) {
    return static_cast<int>(ceil_div<unsigned>(rows, S::kRows));
  }
  /// By the granules that a group's tiles fall short of the full height.
  static __device__ int height_class(int rows) {
    const int tiles = row_tiles(rows);
    int found = 0;
#pragma unroll
    for (int each = 1; each < kClasses; ++each)
      found += rows <= tiles * (S::kRows - (each * kGranule)) ? 1 : 0;
    return found;
  }
  [[nodiscard]] __device__ int channel_tiles() const {
    return ceil_div(job_.channels(), S::kChannels);
  }

  /// From the block's tile `first` on.
  __device__ __forceinline__ void fill(unsigned first, Window window) const {
    const int index = static_cast<int>(first) + ptx::lane_index();
    const int place =
        index % 2 == 0 ? ptx::block_index() : ptx::block_count() - 1 - ptx::block_index();
    const int unit = place + (index * ptx::block_count());
    Group own{};
    int in_group = 0;
    while (true) {
      Group groups[kLaneGroups];
      int units = 0;
#pragma unroll
      for (int at = 0; at < kLaneGroups; ++at) {
        const int group = window.first_group + (ptx::lane_index() * kLaneGroups) + at;
        groups[at] = gpu::read_group(job_.layout, group);
      }
      const bool has_more =
          groups[kLaneGroups - 1].rows > 0 && window.first_group + kWindow < job_.layout.max_groups;
#pragma unroll
      for (Group& group : groups) {
        if (height_class(group.rows) != window.height_class) group.rows = 0;
        units += row_tiles(group.rows) * channel_tiles();
      }
      const int end = window.first_unit + gpu::running_sum(units);
      int owner = 0;
#pragma unroll
      for (int step = ptx::kWarpSize / 2; step > 0; step /= 2)
        owner += from(owner + step - 1, end) <= unit ? step : 0;
      int rest = unit - from(owner, end - units);
#pragma unroll
      for (const Group& held : groups) {
        const Group group{
            .first_row = from(owner, held.first_row),
            .rows = from(owner, held.rows),
            .weight_index = from(owner, held.weight_index),
            .source = static_cast<WeightSource>(from(owner, static_cast<int>(held.source)))};
        const int count = row_tiles(group.rows) * channel_tiles();
        if (rest >= 0 && rest < count) {
          own = group;
          in_group = rest;
        }
        rest -= count;
      }
      const bool goes_on = unit >= end && (has_more || window.height_class + 1 < kClasses);
      if (from(ptx::kWarpSize - 1, goes_on ? 1 : 0) == 0) break;
      const bool same_class = kClasses == 1 || from(ptx::kWarpSize - 1, has_more ? 1 : 0) != 0;
      window = {.first_group = same_class ? window.first_group + kWindow : 0,
                .first_unit = from(ptx::kWarpSize - 1, end),
                .height_class = window.height_class + (same_class ? 0 : 1)};
    }
    __syncwarp();
    storage_.entries[index % (2 * kBatch)] = Entry(tile_of(own, in_group));
    if (ptx::lane_index() == 0) storage_.window = window;
  }

  [[nodiscard]] __device__ gpu::WorkTile tile_of(const Group& group, unsigned unit) const {
    if (group.rows == 0) return {.channel_tile = -1};
    const unsigned tiles = row_tiles(group.rows);
    const unsigned band = gpu::band_height(ptx::block_count());
    const unsigned band_start = unit / (band * channel_tiles()) * band;
    const unsigned height = min(band, tiles - band_start);
    const unsigned in_band = unit - (band_start * channel_tiles());
    gpu::WorkTile tile{.first_row = group.first_row,
                       .weight_index = group.weight_index,
                       .source = group.source,
                       .channel_tile = static_cast<int>(in_band / height)};
    gpu::take_rows<kGranule>(tile, group.rows, static_cast<int>(band_start + (in_band % height)),
                             static_cast<int>(tiles));
    return tile;
  }

  const MatmulJob& job_;
  Storage& storage_;
  unsigned taken_ = 0;
};

}  // namespace evenmoe::detail::sm80
