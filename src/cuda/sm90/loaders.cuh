// The warps that fill the stages: one for the weights, two for the rows and scales.
#pragma once

#include <cstddef>
#include <cstdint>

#include "cuda/ptx/async_copy.cuh"
#include "cuda/ptx/tma.cuh"
#include "cuda/sm90/channel_factor.cuh"
#include "cuda/sm90/ring.cuh"
#include "cuda/sm90/tile_queue.cuh"

namespace evenmoe::detail::sm90 {

/// The next tile is claimed this many steps before the loaders need it: enough to hide the claim.
inline constexpr int kStepsToFindTile = 3;

/// Calls fill(stage, barrier, depth) for each step of a tile, as its stage falls free.
template <class M, class Fill>
__device__ __forceinline__ void fill_stages(const Arguments& arguments, Ring<M>& ring,
                                            ptx::RingCursor<M::kStages>& cursor, Fill fill) {
#pragma unroll 1
  for (int step = 0; step < arguments.steps; ++step, cursor.advance()) {
    ring.stage_free[cursor.index].wait(cursor.phase ^ 1U);
    fill(cursor.index, ring.stage_full[cursor.index], step * M::kTile.k);
  }
}

/// Where two blocks share them, each loads every other atom and delivers it to both.
template <class M, class Queue>
__device__ void load_weights(const Arguments& arguments, Ring<M>& ring, Queue& queue) {
  constexpr int kAtoms = M::kConsumers * M::kAtoms;
  constexpr std::uint16_t kBothBlocks = 0b11;
  const int ask_at = max(0, arguments.steps - kStepsToFindTile) * M::kTile.k;
  const bool halves = arguments.pairing == Pairing::kAtoms;
  int box_bytes = M::kAtomBytes;
  if constexpr (M::kPacked) box_bytes = M::box_bytes(arguments.job);
  ptx::RingCursor<M::kStages> cursor;
  for_each_tile(queue, [&](const WorkTile tile) {
    M::prefetch(arguments, tile);
    const CUtensorMap& map =
        tile.source == WeightSource::kPool ? arguments.pool : arguments.weights;
    fill_stages(arguments, ring, cursor, [&](int stage, ptx::Mbarrier& full, int depth) {
      if (!ptx::elect_lane()) return;
      if (depth == ask_at) queue.tile_wanted.arrive();
      full.arrive_expecting(kAtoms * box_bytes);
#pragma unroll
      for (int atom = 0; atom < kAtoms; ++atom) {
        const auto corner = M::corner_of(arguments.atom_start<M>(tile, atom), depth,
                                         halves ? atom % 2 : 0, tile.weight_index);
        if (!tile.shares_weights) {
          ptx::load_box(ring.weights[stage][atom], map, corner.at, full);
        } else if (atom % 2 == arguments.rank_in_cluster()) {
          ptx::multicast_box(ring.weights[stage][atom], map, corner.at, full, kBothBlocks);
        }
      }
    });
  });
}

/// A row-loading thread's share of a tile's scales. They are too far apart for TMA.
template <class M>
class ScaleLoader {
 public:
  __device__ ScaleLoader(const Arguments& arguments, const WorkTile& tile) : job_(arguments.job) {
    if constexpr (M::kWeightScales) {
      const int atom = thread() % (M::kConsumers * M::kAtoms);
      atom_ = has_channel_scales(job_) ? &kUnitScale
                                       : job_.stored_weights(tile.source, tile.weight_index)
                                             .fp32_scale(arguments.channel_in<M>(tile, atom, 0), 0);
      asm volatile("" : "+l"(atom_));  // Or its terms are kept, and added up in every step.
    }
#pragma unroll
    for (int iteration = 0; iteration < kIterations && M::kRowScales; ++iteration) {
      const int row = (iteration * kGatherThreads) + thread();
      int source = tile.first_row + max(min(row, tile.rows - 1), 0);
      if (arguments.gathers()) source = job_.layout.row_slot[source] / job_.slots_per_input;
      rows_[iteration] = source * static_cast<unsigned>(job_.input_encoding.scales.row_stride);
    }
  }

  __device__ __forceinline__ void copy(Ring<M>& ring, int stage, int depth) const {
    if constexpr (M::kWeightScales) {
      StageScales<M>& scales = ring.scales[stage];
      const unsigned block = static_cast<unsigned>(min(depth, job_.depth - 1)) / kFp8Block;
      if (thread() < M::kConsumers * M::kAtoms) {
        const auto stride = static_cast<unsigned>(job_.weights.encoding.scales.column_stride);
        ptx::copy_word_async(ptx::shared_address(&scales.atoms[thread()]),
                             atom_ + (block * stride));
      }
      if constexpr (M::kRowScales) {
#pragma unroll
        for (int iteration = 0; iteration < kIterations; ++iteration) {
          const int row = (iteration * kGatherThreads) + thread();
          if (M::kTile.n < kGatherThreads && row >= M::kTile.n) continue;
          ptx::copy_word_async(ptx::shared_address(&scales.rows[M::scale_index(row)]),
                               static_cast<const float*>(job_.input_encoding.scales.data) +
                                   (rows_[iteration] + block));
        }
      }
    }
  }

 private:
  static constexpr int kIterations = ceil_div(M::kTile.n, kGatherThreads);

  static __device__ int thread() { return ptx::thread_index() % kGatherThreads; }

  const MatmulJob& job_;
  const float* atom_ = nullptr;
  unsigned rows_[kIterations] = {};
};

/// Rows that are already sorted take one box a step, which leaves the second warp only scales.
template <class M, class Queue>
__device__ void load_rows(const Arguments& arguments, Ring<M>& ring, Queue& queue, bool second) {
  ptx::RingCursor<M::kStages> cursor;
  for_each_tile(queue, [&](const WorkTile tile) {
    if (second && !M::kWeightScales) return;
    const ScaleLoader<M> scales(arguments, tile);
    fill_stages(arguments, ring, cursor, [&](int stage, ptx::Mbarrier& full, int depth) {
      scales.copy(ring, stage, depth);
      if (M::kWeightScales) full.arrive_after_copies();
      if (second || !ptx::elect_lane()) return;
      full.arrive_expecting(M::kLines * M::kRowBytes);
#pragma unroll
      for (int line = 0; line < M::kLines; ++line) {
        const RaggedCorner corner(depth + (line * M::kLineDepth), tile.first_row, tile.rows);
        ptx::load_box(ring.rows[stage][line], arguments.input, corner.at, full);
      }
    });
  });
}

/// TMA cannot gather, so eight threads copy each line and swizzle it themselves. Lines
/// past the tile's rows keep what they held: their accumulators are never stored.
template <class M, class Queue>
__device__ void gather_rows(const Arguments& arguments, Ring<M>& ring, Queue& queue) {
  constexpr int kPieceBytes = mma::kCoreMatrixBytes;
  constexpr int kPieces = kLineBytes / kPieceBytes;
  constexpr int kPieceDepth = M::kLineDepth / kPieces;
  constexpr int kIterations = M::kTile.n / kGatherLines;
  static_assert(kGatherLines * kLineBytes == kSwizzlePeriod, "one swizzle serves all iterations");
  const MatmulJob& job = arguments.job;
  const int line = ptx::thread_index() % kGatherThreads / kPieces;
  const int piece = ptx::thread_index() % kPieces;
  const std::uint32_t first_stage =
      ptx::shared_address(ring.rows) + (line * kLineBytes) + ((piece ^ line) * kPieceBytes);
  auto* const rows = ring.gathered_rows[line];

  ptx::RingCursor<M::kStages> cursor;
  for_each_tile(queue, [&](const WorkTile& tile) {
    const int iterations = ceil_div(tile.rows - line, kGatherLines);
#pragma unroll
    for (int first = 0; first < kIterations; first += kPieces) {
      const int iteration = first + piece;
      const int source =
          (iteration < iterations
               ? queue.slot_of(job, tile.first_row + line + (iteration * kGatherLines))
               : 0) /
          job.slots_per_input;
      if (iteration < kIterations)
        rows[iteration] = source * job.input.row_stride * size_of(M::kRowType);
    }
    const ScaleLoader<M> scales(arguments, tile);
    __syncwarp();

    const unsigned live = (1U << iterations) - 1;
#pragma unroll 1
    for (int step = 0; step < arguments.steps; ++step, cursor.advance()) {
      // A copy holds its address register until the memory system takes it. Formed after the wait,
      // the addresses would share one, and the copies would leave too slowly for the tensor cores.
      const unsigned along = (step * M::kLines * kPieces) + piece;
      const std::byte* start =
          static_cast<const std::byte*>(job.input.data) + (along * kPieceBytes);
      asm volatile("" : "+l"(start));
      const std::byte* sources[kIterations];
#pragma unroll
      for (int iteration = 0; iteration < kIterations; ++iteration) {
        sources[iteration] = start + rows[iteration];
        asm volatile("" : "+l"(sources[iteration]));
      }
      ring.stage_free[cursor.index].wait(cursor.phase ^ 1U);
#pragma unroll
      for (int ahead = 0; ahead < M::kLines; ++ahead) {
        // Past the depth the weights are zeros, but zero times a stale NaN is not.
        const bool inside = static_cast<int>(along + (ahead * kPieces)) * kPieceDepth < job.depth;
        const std::uint32_t to =
            first_stage + (((cursor.index * M::kLines) + ahead) * M::kRowBytes);
#pragma unroll
        for (int iteration = 0; iteration < kIterations; ++iteration) {
          if ((live >> iteration & 1U) == 0) continue;
          ptx::copy_or_zero_async(to + (iteration * kSwizzlePeriod),
                                  sources[iteration] + (ahead * kLineBytes), inside);
        }
      }
      scales.copy(ring, cursor.index, step * M::kTile.k);
      ring.stage_full[cursor.index].arrive_after_copies();
    }
  });
}

}  // namespace evenmoe::detail::sm90
