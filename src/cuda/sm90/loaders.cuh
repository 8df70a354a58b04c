// The warps that fill the stages: one for the weights, two for the rows.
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
    fill(shared.stages[cursor.index], shared.stage_full[cursor.index], step * C::kTile.k);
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
  for_each_tile(shared, [&](const WorkTile& tile) {
    const CUtensorMap& map =
        tile.source == WeightSource::kPool ? arguments.pool : arguments.weights;
    fill_stages(arguments, shared, cursor, [&](auto& stage, ptx::Mbarrier& full, int depth) {
      if (!ptx::elect_lane()) return;
      if (depth == ask_at) shared.tile_wanted.arrive();
      full.arrive_expecting(C::kWeightBytes);
#pragma unroll
      for (int panel = 0; panel < kPanels; ++panel) {
        const int index = (tile.channel_tile * kPanels) + panel;
        const int channel = (halves ? index / 2 : index) * kPanelChannels;
        const std::int32_t corner[] = {C::kTransposed ? channel : depth,
                                       C::kTransposed ? depth : channel, halves ? panel % 2 : 0,
                                       tile.weight_index};
        if (!tile.shares_weights) {
          ptx::load_box(stage.panels[panel], map, corner, full);
        } else if (panel % 2 == arguments.rank_in_cluster()) {
          ptx::multicast_box(stage.panels[panel], map, corner, full, kBothBlocks);
        }
      }
    });
  });
}

/// Rows that are already sorted take one box a step, which leaves the second warp idle.
template <class C>
__device__ void load_rows(const Arguments& arguments, Shared<C>& shared, bool idle) {
  ptx::RingCursor<C::kStages> cursor;
  for_each_tile(shared, [&](const WorkTile& tile) {
    if (idle) return;
    fill_stages(arguments, shared, cursor, [&](auto& stage, ptx::Mbarrier& full, int depth) {
      if (!ptx::elect_lane()) return;
      full.arrive_expecting(C::kRowBytes);
      const RaggedCorner corner(depth, tile.first_row, tile.rows);
      ptx::load_box(stage.rows, arguments.input, corner.at, full);
    });
  });
}

/// The copy engine cannot gather, so eight threads copy each line and swizzle it themselves. Lines
/// past the tile's rows keep what they held: their sums are never stored.
template <class C>
__device__ void gather_rows(const Arguments& arguments, Shared<C>& shared) {
  constexpr int kPieces = kLineBytes / mma::kCoreMatrixBytes;
  constexpr int kTurns = C::kTile.n / kGatherLines;
  static_assert(kGatherLines * kLineBytes == kSwizzlePeriod, "one swizzle serves all turns");
  const MatmulJob& job = arguments.job;
  const int thread = ptx::thread_index() % kGatherThreads;
  const int line = thread / kPieces;
  const int piece = thread % kPieces;
  const int offset = (line * kLineBytes) + ((piece ^ line) * mma::kCoreMatrixBytes);
  const int column = piece * (C::kTile.k / kPieces);
  const std::byte** const rows = shared.gathered_rows[line];

  ptx::RingCursor<C::kStages> cursor;
  for_each_tile(shared, [&](const WorkTile& tile) {
    const int turns = ceil_div(tile.rows - line, kGatherLines);
    const std::int32_t* slots = job.layout.row_slot + tile.first_row + line;
#pragma unroll
    for (int first = 0; first < kTurns; first += kPieces) {
      const int turn = first + piece;
      const int source = (turn < turns ? slots[turn * kGatherLines] : 0) / job.slots_per_input;
      if (turn < kTurns) {
        rows[turn] = static_cast<const std::byte*>(job.input.data) +
                     (source * job.input.row_stride * size_of(C::kType));
      }
    }
    __syncwarp();

#pragma unroll 1
    for (int step = 0; step < arguments.steps; ++step, cursor.advance()) {
      // Past the depth the weights are zeros, but zero times a stale NaN is not.
      const int depth = (step * C::kTile.k) + column;
      const bool inside = depth < job.depth;
      // A copy holds its address register until the memory system takes it. Formed after the wait,
      // the addresses would share one, and the copies would leave too slowly for the tensor cores.
      const std::byte* sources[kTurns];
#pragma unroll
      for (int turn = 0; turn < kTurns; ++turn) {
        sources[turn] = rows[turn] + (inside ? depth * size_of(C::kType) : 0);
        asm volatile("" : "+l"(sources[turn]));
      }
      shared.stage_free[cursor.index].wait(cursor.lap ^ 1U);
      const std::uint32_t destination =
          ptx::shared_address(shared.stages[cursor.index].rows) + offset;
#pragma unroll
      for (int turn = 0; turn < kTurns; ++turn) {
        if (turn < turns) {
          ptx::copy_async(destination + (turn * kSwizzlePeriod), sources[turn],
                          inside ? mma::kCoreMatrixBytes : 0);
        }
      }
      shared.stage_full[cursor.index].arrive_after_copies();
    }
  });
  ptx::commit_copies();
  ptx::wait_for_copies<0>();
}

}  // namespace evenmoe::detail::sm90
