// The walk over the slots in use. Every warp reads the table for itself and takes its share of each
// expert's pieces, one slot a lane. So an expert is read, or written, once for up to 31 slots.
#pragma once

#include <cstddef>

#include "ep/cuda/warp_copier.cuh"

namespace evenmoe::detail::gpu {

struct HeldSlot {
  int entry = -1;
  int expert = -1;
};

/// Gives lanes 1 to 31 the next slots in use, from `cursor` on, and moves that past them.
__device__ inline HeldSlot next_slots(const SlotTable& table, int& cursor) {
  constexpr int kMax = ptx::kWarpSize - 1;
  const int lane = ptx::lane_index();
  HeldSlot own;
  for (int held = 0; cursor < table.entries && held < kMax;) {
    const int expert = cursor + lane < table.entries ? table.expert_at(cursor + lane) : -1;
    unsigned used = __ballot_sync(ptx::kAllLanes, expert >= 0);
    while (used != 0 && held < kMax) {
      const int finder = take_lane(used);
      const int found = __shfl_sync(ptx::kAllLanes, expert, finder);
      if (lane == ++held) own = {.entry = cursor + finder, .expert = found};
    }
    cursor += used != 0 ? take_lane(used) : ptx::kWarpSize;
  }
  return own;
}

/// Calls visit(expert, entry), where the lanes that have an entry, not -1, hold the expert's slots
/// in ascending order. An expert may come again with later slots.
template <class Visit>
__device__ __forceinline__ void for_each_expert(const Replicating& job, Visit visit) {
  if (job.peers.failed()) return;
  // The table is walked in dependent steps, so it should come from L1.
  constexpr int kLineEntries = 32;
  const int ahead = ptx::thread_index() * kLineEntries;
  if (ahead < job.table.entries)
    asm volatile("prefetch.global.L1 [%0];" ::"l"(job.table.experts + ahead));
  for (int cursor = 0; cursor < job.table.entries;) {
    const HeldSlot own = next_slots(job.table, cursor);
    for (unsigned lanes = __ballot_sync(ptx::kAllLanes, own.expert >= 0); lanes != 0;) {
      const int expert = __shfl_sync(ptx::kAllLanes, own.expert, take_lane(lanes));
      lanes &= ~__ballot_sync(ptx::kAllLanes, own.expert == expert);
      visit(expert, own.expert == expert ? own.entry : -1);
    }
  }
}

/// Calls visit(the expert's piece, this lane's slot's piece or null, bytes).
template <int kBytes, class Visit>
__device__ __forceinline__ void for_each_piece(const Replicating& job, PieceScheduler& pieces,
                                               int expert, int entry, Visit visit) {
  for (int index = 0; index < job.count; ++index) {
    const SlotTensor& tensor = job.tensors[index];
    std::byte* const slot = entry < 0 ? nullptr : tensor.slot(job.table, entry);
    pieces.for_each<kBytes>(1, tensor.bytes, [&](const Piece& piece) {
      visit(tensor.experts.row(expert) + piece.offset,
            slot == nullptr ? nullptr : slot + piece.offset, piece.bytes);
    });
  }
}

__device__ __forceinline__ void fill_slots(const Replicating& job, WarpCopier& copier,
                                           PieceScheduler pieces = PieceScheduler()) {
  for_each_expert(job, [&](int expert, int entry) {
    for_each_piece<WarpCopier::kPieceBytes>(job, pieces, expert, entry,
                                            [&](const std::byte* from, std::byte* to, int bytes) {
                                              pace(job.peers, to != nullptr, bytes);
                                              copier.copy(from, to, bytes);
                                            });
  });
}

}  // namespace evenmoe::detail::gpu
