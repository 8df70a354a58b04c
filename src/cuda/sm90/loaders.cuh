// The warps that fill the stages: one for the weights, two for the rows and scales. Rows that
// are not yet sorted take gather.cuh.
#pragma once

#include <cstddef>
#include <cstdint>

#include "cuda/operands/channel_factor.cuh"
#include "cuda/ptx/async_copy.cuh"
#include "cuda/ptx/tma.cuh"
#include "cuda/sm90/ring.cuh"
#include "cuda/sm90/tile_queue.cuh"
#include "cuda/sm90/update.cuh"

namespace evenmoe::detail::sm90 {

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
        std::byte* const to = ring.weights[stage][atom];
        if (tile.shares_weights) {
          if (atom % 2 == arguments.rank_in_cluster())
            ptx::multicast_box(to, map, corner.at, full, kBothBlocks);
        } else if (arguments.streams_weights) {
          ptx::stream_box(to, map, corner.at, full);
        } else {
          ptx::load_box(to, map, corner.at, full);
        }
      }
    });
    load_factor(arguments, ring, cursor, tile);
  });
}

/// A row-loading thread's share of a tile's scales. They are too far apart for TMA.
template <class M>
class ScaleLoader {
 public:
  __device__ ScaleLoader(const Arguments& arguments, const WorkTile& tile, int place)
      : job_(arguments.job), place_(place) {
    if constexpr (M::kOperands == Operands::kMxfp4ByFp8) {
      const packed::Layout& layout = job_.weights.encoding.packed;
      const int in_tile = thread() * 4;
      const int channel =
          arguments.channel_in<M>(tile, in_tile / kAtomChannels, in_tile % kAtomChannels);
      atom_ = reinterpret_cast<const float*>(
          static_cast<const std::byte*>(job_.matrix_of(tile.source, tile.weight_index)) +
          layout.row_entry(channel / 4 * 4));
    }
    if constexpr (M::kWeightScales) {
      const int atom = thread() % (M::kConsumers * M::kAtoms);
      atom_ = has_channel_scales(job_) ? &kUnitScale
                                       : job_.stored_weights(tile.source, tile.weight_index)
                                             .fp32_scale(arguments.channel_in<M>(tile, atom, 0), 0);
      asm volatile("" : "+l"(atom_));  // Or its terms are kept, and added up in every step.
    }
#pragma unroll
    for (int iteration = 0; iteration < kIterations && (M::kRowScales || M::kTileTerms);
         ++iteration) {
      const int row = (iteration * kGatherThreads) + thread();
      int source = tile.first_row + max(min(row, tile.rows - 1), 0);
      if (arguments.gathers()) source = job_.layout.row_slot[source] / job_.slots_per_input;
      rows_[iteration] = source * static_cast<unsigned>(job_.input_encoding.scales.row_stride);
    }
  }

  __device__ __forceinline__ void copy(Ring<M>& ring, int stage, int depth) const {
    if constexpr (M::kTileTerms) {
      if (depth > 0) return;
      auto& terms = ring.terms[place_];
      if (M::kOperands == Operands::kMxfp4ByFp8)
        ptx::copy_word_async(ptx::shared_address(&terms.max_scales[thread() * 4]), atom_);
#pragma unroll
      for (int iteration = 0; iteration < kIterations; ++iteration) {
        const int row = (iteration * kGatherThreads) + thread();
        if (row >= M::kTile.n) continue;
        ptx::copy_word_async(
            ptx::shared_address(&terms.row_scales[row]),
            static_cast<const float*>(job_.input_encoding.scales.data) + rows_[iteration]);
      }
    }
    if constexpr (M::kWeightScales) {
      StageScales<M>& scales = ring.scales[stage];
      // A step past the depth is the second of a tile that has only one of its own.
      const unsigned block = depth < job_.depth ? static_cast<unsigned>(depth) / kFp8Block : 0;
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
          const int index = M::scale_index(thread()) + M::scale_index(iteration * kGatherThreads);
          ptx::copy_word_async(ptx::shared_address(&scales.rows[index]),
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
  int place_;                    ///< The tile's, in the queue.
  const float* atom_ = nullptr;  ///< An atom's scales, or four channels' largest.
  unsigned rows_[kIterations] = {};
};

/// Rows that are already sorted take one box a step, which leaves the second warp only scales.
template <class M, class Queue>
__device__ void load_rows(const Arguments& arguments, Ring<M>& ring, Queue& queue, bool second) {
  ptx::RingCursor<M::kStages> cursor;
  for_each_tile(queue, [&](const WorkTile& queued) {
    if (second && !kCopiesScales<M>) return;
    const WorkTile tile = queued;
    const ScaleLoader<M> scales(arguments, tile, queue.place_of(queued));
    fill_stages(arguments, ring, cursor, [&](int stage, ptx::Mbarrier& full, int depth) {
      scales.copy(ring, stage, depth);
      if (kCopiesScales<M>) full.arrive_after_copies();
      if (second || !ptx::elect_lane()) return;
      full.arrive_expecting(M::kLines * M::kRowBytes);
#pragma unroll
      for (int line = 0; line < M::kLines; ++line) {
        const RaggedCorner corner(depth + (line * M::kLineDepth), tile.first_row, tile.rows);
        ptx::load_box(ring.rows[stage][line], arguments.input, corner.at, full);
      }
    });
    load_update_rows(arguments, ring, cursor, queued);
  });
}

}  // namespace evenmoe::detail::sm90
