// The backward passes are the halves of the fused one. A weight's gradient needs one of its factors
// in the Layout's order, so that one is copied: the activation, or the pre-activation's gradient.
#include "layer/unfused.hpp"

#include <cstdint>

#include "ops/choose_kernel.hpp"

namespace evenmoe::detail::layer {

struct Unfused::Memory {
  Rows rows;
  std::optional<RowSource> product;  ///< Of the forward matmul, or of gate_up's backward one.
  std::optional<DownOutputs> down;
  std::optional<RowSource> sorted;  ///< The copy.
  BlockViewJob mark_unused_rows;
  std::size_t bytes = 0;
};

Unfused::Unfused(const UnfusedRequest& request)
    : request_(request), check_("experts", "x", request.input.device()) {
  const auto& [input, ids, weights, projection, kernel, bitwise_invariance] = request;
  check_.tensor("ids", ids, Elements::kInteger, {{"T"}, {"K"}});
  const Axis tokens{"T", ids.size(0)};
  if (weights) {
    check_.tensor("the activation", input, Elements::kFloat, {{"T*K", ids.numel()}, {"I"}});
    check_.tensor("weights", *weights, Elements::kFloat, {tokens, {"K", ids.size(1)}});
  } else {
    check_.tensor("x", input, Elements::kFloat, {tokens, {"H"}});
  }
  stack_ = check_projection(check_, projection, input.dtype(),
                            {{"E"}, {weights ? "H" : "N"}, {weights ? "I" : "H", input.size(1)}});
  check_widths(check_, stack_.columns, stack_.rows);
  check_picks(check_, ids, stack_.experts, projection.names->weights);
}

void Unfused::check_out(std::string_view name, const TensorView& out) const {
  const TensorView& ids = request_.ids;
  const Axis rows = is_down() ? Axis{"T", ids.size(0)} : Axis{"T*K", ids.numel()};
  check_.tensor(name, out, request_.input.dtype(), {rows, {"", stack_.rows}});
  check_.contiguous(name, out);
}

Unfused::Memory Unfused::carve(Workspace workspace, const UnfusedGradients* gradients) const {
  Arena arena(workspace);
  Memory memory{.rows = take_rows(arena, check_.backend(), request_.ids, stack_.experts)};
  const int rows = memory.rows.max_rows;
  const auto channels = static_cast<int>(stack_.rows);
  const auto depth = static_cast<int>(stack_.columns);
  const DType dtype = request_.input.dtype();
  if (gradients == nullptr) {
    memory.product = take_matrix(arena, rows, channels, dtype);
  } else if (!is_down()) {
    if (gradients->input) memory.product = take_matrix(arena, rows, depth, dtype);
    if (gradients->projection.weights) memory.sorted = take_matrix(arena, rows, channels, dtype);
  } else if (gradients->input || gradients->weights || gradients->projection.weights) {
    memory.down = take_down_outputs(arena, memory.rows, depth, depth, dtype);
    memory.sorted = take_matrix(arena, rows, depth, dtype);
  }
  if (memory.sorted) {
    memory.mark_unused_rows = {.layout = memory.rows.layout,
                               .expert_ids = arena.take<std::int32_t>(rows),
                               .total = arena.take<std::int32_t>(1),
                               .rows = rows,
                               .blocks = rows,
                               .sentinel = -1};
  }
  memory.bytes = arena.bytes();
  return memory;
}

std::size_t Unfused::workspace_bytes() const { return carve({}, nullptr).bytes; }

std::size_t Unfused::workspace_bytes(const UnfusedGradients& gradients) const {
  return carve({}, &gradients).bytes;
}

void Unfused::forward(const TensorView& out, Workspace workspace, Stream stream) const {
  check_out("out", out);
  const Memory memory = carve(workspace, nullptr);
  check_.workspace(workspace, memory.bytes);
  const Backend& backend = check_.backend();
  const SortJob& sort = memory.rows.sort;
  MatmulJob matmul =
      forward_matmul(memory.rows, gathered(request_.input, is_down() ? 1 : sort.top_k),
                     request_.projection, memory.product.value_or(RowSource{}));
  matmul.bitwise_invariance = request_.bitwise_invariance;
  const Kernel kernel = choose_kernel(matmul, backend.info(), request_.kernel, check_);
  if (out.size(0) == 0) return;
  if (sort.slots > 0) {
    backend.run(sort, stream);
    backend.matmul(matmul, kernel, stream);
  }
  // After gate_up, a sum of one row each puts the rows back in the order of the slots.
  CombineJob combine = combine_job(matmul, is_down() ? sort.top_k : 1, out.size(0), as_matrix(out),
                                   as_matrix(request_.weights));
  const auto again = recompute_job(sort, matmul, combine.out, combine.weights);
  if (again && is_down()) combine.recompute = &*again;
  backend.run(combine, stream);
}

void Unfused::backward(const UnfusedGradients& gradients, Workspace workspace,
                       Stream stream) const {
  if (is_down()) check_.contiguous("the activation", request_.input);
  check_out(kOutGradient, gradients.out);
  if (gradients.input) check_rows_like_x(check_, kXGradient, *gradients.input, request_.input);
  if (gradients.weights) check_weights_gradient(check_, *gradients.weights, request_.ids);
  check_gradients(check_, request_.projection, gradients.projection, /*accumulate=*/false);
  const Memory memory = carve(workspace, &gradients);
  check_.workspace(workspace, memory.bytes);
  if (is_down()) return through_down(memory, gradients, stream);
  through_gate_up(memory, gradients, stream);
}

BackwardSteps Unfused::steps(const Rows& rows) const {
  return {
      check_, rows, {.kernel = request_.kernel, .bitwise_invariance = request_.bitwise_invariance}};
}

/// Builds the Layout, and makes the copy if there is to be one.
void Unfused::sort(const Memory& memory, const TensorView& by_slot, Stream stream) const {
  const Backend& backend = check_.backend();
  backend.run(memory.rows.sort, stream);
  if (!memory.sorted) return;
  backend.run(memory.mark_unused_rows, stream);
  backend.run(CombineJob{.rows = by_slot.data(),
                         .slot_row = memory.rows.layout.row_slot,
                         .out = memory.sorted->matrix,
                         .tokens = memory.rows.max_rows,
                         .top_k = 1,
                         .width = memory.sorted->width},
              stream);
}

void Unfused::through_down(const Memory& memory, const UnfusedGradients& gradients,
                           Stream stream) const {
  const Rows& rows = memory.rows;
  DownArguments arguments{
      .grad_out = gathered(gradients.out, rows.sort.top_k),
      .weights = {.matrix = as_matrix(request_.weights), .top_k = rows.sort.top_k},
      .pre_activation = memory.sorted ? memory.sorted->matrix.data : nullptr,
      .outputs = memory.down};
  if (gradients.weights) arguments.grad_weights = gradients.weights->data<float>();
  const DownJobs jobs =
      steps(rows).through_down(request_.projection, gradients.projection, arguments);

  const Backend& backend = check_.backend();
  if (rows.max_rows > 0) {
    sort(memory, request_.input, stream);
    jobs.multiply(backend, stream);
    if (jobs.routing) backend.run(*jobs.routing, stream);
    if (jobs.matmul && gradients.input) {
      CombineJob unsort =
          combine_job(jobs.matmul->matmul, 1, rows.max_rows, as_matrix(*gradients.input));
      unsort.rows = jobs.matmul->grad_pre_activation;
      unsort.consumes_rows = false;
      backend.run(unsort, stream);
    }
  }
  jobs.parameters.run(backend, stream);
}

void Unfused::through_gate_up(const Memory& memory, const UnfusedGradients& gradients,
                              Stream stream) const {
  const Rows& rows = memory.rows;
  const GateUpJobs jobs = steps(rows).through_gate_up(
      request_.projection, gradients.projection,
      {.x = gathered(request_.input, rows.sort.top_k),
       .grad_pre_activation = memory.sorted.value_or(gathered(gradients.out, 1)),
       .row_slot = rows.layout.row_slot,
       .grad_x = memory.product});

  const Backend& backend = check_.backend();
  if (rows.max_rows > 0) {
    sort(memory, gradients.out, stream);
    jobs.multiply(backend, stream);
  }
  jobs.parameters.run(backend, stream);
  if (gradients.input) jobs.combine(backend, rows.sort, *gradients.input, stream);
}

}  // namespace evenmoe::detail::layer
