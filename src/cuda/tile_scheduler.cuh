// Cuts a Layout's groups into matmul tiles and numbers them, so that no tile table is stored.
//
// A group's rows are split evenly among the fewest tiles that hold them, in steps of a granule:
// 270 rows become 136 + 134, not 160 + 110. The two blocks of a cluster take one unit of work:
// neighbouring row tiles, which share their weights, or, of a group that fits one tile,
// neighbouring channel tiles. Units go by group, then by band of rows, then by channel tile, so the
// blocks running at one time share both operands in L2.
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
};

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
        band_(rounded_root(ptx::block_count() >> (cluster - 1))),
        group_(own) {}

  /// Through L2, since a kernel may read the Layout without having waited for its predecessor.
  [[nodiscard]] static __device__ Group read(const Layout& layout, int window) {
    const int index = window + ptx::lane_index();
    if (index >= layout.max_groups) return {};
    const int4 fields = __ldcg(reinterpret_cast<const int4*>(layout.groups + index));
    return {.first_row = fields.x,
            .rows = fields.y,
            .weight_index = fields.z,
            .source = static_cast<WeightSource>(fields.w)};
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
    if (rows <= kTileRows) {
      found.channel_tile = (local * cluster_) + rank;
      found.rows = found.channel_tile < channel_tiles_ ? rows : 0;
      return found;
    }

    const int units = per_cluster(ceil_div(rows, kTileRows));
    const int band_start = local / (band_ * channel_tiles_) * band_;
    const int band_units = min(band_, units - band_start);
    const int in_band = local - (band_start * channel_tiles_);
    const int channel_tile = in_band / band_units;
    const int row_unit = band_start + (in_band % band_units);

    const int tiles = units * cluster_;
    const int tile = (row_unit * cluster_) + rank;
    const int granules = ceil_div(rows, kGranule);
    const int each = granules / tiles;
    const int taller = granules % tiles;
    const int begin = ((tile * each) + min(tile, taller)) * kGranule;
    found.first_row += begin;
    found.rows = min(rows - begin, (each + (tile < taller ? 1 : 0)) * kGranule);
    found.channel_tile = channel_tile;
    found.shares_weights = cluster_ > 1;
    return found;
  }

 private:
  static constexpr int kLastLane = ptx::kWarpSize - 1;

  static __device__ int rounded_root(int value) {
    return __float2int_rn(__fsqrt_rn(static_cast<float>(value)));
  }

  static __device__ int from(int lane, int value) {
    return __shfl_sync(ptx::kAllLanes, value, lane);
  }

  /// A cluster is 1 or 2.
  [[nodiscard]] __device__ int per_cluster(int tiles) const {
    return (tiles + cluster_ - 1) >> (cluster_ - 1);
  }

  [[nodiscard]] __device__ int units_of(int rows) const {
    const int row_tiles = ceil_div(rows, kTileRows);
    return row_tiles == 1 ? per_cluster(channel_tiles_) : per_cluster(row_tiles) * channel_tiles_;
  }

  __device__ void scan_window(int units_before) {
    end_ = units_of(group_.rows);
#pragma unroll
    for (int distance = 1; distance < ptx::kWarpSize; distance *= 2) {
      const int lower = __shfl_up_sync(ptx::kAllLanes, end_, distance);
      if (ptx::lane_index() >= distance) end_ += lower;
    }
    end_ += units_before;
  }

  const Layout& layout_;
  int channel_tiles_;
  int cluster_;
  /// Row units in a band: the units in flight form a square, which reads the fewest bytes.
  int band_;
  Group group_;
  int window_ = 0;
  int end_ = -1;  ///< The units up to and including this lane's group.
};

}  // namespace evenmoe::detail::gpu
