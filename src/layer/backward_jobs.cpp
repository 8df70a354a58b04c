#include "layer/backward_jobs.hpp"

#include <algorithm>
#include <utility>

#include "ops/choose_kernel.hpp"

namespace evenmoe::detail::layer {
namespace {

/// A backward matmul by square blocks is a forward one by their transpose, for which the tuned
/// kernels are written.
MatmulJob of_codes(MatmulJob job, const QuantizedRows& gradient) {
  Matrix& scales = job.weights.encoding.scales;
  std::swap(scales.row_stride, scales.column_stride);
  job.weights.rows_are_depth = false;
  job.scale_format = ScaleFormat::kUe8m0;
  read_quantized(job, gradient);
  return job;
}

/// Has the job read rounded copies of its operands.
std::array<RoundColumnsJob, 2> round_operands(WeightGradientJob& job, const Fp8Operands& memory) {
  const RowSource gathered = std::exchange(
      job.gathered, contiguous_rows(memory.gathered, job.gathered.width, job.sorted.dtype));
  const RowSource sorted{.matrix = job.sorted, .width = job.sorted_width};
  job.sorted.data = memory.sorted;
  return {{{job.layout, job.max_rows, gathered, memory.gathered},
           {job.layout, job.max_rows, sorted, memory.sorted}}};
}

}  // namespace

void RoundingJobs::finish(const Backend& backend, Stream stream) const {
  if (!travels) backend.run(quantize, stream);
  backend.run(dequantize, stream);
}

void ParameterJobs::run(const Backend& backend, Stream stream) const {
  if (weights && weights->rounding) {
    for (const RoundColumnsJob& job : *weights->rounding) backend.run(job, stream);
  }
  for (const auto* matrices : {&weights, &a, &b}) {
    if (*matrices) backend.weight_gradient((*matrices)->job, (*matrices)->kernel, stream);
  }
  if (bias) backend.run(*bias, stream);
}

void FactorOperands::run(const Backend& backend, Stream stream) const {
  if (by_a) by_a->run(backend, stream);
  if (unsort) backend.run(*unsort, stream);
}

AdapterBackwardMemory take_adapter(Arena& arena, const Rows& rows, int rank, int width,
                                   DType dtype) {
  const auto take = [&](int columns) { return take_matrix(arena, rows.max_rows, columns, dtype); };
  return {.through = {.at_rank = take(rank), .update = take(width)},
          .by_a = take(rank),
          .by_slot = take(rank)};
}

void DownJobs::multiply(const Backend& backend, Stream stream) const {
  if (!matmul) return;
  if (!adapter && !of_codes) return backend.down_backward(*matmul, kernel, stream);
  if (adapter) adapter->to_rank.run(backend, stream);
  backend.matmul(of_codes.value_or(matmul->matmul), kernel, stream);
  if (adapter) adapter->add(backend, stream);
  backend.run(ActivationBackwardJob{*matmul}, stream);
  operands.run(backend, stream);
}

void GateUpJobs::multiply(const Backend& backend, Stream stream) const {
  if (!matmul) return;
  if (quantize) backend.run(*quantize, stream);
  backend.matmul(*matmul, kernel, stream);
  if (adapter) adapter->add(backend, stream);
}

DownOutputs take_down_outputs(Arena& arena, const Rows& rows, int inner, int channels,
                              DType dtype) {
  return {.weighted_activation = take_matrix(arena, rows.max_rows, inner, dtype),
          .grad_pre_activation = take_matrix(arena, rows.max_rows, channels, dtype),
          .dots = arena.take<float>(std::int64_t{rows.max_rows} * dot_parts(inner)),
          .live_slots = arena.take<std::int32_t>(rows.max_rows)};
}

void GateUpJobs::combine(const Backend& backend, const SortJob& sort, const TensorView& grad_x,
                         Stream stream) const {
  if (!matmul || grad_x.size(0) == 0) return;
  const Matrix sums = as_matrix(grad_x);
  backend.run(combine_job(*matmul, sort.top_k, grad_x.size(0), sums), stream);
  if (const auto again = recompute_job(sort, *matmul, sums); again && !adapter)
    backend.run(*again, stream);
}

template <class Job>
Kernel BackwardSteps::kernel_for(const Job& job) const {
  return choose_kernel(job, check_.backend().info(), settings_.kernel, check_);
}

MatmulJob BackwardSteps::matmul_through(const Projection& projection, const RowSource& gradient,
                                        const RowSource& output) const {
  MatmulJob job = backward_matmul(rows_, gradient, projection, output);
  job.bitwise_invariance = settings_.bitwise_invariance;
  return job;
}

GradientOutput BackwardSteps::output_for(const TensorView& view) const {
  return {.data = view.data(),
          .dtype = view.dtype(),
          .experts = static_cast<int>(view.size(0)),
          .expert_elements = view.numel() / view.size(0),
          .accumulate = settings_.accumulate};
}

MatrixGradient BackwardSteps::gradient_of(const TensorView& view, const RowSource& gathered,
                                          std::int32_t* row_slot, const RowSource& sorted,
                                          int sorted_axis, Kernel requested) const {
  WeightGradientJob job{.layout = rows_.layout,
                        .max_rows = rows_.max_rows,
                        .gathered = gathered,
                        .sorted = sorted.matrix,
                        .sorted_width = sorted.width,
                        .out = output_for(view),
                        .sorted_is_inner = sorted_axis == (view.is_contiguous() ? 2 : 1),
                        .scratch = rows_.scratch};
  job.layout.row_slot = row_slot;
  job.gathered.slots_per_row = std::max(gathered.slots_per_row, 1);
  MatrixGradient gradient{.job = job};
  if (settings_.fp8 && rows_.max_rows > 0)
    gradient.rounding = round_operands(gradient.job, *settings_.fp8);
  gradient.kernel = choose_kernel(gradient.job, check_.backend().info(), requested, check_);
  return gradient;
}

RowSource BackwardSteps::unsort(FactorOperands& operands, const RowSource& rows,
                                const RowSource& place) const {
  if (rows_.sort.slots == 0) return rows;
  operands.unsort = {.rows = rows.matrix.data,
                     .slot_row = rows_.layout.slot_row,
                     .out = place.matrix,
                     .tokens = rows_.sort.slots,
                     .top_k = 1,
                     .width = rows.width};
  return place;
}

DownJobs BackwardSteps::through_down(const Projection& down, const ProjectionGradients& gradients,
                                     const DownArguments& arguments) const {
  DownJobs jobs;
  if (gradients.bias) {
    jobs.parameters.bias = {.layout = rows_.layout,
                            .rows = arguments.grad_out,
                            .weights = arguments.weights,
                            .out = output_for(*gradients.bias)};
  }
  if (!arguments.outputs) return jobs;
  const DownOutputs& outputs = *arguments.outputs;
  const DownBackwardJob& job = jobs.matmul.emplace(DownBackwardJob{
      .matmul = matmul_through(down, arguments.grad_out, outputs.weighted_activation),
      .activation = arguments.activation,
      .pre_activation = arguments.pre_activation,
      .weights = arguments.weights,
      .grad_pre_activation = outputs.grad_pre_activation.matrix.data,
      .dots = outputs.dots,
      .quantized = arguments.quantized,
      .live_slots = outputs.live_slots});
  if (settings_.fp8) jobs.of_codes = of_codes(job.matmul, settings_.fp8->grad_out);
  jobs.kernel = jobs.of_codes ? kernel_for(*jobs.of_codes) : kernel_for(job);
  const RowSource& input = outputs.weighted_activation;
  if (gradients.weights) {
    jobs.parameters.weights = gradient_of(*gradients.weights, arguments.grad_out, job.live_slots,
                                          input, 2, settings_.kernel);
  }
  const AdapterBackwardMemory& memory = arguments.adapter;
  if (down.adapter)
    jobs.adapter = adapter_steps().backward(down, arguments.grad_out, memory.through, &job.matmul);
  if (gradients.a) {
    const RowSource by_b = unsort(jobs.operands, memory.through.at_rank, memory.by_slot);
    jobs.parameters.a = gradient_of(*gradients.a, by_b, job.live_slots, input, 2);
  }
  if (gradients.b) {
    jobs.operands.by_a = adapter_steps().by_a(down, input, memory.by_a);
    jobs.parameters.b =
        gradient_of(*gradients.b, arguments.grad_out, job.live_slots, memory.by_a, 2);
  }
  if (arguments.grad_weights) {
    RoutingGradientJob routing{
        .down = job.matmul, .dots = job.dots, .out = *arguments.grad_weights};
    routing.down.bias = as_matrix(down.bias);
    jobs.routing = routing;
  }
  return jobs;
}

GateUpJobs BackwardSteps::through_gate_up(const Projection& gate_up,
                                          const ProjectionGradients& gradients,
                                          const GateUpArguments& arguments) const {
  const RowSource& gradient = arguments.grad_pre_activation;
  GateUpJobs jobs;
  if (gradients.weights) {
    jobs.parameters.weights = gradient_of(*gradients.weights, arguments.x, arguments.row_slot,
                                          gradient, 1, settings_.kernel);
  }
  if (gradients.bias) {
    jobs.parameters.bias = {
        .layout = rows_.layout, .rows = gradient, .out = output_for(*gradients.bias)};
  }
  if (arguments.grad_x) {
    MatmulJob& job = jobs.matmul.emplace(matmul_through(gate_up, gradient, *arguments.grad_x));
    if (settings_.fp8) {
      const QuantizedRows& codes = settings_.fp8->grad_pre_activation;
      job = of_codes(job, codes);
      jobs.quantize = quantize_job(gradient, codes, rows_.max_rows, job.scale_format);
      jobs.quantize->layout = rows_.layout;
    }
    jobs.kernel = kernel_for(job);
  }
  const AdapterBackwardMemory& memory = arguments.adapter;
  if (gate_up.adapter && (jobs.matmul || gradients.a)) {
    jobs.adapter = adapter_steps().backward(gate_up, gradient, memory.through,
                                            jobs.matmul ? &*jobs.matmul : nullptr);
  }
  if (gradients.a) {
    jobs.parameters.a = gradient_of(*gradients.a, arguments.adapter_x, arguments.row_slot,
                                    memory.through.at_rank, 1);
  }
  if (gradients.b) {
    jobs.operands.by_a = adapter_steps().by_a(gate_up, arguments.adapter_x, memory.by_a);
    const RowSource by_a = unsort(jobs.operands, memory.by_a, memory.by_slot);
    jobs.parameters.b = gradient_of(*gradients.b, by_a, arguments.row_slot, gradient, 1);
  }
  return jobs;
}

void BackwardJobs::run_through_down(const Backend& backend, Stream stream) const {
  if (round_grad_out) round_grad_out->finish(backend, stream);
  down.multiply(backend, stream);
  if (gate_up.adapter) gate_up.adapter->to_rank.run(backend, stream);
}

void BackwardJobs::run_gate_up_parameters(const Backend& backend, Stream stream) const {
  if (round_x) round_x->finish(backend, stream);
  gate_up.operands.run(backend, stream);
  gate_up.parameters.run(backend, stream);
}

}  // namespace evenmoe::detail::layer
