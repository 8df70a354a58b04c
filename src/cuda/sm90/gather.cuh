// The two warps that load rows, where those must be gathered.
#pragma once

#include <cstddef>
#include <cstdint>

#include "cuda/ptx/async_copy.cuh"
#include "cuda/sm90/loaders.cuh"

namespace evenmoe::detail::sm90 {

inline constexpr int kPiecesInLine = kLineBytes / mma::kCoreMatrixBytes;

/// A thread's piece of kCount lines, for each step of a tile. Only the first `count` exist, and
/// those are all but kOptional at least.
///
/// Beside busy tensor cores a warp issues few instructions, and a copy holds its address register
/// until the memory system takes it. So each line has an address of its own, which is formed before
/// the wait and serves several steps.
template <int kCount, int kOptional, class M>
__device__ __forceinline__ void gather_steps(const Arguments& arguments, Ring<M>& ring,
                                             ptx::RingCursor<M::kStages>& cursor,
                                             const ScaleLoader<M>& scales, int count) {
  constexpr int kSteps = 4;
  constexpr int kStepBytes = M::kLines * kLineBytes;
  static_assert(kGatherLines * kLineBytes == kSwizzlePeriod, "one swizzle serves all of its lines");
  const MatmulJob& job = arguments.job;
  const int line = ptx::thread_index() % kGatherThreads / kPiecesInLine;
  const int piece = ptx::thread_index() % kPiecesInLine;
  const std::uint32_t first_stage = ptx::shared_address(ring.rows) + (line * kLineBytes) +
                                    ((piece ^ line) * mma::kCoreMatrixBytes);
#pragma unroll 1
  for (int first = 0; first < arguments.steps; first += kSteps) {
    const unsigned along = (first * kStepBytes) + (piece * mma::kCoreMatrixBytes);
    const std::byte* start = static_cast<const std::byte*>(job.input.data) + along;
    asm volatile("" : "+l"(start));
    const std::byte* sources[kCount];
#pragma unroll
    for (int index = 0; index < kCount; ++index) {
      sources[index] = start + ring.gathered_rows[line][index];
      asm volatile("" : "+l"(sources[index]));
    }
    const int bytes_left = (job.depth * size_of(M::kRowType)) - (first * kStepBytes);
#pragma unroll
    for (int step = 0; step < kSteps; ++step, cursor.advance()) {
      if (step > 0 && first + step == arguments.steps) return;
      ring.stage_free[cursor.index].wait(cursor.phase ^ 1U);
#pragma unroll
      for (int ahead = 0; ahead < M::kLines; ++ahead) {
        const int offset = (step * kStepBytes) + (ahead * kLineBytes);
        const std::uint32_t to =
            first_stage + (((cursor.index * M::kLines) + ahead) * M::kRowBytes);
#pragma unroll
        for (int index = 0; index < kCount; ++index) {
          if (index >= kCount - kOptional && index >= count) continue;
          // Past the depth the weights are zeros, but zero times a stale NaN is not.
          ptx::copy_or_zero_async(to + (index * kSwizzlePeriod), sources[index] + offset,
                                  piece * mma::kCoreMatrixBytes < bytes_left - offset);
        }
      }
      if (!M::kTileTerms) scales.copy(ring, cursor.index, (first + step) * M::kTile.k);
      ring.stage_full[cursor.index].arrive_after_copies();
    }
  }
}

/// TMA cannot gather, so eight threads copy each line and swizzle it themselves. Lines past the
/// tile's rows keep what they held: their accumulators are never stored.
template <class M, class Queue>
__device__ void gather_rows(const Arguments& arguments, Ring<M>& ring, Queue& queue) {
  constexpr int kMaxCount = M::kTile.n / kGatherLines;
  constexpr int kUnit = kMaxCount < 4 ? kMaxCount : 4;
  const MatmulJob& job = arguments.job;
  const int line = ptx::thread_index() % kGatherThreads / kPiecesInLine;
  ptx::RingCursor<M::kStages> cursor;
  for_each_tile(queue, [&](const WorkTile& tile) {
    const int count = ceil_div(tile.rows - line, kGatherLines);
#pragma unroll
    for (int first = 0; first < kMaxCount; first += kPiecesInLine) {
      const int index = first + (ptx::thread_index() % kPiecesInLine);
      const int row = tile.first_row + line + (index * kGatherLines);
      const int source = (index < count ? queue.slot_of(job, row) : 0) / job.slots_per_input;
      if (index < kMaxCount)
        ring.gathered_rows[line][index] = source * job.input.row_stride * size_of(M::kRowType);
    }
    const ScaleLoader<M> scales(arguments, tile, queue.place_of(tile));
    if (M::kTileTerms) scales.copy(ring, 0, 0);  // At once, which frees its registers.
    __syncwarp();
    with_multiple<kUnit, kMaxCount>(ceil_div(tile.rows, kGatherLines), [&]<int kCount>() {
      gather_steps<kCount, kUnit>(arguments, ring, cursor, scales, count);
    });
    load_update_rows(arguments, ring, cursor, tile);
  });
}

}  // namespace evenmoe::detail::sm90
