// What the operations ask of a backend. Every job has been validated, and none is empty unless
// its comment allows that.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/layout.hpp"
#include "core/portability.hpp"
#include "core/strided.hpp"
#include "evenmoe/activation.hpp"
#include "evenmoe/kernel.hpp"
#include "evenmoe/route.hpp"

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
/// padding and tail this fills. The Layout may have no groups and the outputs no entries.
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
};

/// The weights and bias of the groups whose source is the pool, with the parameters' inner strides.
struct PoolWeights {
  const void* data = nullptr;
  std::int64_t expert_stride = 0;
  int experts = 0;
  Matrix bias;
};

inline constexpr Activation kNoActivation{.kind = ActivationKind::kIdentity, .gated = false};

/// output[r] = activation(input[source of r] . weights[group of r] + bias), for the rows of every
/// group. Other rows, the inputs of no row and the weights of no group are never read or written.
struct MatmulJob {
  Layout layout;
  int max_rows = 0;             ///< A bound on the Layout's rows.
  int expected_group_rows = 0;  ///< A guess, for kernel choice alone.
  Matrix input;                 ///< Its dtype is that of the weights and the output too.
  /// Row r reads input row row_slot[r] / slots_per_input; with 0, input row r.
  int slots_per_input = 0;
  ExpertWeights weights;
  Matrix bias;  ///< [experts, channels()], any float type; or absent.
  PoolWeights pool;
  Activation activation = kNoActivation;
  void* output = nullptr;  ///< [max_rows, width], contiguous.
  /// If not null, also receives the sums plus the bias: [max_rows, channels()], contiguous, with
  /// all gates first even if the weights are interleaved. The activation still takes them
  /// unrounded.
  void* pre_activation = nullptr;
  int width = 0;
  int depth = 0;
  /// The job before this one on the stream was a matmul on the same Layout, so the Layout and
  /// the weights may be read while that one still runs.
  bool follows_matmul = false;
  void* scratch = nullptr;  ///< Backend::matmul_scratch_bytes(), aligned to 256 bytes.

  /// Where an expert's weights start.
  [[nodiscard]] EVENMOE_HOST_DEVICE const void* matrix_of(WeightSource source, int index) const {
    const bool pooled = source == WeightSource::kPool;
    const std::int64_t stride = pooled ? pool.expert_stride : weights.expert_stride;
    return static_cast<const std::byte*>(pooled ? pool.data : weights.data) +
           (index * stride * size_of(input.dtype));
  }

  [[nodiscard]] EVENMOE_HOST_DEVICE const Matrix& bias_of(WeightSource source) const {
    return source == WeightSource::kPool ? pool.bias : bias;
  }

  [[nodiscard]] EVENMOE_HOST_DEVICE int channels() const {
    return activation.gated ? 2 * width : width;
  }
};

/// out[t] = sum by ascending j of weights[t, j] * rows[slot_row[t * top_k + j]] in fp32, skipping
/// rows of -1 and their weights. top_k may be 0.
struct CombineJob {
  const void* rows = nullptr;  ///< Contiguous, of out's type.
  const std::int32_t* slot_row = nullptr;
  Matrix weights;  ///< [tokens, top_k], any float type; absent means 1.
  Matrix out;      ///< [tokens, width] with a column stride of 1.
  std::int64_t tokens = 0;
  int top_k = 0;
  int width = 0;
};

}  // namespace evenmoe::detail
