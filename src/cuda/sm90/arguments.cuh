// What every warp of a Hopper matmul is told. An epilogue has arguments of its own besides.
#pragma once

#include <cuda.h>

#include "core/jobs/forward.hpp"
#include "cuda/common/tile_scheduler.cuh"
#include "cuda/sm90/tensor_maps.hpp"
#include "cuda/sm90/tiles.hpp"

namespace evenmoe::detail::sm90 {

using gpu::WorkTile;

struct Arguments {
  CUtensorMap weights;
  CUtensorMap pool;   ///< Unused on one device.
  CUtensorMap input;  ///< Unused when the rows are gathered.
  // For the job's update, if it has one.
  CUtensorMap factor;
  CUtensorMap pool_factor;
  CUtensorMap update_rows;
  MatmulJob job;
  Pairing pairing;
  int steps;         ///< Of depth, for each tile.
  int update_steps;  ///< That follow those.
  int channel_tiles;
  int cluster;
  bool streams_weights;  ///< They are the first to leave L2.

  /// The first of the weights' channels that a tile's atom takes, or of its output columns if the
  /// atoms are gates and ups.
  template <class M>
  [[nodiscard]] __device__ int atom_start(const WorkTile& tile, int atom) const {
    const int index = (tile.channel_tile * M::kConsumers * M::kAtoms) + atom;
    return (pairing == Pairing::kAtoms ? index / 2 : index) * kAtomChannels;
  }
  /// The weights' channel behind an output column's gate (half 0) or up.
  [[nodiscard]] __device__ int channel_of(int column, int half) const {
    return job.activation.interleaved ? (2 * column) + half : column + (half * job.width);
  }
  /// The weights' channel in a row of a tile's atom, in the standard layout. Past the last, that.
  template <class M>
  [[nodiscard]] __device__ int channel_in(const WorkTile& tile, int atom, int row) const {
    const int index = atom_start<M>(tile, atom) + row;
    return min(pairing == Pairing::kAtoms ? channel_of(index, atom % 2) : index,
               job.channels() - 1);
  }
  [[nodiscard]] __device__ bool gathers() const { return job.slots_per_input > 0; }
  [[nodiscard]] __device__ int rank_in_cluster() const {
    return ptx::block_index() & (cluster - 1);
  }
};

}  // namespace evenmoe::detail::sm90
