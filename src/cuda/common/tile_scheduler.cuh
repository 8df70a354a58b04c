// Cuts a Layout's groups into matmul tiles and numbers them, so that no tile table is stored.
//
// A group's rows are split evenly among the fewest tiles that hold them, in steps of a granule:
// 270 rows become 136 + 134, not 160 + 110. The two blocks of a cluster take one unit of work:
// neighbouring row tiles, which share their weights, or, of a lone last one, neighbouring channel
// tiles. Units go by group, then by band of rows, then by channel tile, so the blocks running at
// one time share both operands in L2. The lone tile's units are dealt in among those of the last
// band.
#pragma once

#include <cstdint>

#include "core/layout.hpp"
#include "core/math.hpp"
#include "cuda/ptx/grid.cuh"

namespace evenmoe::detail::gpu {

struct WorkTile {
  int first_row;
  int rows;  ///< 0 for the block that an odd number of channel tiles leaves over.
  int weight_index;
  WeightSource source;
  int channel_tile;  ///< -1 past the last tile.
  bool shares_weights;

  [[nodiscard]] __device__ bool exists() const { return channel_tile >= 0; }
  /// Which the compiler cannot know. So it neither forms what depends on this ahead of the tile,
  /// nor forms it again.
  [[nodiscard]] __device__ int zero() const { return rows >> 31; }
};

/// Narrows `found` from its group's rows to those of one of the group's tiles.
template <int kGranule>
__device__ __forceinline__ void take_rows(WorkTile& found, int rows, int tile, int tiles) {
  const int granules = ceil_div(rows, kGranule);
  const int each = granules / tiles;
  const int taller = granules % tiles;
  const int begin = ((tile * each) + min(tile, taller)) * kGranule;
  found.first_row += begin;
  found.rows = min(rows - begin, (each + (tile < taller ? 1 : 0)) * kGranule);
}

/// Of the units in a band: those in flight then form a square, which reads the fewest bytes.
__device__ __forceinline__ int band_height(int units_in_flight) {
  return __float2int_rn(__fsqrt_rn(static_cast<float>(units_in_flight)));
}

/// Through L2, since a kernel may read the Layout without having waited for its predecessor.
__device__ __forceinline__ Group read_group(const Layout& layout, int index) {
  if (index >= layout.max_groups) return {};
  const int4 fields = __ldcg(reinterpret_cast<const int4*>(layout.groups + index));
  return {.first_row = fields.x,
          .rows = fields.y,
          .weight_index = fields.z,
          .source = static_cast<WeightSource>(fields.w)};
}

/// This lane's value and those of all lower lanes.
__device__ __forceinline__ int running_sum(int value) {
#pragma unroll
  for (int distance = 1; distance < ptx::kWarpSize; distance *= 2) {
    const int lower = __shfl_up_sync(ptx::kAllLanes, value, distance);
    if (ptx::lane_index() >= distance) value += lower;
  }
  return value;
}

/// All lanes of a warp use it together, each holding one group of a moving window.
template <int kTileRows, int kGranule>
class TileScheduler {
 public:
  __device__ TileScheduler(const Layout& layout, int channel_tiles, int cluster)
      : TileScheduler(layout, channel_tiles, cluster, read(layout, 0)) {}

  /// `own` is this lane's of the first groups, which may lie in any order, among empty ones, if
  /// there are no more.
  __device__ TileScheduler(const Layout& layout, int channel_tiles, int cluster, const Group& own)
      : layout_(layout),
        channel_tiles_(channel_tiles),
        cluster_(cluster),
        band_(band_height(ptx::block_count() >> (cluster - 1))),
        group_(own) {}

  [[nodiscard]] static __device__ Group read(const Layout& layout, int window) {
    return read_group(layout, window + ptx::lane_index());
  }

  /// The units of all groups.
  [[nodiscard]] __device__ int count_units() const {
    int units = 0;
#pragma unroll 4
    for (int first = 0; first < layout_.max_groups; first += ptx::kWarpSize) {
      units += units_of(read(layout_, first).rows);
    }
    return __reduce_add_sync(ptx::kAllLanes, units);
  }

  /// The tile of unit `unit` for block `rank` of the cluster. `unit` must not go down.
  __device__ WorkTile find(int unit, int rank) {
    if (end_ < 0) scan_window(0);
    unsigned beyond = __ballot_sync(ptx::kAllLanes, unit < end_);
    while (beyond == 0) {
      if (from(kLastLane, group_.rows) == 0) return {.channel_tile = -1};
      window_ += ptx::kWarpSize;
      group_ = read(layout_, window_);
      scan_window(from(kLastLane, end_));
      beyond = __ballot_sync(ptx::kAllLanes, unit < end_);
    }
    const int owner = __ffs(static_cast<int>(beyond)) - 1;
    const int rows = from(owner, group_.rows);
    const int local = unit - from(owner, end_) + units_of(rows);
    WorkTile found{
        .first_row = from(owner, group_.first_row),
        .weight_index = from(owner, group_.weight_index),
        .source = static_cast<WeightSource>(from(owner, static_cast<int>(group_.source)))};
    const Cut cut = cut_of(rows);
    const int bands = min(local / (band_ * channel_tiles_), max(cut.units - 1, 0) / band_);
    const int band_start = bands * band_;
    const int band_units = min(band_, cut.units - band_start);
    int in_band = local - (band_start * channel_tiles_);
    int tile = -1;
    if (cut.lone && band_start + band_units == cut.units) {
      const int period = (2 * band_units) + 1;
      const int pair = in_band / period;
      if (in_band == pair * period) {
        tile = cut.tiles - 1;
        found.channel_tile = (2 * pair) + rank;
      }
      in_band -= pair + 1;
    }
    if (tile < 0) {
      tile = ((band_start + (in_band % band_units)) * cluster_) + rank;
      found.channel_tile = in_band / band_units;
      found.shares_weights = cluster_ > 1;
    }
    take_rows<kGranule>(found, rows, tile, cut.tiles);
    if (found.channel_tile >= channel_tiles_) found.rows = 0;
    return found;
  }

 private:
  static constexpr int kLastLane = ptx::kWarpSize - 1;

  static __device__ int from(int lane, int value) {
    return __shfl_sync(ptx::kAllLanes, value, lane);
  }

  /// A group's row tiles, the units that they fill, and whether one is left without a partner.
  struct Cut {
    int tiles;
    int units;
    bool lone;
  };

  /// A cluster is 1 or 2.
  [[nodiscard]] __device__ Cut cut_of(int rows) const {
    const int tiles = ceil_div(rows, kTileRows);
    return {
        .tiles = tiles, .units = tiles >> (cluster_ - 1), .lone = (tiles & (cluster_ - 1)) != 0};
  }

  [[nodiscard]] __device__ int units_of(int rows) const {
    const Cut cut = cut_of(rows);
    return (cut.units * channel_tiles_) + (cut.lone ? ceil_div(channel_tiles_, 2) : 0);
  }

  __device__ void scan_window(int units_before) {
    end_ = running_sum(units_of(group_.rows)) + units_before;
  }

  const Layout& layout_;
  int channel_tiles_;
  int cluster_;
  int band_;
  Group group_;
  int window_ = 0;
  int end_ = -1;  ///< The units up to and including this lane's group.
};

}  // namespace evenmoe::detail::gpu
