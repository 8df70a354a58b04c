// The warps that fill the stages: one for the weights, two for the rows and scales.
#pragma once

#include <cstddef>
#include <cstdint>

#include "cuda/ptx/async_copy.cuh"
#include "cuda/ptx/tma.cuh"
#include "cuda/sm90/pipeline.cuh"

namespace evenmoe::detail::sm90 {

/// Calls fill(stage, barrier, depth) for each step of a tile, as its stage falls free.
template <class C, class Fill>
__device__ __forceinline__ void fill_stages(const Arguments& arguments, Shared<C>& shared,
                                            ptx::RingCursor<C::kStages>& cursor, Fill fill) {
#pragma unroll 1
  for (int step = 0; step < arguments.steps; ++step, cursor.advance()) {
    shared.stage_free[cursor.index].wait(cursor.lap ^ 1U);
    fill(cursor.index, shared.stage_full[cursor.index], step * C::kTile.k);
  }
}

/// Where two blocks share them, each loads every other panel and delivers it to both.
template <class C>
__device__ void load_weights(const Arguments& arguments, Shared<C>& shared) {
  constexpr int kPanels = C::kConsumers * C::kPanels;
  constexpr std::uint16_t kBothBlocks = 0b11;
  const int ask_at = max(0, arguments.steps - kStepsToFindTile) * C::kTile.k;
  const bool halves = arguments.pairing == Pairing::kPanels;
  ptx::RingCursor<C::kStages> cursor;
  for_each_tile(shared, [&](const WorkTile tile) {
    const CUtensorMap& map =
        tile.source == WeightSource::kPool ? arguments.pool : arguments.weights;
    fill_stages(arguments, shared, cursor, [&](int stage, ptx::Mbarrier& full, int depth) {
      if (!ptx::elect_lane()) return;
      if (depth == ask_at) shared.tile_wanted.arrive();
      full.arrive_expecting(C::kWeightBytes);
#pragma unroll
      for (int panel = 0; panel < kPanels; ++panel) {
        const auto load = [&](const auto& corner) {
          if (!tile.shares_weights) {
            ptx::load_box(shared.panels[stage][panel], map, corner, full);
          } else if (panel % 2 == arguments.rank_in_cluster()) {
            ptx::multicast_box(shared.panels[stage][panel], map, corner, full, kBothBlocks);
          }
        };
        const int channel = arguments.panel_start<C>(tile, panel);
        const int half = halves ? panel % 2 : 0;
        if constexpr (C::kPacked) {
          const std::int32_t corner[] = {0, channel / packed::kRows, half, depth / packed::kColumns,
                                         tile.weight_index};
          load(corner);
        } else {
          const std::int32_t corner[] = {C::kTransposed ? channel : depth,
                                         C::kTransposed ? depth : channel, half, tile.weight_index};
          load(corner);
        }
      }
    });
  });
}

/// A row-loading thread's share of a tile's scales. They are too far apart for TMA.
template <class C>
class ScaleLoader {
 public:
  __device__ ScaleLoader(const Arguments& arguments, const WorkTile& tile) : job_(arguments.job()) {
    if constexpr (C::kScaled) {
      const int panel = thread() % (C::kConsumers * C::kPanels);
      int channel = arguments.panel_start<C>(tile, panel);
      if (arguments.pairing == Pairing::kPanels) channel = arguments.channel_of(channel, panel % 2);
      panel_ = job_.stored_weights(tile.source, tile.weight_index)
                   .fp32_scale(min(channel, job_.channels() - 1), 0);
      asm volatile("" : "+l"(panel_));  // Or its terms are kept, and added up in every step.
    }
#pragma unroll
    for (int turn = 0; turn < kTurns && kOfRows; ++turn) {
      const int row = (turn * kGatherThreads) + thread();
      int source = tile.first_row + max(min(row, tile.rows - 1), 0);
      if (arguments.gathers()) source = job_.layout.row_slot[source] / job_.slots_per_input;
      rows_[turn] = source * static_cast<unsigned>(job_.input_encoding.scales.row_stride);
    }
  }

  __device__ __forceinline__ void copy(Shared<C>& shared, int stage, int depth) const {
    if constexpr (C::kScaled) {
      StageScales<C>& scales = shared.scales[stage];
      const unsigned block = static_cast<unsigned>(min(depth, job_.depth - 1)) / kFp8Block;
      if (thread() < C::kConsumers * C::kPanels) {
        const auto stride = static_cast<unsigned>(job_.weights.encoding.scales.column_stride);
        ptx::copy_word_async(ptx::shared_address(&scales.panels[thread()]),
                             panel_ + (block * stride));
      }
#pragma unroll
      for (int turn = 0; turn < kTurns && kOfRows; ++turn) {
        const int row = (turn * kGatherThreads) + thread();
        if (C::kTile.n < kGatherThreads && row >= C::kTile.n) continue;
        ptx::copy_word_async(
            ptx::shared_address(&scales.rows[StageScales<C>::place_of(row)]),
            static_cast<const float*>(job_.input_encoding.scales.data) + (rows_[turn] + block));
      }
    }
  }

 private:
  static constexpr bool kOfRows = C::kOperands == Operands::kFp8;
  static constexpr int kTurns = ceil_div(C::kTile.n, kGatherThreads);

  static __device__ int thread() { return ptx::thread_index() % kGatherThreads; }

  const MatmulJob& job_;
  const float* panel_ = nullptr;
  unsigned rows_[kTurns] = {};
};

/// Rows that are already sorted take one box a step, which leaves the second warp only scales.
template <class C>
__device__ void load_rows(const Arguments& arguments, Shared<C>& shared, bool second) {
  ptx::RingCursor<C::kStages> cursor;
  for_each_tile(shared, [&](const WorkTile tile) {
    if (second && !C::kScaled) return;
    const ScaleLoader<C> scales(arguments, tile);
    fill_stages(arguments, shared, cursor, [&](int stage, ptx::Mbarrier& full, int depth) {
      scales.copy(shared, stage, depth);
      if (C::kScaled) full.arrive_after_copies();
      if (second || !ptx::elect_lane()) return;
      full.arrive_expecting(C::kLines * C::kRowBytes);
#pragma unroll
      for (int line = 0; line < C::kLines; ++line) {
        const RaggedCorner corner(depth + (line * C::kLineDepth), tile.first_row, tile.rows);
        ptx::load_box(shared.rows[stage][line], arguments.input, corner.at, full);
      }
    });
  });
}

/// TMA cannot gather, so eight threads copy each line and swizzle it themselves. Lines
/// past the tile's rows keep what they held: their sums are never stored.
template <class C>
__device__ void gather_rows(const Arguments& arguments, Shared<C>& shared) {
  constexpr int kPieceBytes = mma::kCoreMatrixBytes;
  constexpr int kPieces = kLineBytes / kPieceBytes;
  constexpr int kPieceDepth = C::kLineDepth / kPieces;
  constexpr int kTurns = C::kTile.n / kGatherLines;
  static_assert(kGatherLines * kLineBytes == kSwizzlePeriod, "one swizzle serves all turns");
  const MatmulJob& job = arguments.job();
  const int line = ptx::thread_index() % kGatherThreads / kPieces;
  const int piece = ptx::thread_index() % kPieces;
  const std::uint32_t first_stage =
      ptx::shared_address(shared.rows) + (line * kLineBytes) + ((piece ^ line) * kPieceBytes);
  auto* const rows = shared.gathered_rows[line];

  ptx::RingCursor<C::kStages> cursor;
  for_each_tile(shared, [&](const WorkTile& tile) {
    const int turns = ceil_div(tile.rows - line, kGatherLines);
#pragma unroll
    for (int first = 0; first < kTurns; first += kPieces) {
      const int turn = first + piece;
      const int source =
          (turn < turns ? shared.slot_of(job, tile.first_row + line + (turn * kGatherLines)) : 0) /
          job.slots_per_input;
      if (turn < kTurns) rows[turn] = source * job.input.row_stride * size_of(C::kRowType);
    }
    const ScaleLoader<C> scales(arguments, tile);
    __syncwarp();

    const unsigned live = (1U << turns) - 1;
#pragma unroll 1
    for (int step = 0; step < arguments.steps; ++step, cursor.advance()) {
      // A copy holds its address register until the memory system takes it. Formed after the wait,
      // the addresses would share one, and the copies would leave too slowly for the tensor cores.
      const unsigned along = (step * C::kLines * kPieces) + piece;
      const std::byte* start =
          static_cast<const std::byte*>(job.input.data) + (along * kPieceBytes);
      asm volatile("" : "+l"(start));
      const std::byte* sources[kTurns];
#pragma unroll
      for (int turn = 0; turn < kTurns; ++turn) {
        sources[turn] = start + rows[turn];
        asm volatile("" : "+l"(sources[turn]));
      }
      shared.stage_free[cursor.index].wait(cursor.lap ^ 1U);
#pragma unroll
      for (int ahead = 0; ahead < C::kLines; ++ahead) {
        // Past the depth the weights are zeros, but zero times a stale NaN is not.
        const bool inside = static_cast<int>(along + (ahead * kPieces)) * kPieceDepth < job.depth;
        const std::uint32_t to =
            first_stage + (((cursor.index * C::kLines) + ahead) * C::kRowBytes);
#pragma unroll
        for (int turn = 0; turn < kTurns; ++turn) {
          if ((live >> turn & 1U) == 0) continue;
          ptx::copy_or_zero_async(to + (turn * kSwizzlePeriod),
                                  sources[turn] + (ahead * kLineBytes), inside);
        }
      }
      scales.copy(shared, cursor.index, step * C::kTile.k);
      shared.stage_full[cursor.index].arrive_after_copies();
    }
  });
}

}  // namespace evenmoe::detail::sm90
