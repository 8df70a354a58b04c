// The general grouped matmul. Like experts(), it neither allocates nor waits for the device, and
// its results are bit-identical from run to run.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>

#include "evenmoe/activation.hpp"
#include "evenmoe/kernel.hpp"
#include "evenmoe/operand.hpp"
#include "evenmoe/tensor.hpp"
#include "evenmoe/tuning.hpp"

namespace evenmoe {

/// The ranks choose the mode:
///   plain    x [M, K]     w [N, K]     bias [N]
///   batched  x [B, M, K]  w [B, N, K]  bias [B, N]  no offs, gather or scatter
///   ragged   x [M, K]     w [E, N, K]  bias [E, N]  offs [E]
/// The product has G rows: as many as `gather` has entries, or else as x has rows. Slot t * k + j
/// is pick j of token t, with k the options' top_k.
///
/// Inputs may have any strides, but a batched x's matrices must follow each other as its rows do.
/// Tables are int32 or int64, and no value in them can make a kernel leave its tensors.
struct MatmulTensors {
  Operand x;  ///< Not of packed elements, or of blocks that span rows. Format::kFp8 has one scale.
  Operand w;  ///< Of x's type, unless one of the two has elements of 8 bits or fewer.
  std::optional<TensorView> bias = std::nullopt;  ///< Any float type.
  /// Where each expert's rows end; the first expert's start at 0.
  std::optional<TensorView> offs = std::nullopt;
  /// [G]: each row's slot. The row's input is that slot's token.
  std::optional<TensorView> gather = std::nullopt;
  /// [T * k]: each slot's row, or -1. The output is then each token's sum of rows.
  std::optional<TensorView> scatter = std::nullopt;
  /// [G]: each row's slot, for fused_scatter. If there is a gather, that serves instead.
  std::optional<TensorView> scatter_inverse = std::nullopt;
  std::optional<TensorView> betas = std::nullopt;   ///< [G], any float type.
  std::optional<TensorView> gammas = std::nullopt;  ///< [G], any float type.

  /// Output, contiguous and of any float type, fp8 included: [G, N'], [B, M, N'] or, with a
  /// scatter, [T, N']. N' is N, or N / 2 with a gated activation.
  TensorView out;
  /// Output: uint8, shaped like `out` but for a last axis of ceil(N' / 32). Makes `out` MXFP8.
  std::optional<TensorView> out_scales = std::nullopt;
  /// One fp32. `out` holds the results times its inverse.
  std::optional<TensorView> expected_scale = std::nullopt;
  /// One fp32, raised to the scale that would just have fitted every result. Zero it first.
  std::optional<TensorView> actual_scale = std::nullopt;
  /// One int32 or fp32, into whose bits those of the results are XORed.
  std::optional<TensorView> checksum = std::nullopt;
};

/// None of this changes a result beyond rounding. kInapplicable is thrown for what cannot be done.
struct MatmulSettings {
  Tuning tuning;
  /// Parts of the depth, accumulated apart and then added in order, in fp32. Any count from 1.
  int split_k = 1;
  /// The matmul writes each row to its slot. Not with a split_k over 1.
  bool fused_scatter = false;
  /// A row's bits do not depend on the other rows: block_m is 128 unless it is set.
  bool bitwise_invariance = false;
  Kernel kernel = Kernel::kAuto;
};

struct MatmulOptions {
  int top_k = 1;
  float out_alpha = 1;
  std::optional<Activation> activation = std::nullopt;
  bool saturate_inf = false;  ///< Clamp to the output type's largest value. fp8 always is.
  /// Rows past the last offset become zeros. Otherwise, without a scatter, they are left alone.
  bool zero_unused_rows = false;
  MatmulSettings settings;
};

/// What the CPU chooses from the rows' counts, once it runs, is 0 here.
struct MatmulTile {
  int rows = 0;
  int channels = 0;
  int depth = 0;
};

struct MatmulPlan {
  std::string name;  ///< The mode, the types and the shapes, as a label for profiles.
  Kernel kernel = Kernel::kAuto;
  MatmulTile tile;
  /// Blocks, if the stream has the whole GPU; or the most CPU threads. 0 if no matmul runs.
  std::int64_t grid = 0;
  int splits = 1;  ///< split_k, less the parts that would be left with no 32 of the depth.
  std::size_t workspace_bytes = 0;
};

/// Checks the arguments and says what grouped_matmul() would do. Reads no tensor's contents.
MatmulPlan plan_grouped_matmul(const MatmulTensors& tensors, const MatmulOptions& options = {});

/// The plan's workspace_bytes alone, for callers that ask before every launch.
std::size_t grouped_matmul_workspace_bytes(const MatmulTensors& tensors,
                                           const MatmulOptions& options = {});

/// For row r of expert e, in fp32 and with the operands' scales:
///   v = activation((input of r . w[e] + bias[e] * betas[r]) * out_alpha) * gammas[r]
/// With a scatter, a token's rows are summed in fp32 by ascending pick; unless the depth is split
/// or 0, each is first rounded as an output would be. Inputs and weights that no row uses are not
/// read.
void grouped_matmul(const MatmulTensors& tensors, const MatmulOptions& options, Workspace workspace,
                    Stream stream = {});

struct MatmulCost {
  std::int64_t flops = 0;  ///< 2 * N * K for each row that has an expert.
  int flop_bits = 0;       ///< The width of x's elements.
  /// Of x, w and out; never bias, scales or tables. A ragged matmul counts only the tokens and
  /// experts in use, and one output row for each of its own.
  std::int64_t bytes = 0;
};

/// Copies in host memory of the tables that a ragged matmul's cost depends on.
struct HostTables {
  std::optional<TensorView> offs = std::nullopt;
  std::optional<TensorView> gather = std::nullopt;
};

/// Runs on the host, and allocates. Tables that are on the CPU need no copies.
MatmulCost grouped_matmul_cost(const MatmulTensors& tensors, const MatmulOptions& options = {},
                               const HostTables& copies = {});

/// For a ragged matmul of x, w and offs alone. An absent gradient is not computed.
struct MatmulBackwardTensors {
  TensorView x;         ///< [M, K]: float32, float16 or bfloat16.
  Operand w;            ///< [E, N, K]
  TensorView offs;      ///< [E]
  TensorView grad_out;  ///< [M, N] of x's type, contiguous.
  /// Output: [M, K] of x's type, contiguous. Rows past the last offset get zeros.
  std::optional<TensorView> grad_x = std::nullopt;
  /// Output: [E, N, K] of x's type or fp32; contiguous, or the transpose of that. Experts without
  /// rows get zeros. Only for a w of x's type.
  std::optional<TensorView> grad_w = std::nullopt;
};

struct MatmulBackwardOptions {
  MatmulSettings settings;  ///< For grad_x. grad_w takes only the kernel.
  bool accumulate = false;  ///< Add to grad_w, which must then be fp32.
};

/// Checks the arguments, too.
std::size_t grouped_matmul_backward_workspace_bytes(const MatmulBackwardTensors& tensors,
                                                    const MatmulBackwardOptions& options = {});

void grouped_matmul_backward(const MatmulBackwardTensors& tensors,
                             const MatmulBackwardOptions& options, Workspace workspace,
                             Stream stream = {});

}  // namespace evenmoe
