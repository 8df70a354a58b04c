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
void round_operands(MatrixGradient& gradient, const Fp8Operands& memory) {
  WeightGradientJob& job = gradient.job;
  const RowSource gathered = std::exchange(
      job.gathered, contiguous_rows(memory.gathered, job.gathered.width, job.sorted.dtype));
  const RowSource sorted{.matrix = job.sorted, .width = job.sorted_width};
  job.sorted.data = memory.sorted;
  gradient.round_gathered = {job.layout, job.max_rows, gathered, memory.gathered};
  gradient.round_sorted = {job.layout, job.max_rows, sorted, memory.sorted};
}

}  // namespace

void RoundingJobs::finish(const Backend& backend, Stream stream) const {
  if (!travels) {
    QuantizeJob both = quantize;
    if (widens) both.rounded = dequantize.to.first.elements.data;
    backend.run(both, stream);
  } else if (widens) {
    backend.run(dequantize, stream);
  }
}

void* take_rounded_operand(Arena& arena, const Backend& backend, const Rows& rows, DType dtype,
                           int width, int further_width) {
  const std::int64_t values = std::int64_t{rows.max_rows} * width * size_of(dtype);
  const auto takes_codes = [](Kernel kernel) { return family_of(kernel).takes_code_tiles; };
  if (std::ranges::none_of(backend.info().kernels, takes_codes)) return arena.take(values);
  const std::int64_t tiles = CodeTile::count(rows.layout, rows.max_rows, width) +
                             CodeTile::count(rows.layout, rows.max_rows, further_width);
  return arena.take(std::max<std::size_t>(values, tiles * sizeof(CodeTile)));
}

void ParameterJobs::run(const Backend& backend, Stream stream) const {
  if (weights && weights->round_gathered) backend.run(*weights->round_gathered, stream);
  if (weights && weights->round_sorted) backend.run(*weights->round_sorted, stream);
  for (const auto* matrices : {&weights, &a, &b}) {
    if (*matrices) backend.weight_gradient((*matrices)->job, (*matrices)->kernel, stream);
  }
  if (bias) backend.run(*bias, stream);
}

AdapterBackwardMemory take_adapter(Arena& arena, const Rows& rows, int rank, int width,
                                   DType dtype) {
  const auto take = [&](int columns) { return take_matrix(arena, rows.max_rows, columns, dtype); };
  return {.through = {.at_rank = take(rank), .update = take(width)}, .by_a = take(rank)};
}

void DownJobs::multiply(const Backend& backend, Stream stream, const DequantizeJob* widen) const {
  if (!matmul) return;
  if (adapter) adapter->to_rank.run(backend, stream);
  if (of_codes || (adapter && adapter->update)) {
    layer::multiply(backend, of_codes.value_or(matmul->matmul), kernel, adapter, stream);
    if (widen != nullptr) backend.run(*widen, stream);
    return backend.run(
        ActivationBackwardJob{.down = *matmul,
                              .writes_codes = codes.has_value(),
                              .codes = codes.value_or(ActivationBackwardJob::Codes{})},
        stream);
  }
  DownBackwardJob job = *matmul;
  if (adapter) job.matmul = adapter->joined(job.matmul);
  backend.down_backward(job, kernel, stream);
}

void GateUpJobs::multiply(const Backend& backend, Stream stream) const {
  if (!matmul) return;
  if (quantize) backend.run(*quantize, stream);
  layer::multiply(backend, *matmul, kernel, adapter, stream);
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
  CombineJob sum = combine_job(*matmul, sort.top_k, grad_x.size(0), as_matrix(grad_x));
  const auto again = recompute_job(sort, *matmul, sum.out);
  if (again && !adapter) sum.recompute = &*again;
  backend.run(sum, stream);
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

WeightGradientJob BackwardSteps::gradient_job(const TensorView& view, const RowSource& gathered,
                                              std::int32_t* row_slot, const RowSource& sorted,
                                              int sorted_axis) const {
  WeightGradientJob job{.layout = rows_.layout,
                        .max_rows = rows_.max_rows,
                        .gathered = gathered,
                        .sorted = sorted.matrix,
                        .sorted_width = sorted.width,
                        .out = output_for(view),
                        .sorted_is_inner = sorted_axis == (view.is_contiguous() ? 2 : 1),
                        .scratch = rows_.scratch};
  job.layout.row_slot = row_slot;
  if (row_slot != nullptr) job.gathered.slots_per_row = std::max(gathered.slots_per_row, 1);
  return job;
}

MatrixGradient BackwardSteps::of_weights(const WeightGradientJob& job,
                                         QuantizedRows Fp8Operands::* gathered) const {
  MatrixGradient gradient{.job = job};
  if (settings_.fp8 && rows_.max_rows > 0) round_operands(gradient, *settings_.fp8);
  gradient.kernel = kernel_for(gradient.job);
  if (gradient.round_gathered && gradient.round_sorted) {
    gradient.job.of_codes = gradient.round_gathered->as_codes = gradient.round_sorted->as_codes =
        family_of(gradient.kernel).takes_code_tiles;
    gradient.round_sorted->is_sorted_operand = true;
    if (settings_.fp8) gradient.round_gathered->from_codes = (*settings_.fp8).*gathered;
  }
  return gradient;
}

/// As for the adapter's other products, no kernel is forced.
MatrixGradient BackwardSteps::of_factor(WeightGradientJob job) const {
  job.of_adapter = true;
  return {.job = job, .kernel = choose_kernel(job, check_.backend().info(), Kernel::kAuto, check_)};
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
      .live_slots = outputs.live_slots,
      .input_scales = settings_.fp8 ? settings_.fp8->grad_out.scales : nullptr});
  if (settings_.fp8) jobs.of_codes = of_codes(job.matmul, settings_.fp8->grad_out);
  jobs.kernel = jobs.of_codes ? kernel_for(*jobs.of_codes) : kernel_for(job);
  const RowSource& input = outputs.weighted_activation;
  if (gradients.weights) {
    jobs.parameters.weights =
        of_weights(gradient_job(*gradients.weights, arguments.grad_out, job.live_slots, input, 2),
                   &Fp8Operands::grad_out);
  }
  const AdapterBackwardMemory& memory = arguments.adapter;
  if (down.adapter) {
    jobs.adapter = adapter_steps().backward(down, arguments.grad_out, memory.through, &job.matmul,
                                            jobs.kernel);
  }
  if (gradients.a) {
    jobs.parameters.a =
        of_factor(gradient_job(*gradients.a, memory.through.at_rank, nullptr, input, 2));
  }
  if (gradients.b) {
    jobs.parameters.b =
        of_factor(gradient_job(*gradients.b, arguments.grad_out, job.live_slots, memory.by_a, 2));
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
    jobs.parameters.weights =
        of_weights(gradient_job(*gradients.weights, arguments.x, arguments.row_slot, gradient, 1),
                   &Fp8Operands::x);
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
                                            jobs.matmul ? &*jobs.matmul : nullptr, jobs.kernel);
  }
  if (gradients.a) {
    jobs.parameters.a = of_factor(gradient_job(*gradients.a, arguments.adapter_x,
                                               arguments.row_slot, memory.through.at_rank, 1));
  }
  if (gradients.b)
    jobs.parameters.b = of_factor(gradient_job(*gradients.b, memory.by_a, nullptr, gradient, 1));
  return jobs;
}

void BackwardSteps::fuse_rounding(DownJobs& down, GateUpJobs& gate_up) const {
  // Not by which gradients are wanted, since this kernel adds the dots in an order of its own.
  if (!settings_.fp8 || !down.matmul || !family_of(down.kernel).takes_code_tiles ||
      !ActivationBackwardJob{.down = *down.matmul}.can_write_codes()) {
    return;
  }
  ActivationBackwardJob::Codes& codes = down.codes.emplace();
  if (gate_up.quantize) codes.grad_pre_activation_rows = settings_.fp8->grad_pre_activation;
  gate_up.quantize.reset();

  // The two share their memory, which holds both at once only as codes.
  std::optional<MatrixGradient>& of_down = down.parameters.weights;
  std::optional<MatrixGradient>& of_gate_up = gate_up.parameters.weights;
  if ((of_down && !of_down->job.of_codes) || (of_gate_up && !of_gate_up->job.of_codes)) return;
  const auto take_over = [&](std::optional<MatrixGradient>& gradient,
                             std::int64_t first) -> CodeTile* {
    if (!gradient) return nullptr;
    gradient->round_sorted.reset();
    void*& data = gradient->job.sorted.data;
    if (data != nullptr) data = static_cast<CodeTile*>(data) + first;  // Null in a plan.
    return static_cast<CodeTile*>(data);
  };
  codes.grad_pre_activation = take_over(of_gate_up, 0);
  codes.weighted_activation = take_over(
      of_down, CodeTile::count(rows_.layout, rows_.max_rows, 2 * down.matmul->matmul.width));
  codes.with_values = gate_up.parameters.bias.has_value();
}

bool BackwardJobs::starts_with_overlap() const {
  return !down.adapter && family_of(down.kernel).overlaps;
}

bool BackwardJobs::ends_with_overlap() const {
  const std::optional<MatrixGradient>& weights = gate_up.parameters.weights;
  return !round_x && weights && family_of(weights->kernel).overlaps;
}

void BackwardJobs::run_through_down(const Backend& backend, Stream stream) const {
  const bool travels = round_grad_out && round_grad_out->travels;
  if (round_grad_out && !travels) round_grad_out->finish(backend, stream);
  down.multiply(backend, stream, travels ? &round_grad_out->dequantize : nullptr);
  if (thin_operands) backend.run(*thin_operands, stream);
  if (gate_up.adapter) gate_up.adapter->to_rank.run(backend, stream);
}

void BackwardJobs::run_gate_up_parameters(const Backend& backend, Stream stream) const {
  if (round_x) round_x->finish(backend, stream);
  gate_up.parameters.run(backend, stream);
}

}  // namespace evenmoe::detail::layer
