// An adapter's update, as further steps of a tile. Each takes kUpdateDepth of the rank: a box of
// the factor in the place of each atom's weights, and the tile's rows at that rank in the place of
// its own. The factor goes through registers, since each mainloop has its own order of channels.
//
// The barriers are those of any step, and count the same arrivals.
#pragma once

#include <cstddef>
#include <cstdint>

#include "cuda/ptx/fragments.cuh"
#include "cuda/sm90/ring.cuh"

namespace evenmoe::detail::sm90 {

inline constexpr int kFactorBoxBytes = kAtomChannels * kUpdateDepth * 2;

/// Calls fill(stage, barrier, first of the rank) for each of a tile's steps of the update.
template <class M, class Fill>
__device__ __forceinline__ void fill_update_stages(const Arguments& arguments, Ring<M>& ring,
                                                   ptx::RingCursor<M::kStages>& cursor, Fill fill) {
  if constexpr (M::kMayUpdate) {
#pragma unroll 1
    for (int step = 0; step < arguments.update_steps; ++step, cursor.advance()) {
      ring.stage_free[cursor.index].wait(cursor.phase ^ 1U);
      fill(cursor.index, ring.stage_full[cursor.index], step * kUpdateDepth);
    }
  }
}

/// By the warp that loads the weights.
template <class M>
__device__ __forceinline__ void load_factor(const Arguments& arguments, Ring<M>& ring,
                                            ptx::RingCursor<M::kStages>& cursor,
                                            const WorkTile& tile) {
  constexpr int kAtoms = M::kConsumers * M::kAtoms;
  static_assert(M::kAtomBytes >= kFactorBoxBytes && M::kAtomBytes % kLineBytes == 0);
  fill_update_stages(arguments, ring, cursor, [&](int stage, ptx::Mbarrier& full, int first) {
    if (!ptx::elect_lane()) return;
    const bool by_rank = arguments.job.update.rank_stride == 1;
    full.arrive_expecting(kAtoms * kFactorBoxBytes);
#pragma unroll 1
    for (int atom = 0; atom < kAtoms; ++atom) {
      const int channel = arguments.atom_start<M>(tile, atom);
      const std::int32_t corner[] = {by_rank ? first : channel, by_rank ? channel : first,
                                     arguments.pairing == Pairing::kAtoms ? atom % 2 : 0,
                                     tile.weight_index};
      ptx::load_box(ring.weights[stage][atom],
                    tile.source == WeightSource::kPool ? arguments.pool_factor : arguments.factor,
                    corner, full);
    }
  });
}

/// By the warps that load the rows.
template <class M>
__device__ __forceinline__ void load_update_rows(const Arguments& arguments, Ring<M>& ring,
                                                 ptx::RingCursor<M::kStages>& cursor,
                                                 const WorkTile& tile) {
  fill_update_stages(arguments, ring, cursor, [&](int stage, ptx::Mbarrier& full, int first) {
    const bool leads = ptx::thread_index() % kGatherThreads == 0;
    if (arguments.gathers() ? !leads : kCopiesScales<M>) full.arrive();
    if (!leads) return;
    if (arguments.gathers()) ptx::fence_shared_for_async();
    full.arrive_expecting(M::kRowBytes);
    const RaggedCorner corner(first, tile.first_row, tile.rows);
    ptx::load_box(ring.rows[stage][0], arguments.update_rows, corner.at, full);
  });
}

/// A channel's two elements from an even place in the step's rank on.
__device__ __forceinline__ std::uint32_t factor_pair(const std::byte* box, bool by_rank,
                                                     int channel, int depth) {
  if (by_rank)
    return reinterpret_cast<const std::uint32_t*>(box)[((channel * kUpdateDepth) + depth) / 2];
  const auto at = [&](int line) -> std::uint32_t {
    return reinterpret_cast<const std::uint16_t*>(
        box)[(line * kLineElements) + (channel ^ (line % 8 * 8))];
  };
  return at(depth) | (at(depth + 1) << 16);
}

/// A mainloop that scales each step keeps its accumulators in any registers, so no wgmma may.
template <class M>
__device__ __forceinline__ void add_product(float (&accumulators)[M::kAccumulators],
                                            const std::uint32_t (&fragments)[4],
                                            std::uint64_t rows) {
  float partial[M::kAccumulators];
  float (&sums)[M::kAccumulators] = M::kWeightScales ? partial : accumulators;
  ptx::begin_wgmma();
  ptx::wgmma<M::kTile.n, M::kType>(sums, fragments, rows, !M::kWeightScales);
  ptx::commit_wgmma();
  ptx::wait_for_wgmma<0>();
  pin<M::kAccumulators>(sums);
#pragma unroll
  for (int at = 0; M::kWeightScales && at < M::kAccumulators; ++at) accumulators[at] += partial[at];
}

/// These few products take the tile's whole height, and go one at a time: in the fullest tiles, a
/// second's fragments would have all wgmmas serialised.
template <class M, class Stages>
__device__ __forceinline__ void add_step(Accumulators<M>& accumulators, const Stages& stages,
                                         const ConsumerLane& own) {
  const bool by_rank = own.arguments.job.update.rank_stride == 1;
#pragma unroll
  for (int atom = 0; atom < M::kAtoms; ++atom) {
    std::uint32_t fragments[4];
#pragma unroll
    for (int index = 0; index < 4; ++index) {
      const int channel = M::channel_of(own, atom, index % 2);
      fragments[index] =
          factor_pair(stages.weights() + (channel / kAtomChannels * M::kAtomBytes), by_rank,
                      channel % kAtomChannels, (index / 2 * 8) + (own.lane % 4 * 2));
      ptx::pin(fragments[index]);
    }
    add_product<M>(accumulators[atom], fragments, stages.rows());
  }
}

/// Where the rows are wgmma's A, a warp's accumulators lie as mma.sync's do. The product is formed
/// apart, for the bits of add_product(). The factor's lines run along the rank, as in any forward
/// pass.
template <class M, class Stages>
__device__ __forceinline__ void add_unswapped_step(Accumulators<M>& accumulators,
                                                   const Stages& stages, const ConsumerLane& own) {
  constexpr int kBands = M::kTile.n / M::kGranule;
  constexpr int kPieces = kAtomChannels / ptx::kMmaSync.n();
  constexpr int kFactorLine = kFactorBoxBytes / kAtomChannels;
  const int lane = own.lane;
  std::uint32_t rows[kBands][4];
#pragma unroll
  for (int band = 0; band < kBands; ++band) {
    const int row = (band * M::kGranule) + (own.warp * ptx::kMmaSync.m()) + (lane % 16);
    ptx::load_matrices<false>(rows[band], ptx::shared_address(stages.row_lines()) +
                                              (row * kLineBytes) +
                                              (((lane / 16) ^ (lane % 8)) * mma::kCoreMatrixBytes));
  }
  const std::uint32_t first = ptx::shared_address(stages.weights()) +
                              (((lane / 16 * 8) + (lane % 8)) * kFactorLine) +
                              (lane / 8 % 2 * mma::kCoreMatrixBytes);
#pragma unroll
  for (int pair = 0; pair < M::kAtoms * kPieces; pair += 2) {
    const int atom = pair / kPieces;
    std::uint32_t factor[4];
    ptx::load_matrices<false>(factor, first + (atom * M::kAtomBytes) +
                                          (pair % kPieces * ptx::kMmaSync.n() * kFactorLine));
#pragma unroll
    for (int index = 0; index < 2 * kBands; ++index) {
      const int band = index / 2;
      const int side = index % 2;
      float partial[4] = {};
      ptx::mma_sync<M::kType>(partial, rows[band], factor[2 * side], factor[(2 * side) + 1]);
#pragma unroll
      for (int at = 0; at < 4; ++at)
        accumulators[atom][(4 * ((band * kPieces) + (pair % kPieces) + side)) + at] += partial[at];
    }
  }
}

/// By a consumer, after the mainloop.
template <class M, class Stages>
__device__ __forceinline__ void add_update(Accumulators<M>& accumulators, Stages& stages,
                                           const ConsumerLane& own) {
#pragma unroll 1
  for (int step = 0; step < stages.update_steps(); ++step) {
    stages.acquire();
    if constexpr (M::kConfig.unswapped()) {
      add_unswapped_step<M>(accumulators, stages, own);
    } else {
      add_step<M>(accumulators, stages, own);
    }
    __syncwarp();
    stages.advance();
    stages.release(stages.steps() + step);
  }
}

}  // namespace evenmoe::detail::sm90
