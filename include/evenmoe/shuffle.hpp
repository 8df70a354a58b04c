// Moves rows between the order in which ranks send them and the order in which experts take them.
//
// Chunk (p, e) has counts[p, e] rows, and a place in each order:
//   rank-major    By rank, then by expert, over all experts. A rank starts where the one before
//                 ends or, if padded, at p * T / P.
//   expert-major  By expert, then by rank, packed from row 0, over the range of experts alone.
// A negative count is 0, and a chunk is cut short at row T or, if padded, at its rank's last row.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>

#include "evenmoe/tensor.hpp"

namespace evenmoe {

struct ShuffleTensors {
  TensorView tokens;  ///< [T, D] of any type, contiguous.
  TensorView counts;  ///< [P, E], int32 or int64, any strides.
  TensorView out;     ///< Output: like tokens, and apart from it.
};

struct ShuffleOptions {
  int expert_start = 0;
  std::optional<int> expert_end = std::nullopt;  ///< E by default.
  bool is_padded = false;                        ///< P must divide T.
  bool init_with_zeros = false;  ///< Zero the rows that no chunk lands on; otherwise leave them.
};

std::size_t shuffle_workspace_bytes(std::int64_t ranks, std::int64_t experts);

/// From rank-major to expert-major. `totals` is an output of the counts' type, contiguous, with
/// expert_end - expert_start + 1 entries: each expert's rows, then their sum.
void combine_shuffling(const ShuffleTensors& tensors, const TensorView& totals,
                       const ShuffleOptions& options, Workspace workspace, Stream stream = {});

/// From expert-major to rank-major.
void split_shuffling(const ShuffleTensors& tensors, const ShuffleOptions& options,
                     Workspace workspace, Stream stream = {});

}  // namespace evenmoe
