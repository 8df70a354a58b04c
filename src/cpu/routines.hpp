// The boundary between the drivers, which are compiled once, and the vector code, which is
// compiled for each instruction set. A call does thousands of cycles of work.
//
// Operands are staged as 32-bit words, and a "step" multiplies one word by another. A word is an
// element widened to fp32 or, for the bf16 dot product, two elements adjacent along the depth.
// Narrow operands, fp8 and MX, always take the first kind.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>

#include "core/jobs/backward.hpp"
#include "core/jobs/forward.hpp"

namespace evenmoe::detail::cpu {

/// A panel of staged weights is 32 KiB, and stays in L1 while the rows pass by.
inline constexpr int kPanelChannels = 64;
inline constexpr int kPanelSteps = 128;
/// The steps that a streaming kernel takes in one call.
inline constexpr int kStreamSteps = 1024;
/// No group with more rows streams its weights.
inline constexpr int kMaxStreamRows = 8;

/// Part of one expert's matrix, where the caller keeps it. Strides count elements.
struct WeightBlock {
  const void* data = nullptr;
  std::int64_t channel_stride = 0;
  std::int64_t depth_stride = 0;
  int channels = 0;
  int depth = 0;
};

/// Part of a narrow matrix, in values.
struct StoredBlock {
  const StoredMatrix* matrix = nullptr;
  int row = 0;
  int rows = 0;
  int column = 0;
  int columns = 0;
  DType product = DType::kFloat32;  ///< For FormatTraits::rounds_values().

  /// Counted from this one's corner, and cut at its edges.
  [[nodiscard]] StoredBlock part(int down, int height, int across, int width) const {
    return {.matrix = matrix,
            .row = row + down,
            .rows = std::clamp(rows - down, 0, height),
            .column = column + across,
            .columns = std::clamp(columns - across, 0, width),
            .product = product};
  }
};

/// Whether each run of 32 values is its elements times one MX or fp32 scale, with no rounding.
inline bool has_simple_blocks(const Encoding& encoding) {
  return !encoding.traits.rounds_values && !encoding.traits.nvfp4;
}

/// Rows of memory to prefetch, in bytes.
struct PrefetchRegion {
  const void* data = nullptr;
  std::int64_t stride = 0;
  int bytes = 0;
  int count = 0;
};

/// What a block of weights is multiplied by, and added to.
struct Rows {
  const float* inputs = nullptr;  ///< Staged: kPanelSteps or kStreamSteps words a row.
  float* accumulators = nullptr;  ///< With room for whole panels.
  std::int64_t accumulator_stride = 0;
  int count = 0;
};

/// A result is activation((sum + bias * beta) * alpha) * gamma.
struct Factors {
  float beta = 1;
  float alpha = 1;
  float gamma = 1;
};

/// Finished accumulators on their way to the output.
struct Epilogue {
  const float* accumulators = nullptr;  ///< With room for whole panels.
  const float* bias = nullptr;          ///< Laid out like a row of accumulators.
  void* output = nullptr;
  /// Or null. A row has output_stride gates and then, if gated, as many up channels.
  void* pre_activation = nullptr;
  std::int64_t accumulator_stride = 0;
  std::int64_t output_stride = 0;
  int rows = 0;
  int width = 0;
  int up_column = 0;  ///< Where the up channels start, if they follow the gates.
  Activation activation;
  Factors factors;
};

/// Some rows by some columns of one operand of a weight gradient, whose depth is the rows.
struct RowBlock {
  const void* data = nullptr;
  const std::int64_t* row_offsets = nullptr;  ///< Of each row's first column, in elements.
  std::int64_t column_stride = 0;
  int rows = 0;
  int columns = 0;
};

/// The words in one step of a staged RowBlock. The padding also spreads steps over the cache sets.
constexpr int step_pitch(int columns) { return round_up(columns, kPanelChannels) + 16; }

/// One k-block of output(i, j) = sum over the steps of outer[step][i] * inner[step][j].
struct OuterProduct {
  const float* outer = nullptr;   ///< A staged RowBlock with `rows` columns.
  const float* inner = nullptr;   ///< One with `columns`.
  float* accumulators = nullptr;  ///< [rows, step_pitch(columns)], kept between k-blocks.
  void* output = nullptr;
  std::int64_t output_stride = 0;
  int rows = 0;
  int columns = 0;
  int depth = 0;
  bool first = false;       ///< The accumulators hold nothing yet.
  bool last = false;        ///< The result goes to the output, not to the accumulators.
  bool wide = false;        ///< The output is fp32, whatever the elements are.
  bool accumulate = false;  ///< Add to a wide output.
};

struct Routines;

/// The vector code for one instruction set that no element type multiplies. Its words are fp32.
struct IsaRoutines {
  /// The table for a wide type that has the same words.
  const Routines& (*widened)(DType dtype);

  /// Stages values of any format, and zeros up to a whole vector. May fill a whole MX block.
  void (*load_row)(const StoredMatrix& matrix, int row, int column, int columns, float* words);
  /// Stages at most a panel's worth of narrow weights.
  void (*load_panel)(const StoredBlock& block, bool rows_are_depth, float* panel);
  /// Readies a staged row for multiply_stream() with weights of this type.
  void (*arrange_input)(DType weights, int depth, float* words);
  /// Adds the product with narrow weights read in place: in the standard layout, with a contiguous
  /// depth that starts an MX block. The inputs' rows are `pitch` words apart.
  void (*multiply_stream)(const StoredBlock& block, const Rows& rows, int pitch);
};

/// The vector code for one instruction set and one element type.
struct Routines {
  const IsaRoutines& (*isa)();
  int step_depth;   ///< Elements in a word.
  int stream_rows;  ///< Up to this many rows, staging the weights costs more than it saves.

  /// Stages `depth` elements, and zeros up to a whole vector.
  void (*load_input)(const void* row, std::int64_t stride, int depth, float* words);
  /// Stages at most a panel's worth of weights with any strides.
  void (*load_panel)(const WeightBlock& block, float* panel);
  /// Adds the product with a panel `depth` elements deep, and meanwhile prefetches `next`.
  void (*multiply_panel)(const float* panel, int channels, int depth, const Rows& rows,
                         const PrefetchRegion& next);
  /// Adds the product with weights read in place. One of their strides is 1.
  void (*multiply_stream)(const WeightBlock& block, const Rows& rows);
  void (*finish)(const Epilogue& epilogue);
  void (*combine)(const CombineJob& job, std::int64_t token);

  /// Takes one row, whose matmul is done, back through the activation. The matmul's output holds
  /// its gradient over `scale`.
  void (*activation_backward)(const DownBackwardJob& job, std::int64_t row, float weight,
                              float scale);
  /// Stages a block as [step][step_pitch(columns)] words, padded with zeros.
  void (*load_rows)(const RowBlock& block, float* words);
  void (*multiply_outer)(const OuterProduct& product);
};

const Routines& generic_routines(DType dtype);

// Built for x86-64 only. The processor must have the instruction set before one is even called.
const Routines& avx2_routines(DType dtype);
const Routines& avx512_routines(DType dtype);
const Routines& avx512_bf16_routines();
const IsaRoutines& avx512_isa_routines();

}  // namespace evenmoe::detail::cpu
