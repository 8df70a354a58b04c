#pragma once

#include <cstdint>
#include <cub/block/block_scan.cuh>

#include "core/layout.hpp"
#include "core/math.hpp"
#include "cuda/ptx/grid.cuh"

namespace evenmoe::detail::gpu {

/// Lays groups back to back, a window of one expert a thread at a time. The whole block calls it.
template <int kThreads>
class GroupWriter {
  using Scan = cub::BlockScan<std::uint64_t, kThreads, cub::BLOCK_SCAN_WARP_SCANS>;

 public:
  using Storage = typename Scan::TempStorage;

  /// Every block of a grid may compute the places; one `writes` them.
  __device__ GroupWriter(const Layout& layout, Storage& storage, bool writes)
      : layout_(layout), storage_(storage), writes_(writes) {}

  /// Returns the expert's first row. A block barrier must come between two calls.
  __device__ int append(int expert, int rows) {
    // One scan counts both the groups, in the high half, and their padded rows.
    const std::uint64_t own =
        rows == 0 ? 0 : (std::uint64_t{1} << 32) + round_up<std::uint32_t>(rows, layout_.padding);
    std::uint64_t before = 0;
    std::uint64_t window = 0;
    Scan(storage_).ExclusiveSum(own, before, window);
    before += total_;
    total_ += window;
    const auto first_row = static_cast<std::int32_t>(before);
    if (writes_ && rows > 0) {
      layout_.groups[before >> 32] = {.first_row = first_row, .rows = rows, .weight_index = expert};
    }
    return first_row;
  }

  /// Empties the groups that are left, and zeroes the counters.
  __device__ void finish() const {
    if (!writes_) return;
    if (layout_.claims != nullptr && ptx::thread_index() < kClaimCounters)
      layout_.claims[ptx::thread_index()] = 0;
    for (int group = static_cast<int>(total_ >> 32) + ptx::thread_index();
         group < layout_.max_groups; group += kThreads) {
      layout_.groups[group] = {.first_row = static_cast<std::int32_t>(total_)};
    }
  }

 private:
  const Layout& layout_;
  Storage& storage_;
  bool writes_;
  std::uint64_t total_ = 0;
};

}  // namespace evenmoe::detail::gpu
