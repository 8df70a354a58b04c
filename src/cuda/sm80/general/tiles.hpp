// From a matmul job to the general kernel's launch. The operations read this too, to report a
// launch or refuse a Tuning, also in builds without CUDA.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <limits>
#include <utility>
#include <variant>

#include "core/jobs/forward.hpp"
#include "core/kernel_family.hpp"
#include "core/math.hpp"
#include "core/message.hpp"
#include "cuda/sm80/tiles.hpp"
#include "evenmoe/mma.hpp"

namespace evenmoe::detail::portable {

/// Tiles are (rows, weight channels, depth). Plain jobs take these two, fp32 at half the depth.
inline constexpr mma::TilePair kManyRows{};
inline constexpr mma::TilePair kFewRows{.cta = {32, 128, 64}, .warp = {32, 32, 64}};
inline constexpr int kMaxStages = 4;

inline constexpr int kTileChannels = 128;
inline constexpr int kMaxTileRows = 128;
inline constexpr int kMaxSharedBytes = sm80::kLeastSharedBytes;
/// One cp.async. Lines of shared memory are padded by one, so ldmatrix has no bank conflicts.
inline constexpr int kChunkBytes = mma::kCoreMatrixBytes;
inline constexpr int kAccumulatorPadding = 8;
/// A packed tile's elements, and in MXFP4 its scales and then the largest scale of each row. Other
/// formats' scales are read from global memory.
inline constexpr int kMxTileBytes = packed::tile_bytes(packed::kColumns / kMxBlock);
inline constexpr int kStagedPackedTileBytes = kMxTileBytes + packed::kRows;

/// What comes first in the general kernel's shared memory.
struct alignas(kChunkBytes) TileTables {
  std::array<int, kMaxTileRows> input_rows;
  /// The fp32 scales of one block of depth: the columns', then the rows'.
  std::array<float, kTileChannels + kMaxTileRows> scales;
};

/// How an operand becomes lines of the product's type.
enum class Path : std::uint8_t {
  kDirect,       ///< It has that type, and is multiplied where it lands.
  kBytes,        ///< Its 8-bit or 4-bit codes are staged as they lie, then widened.
  kPackedTiles,  ///< The same for whole packed tiles.
  kElements,     ///< Nothing is staged: it is widened from global memory, an element at a time.
};

/// What an operand's scales multiply.
enum class Scaling : std::uint8_t {
  kNone,
  /// As they are widened: MX, rounded values, and scales that change with every step of depth.
  kElements,
  kAccumulators,  ///< After every kFp8Block of depth.
  kBoth,          ///< NVFP4's block scales do the one, exactly, and its global scales the other.
};

/// An operand's share of a step of the general kernel. Offsets are bytes of shared memory.
struct OperandTile {
  Path path = Path::kDirect;
  Scaling scaling = Scaling::kNone;
  bool vectorized = false;  ///< Contiguous and aligned enough for cp.async.
  int lines = 0;
  int length = 0;  ///< Elements in a line.
  int stage_bytes = 0;
  int first_stage = 0;
  int widened = 0;  ///< One step's lines, unless the path is direct.
};

struct Launch {
  mma::Tile tile;
  int stages = 0;
  int subtiles = 1;
  int grid = 0;
  bool persistent = true;
  bool tf32 = false;

  bool general = false;          ///< Else the job is plain, and its tile one of the two above.
  DType type = DType::kFloat32;  ///< Of the product.
  bool transposed = false;       ///< The weights' lines run along the channels.
  int channel_tiles = 0;
  int shared_bytes = 0;  ///< Of the general kernel, as are the operands' offsets.
  OperandTile input;
  OperandTile weights;
};

/// The tallest general tile needs all of an SM's registers.
constexpr int blocks_per_sm(bool general, int tile_rows) {
  return general && tile_rows == kMaxTileRows ? 1 : 2;
}

inline bool is_vectorizable(const Matrix& matrix) {
  return matrix.column_stride == 1 &&
         matrix.row_stride * size_of(matrix.dtype) % kChunkBytes == 0 &&
         is_aligned(matrix.data, kChunkBytes);
}

namespace planning {

inline Path path_of(DType stored, DType product) {
  if (stored == product) return Path::kDirect;
  return size_of(stored) == 1 ? Path::kBytes : Path::kElements;
}

/// No accumulator can take a scale that changes with every step of depth, so the product is fp32.
inline bool scales_every_depth(const ExpertWeights& weights) {
  const FormatTraits& traits = traits_of(weights.encoding.format);
  return weights.rows_are_depth && !traits.is_mx() && !traits.rounds_values() &&
         traits.block.rows == 1;
}

inline Scaling scaling_of(const Encoding& encoding, bool every_depth = false) {
  if (encoding.format == Format::kNone) return Scaling::kNone;
  if (encoding.traits.mx || encoding.traits.rounds_values || every_depth) return Scaling::kElements;
  return encoding.traits.nvfp4 ? Scaling::kBoth : Scaling::kAccumulators;
}

inline OperandTile weights_tile(const MatmulJob& job, DType type, bool transposed) {
  const ExpertWeights& weights = job.weights;
  const int first_up = job.in_halves() ? job.width : 0;
  const Scaling scaling = scaling_of(weights.encoding, scales_every_depth(weights));
  if (weights.encoding.fast()) {
    const bool on_tiles = first_up % (transposed ? packed::kColumns : packed::kRows) == 0;
    return {.path = on_tiles ? Path::kPackedTiles : Path::kElements,
            .scaling = scaling,
            .vectorized = true};
  }
  const int along_line = transposed ? first_up : 0;
  // Staged codes are widened in segments, and a segment takes one scale.
  const bool segments_in_blocks =
      transposed == weights.rows_are_depth && along_line % kMxBlock == 0;
  if (scaling == Scaling::kElements && !segments_in_blocks)
    return {.path = Path::kElements, .scaling = scaling};
  const auto whole = [&](std::int64_t count) {
    return count * size_of(weights.dtype) % kChunkBytes == 0;
  };
  return {.path = path_of(weights.dtype, type),
          .scaling = scaling,
          .vectorized = (transposed ? weights.channel_stride : weights.depth_stride) == 1 &&
                        whole(transposed ? weights.depth_stride : weights.channel_stride) &&
                        whole(along_line) && whole(weights.expert_stride) &&
                        whole(job.pool.expert_stride) && is_aligned(weights.data, kChunkBytes) &&
                        is_aligned(job.pool.data, kChunkBytes)};
}

/// All that does not depend on the tile.
inline Launch outline(const MatmulJob& job) {
  const ExpertWeights& weights = job.weights;
  const Tuning& tuning = job.tuning;
  Launch launch;
  launch.subtiles = std::max(tuning.epilogue_subtile, 1);
  launch.persistent = tuning.persistent.value_or(true);
  launch.tf32 = tuning.allow_tf32 && job.product_dtype() == DType::kFloat32;
  launch.type = scales_every_depth(weights) ? DType::kFloat32 : job.product_dtype();
  launch.transposed = weights.encoding.traits.mx || weights.encoding.is_4bit()
                          ? weights.rows_are_depth
                          : weights.channel_stride == 1 && weights.depth_stride != 1;
  launch.channel_tiles = ceil_div(job.channels(), kTileChannels);
  launch.input = {.path = path_of(job.input.dtype, launch.type),
                  .scaling = scaling_of(job.input_encoding),
                  .vectorized = is_vectorizable(job.input)};
  launch.weights = weights_tile(job, launch.type, launch.transposed);

  const bool one_type = job.input.dtype == launch.type && weights.dtype == launch.type &&
                        job.output_dtype == launch.type;
  const bool terms =
      job.terms.betas.data != nullptr || job.terms.gammas.data != nullptr || job.terms.alpha != 1;
  const bool tuned = tuning.block_m != 0 || tuning.block_k != 0 || tuning.num_stages != 0 ||
                     launch.subtiles != 1 || launch.tf32;
  launch.general = !one_type || terms || tuned || !job.encoder.plain() || job.output_by_slot ||
                   job.partials != nullptr;
  return launch;
}

/// Places an operand's tile from `offset` on, and returns where it ends.
inline int place(OperandTile& operand, const Launch& launch, const Encoding& encoding, int offset) {
  const int wide = operand.lines * ((operand.length * size_of(launch.type)) + kChunkBytes);
  switch (operand.path) {
    case Path::kDirect: operand.stage_bytes = wide; break;
    case Path::kBytes:
      operand.stage_bytes = operand.lines * operand.length / encoding.traits.packing;
      break;
    case Path::kPackedTiles:
      operand.stage_bytes = operand.lines / packed::kRows *
                            ceil_div(operand.length, packed::kColumns) * kStagedPackedTileBytes;
      break;
    case Path::kElements: operand.stage_bytes = 0; break;
  }
  operand.first_stage = offset;
  operand.widened = offset + (launch.stages * operand.stage_bytes);
  return operand.widened + (operand.path == Path::kDirect ? 0 : wide);
}

/// The accumulators lie over the operands' tiles.
inline void place_operands(Launch& launch, const MatmulJob& job) {
  const mma::Tile tile = launch.tile;
  launch.input.lines = tile.m;
  launch.input.length = tile.k;
  launch.weights.lines = launch.transposed ? tile.k : tile.n;
  launch.weights.length = launch.transposed ? tile.n : tile.k;
  constexpr int kStart = sizeof(TileTables);
  const int middle = place(launch.input, launch, job.input_encoding, kStart);
  const int accumulators =
      tile.m * ((tile.n / launch.subtiles) + kAccumulatorPadding) * int{sizeof(float)};
  launch.shared_bytes =
      std::max(place(launch.weights, launch, job.weights.encoding, middle), kStart + accumulators);
}

/// Takes the best step and stages that the Tuning allows and that fit. If none does, returns
/// false and leaves the smallest.
inline bool fit(Launch& launch, const MatmulJob& job, int tile_rows) {
  constexpr std::array<std::pair<int, int>, 12> kByPreference{{{64, 4},
                                                               {64, 3},
                                                               {32, 4},
                                                               {32, 3},
                                                               {16, 4},
                                                               {128, 4},
                                                               {128, 3},
                                                               {128, 2},
                                                               {64, 2},
                                                               {32, 2},
                                                               {16, 3},
                                                               {16, 2}}};
  const Tuning& tuning = job.tuning;
  const bool all_fp32 = job.input.dtype == DType::kFloat32 && job.weights.dtype == DType::kFloat32;
  for (const auto& [depth, stages] : kByPreference) {
    const bool chosen_depth = depth < kFp8Block && (depth >= kMxBlock || all_fp32);
    if (tuning.block_k != 0 ? depth != tuning.block_k : !chosen_depth) continue;
    if (tuning.num_stages != 0 && stages != tuning.num_stages) continue;
    launch.tile = {.m = tile_rows, .n = kTileChannels, .k = depth};
    launch.stages = stages;
    place_operands(launch, job);
    if (launch.shared_bytes <= kMaxSharedBytes) return true;
  }
  return false;
}

inline bool choose_tile(Launch& launch, const MatmulJob& job) {
  const int mean_rows = job.max_rows / std::max(job.layout.max_groups, 1);
  if (!launch.general) {
    launch.tile = (mean_rows < kFewRows.cta.m ? kFewRows : kManyRows).cta;
    launch.tile.k /= size_of(launch.type) / 2;
    launch.stages = kMaxStages;
    return true;
  }
  if (job.tuning.block_m != 0) return fit(launch, job, job.tuning.block_m);
  constexpr int kFewestTileRows = 16;
  for (int rows = kMaxTileRows; rows > kFewestTileRows; rows /= 2) {
    if (2 * std::int64_t{mean_rows} >= rows && fit(launch, job, rows)) return true;
  }
  return fit(launch, job, kFewestTileRows);
}

/// The host does not know the routing, so "a block a tile" is a bound on the tiles.
inline int grid_of(const Launch& launch, const MatmulJob& job, int sms) {
  constexpr std::int64_t kMaxBlocks = std::numeric_limits<int>::max();
  const std::int64_t groups = std::min(job.layout.max_groups, job.max_rows);
  const std::int64_t tiles =
      (groups + ((job.max_rows - groups) / launch.tile.m)) * launch.channel_tiles;
  const std::int64_t units =
      std::min(tiles, kMaxBlocks) * (job.partials != nullptr ? job.splits : 1);
  const Tuning& tuning = job.tuning;
  const int resident = tuning.persistent.has_value() || tuning.idle_sms > 0
                           ? sms - tuning.idle_sms
                           : sms * blocks_per_sm(launch.general, launch.tile.m);
  return static_cast<int>(std::min(units, launch.persistent ? resident : kMaxBlocks));
}

}  // namespace planning

/// Pure: of the job's pointers it looks only at which are null, and how they are aligned. The
/// alignment changes nothing but whether operands are vectorized.
inline std::variant<Launch, BadSetting> plan_launch(const MatmulJob& job, int sms) {
  Launch launch = planning::outline(job);
  if (launch.persistent && job.tuning.idle_sms >= sms) {
    return BadSetting{.setting = "idle_sms",
                      .expected = concat("leave one of the ", sms, " SMs to work"),
                      .actual = concat(job.tuning.idle_sms)};
  }
  const int tile_width = kTileChannels / (job.activation.gated ? 2 : 1);
  if (job.encoder.mx_scales != nullptr && job.partials == nullptr &&
      tile_width / launch.subtiles < kMxBlock) {
    return BadSetting{.setting = "epilogue_subtile",
                      .expected = concat("be at most ", tile_width / kMxBlock,
                                         ", so that a subtile holds whole blocks of the MX output"),
                      .actual = concat(launch.subtiles)};
  }
  if (!planning::choose_tile(launch, job)) {
    return BadSetting{.setting = "block_m, block_k and num_stages",
                      .expected = concat("fit in ", kMaxSharedBytes, " bytes of shared memory"),
                      .actual = concat(launch.tile.m, ", ", launch.tile.k, " and ", launch.stages,
                                       ", which need ", launch.shared_bytes, " for these types")};
  }
  launch.grid = planning::grid_of(launch, job, sms);
  return launch;
}

}  // namespace evenmoe::detail::portable
