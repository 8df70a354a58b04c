#include <algorithm>
#include <cstdint>
#include <optional>

#include "layer/passes.hpp"
#include "layer/ranks.hpp"

namespace evenmoe::detail::layer {

/// A [T, H] tensor, as the jobs read it.
struct Backward::Tokens {
  RowSource rows;
  QuantizedRows codes;  ///< This and the next are there if it is rounded.
  std::optional<RoundingJobs> rounding;
};

struct Backward::Memory {
  Rows rows;
  Tokens grad_out;
  std::optional<DownOutputs> down;
  Tokens x;  ///< For gate_up's gradient.
  std::optional<Fp8Operands> fp8;
  std::optional<RowSource> grad_x;
  AdapterBackwardMemory gate_up_adapter;
  AdapterBackwardMemory down_adapter;
  std::size_t bytes = 0;
};

Backward::Backward(const Request& request, const Gradients& gradients, Ranks* ranks)
    : Pass("experts_backward", request, ranks), gradients_(gradients) {
  if (multiplies() && !request.pre_activation) {
    check_.fail("pre_activation", "be the one that experts wrote", "none");
  }
  check_gradients(check_, request, gradients);
  if (ranks != nullptr) ranks->accept(gradients);
  if (gradients.x) check_widths(check_, sizes_.channels, sizes_.hidden);
}

bool Backward::multiplies() const {
  return gradients_.x || gradients_.weights || gradients_.gate_up.any() ||
         gradients_.down.any_matrix();
}

Backward::Tokens Backward::take_tokens(Arena& arena, const Rows& rows, const TensorView& tokens,
                                       bool rounded) const {
  const Precision& precision = request_.precision;
  const RowSource given = rows_of(tokens);
  const std::int64_t count = rows.max_rows / std::max(given.slots_per_row, 1);
  if (!rounded || count == 0) return {.rows = given};

  const bool travels = ranks_ != nullptr && precision.trains_in_fp8();
  const QuantizedRows codes =
      take_quantized(arena, travels ? ranks_->max_tokens() : count, sizes_.hidden);
  Tokens taken{.rows = given, .codes = travels ? ranks_->quantized_rows() : codes};
  taken.rows.matrix = take_matrix(arena, count, sizes_.hidden, tokens.dtype()).matrix;
  const QuantizeJob reverse = quantize_job(taken.rows, taken.codes, count, precision.scales);
  taken.rounding = {.quantize = quantize_job(travels ? gathered(tokens, 1) : given, codes,
                                             travels ? tokens.size(0) : count, precision.scales),
                    .dequantize = {.from = reverse.to, .to = reverse.from},
                    .travels = travels};
  return taken;
}

Fp8Operands Backward::take_fp8_operands(Arena& arena, const Memory& memory) const {
  const int rows = memory.rows.max_rows;
  Fp8Operands operands{.x = memory.x.codes, .grad_out = memory.grad_out.codes};
  if (gradients_.x) operands.grad_pre_activation = take_quantized(arena, rows, sizes_.channels);
  if (gradients_.gate_up.weights || gradients_.down.weights) {
    const Backend& backend = check_.backend();
    const DType dtype = request_.x.dtype();
    operands.gathered = take_rounded_operand(arena, backend, memory.rows, dtype, sizes_.hidden);
    operands.sorted =
        take_rounded_operand(arena, backend, memory.rows, dtype, sizes_.channels, sizes_.inner);
  }
  return operands;
}

Backward::Memory Backward::carve(Workspace workspace) const {
  const DType dtype = request_.x.dtype();
  Arena arena(workspace);
  Memory memory{.rows = take_rows(arena)};
  const Precision& precision = request_.precision;
  memory.grad_out = take_tokens(arena, memory.rows, gradients_.out, precision.trains_in_fp8());
  if (multiplies()) {
    memory.down = take_down_outputs(arena, memory.rows, sizes_.inner, sizes_.channels, dtype);
  }
  memory.x = take_tokens(arena, memory.rows, request_.x,
                         gradients_.gate_up.weights && precision.x != Format::kNone);
  if (precision.trains_in_fp8()) memory.fp8 = take_fp8_operands(arena, memory);
  if (gradients_.x) memory.grad_x = take_results(arena, memory.rows);
  if (multiplies() && request_.has_adapters()) {
    const auto take = [&](const Projection& projection, int width) {
      return take_adapter(arena, memory.rows, projection.rank(), projection.adapter ? width : 0,
                          dtype);
    };
    memory.gate_up_adapter = take(request_.gate_up, gradients_.x ? sizes_.hidden : 0);
    memory.down_adapter = take(request_.down, sizes_.inner);
  }
  memory.bytes = arena.bytes();
  return memory;
}

std::optional<LiveRowsJob> Backward::thin_operands(const Memory& memory,
                                                   const DownBackwardJob& down) const {
  const KeptAtRank kept = kept_at_rank(request_, sizes_).value_or(KeptAtRank{});
  const auto copy = [](const std::optional<TensorView>& gradient, const void* from,
                       const RowSource& to, bool weighs) {
    return gradient ? LiveRowsJob::Copy{from, to.matrix.data, to.width, weighs}
                    : LiveRowsJob::Copy{};
  };
  if (!gradients_.gate_up.b && !gradients_.down.a && !gradients_.down.b) return std::nullopt;
  // The pre-activation's gradient is zeros in dead rows, and so is its product with gate_up's b.
  const RowSource& by_b = memory.down_adapter.through.at_rank;
  return LiveRowsJob{
      .layout = memory.rows.layout,
      .max_rows = memory.rows.max_rows,
      .live_slots = down.live_slots,
      .weights = down.weights,
      .dtype = request_.x.dtype(),
      .copies = {copy(gradients_.gate_up.b, kept.gate_up, memory.gate_up_adapter.by_a, false),
                 copy(gradients_.down.a, by_b.matrix.data, by_b, false),
                 copy(gradients_.down.b, kept.down, memory.down_adapter.by_a, true)}};
}

BackwardJobs Backward::describe(const Memory& memory) const {
  DownArguments down{
      .grad_out = memory.grad_out.rows,
      .weights = ranks_ != nullptr ? ranks_->row_weights()
                                   : RowWeights{.matrix = as_matrix(request_.weights),
                                                .top_k = memory.rows.sort.top_k},
      .activation = request_.activation,
      .pre_activation = request_.pre_activation ? request_.pre_activation->data() : nullptr,
      // An adapter read the activation before that was quantised.
      .quantized = request_.down.adapter ? QuantizedRows{} : kept_activation(request_, sizes_),
      .outputs = memory.down,
      .adapter = memory.down_adapter};
  if (gradients_.weights) {
    down.grad_weights = static_cast<float*>(ranks_ != nullptr ? down.weights.matrix.data
                                                              : gradients_.weights->data());
  }
  const BackwardSteps steps(check_, memory.rows,
                            {.kernel = request_.kernel,
                             .bitwise_invariance = request_.bitwise_invariance,
                             .accumulate = gradients_.accumulate,
                             .fp8 = memory.fp8});
  BackwardJobs jobs{.round_grad_out = memory.grad_out.rounding,
                    .down = steps.through_down(request_.down, gradients_.down, down),
                    .round_x = memory.x.rounding};
  if (!memory.down || !jobs.down.matmul) return jobs;
  jobs.thin_operands = thin_operands(memory, *jobs.down.matmul);
  jobs.gate_up = steps.through_gate_up(request_.gate_up, gradients_.gate_up,
                                       {.x = memory.x.rows,
                                        .grad_pre_activation = memory.down->grad_pre_activation,
                                        .row_slot = memory.down->live_slots,
                                        .grad_x = memory.grad_x,
                                        .adapter_x = rows_of(request_.x),
                                        .adapter = memory.gate_up_adapter});
  steps.fuse_rounding(jobs.down, jobs.gate_up);
  if (const auto& weights = jobs.gate_up.parameters.weights; weights && jobs.round_x)
    jobs.round_x->widens = !weights->job.of_codes;
  if (jobs.gate_up.matmul)
    jobs.gate_up.matmul->follows_matmul = !request_.has_adapters() && !memory.fp8;
  return jobs;
}

std::size_t Backward::workspace_bytes() const { return carve({}).bytes; }

ExpertsPlan Backward::plan() const {
  const Memory memory = carve({});
  const BackwardJobs jobs = describe(memory);
  return {
      .gate_up = jobs.gate_up.kernel, .down = jobs.down.kernel, .workspace_bytes = memory.bytes};
}

void Backward::run(Workspace workspace, Stream stream) const {
  const Memory memory = carve(workspace);
  BackwardJobs jobs = describe(memory);
  check_workspace(check_, workspace, memory.bytes, request_, gradients_);
  if (ranks_ != nullptr) return ranks_->run(jobs, gradients_, stream);

  const Backend& backend = check_.backend();
  const SortJob& sort = memory.rows.sort;
  const DownJobs& down = jobs.down;
  const GateUpJobs& gate_up = jobs.gate_up;
  if (sort.slots > 0) {
    backend.run(sort, stream);
    jobs.run_through_down(backend, stream);
    gate_up.multiply(backend, stream);
    if (down.routing) backend.run(*down.routing, stream);
  }
  jobs.run_gate_up_parameters(backend, stream);
  down.parameters.run(backend, stream);
  // Last, so that x's gradient may take the place of out's.
  if (gradients_.x) gate_up.combine(backend, sort, *gradients_.x, stream);
}

}  // namespace evenmoe::detail::layer
