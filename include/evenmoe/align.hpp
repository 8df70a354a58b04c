#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>

#include "evenmoe/tensor.hpp"

namespace evenmoe {

/// All int32 and contiguous. The first two may be longer than needed; they are filled whole.
struct AlignOutputs {
  TensorView sorted_ids;  ///< Each expert's flat positions, ascending, padded with the sentinel.
  TensorView expert_ids;  ///< The expert of each block of sorted_ids.
  TensorView total;       ///< [1]: the entries of sorted_ids that lie in used blocks.
  /// [n, 1], and not in the batched form: each pick's own flat position, or -1 if it is skipped.
  /// With an expert_map it needs ignore_invalid_experts.
  std::optional<TensorView> scatter_idx = std::nullopt;
};

struct AlignSizes {
  std::int64_t sorted_ids = 0;
  std::int64_t expert_ids = 0;
  std::size_t workspace_bytes = 0;
};

struct AlignOptions {
  int block_size = 0;
  int num_experts = 0;
  bool pad_sorted_ids = false;          ///< Round the length of sorted_ids up to whole blocks.
  bool cap_length = false;              ///< With n < E picks, sorted_ids is at most n blocks long.
  bool mark_unused = false;             ///< Unused blocks hold -1, not expert 0 (or its mapping).
  bool ignore_invalid_experts = false;  ///< Map before sorting; drop the picks mapped to -1.
};

/// The output lengths and workspace for `picks` ids.
AlignSizes align_sizes(std::int64_t picks, const AlignOptions& options);

/// Sorts the flat positions of `ids` by expert, in whole blocks. The sentinel is ids.numel().
///
/// `ids` is int32 or int64, of rank 1 or 2 and any strides; one outside [0, E) is skipped.
/// `expert_map` is [E], int32 or int64: what expert_ids holds for each expert.
void align_block_size(const TensorView& ids, const std::optional<TensorView>& expert_map,
                      const AlignOutputs& outputs, const AlignOptions& options, Workspace workspace,
                      Stream stream = {});

struct BatchedAlignOptions {
  int block_size = 0;
  int capacity = 0;  ///< Rows set aside for each expert.
};

AlignSizes batched_align_sizes(std::int64_t num_experts, const BatchedAlignOptions& options);

/// The same for rows that are batched by expert: expert e owns e * capacity + j for j below
/// counts[e], clamped to [0, capacity]. The sentinel is E * capacity; unused blocks hold -1.
void batched_align_block_size(const TensorView& counts, const AlignOutputs& outputs,
                              const BatchedAlignOptions& options, Workspace workspace,
                              Stream stream = {});

}  // namespace evenmoe
