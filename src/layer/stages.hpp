// The steps that the layer is composed of: check the arguments, carve the workspace and describe
// the job. Nothing runs until every step has been prepared.
#pragma once

#include <cstdint>
#include <optional>
#include <string_view>
#include <vector>

#include "core/jobs/forward.hpp"
#include "evenmoe/experts.hpp"
#include "ops/arena.hpp"
#include "ops/check.hpp"
#include "ops/operand.hpp"

namespace evenmoe::detail {

/// All but `out`, and of `pre_activation` only its width.
void check_experts(const Checker& check, const ExpertsTensors& tensors,
                   const ExpertsOptions& options);

/// What travels with an expert's replica: gate_up, down, then the biases and the scales present.
std::vector<TensorView> replicated_tensors(const ExpertsTensors& tensors);

/// For an output.
void check_rows_like_x(const Checker& check, std::string_view name, const TensorView& view,
                       const TensorView& x);

/// That it is large enough, and holds none of the tensors.
void check_workspace(const Checker& check, Workspace workspace, const ExpertsPlan& plan,
                     const ExpertsTensors& tensors);

/// `ids` is a checked [T, K] tensor; `owner` names the tensor that gave the number of experts.
SortJob prepare_sort(const Checker& check, Arena& arena, const TensorView& ids,
                     std::int64_t experts, std::string_view owner);

/// What the host knows of a Layout's rows.
struct Rows {
  Layout layout;
  int most = 0;
  int expected_in_group = 0;
  std::string_view name = "T*K";  ///< Of `most`, for errors.
};

Rows rows_of(const SortJob& sort);

/// Null if there is none.
void* checked_pre_activation(const Checker& check, const ExpertsTensors& tensors, const Rows& rows);

/// Where a pre-activation of so many rows keeps their quantised activation.
QuantizedRows kept_activation(const void* pre_activation, std::int64_t rows, std::int64_t width,
                              const Activation& activation, DType dtype);

struct Projection {
  Matrix input;
  int slots_per_input = 0;
  Operand weights;  ///< Checked: [E, channels, depth], or [E, depth, channels] if `transposed`.
  bool transposed = false;
  std::optional<TensorView> bias;
  Activation activation = kNoActivation;
  void* output = nullptr;            ///< Taken from the arena unless given.
  const MatmulJob* after = nullptr;  ///< The matmul that runs just before, on the same rows.
};

MatmulJob prepare_matmul(const Checker& check, Arena& arena, const Rows& rows,
                         const Projection& projection);

/// For the sum of `last`'s rows into `out`, if that is fp16 and there are any.
std::optional<RecomputeJob> prepare_recompute(const SortJob& sort, const MatmulJob& last,
                                              const Matrix& weights, const Matrix& out);

/// A matmul's output as the next one's input.
inline Matrix output_of(const MatmulJob& job) {
  return {
      .data = job.output, .row_stride = job.width, .column_stride = 1, .dtype = job.output_dtype};
}

}  // namespace evenmoe::detail
