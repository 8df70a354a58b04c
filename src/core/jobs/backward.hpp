// What the layer's backward pass asks of a backend, besides matmuls. See forward.hpp.
#pragma once

#include <cstdint>

#include "core/jobs/forward.hpp"
#include "core/math.hpp"

namespace evenmoe::detail {

/// A matrix with a row for each of a Layout's, or for each slots_per_row slots.
struct RowSource {
  Matrix matrix;
  int slots_per_row = 0;  ///< 0: by the Layout's row.
  int width = 0;

  /// -1 for a row that DownBackwardJob::live_slots leaves out.
  [[nodiscard]] EVENMOE_HOST_DEVICE int row_of(const Layout& layout, int row) const {
    return slots_per_row == 0 ? row : layout.row_slot[row] / slots_per_row;
  }
};

/// The routing weight of each of a Layout's rows.
struct RowWeights {
  Matrix matrix;  ///< [tokens, top_k], any float type. Absent means 1.
  int top_k = 1;
  bool by_row = false;  ///< Each of the Layout's rows is a token with one pick.

  /// Into the matrix.
  [[nodiscard]] EVENMOE_HOST_DEVICE std::int64_t offset_of(const Layout& layout, int row) const {
    const int slot = by_row || layout.row_slot == nullptr ? row : layout.row_slot[row];
    return matrix.offset(slot / top_k, slot % top_k);
  }
};

/// An empty group if the row is padding, or lies outside all of them.
EVENMOE_HOST_DEVICE Group group_with_row(const Layout& layout, int row) {
  for (int low = 0, high = layout.max_groups; low < high;) {
    const int middle = (low + high) / 2;
    const Group group = layout.groups[middle];
    if (row >= group.first_row && row < group.first_row + group.rows) return group;
    low = row < group.first_row ? low : middle + 1;
    high = row < group.first_row ? middle : high;
  }
  return {};
}

/// out[row] = the routing weight of the row, for the rows of every group.
struct RowWeightsJob {
  Layout layout;
  int max_rows = 0;
  RowWeights weights;
  float* out = nullptr;
};

/// A row's dot product is left in this many parts, for kernels that split the channels.
EVENMOE_HOST_DEVICE constexpr int dot_parts(int width) { return ceil_div(width, 128); }

/// A matmul whose product, rounded to the input's type, is dA: the gradient of the activation
/// before the routing weight s. For the rows of every group, with A = activation(pre_activation)
/// in fp32:
///   grad_pre_activation = s * dA * dA/d(pre_activation), in the order of the weights' channels
///   matmul.output       = s * A
///   dots                = sum(dA * A), spread over the row's parts in any fixed way
/// A clamp passes the gradient at its limit, and none beyond. All three are always written. Where
/// dA overflows fp16, it is not rounded, unless the matmul has an update.
///
/// A row is dead if s is 0 or its input is all zeros. It then adds nothing to any gradient, even if
/// it holds NaN, as padding does: both outputs are zeros, and so are dots that would not be finite.
struct DownBackwardJob {
  MatmulJob matmul;  ///< No bias and no activation.
  Activation activation;
  const void* pre_activation = nullptr;  ///< As MatmulJob::pre_activation.
  RowWeights weights;
  void* grad_pre_activation = nullptr;  ///< [max_rows, channels], contiguous.
  float* dots = nullptr;                ///< [max_rows, dot_parts(matmul.width)]
  /// If present, A as the forward pass quantised it, which replaces A in the output and the dots.
  QuantizedRows quantized;
  /// [max_rows]: a row_slot for weight gradients to gather by, with a dead row's before the first
  /// token's. Without a row_slot in the Layout, each row is a token with one pick.
  std::int32_t* live_slots = nullptr;
  /// In fp8 training: the input's, in Format::kFp8Row. Rows then share scales, so even a finite
  /// dead row must be found, and these show it at a glance.
  const float* input_scales = nullptr;

  /// Whether each has the least value, as for zeros. Nothing in the input then exceeds 1e-35.
  [[nodiscard]] EVENMOE_HOST_DEVICE bool has_scales_of_zeros(int row) const {
    if (input_scales == nullptr) return false;
    const int count = ceil_div(matmul.depth, kFp8Block);
    const float* scales = input_scales + (std::int64_t{input_of(row)} * count);
    for (int at = 0; at < count; ++at) {
      if (scales[at] != power_of_two(-126)) return false;
    }
    return true;
  }
  [[nodiscard]] EVENMOE_HOST_DEVICE float quantized_at(std::int64_t row, int column) const {
    return decode_fp8(quantized.elements[(row * matmul.width) + column], DType::kFloat8E4M3) *
           quantized.scales[(row * ceil_div(matmul.width, kFp8Block)) + (column / kFp8Block)];
  }
  [[nodiscard]] EVENMOE_HOST_DEVICE int slot_of(int row) const {
    return matmul.layout.row_slot == nullptr ? row : matmul.layout.row_slot[row];
  }
  [[nodiscard]] EVENMOE_HOST_DEVICE int input_of(int row) const {
    return slot_of(row) / weights.top_k;
  }
  [[nodiscard]] EVENMOE_HOST_DEVICE int dead_slot() const { return -weights.top_k; }
};

/// out = the sum of a row's dots, plus its grad_out . its expert's bias. There is an entry for each
/// slot or, if the Layout has no slot_row, each row; one without a row in any group gets 0.
struct RoutingGradientJob {
  MatmulJob down;  ///< For its Layout and input, and with the down projection's biases.
  const float* dots = nullptr;
  float* out = nullptr;

  [[nodiscard]] EVENMOE_HOST_DEVICE int row_of(int entry) const {
    return down.layout.slot_row == nullptr ? entry : down.layout.slot_row[entry];
  }
  [[nodiscard]] EVENMOE_HOST_DEVICE int input_of(int entry) const {
    if (down.slots_per_input == 0) return entry;
    const Layout& layout = down.layout;
    return (layout.slot_row == nullptr ? layout.row_slot[entry] : entry) / down.slots_per_input;
  }
};

/// A parameter's gradient, with each expert's contiguous.
struct GradientOutput {
  void* data = nullptr;
  DType dtype = DType::kFloat32;
  int experts = 0;
  std::int64_t expert_elements = 0;
  /// Add to it, in fp32: the sum over the rows first, and then that to what was there. If not, the
  /// experts that no group names get zeros; the Layout, whose groups ascend by expert, may be
  /// empty.
  bool accumulate = false;
  /// Groups of the other source are left out. The pool's come last.
  WeightSource source = WeightSource::kParameters;
  /// If not null, `data` is fp32 and takes only the experts whose entry in `unfinished` is not 0.
  /// The others go here, in the operands' type. Only with KernelFamily::rounds_by_expert.
  void* rounded = nullptr;
  const std::int32_t* unfinished = nullptr;

  [[nodiscard]] EVENMOE_HOST_DEVICE bool is_fp32(int expert) const {
    return dtype == DType::kFloat32 && (rounded == nullptr || unfinished[expert] != 0);
  }
  /// Where the experts that are not fp32 go; null if there are none.
  [[nodiscard]] EVENMOE_HOST_DEVICE void* short_data() const {
    return dtype == DType::kFloat32 ? rounded : data;
  }
};

/// Rounds the experts that an fp32 output holds itself into the same places of a 16-bit one.
struct RoundGradientJob {
  GradientOutput from;
  void* to = nullptr;
  DType dtype = DType::kBFloat16;
};

/// The rows of a group that share scales in an fp8 weight gradient, by as many columns. Each run of
/// 16 rows is contiguous, as the tensor cores read it. What does not exist is zeros.
struct alignas(128) CodeTile {
  static constexpr int kRun = 16;
  /// The columns of a sorted operand share the largest scale if all but those of zeros reach that
  /// one's amax over this. A value then errs by at most 2^-10 of its own column's amax more.
  static constexpr float kMaxSpread = 128;

  std::uint8_t codes[kFp8Block / kRun][kFp8Block][kRun];
  float scales[kFp8Block];
  /// If not 0, all columns have this scale, which spares the kernel half its arithmetic.
  float common_scale;

  /// For a matrix of this width, by the Layout's row.
  static std::int64_t count(const Layout& layout, int max_rows, int width) {
    return std::int64_t{layout.max_blocks(max_rows, kFp8Block)} * ceil_div(width, kFp8Block);
  }
  /// A lane of the tensor cores finds four of its columns' scales together.
  static EVENMOE_HOST_DEVICE constexpr int scale_index(int column) {
    return (column / 16 * 16) + (column % 8 / 2 * 4) + (column / 8 % 2 * 2) + (column % 2);
  }
};

/// The rest of a DownBackwardJob whose matmul's output is in place: with an update added to it, or
/// from fp8 operands. The weights alone could not give that again, so a row that has overflowed
/// fp16 stays so.
struct ActivationBackwardJob {
  /// What RoundColumnsJobs and a QuantizeJob would make of the outputs. Null means not wanted.
  struct Codes {
    CodeTile* weighted_activation = nullptr;
    CodeTile* grad_pre_activation = nullptr;
    QuantizedRows grad_pre_activation_rows;  ///< With powers of two as scales.
    bool with_values = true;                 ///< If not, the outputs themselves hold anything.
  };

  DownBackwardJob down;
  bool writes_codes = false;  ///< Only with KernelFamily::takes_code_tiles, if can_write_codes().
  Codes codes;

  [[nodiscard]] bool can_write_codes() const {
    return down.matmul.output_dtype == DType::kBFloat16 && down.activation.gated &&
           !down.activation.interleaved && down.matmul.width % kFp8Block == 0 &&
           down.quantized.elements == nullptr && is_aligned(down.pre_activation, 16);
  }
};

/// out[expert](i, j) = sum over its group's rows of gathered[row][i] * sorted[row][j]. Both have
/// one type, which is the output's too unless that is fp32. Other rows are never read. A
/// gathered row of -1 counts as zeros.
struct WeightGradientJob {
  Layout layout;
  int max_rows = 0;
  RowSource gathered;  ///< Any strides.
  Matrix sorted;       ///< Contiguous, by the Layout's row.
  int sorted_width = 0;
  GradientOutput out;
  bool sorted_is_inner = false;  ///< j is the output's contiguous axis; otherwise i is.
  void* scratch = nullptr;       ///< Backend::matmul_scratch_bytes(), aligned to 256 bytes.
  bool of_adapter = false;       ///< One operand's width is its rank; see MatmulJob.
  /// Both operands' data is RoundColumnsJob's CodeTiles. Only with KernelFamily::takes_code_tiles.
  bool of_codes = false;
  Overlap overlap;  ///< Not of an adapter. Codes cannot be still arriving.
  /// If not null, it takes only the experts whose entry is `part`, and only part 0 zeroes idle
  /// ones. Only with KernelFamily::overlaps.
  const std::int32_t* parts = nullptr;
  int part = 0;
};

/// Rounds an operand of a WeightGradientJob to e4m3, with a power of two as the scale of each
/// column of each kFp8Block rows of a group. It writes the codes' values, which bf16 holds exactly.
/// A gathered row of -1 becomes zeros.
struct RoundColumnsJob {
  Layout layout;
  int max_rows = 0;
  RowSource from;      ///< Contiguous, in bf16 or fp32.
  void* to = nullptr;  ///< Likewise, by the Layout's row.
  /// `to` receives CodeTiles instead, by the Layout's block of rows and then along the columns.
  /// Only on a GPU, for bf16 and a width that is a multiple of 8.
  bool as_codes = false;
  // These count only with as_codes.
  bool is_sorted_operand = false;  ///< See CodeTile::kMaxSpread.
  QuantizedRows from_codes;        ///< If present, read in the place of `from`'s values.

  [[nodiscard]] int max_blocks() const { return layout.max_blocks(max_rows, kFp8Block); }
};

/// out[expert][i] = sum over its group's rows of weight[row] * rows[row][i]. A product with 0 is
/// left out, whatever the other factor.
struct BiasGradientJob {
  Layout layout;
  RowSource rows;
  RowWeights weights;
  GradientOutput out;  ///< Any float type.
};

}  // namespace evenmoe::detail
