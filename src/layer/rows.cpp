#include "layer/rows.hpp"

#include <algorithm>

#include "ops/operand.hpp"

namespace evenmoe::detail::layer {
namespace {

MatmulJob matmul_job(const Rows& rows, const RowSource& input, const ExpertWeights& weights,
                     const RowSource& output) {
  return {.layout = rows.layout,
          .max_rows = rows.max_rows,
          .expected_group_rows = rows.expected_group_rows,
          .input = input.matrix,
          .input_rows = rows.max_rows / std::max(input.slots_per_row, 1),
          .slots_per_input = input.slots_per_row,
          .weights = weights,
          .output = output.matrix.data,
          .output_dtype = output.matrix.dtype,
          .width = output.width,
          .depth = input.width,
          .scratch = rows.scratch};
}

}  // namespace

Rows take_rows(Arena& arena, const Backend& backend, const TensorView& ids, std::int64_t experts) {
  const auto slots = static_cast<int>(ids.numel());
  const int groups = max_groups(slots, experts);
  const Layout layout{.groups = arena.take<Group>(groups),
                      .row_slot = arena.take<std::int32_t>(slots),
                      .slot_row = arena.take<std::int32_t>(slots),
                      .claims = arena.take<std::uint32_t>(kClaimCounters),
                      .max_groups = groups};
  return {
      .layout = layout,
      .max_rows = slots,
      .expected_group_rows = ceil_div(slots, std::max(groups, 1)),
      .sort = {.ids = as_matrix(ids),
               .slots = slots,
               .top_k = static_cast<int>(ids.size(1)),
               .experts = static_cast<int>(experts),
               .layout = layout,
               .scratch = arena.take<std::int32_t>(sort_scratch_size(static_cast<int>(experts)))},
      .scratch = arena.take(backend.matmul_scratch_bytes())};
}

RowSource contiguous_rows(void* data, int width, DType dtype) {
  return {.matrix = {.data = data, .row_stride = width, .column_stride = 1, .dtype = dtype},
          .width = width};
}

RowSource take_matrix(Arena& arena, std::int64_t rows, int width, DType dtype) {
  return contiguous_rows(arena.take(rows * width * size_of(dtype)), width, dtype);
}

QuantizedRows take_quantized(Arena& arena, std::int64_t rows, int width) {
  return {.elements = arena.take<std::uint8_t>(rows * width),
          .scales = arena.take<float>(rows * scales_per_row(width))};
}

StoredMatrix as_stored(const QuantizedRows& rows, int width) {
  return {.elements = {.data = rows.elements,
                       .row_stride = width,
                       .column_stride = 1,
                       .dtype = DType::kFloat8E4M3},
          .encoding = {
              .format = Format::kFp8Row,
              .scales = {
                  .data = rows.scales, .row_stride = scales_per_row(width), .column_stride = 1}}};
}

QuantizeJob quantize_job(const RowSource& from, const QuantizedRows& to, std::int64_t rows,
                         ScaleFormat scales) {
  const auto stack = [&](const StoredMatrix& matrix) {
    return StoredStack{.first = matrix, .experts = 1, .rows = rows, .columns = from.width};
  };
  return {.from = stack({.elements = from.matrix}),
          .to = stack(as_stored(to, from.width)),
          .scale_format = scales};
}

void read_quantized(MatmulJob& job, const QuantizedRows& rows) {
  const StoredMatrix input = as_stored(rows, job.depth);
  job.input = input.elements;
  job.input_encoding = input.encoding;
}

MatmulJob forward_matmul(const Rows& rows, const RowSource& input, const Projection& projection,
                         const RowSource& output, const Activation& activation) {
  MatmulJob job = matmul_job(rows, input, as_weights(stack_of(projection.weights)), output);
  job.bias = as_matrix(projection.bias);
  job.activation = activation;
  return job;
}

MatmulJob backward_matmul(const Rows& rows, const RowSource& gradient, const Projection& projection,
                          const RowSource& output) {
  return matmul_job(rows, gradient, as_weights(stack_of(projection.weights), /*transposed=*/true),
                    output);
}

CombineJob combine_job(const MatmulJob& matmul, int top_k, std::int64_t tokens, const Matrix& out,
                       const Matrix& weights) {
  return {.rows = matmul.output,
          .slot_row = matmul.layout.slot_row,
          .weights = weights,
          .out = out,
          .tokens = tokens,
          .top_k = top_k,
          .width = matmul.width,
          .consumes_rows = true};
}

std::optional<RecomputeJob> recompute_job(const SortJob& sort, const MatmulJob& last,
                                          const Matrix& sums, const Matrix& weights) {
  if (sums.dtype != DType::kFloat16 || sort.slots == 0) return std::nullopt;
  const bool by_slot = last.slots_per_input > 0 || last.picks.combines;
  return RecomputeJob{.last = last,
                      .ids = sort.ids,
                      .slot_row = by_slot ? nullptr : sort.layout.slot_row,
                      .weights = weights,
                      .sums = sums,
                      .tokens = sort.slots / sort.top_k,
                      .top_k = sort.top_k};
}

}  // namespace evenmoe::detail::layer
