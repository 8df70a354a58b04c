// The tiles of the tuned mma.sync kernels, and the choice among them. Kernel choice reads this too,
// also in builds without CUDA.
#pragma once

#include <algorithm>
#include <cstdint>

#include "core/kernel_family.hpp"
#include "cuda/operands/operands.hpp"

namespace evenmoe::detail::sm80 {

/// An MMA atom is the weights of one mma.sync: 16 channels, by a slice of 32 bytes of depth.
inline constexpr int kAtomChannels = 16;
inline constexpr int kSlices = 4;  ///< In a step of depth, which is a line of each row.
inline constexpr int kLineBytes = 128;
inline constexpr int kChunkBytes = 16;   ///< One cp.async.
inline constexpr int kFragmentRows = 8;  ///< Of one mma.sync.
/// Rows are dealt to the warps, and leave them, so many at a time.
inline constexpr int kGranule = 2 * kFragmentRows;
inline constexpr int kChannelWarps = 4;
/// sm_86, sm_89 and sm_120 give a block no more.
inline constexpr int kLeastSharedBytes = 99 * 1024;
inline constexpr int kSystemSharedBytes = 1024;  ///< For each block.
inline constexpr int kTileTableBytes = 1152;     ///< Before the stages; see tile_table.cuh.

enum class Height : std::uint8_t { kNarrow, kMedium, kWide };

/// All that a kernel is compiled for, but its 16-bit type.
struct TileConfig {
  Operands operands;
  bool transposed;  ///< The weights are contiguous along the channels, as in a backward pass.
  Height height;

  /// Whether fp32 scales multiply each step's sums, which takes a second set of accumulators.
  [[nodiscard]] constexpr bool promotes() const {
    return operands == Operands::kFp8Weights || operands == Operands::kFp8;
  }
  /// Whether an fp32 scale changes along the depth, so that each product takes two in bfloat16.
  [[nodiscard]] constexpr bool splits() const {
    return transposed && (operands == Operands::kFp8Channel || operands == Operands::kInt8Channel ||
                          operands == Operands::kNvfp4);
  }
  /// Scales then take many of a warp's registers.
  [[nodiscard]] constexpr bool crowded() const {
    return promotes() || (operands == Operands::kScaledFp8 && !transposed);
  }
  /// Where the wide tile would give a warp no more atoms, two medium blocks hide each other's
  /// epilogues. Only fp8 tensor cores outrun L2 with those.
  [[nodiscard]] constexpr Height tallest() const {
    return crowded() && operands != Operands::kFp8 ? Height::kMedium : Height::kWide;
  }
  /// A backward pass through quantised weights has many rows, and so only the tallest tile.
  [[nodiscard]] constexpr bool exists() const {
    if (is_interleaved(operands)) return false;
    if (!transposed || operands == Operands::kPlain) return height <= tallest();
    return height == tallest() && operands != Operands::kFp8;
  }

  /// Of a warp.
  [[nodiscard]] constexpr int atoms() const {
    return height == Height::kWide && !crowded() ? 4 : 2;
  }
  [[nodiscard]] constexpr int granules() const { return height == Height::kNarrow ? 1 : 4; }
  [[nodiscard]] constexpr int row_warps() const { return height == Height::kWide ? 2 : 1; }
  /// Whether a warp has a loop for so many fragments of rows. Half a granule counts in few rows.
  [[nodiscard]] constexpr bool has_loop(int fragments) const {
    return fragments % 2 == 0 || (height == Height::kNarrow && fragments == 1) ||
           (height == Height::kMedium && fragments == 3) ||
           (height == Height::kWide && operands == Operands::kPlain && fragments > 4);
  }

  [[nodiscard]] constexpr int channels() const { return kChannelWarps * atoms() * kAtomChannels; }
  [[nodiscard]] constexpr int rows() const { return row_warps() * granules() * kGranule; }
  [[nodiscard]] constexpr int depth() const { return operands == Operands::kFp8 ? 128 : 64; }
  [[nodiscard]] constexpr int warps() const { return kChannelWarps * row_warps(); }
  [[nodiscard]] constexpr int threads() const { return 32 * warps(); }
  /// The blocks that an SM has the registers for. But 8-bit weights come half a cache line a step,
  /// and are read faster by two long rings than by four short ones, unless decoding is the limit.
  [[nodiscard]] constexpr int max_resident() const {
    if (height == Height::kMedium) return crowded() ? 2 : 3;
    if (height == Height::kWide) return 1;
    if (operands == Operands::kPlain || operands == Operands::kScaledFp8 || is_packed(operands))
      return 4;
    return operands == Operands::kFp8 ? 3 : 2;
  }

  // A stage holds a step's rows, then its weights, then the scales that do not lie among those.
  [[nodiscard]] constexpr int row_bytes() const { return rows() * kLineBytes; }
  [[nodiscard]] constexpr int weight_bytes() const {
    if (is_packed(operands)) return channels() / packed::kRows * max_tile_bytes(operands);
    return channels() * depth() * (operands == Operands::kPlain ? 2 : 1);
  }
  [[nodiscard]] constexpr int scale_bytes() const {
    if (operands == Operands::kScaledFp8) return 8 * channels() * depth() / kMxBlock;
    if (operands == Operands::kFp8) return 4 * ((channels() / kAtomChannels) + rows());
    if (operands == Operands::kFp8Weights) return 4 * channels() / kAtomChannels;
    return transposed && operands != Operands::kPlain ? 4 * depth() : 0;
  }
  [[nodiscard]] constexpr int stage_bytes() const {
    return round_up(row_bytes() + weight_bytes() + scale_bytes(), kLineBytes);
  }

  /// The wait for a stage takes its count as a constant, so a ring has one of a few lengths. The
  /// shortest fits every GPU.
  [[nodiscard]] constexpr int few_stages() const {
    return std::min((kLeastSharedBytes - kTileTableBytes) / stage_bytes(),
                    height == Height::kNarrow ? 4 : 3);
  }
  [[nodiscard]] constexpr int more_stages() const {
    return height == Height::kNarrow ? many_stages() : few_stages() + 1;
  }
  [[nodiscard]] constexpr int many_stages() const { return height == Height::kNarrow ? 8 : 4; }
  [[nodiscard]] constexpr int shared_bytes(int stages) const {
    return (stages * stage_bytes()) + kTileTableBytes;
  }
};

/// Of a parameter's gradient, whose inner axis takes the channels' place.
inline constexpr TileConfig kGradientTile{Operands::kPlain, true, Height::kWide};

struct Launch {
  TileConfig config;
  int stages;
  int resident;  ///< Blocks on an SM.
  int grid;

  [[nodiscard]] int shared_bytes() const { return config.shared_bytes(stages); }
};

/// What keeps a job from these kernels, and so leaves it to the general one.
Unmet check(const MatmulJob& job);
Unmet check(const WeightGradientJob& job);

/// For a job that check() accepts, on `sms` of the device's SMs.
Launch plan_launch(const MatmulJob& job, const DeviceInfo& device, int sms);
Launch plan_launch(const WeightGradientJob& job, const DeviceInfo& device, int sms);

}  // namespace evenmoe::detail::sm80
