// How the token kernel (matmul.cu) cuts up a matmul. Kernel choice reads this too.
#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>

#include "core/jobs/forward.hpp"
#include "cuda/operands/operands.hpp"

namespace evenmoe::detail::token {

inline constexpr int kLineBytes = 128;

/// A tile is a few of one pick's weight channels, by the whole depth; a chunk is 2 KiB of it.
struct TokenTile {
  int channels;
  int chunk_depth;
  int chunk_bytes;  ///< With its scales.
};

constexpr TokenTile token_tile(Operands operands) {
  if (is_packed(operands))
    return {packed::kRows, 2 * packed::kColumns, 2 * max_tile_bytes(operands)};
  if (operands == Operands::kPlain) return {16, kLineBytes / 2, 16 * kLineBytes};
  return {16, kLineBytes, (16 * kLineBytes) + (operands == Operands::kScaledFp8 ? 16 * 9 : 16)};
}

inline constexpr int kTokenWarps = 16;
/// A block has a thread for each channel of its tiles.
inline constexpr int kTokenThreads = 32 * kTokenWarps;

inline constexpr int kMaxTokenPicks = kTokenThreads / packed::kRows;

struct RoutedPick {
  int expert;
  float weight;
};

/// Where a tile lies, in one register.
struct TilePlace {
  int channel : 19;
  int channels : 7;
  int pick : 6;
};

/// What a thread needs of its channel in the epilogue. Numbers are bits, as they were loaded.
struct Channel {
  std::uint32_t value;  ///< The bias, and then the result in fp32.
  std::uint32_t weight;
  std::uint32_t factor;
  /// The first of its sums in the low half, and their end in the high. It is 0 for a channel that
  /// is skipped, or does not exist.
  std::uint32_t sums;
  TilePlace tile;
};

inline constexpr int kStaticSharedBytes =
    (kTokenThreads * sizeof(Channel)) + (kMaxTokenPicks * sizeof(RoutedPick));

/// What the kernel is compiled for. Off Hopper a block may have only 99 KiB, which two chunks a
/// warp would nearly fill; and one keeps a slower memory busy.
struct TokenLimits {
  int ring_chunks;
  int resident;  ///< With 2, an SM holds a block of each projection.
};

inline constexpr TokenLimits kHopperLimits{2, 2};
inline constexpr TokenLimits kPortableLimits{1, 1};

/// Those of the code that the device runs, under either name.
inline const TokenLimits& limits_of(const DeviceInfo& device) {
  return device.layer_kernels.back() == Kernel::kHopperToken ? kHopperLimits : kPortableLimits;
}

/// Tiles go by channel, then by pick, then gates before ups.
struct TokenTiling {
  TokenTile tile;
  int halves;  ///< 2 if gates and ups lie apart.
  int count;
  int in_block = 0;  ///< Tiles whose sums meet in the epilogue share a block.
  int chunks;        ///< In each tile.
  int team;          ///< So many warps take neighbouring chunks, and so share pages of memory.
  int input_rows;
  int padded_depth;

  TokenTiling(const MatmulJob& job, int sms)
      : tile(token_tile(operands_of(job))),
        halves(job.in_halves() ? 2 : 1),
        count(ceil_div(job.channels() / halves, tile.channels) * job.picks.top_k * halves),
        chunks(ceil_div(job.depth, tile.chunk_depth)),
        team(static_cast<int>(std::bit_floor(std::min<unsigned>(chunks, kTokenWarps / 2)))),
        input_rows(job.picks.combines ? job.picks.top_k : 1),
        padded_depth(round_up(job.depth, kFp8Block)) {
    const int bundle = input_rows * halves;
    in_block = std::min(round_up(ceil_div(count, sms), bundle),
                        kTokenThreads / tile.channels / bundle * bundle);
  }

  /// On any number of SMs.
  static bool fit(const MatmulJob& job, const DeviceInfo& device) {
    constexpr int kMaxChannels = 1 << 16;                              // For the grid's height.
    const int room = device.shared_bytes - kStaticSharedBytes - 1024;  // The system takes that.
    return job.picks.top_k <= kMaxTokenPicks && job.channels() <= kMaxChannels &&
           job.depth <= room && TokenTiling(job, 1).shared_bytes(limits_of(device)) <= room;
  }

  // Shared memory holds the rings, the input, the warps' sums and the input's scales.
  [[nodiscard]] EVENMOE_HOST_DEVICE int ring_bytes(int ring_chunks) const {
    return kTokenWarps * ring_chunks * tile.chunk_bytes;
  }
  [[nodiscard]] EVENMOE_HOST_DEVICE int inputs() const { return input_rows * padded_depth; }
  [[nodiscard]] EVENMOE_HOST_DEVICE int sums() const {
    return ((in_block * team) + kTokenWarps) * tile.channels;
  }
  [[nodiscard]] int shared_bytes(const TokenLimits& limits) const {
    return ring_bytes(limits.ring_chunks) + (2 * inputs()) +
           (4 * (sums() + (inputs() / kFp8Block)));
  }
};

}  // namespace evenmoe::detail::token
