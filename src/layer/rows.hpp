// A Layout's rows: their memory, and the jobs on them that both passes use. Arguments are checked.
#pragma once

#include <cstdint>
#include <optional>

#include "core/backend.hpp"
#include "layer/request.hpp"
#include "ops/arena.hpp"

namespace evenmoe::detail::layer {

/// What the host knows of a Layout's rows.
struct Rows {
  Layout layout;
  int max_rows = 0;
  int expected_group_rows = 0;
  SortJob sort;             ///< Builds the Layout on one device. Across ranks the planner does.
  void* scratch = nullptr;  ///< For all matmuls on these rows.
};

/// On one device, for ids that have passed check_picks().
Rows take_rows(Arena& arena, const Backend& backend, const TensorView& ids, std::int64_t experts);

RowSource contiguous_rows(void* data, int width, DType dtype);
/// Room for `rows` contiguous rows, by the Layout's row.
RowSource take_matrix(Arena& arena, std::int64_t rows, int width, DType dtype);
QuantizedRows take_quantized(Arena& arena, std::int64_t rows, int width);

/// A tensor of which each row serves so many slots.
inline RowSource gathered(const TensorView& rows, int slots_per_row) {
  return {.matrix = as_matrix(rows),
          .slots_per_row = slots_per_row,
          .width = static_cast<int>(rows.size(1))};
}

/// Contiguous rows in Format::kFp8Row.
StoredMatrix as_stored(const QuantizedRows& rows, int width);

QuantizeJob quantize_job(const RowSource& from, const QuantizedRows& to, std::int64_t rows,
                         ScaleFormat scales);

/// Changes the job's input.
void read_quantized(MatmulJob& job, const QuantizedRows& rows);

/// output = activation(input . weights + bias), where the output is contiguous.
MatmulJob forward_matmul(const Rows& rows, const RowSource& input, const Projection& projection,
                         const RowSource& output, const Activation& activation = kNoActivation);

/// The other way: the gradient of the projection's input, from that of its output.
MatmulJob backward_matmul(const Rows& rows, const RowSource& gradient, const Projection& projection,
                          const RowSource& output);

/// Sums each run of `top_k` slots' rows of the matmul's output into a row of `out`.
CombineJob combine_job(const MatmulJob& matmul, int top_k, std::int64_t tokens, const Matrix& out,
                       const Matrix& weights = {});

/// For the sum of `last`'s rows into `sums`, if those are fp16 and there are any.
std::optional<RecomputeJob> recompute_job(const SortJob& sort, const MatmulJob& last,
                                          const Matrix& sums, const Matrix& weights = {});

}  // namespace evenmoe::detail::layer
