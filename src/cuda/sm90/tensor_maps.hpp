// How TMA sees a matmul's tensors.
#pragma once

#include <cuda.h>

#include <cstdint>

#include "core/jobs/backward.hpp"
#include "core/portability.hpp"

namespace evenmoe::detail::sm90 {

/// How gate and up channels reach the same thread.
enum class Pairing : std::uint8_t {
  kNone,     ///< No gate: every atom has channels of its own.
  kAtoms,    ///< A consumer's first atom holds gates, its second the matching ups.
  kShuffle,  ///< They alternate along contiguous memory, which no box can take apart.
  /// They alternate in packed tiles, where a lane picks its rows: a gate as if from the first
  /// atom, and its up as if from the second.
  kAlternateRows,
};

inline bool is_transposed(const ExpertWeights& weights) {
  return !weights.encoding.fast() && weights.depth_stride != 1;
}

inline Pairing pairing_of(const MatmulJob& job) {
  if (!job.activation.gated) return Pairing::kNone;
  if (job.activation.interleaved && job.weights.encoding.fast()) return Pairing::kAlternateRows;
  return job.activation.interleaved && is_transposed(job.weights) ? Pairing::kShuffle
                                                                  : Pairing::kAtoms;
}

/// Boxes of one atom. The axes are (depth, channel, gate or up, expert), the first two exchanged
/// for transposed weights; in the fast layout they are (word, packed tile down the channels, gate
/// or up, packed tile along the depth, expert). What lies past the depth or the channels reads as
/// zero.
CUtensorMap weights_map(const MatmulJob& job, WeightSource source, int box_depth);

/// The same for the factor of the job's update, by kUpdateDepth. Only transposed boxes are
/// swizzled.
CUtensorMap factor_map(const MatmulJob& job, WeightSource source);

/// Square boxes of the job's output. There are none for fp32.
CUtensorMap gradient_map(const WeightGradientJob& job);

/// Boxes of one line by `box_rows` rows that can end at any row; see RaggedCorner.
CUtensorMap ragged_map(const Matrix& matrix, int rows, int columns, int box_rows);

/// TMA clips a box only at the edge of its tensor, and groups end anywhere. So a
/// ragged map has a row axis that ends at kRaggedEdge: a box that starts `rows` before that touches
/// exactly so many. A second row axis slides them to `first_row`, and a third takes the edge's
/// offset back, by wrapping round the 64-bit address. No padding is needed, and no row of another
/// group is read or written. (Moving the map's origin instead faults: a box that lies wholly
/// outside its tensor still touches the origin.)
inline constexpr std::int32_t kRaggedEdge = 1 << 30;

struct RaggedCorner {
  EVENMOE_HOST_DEVICE RaggedCorner(int column, int first_row, int rows)
      : at{column, kRaggedEdge - rows, first_row + rows, kRaggedEdge} {}

  std::int32_t at[4];  // NOLINT(modernize-use-default-member-init): it depends on the arguments.
};

}  // namespace evenmoe::detail::sm90
