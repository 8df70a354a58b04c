// What the operations ask of a backend. Every job has been validated, and none is empty unless
// its comment allows that.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>

#include "core/formats/encoder.hpp"
#include "core/formats/stored.hpp"
#include "core/layout.hpp"
#include "core/overlap.hpp"
#include "core/portability.hpp"
#include "core/strided.hpp"
#include "evenmoe/activation.hpp"
#include "evenmoe/kernel.hpp"
#include "evenmoe/route.hpp"
#include "evenmoe/tuning.hpp"

namespace evenmoe::detail {

struct RouteJob {
  Matrix logits;  ///< [tokens, experts]
  Matrix bias;    ///< [experts, 1], or absent.
  float* weights = nullptr;
  std::int32_t* ids = nullptr;
  std::int64_t tokens = 0;
  int experts = 0;
  int top_k = 0;
  RouteOptions options;
};

/// Builds a Layout by a stable counting sort.
struct SortJob {
  Matrix ids;         ///< [slots / top_k, top_k]
  Matrix expert_map;  ///< [experts, 1], applied before sorting; or absent.
  int slots = 0;
  int top_k = 0;
  int experts = 0;
  Layout layout;
  std::int32_t* scratch = nullptr;  ///< sort_scratch_size() integers.

  /// Where a slot's id lies.
  [[nodiscard]] EVENMOE_HOST_DEVICE std::int64_t offset_of(int slot) const {
    const bool flat = ids.column_stride == 1 && ids.row_stride == top_k;
    return flat ? slot : ids.offset(slot / top_k, slot % top_k);
  }

  /// The expert that an id is sorted under, or -1.
  [[nodiscard]] EVENMOE_HOST_DEVICE int expert_for(std::int64_t id) const {
    if (id < 0 || id >= experts) return -1;
    if (expert_map.data != nullptr) id = expert_map.integer(id);
    return id < 0 || id >= experts ? -1 : static_cast<int>(id);
  }

  [[nodiscard]] EVENMOE_HOST_DEVICE int expert_of(int slot) const {
    return expert_for(ids.integer_at(offset_of(slot)));
  }
};

inline constexpr int kMaxSortScratch = 1 << 18;

/// Room for up to 128 histograms, and always for one.
constexpr std::size_t sort_scratch_size(int experts) {
  return std::min(128 * experts, kMaxSortScratch);
}

/// Builds a Layout, with one group an expert at most, from the experts' row counts. Row j of
/// expert e gets slot e * capacity + j. slot_row is not filled.
struct BatchJob {
  Matrix counts;  ///< [experts, 1]; clamped to [0, capacity].
  int experts = 0;
  int capacity = 0;
  Layout layout;
};

/// Turns a padded Layout into align_block_size's outputs. layout.row_slot is sorted_ids, whose
/// padding and tail this fills. The Layout may have no groups and the outputs no entries. If
/// there is a slot_row, it is scatter_idx: each of the `sentinel` slots with a row gets its number.
struct BlockViewJob {
  Layout layout;
  Matrix expert_map;  ///< Applied to the blocks' experts; or absent.
  std::int32_t* expert_ids = nullptr;
  std::int32_t* total = nullptr;
  int rows = 0;    ///< Length of layout.row_slot.
  int blocks = 0;  ///< Length of expert_ids.
  int sentinel = 0;
  bool mark_unused = false;  ///< Unused blocks hold -1, not what expert 0 maps to.
};

/// One matrix an expert: element (e, n, k) multiplies input column k into channel n.
struct ExpertWeights {
  const void* data = nullptr;
  std::int64_t expert_stride = 0;
  std::int64_t channel_stride = 0;
  std::int64_t depth_stride = 0;
  int experts = 0;
  DType dtype = DType::kFloat32;
  Encoding encoding;
  /// The encoding's rows are the depth, and its blocks run along the channels: the backward pass.
  bool rows_are_depth = false;
};

/// The weights and bias of the groups whose source is the pool, with the parameters' inner strides.
struct PoolWeights {
  const void* data = nullptr;
  std::int64_t expert_stride = 0;
  int experts = 0;
  Matrix bias;
  void* scales = nullptr;
  std::int64_t scales_expert_stride = 0;
  void* extra = nullptr;
  std::int64_t extra_expert_stride = 0;
};

inline constexpr Activation kNoActivation{.kind = ActivationKind::kIdentity, .gated = false};

/// Factors of the general matmul. The first two are [max_rows, 1] of any float type, or absent.
struct RowTerms {
  Matrix betas;
  Matrix gammas;
  float alpha = 1;
};

struct RecomputeJob;

/// The routing of a few tokens, for kernels that do without a Layout.
struct Picks {
  Matrix ids;
  int top_k = 0;
  // The rest is for whole-layer kernels alone, whose rows go by slot.
  bool quantizes = false;      ///< The input is rounded to Format::kFp8Row as it is read.
  bool static_scales = false;  ///< With Operand::input_scales.
  bool combines = false;  ///< `out` receives each token's weighted sum, in place of the output.
  Matrix weights;
  Matrix out;
  const RecomputeJob* recompute = nullptr;  ///< As in CombineJob.
  /// In the host's memory; or null. It writes the ids and weights, and has not run yet. Only
  /// if both projections have Fusions::routes.
  const RouteJob* route = nullptr;
};

inline constexpr int kMaxPicks = 32;

/// Contiguous rows in Format::kFp8Row.
struct QuantizedRows {
  std::uint8_t* elements = nullptr;
  float* scales = nullptr;
};

/// An adapter's share of a matmul's sums: each row, at the adapter's rank, by its group's factor.
/// Both have the output's type.
struct LowRankUpdate {
  void* rows = nullptr;  ///< [max_rows, rank], contiguous.
  int rank = 0;          ///< 0 means absent.
  // The factor, as in ExpertWeights and PoolWeights.
  const void* data = nullptr;
  std::int64_t expert_stride = 0;
  std::int64_t channel_stride = 0;
  std::int64_t rank_stride = 0;
  const void* pool = nullptr;
  std::int64_t pool_expert_stride = 0;

  [[nodiscard]] EVENMOE_HOST_DEVICE const std::uint16_t* factor_of(WeightSource source,
                                                                   int index) const {
    const bool pooled = source == WeightSource::kPool;
    return static_cast<const std::uint16_t*>(pooled ? pool : data) +
           (index * (pooled ? pool_expert_stride : expert_stride));
  }
};

/// For the rows r of every group, in fp32, with the operands' scales:
///   v = activation((input[source of r] . weights[group of r] + bias * beta[r]) * alpha) * gamma[r]
/// Other rows, the inputs of no row and the weights of no group are never read or written.
///
/// Products are exact: an fp32 scale multiplies sums, not elements rounded to a narrower type. An
/// MX scale, being a power of two, may multiply the elements in product_dtype(). The exception is
/// FormatTraits::rounds_values(), whose values are rounded to that type.
struct MatmulJob {
  Layout layout;
  /// If present, no sort has run: the kernel works the Layout out for itself, and one that follows
  /// no matmul writes slot_row. Only with Fusions::sorts_picks, or a whole-layer kernel.
  Picks picks;
  int max_rows = 0;             ///< A bound on the Layout's rows.
  int expected_group_rows = 0;  ///< A guess, for kernel choice alone.
  /// If neither it nor the weights are quantised or fp8, both have one type.
  Matrix input;
  std::int64_t input_rows = 0;  ///< A bound, for kernel choice alone.
  Encoding input_encoding;      ///< Of one matrix. Of 8 bits, with no blocks that span rows.
  /// Only with Fusions::interleaved_input. The rows are in Format::kFp8Row with one scale for all
  /// their blocks, each run of 32 is in the order of packed::interleaved_column(), and none is
  /// gathered.
  bool input_interleaved = false;
  /// A row's bits must not depend on the other rows, or on how many there are.
  bool bitwise_invariance = false;
  /// Row r reads input row row_slot[r] / slots_per_input; with 0, input row r.
  int slots_per_input = 0;
  ExpertWeights weights;
  Matrix bias;  ///< [experts, channels()], any float type; or absent.
  PoolWeights pool;
  LowRankUpdate update;  ///< It joins the product. Only with Fusions::adds_update.
  /// The width is an adapter's rank. A backend may have a kernel for that, whatever was chosen.
  bool of_adapter = false;
  Activation activation = kNoActivation;
  RowTerms terms;
  void* output = nullptr;                ///< [max_rows, width], contiguous.
  DType output_dtype = DType::kFloat32;  ///< Any float type, fp8 included.
  OutputEncoder encoder;
  bool output_by_slot = false;  ///< Row r goes to row row_slot[r], of as many as there are slots.
  /// If not null, receives the sums with their scales and nothing else, in place of the output:
  /// [splits, max_rows, channels()], in the weights' order of channels. Each split takes a run of
  /// the depth, and one that gets none writes zeros.
  float* partials = nullptr;
  int splits = 1;
  /// If not null, also receives the sums plus the bias: [max_rows, channels()] of the output's
  /// type, contiguous, with all gates first even if the weights are interleaved. The activation
  /// still takes them unrounded. Not with terms, an encoder or partials.
  void* pre_activation = nullptr;
  /// If not null, receives the output, rounded to its type and then quantised. The output itself
  /// is scratch. Only with Fusions::quantizes_output.
  QuantizedRows quantized;
  /// Of all that is quantised for this job or by it.
  ScaleFormat scale_format = ScaleFormat::kFloat32;
  int width = 0;
  int depth = 0;
  /// With values that Tuning lists. If block_m is set, a row's bits depend on no other row.
  Tuning tuning;
  /// A matmul on the same Layout came before this one on the stream, and no job since writes the
  /// Layout or the weights, so both may be read while earlier kernels still run.
  bool follows_matmul = false;
  Overlap overlap;  ///< Not with follows_matmul.
  Columns columns;  ///< All that it computes. Only with KernelFamily::overlaps, and without a gate.
  void* scratch = nullptr;  ///< Backend::matmul_scratch_bytes(), aligned to 256 bytes.

  /// Where an expert's weights start.
  [[nodiscard]] EVENMOE_HOST_DEVICE const void* matrix_of(WeightSource source, int index) const {
    const bool pooled = source == WeightSource::kPool;
    const std::int64_t stride = pooled ? pool.expert_stride : weights.expert_stride;
    return static_cast<const std::byte*>(pooled ? pool.data : weights.data) +
           (index * stride * size_of(weights.dtype));
  }

  /// Indexed by (channel, depth), or the reverse if weights.rows_are_depth.
  [[nodiscard]] EVENMOE_HOST_DEVICE StoredMatrix stored_weights(WeightSource source,
                                                                int index) const {
    const bool pooled = source == WeightSource::kPool;
    const bool swap = weights.rows_are_depth;
    StoredMatrix first{
        .elements = {.data = const_cast<void*>(pooled ? pool.data : weights.data),
                     .row_stride = swap ? weights.depth_stride : weights.channel_stride,
                     .column_stride = swap ? weights.channel_stride : weights.depth_stride,
                     .dtype = weights.dtype},
        .encoding = weights.encoding};
    if (pooled) {
      first.encoding.scales.data = pool.scales;
      first.encoding.scales_expert_stride = pool.scales_expert_stride;
      first.encoding.extra.data = pool.extra;
      first.encoding.extra_expert_stride = pool.extra_expert_stride;
    }
    return first.expert(index, pooled ? pool.expert_stride : weights.expert_stride);
  }

  [[nodiscard]] EVENMOE_HOST_DEVICE StoredMatrix stored_input() const {
    return {.elements = input, .encoding = input_encoding};
  }

  /// The type that narrow operands are widened to.
  [[nodiscard]] EVENMOE_HOST_DEVICE DType product_dtype() const {
    if (size_of(input.dtype) > 1) return input.dtype;
    return size_of(weights.dtype) > 1 ? weights.dtype : DType::kBFloat16;
  }

  [[nodiscard]] EVENMOE_HOST_DEVICE const Matrix& bias_of(WeightSource source) const {
    return source == WeightSource::kPool ? pool.bias : bias;
  }

  [[nodiscard]] EVENMOE_HOST_DEVICE int channels() const {
    return activation.gated ? 2 * width : width;
  }

  /// Whether all gates come before all ups.
  [[nodiscard]] EVENMOE_HOST_DEVICE bool in_halves() const {
    return activation.gated && !activation.interleaved;
  }
};

/// That of a token's first pick that has one, or -1.
EVENMOE_HOST_DEVICE std::int64_t first_row_of(const std::int32_t* slot_row, std::int64_t token,
                                              int top_k) {
  int row = -1;
  for (int pick = 0; row < 0 && pick < top_k; ++pick) row = slot_row[(token * top_k) + pick];
  return row;
}

/// out[t] = sum by ascending j of weights[t, j] * rows[slot_row[t * top_k + j]] in fp32, skipping
/// rows of -1 and their weights. top_k may be 0.
struct CombineJob {
  const void* rows = nullptr;  ///< Contiguous, of out's type.
  const std::int32_t* slot_row = nullptr;
  Matrix weights;  ///< [tokens, top_k], any float type; absent means 1.
  /// [tokens, width] with a column stride of 1. In fp16 it may lack data: each sum then replaces
  /// its token's first row, if there is one.
  Matrix out;
  std::int64_t tokens = 0;
  int top_k = 0;
  int width = 0;
  /// The job before this one on the stream is the matmul that writes the rows, and nothing else
  /// that this one reads.
  bool follows_matmul = false;
  /// No two slots have one row, and nothing reads a row afterwards: it may be left with any value.
  bool consumes_rows = false;
  const RecomputeJob* recompute = nullptr;  ///< In the host's memory; or null.
};

/// Part of a weighted sum of fp16 rows, in which a row may have overflowed although the sum fits.
/// Each element of the sum that is not finite is computed again, with nothing rounded to fp16.
struct RecomputeJob {
  MatmulJob last;  ///< It wrote the rows. Its weights are the parameters, and it has no activation.
  /// If it has a width: the matmul from the tokens to last's input, which may have overflowed too.
  MatmulJob first;
  Matrix ids;
  const std::int32_t* slot_row = nullptr;  ///< Null if last's input goes by slot.
  Matrix weights;                          ///< As in CombineJob.
  Matrix sums;                             ///< As CombineJob::out.
  Matrix out;  ///< If it has data, receives the sums afterwards. It may be first's input.
  std::int64_t tokens = 0;
  int top_k = 0;
};

}  // namespace evenmoe::detail
