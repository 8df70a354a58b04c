// The steps that the layer is composed of: check the arguments, carve the workspace and describe
// the job. Nothing runs until every step has been prepared.
#pragma once

#include <cstdint>
#include <optional>
#include <string_view>

#include "core/jobs.hpp"
#include "ops/arena.hpp"
#include "ops/check.hpp"

namespace evenmoe::detail {

/// Keeps every product of a row number and a width, in bytes, inside 64 bits.
inline constexpr std::int64_t kMaxWidth = std::int64_t{1} << 24;

void check_activation(const Checker& check, const Activation& activation);

/// `ids` is a checked [T, K] tensor; `owner` names the tensor that gave the number of experts.
SortJob prepare_sort(const Checker& check, Arena& arena, const TensorView& ids,
                     std::int64_t experts, std::string_view owner);

struct Projection {
  Matrix input;
  int slots_per_input = 0;
  TensorView weights;  ///< Checked: [E, channels, depth].
  std::optional<TensorView> bias;
  Activation activation = kNoActivation;
};

/// The job's output is taken from the arena.
MatmulJob prepare_matmul(const Checker& check, Arena& arena, const SortJob& sort,
                         const Projection& projection);

/// A matmul's output as the next one's input.
inline Matrix output_of(const MatmulJob& job) {
  return {
      .data = job.output, .row_stride = job.width, .column_stride = 1, .dtype = job.input.dtype};
}

}  // namespace evenmoe::detail
