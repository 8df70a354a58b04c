#include "layer/backward_jobs.hpp"

#include <algorithm>

#include "ops/choose_kernel.hpp"

namespace evenmoe::detail::layer {

void ParameterJobs::run(const Backend& backend, Stream stream) const {
  if (weights) backend.weight_gradient(*weights, kernel, stream);
  if (bias) backend.run(*bias, stream);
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
  if (const auto again = recompute_job(sort, *matmul, sums)) backend.run(*again, stream);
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

void BackwardSteps::add_weight_gradient(ParameterJobs& jobs, const TensorView& view,
                                        const RowSource& gathered, std::int32_t* row_slot,
                                        const RowSource& sorted, int sorted_axis) const {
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
  jobs.kernel = kernel_for(jobs.weights.emplace(job));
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
  jobs.kernel = kernel_for(job);
  if (gradients.weights) {
    add_weight_gradient(jobs.parameters, *gradients.weights, arguments.grad_out, job.live_slots,
                        outputs.weighted_activation, 2);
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
    add_weight_gradient(jobs.parameters, *gradients.weights, arguments.x, arguments.row_slot,
                        gradient, 1);
  }
  if (gradients.bias) {
    jobs.parameters.bias = {
        .layout = rows_.layout, .rows = gradient, .out = output_for(*gradients.bias)};
  }
  if (arguments.grad_x) {
    jobs.kernel =
        kernel_for(jobs.matmul.emplace(matmul_through(gate_up, gradient, *arguments.grad_x)));
  }
  return jobs;
}

void BackwardJobs::run_gate_up_parameters(const Backend& backend, Stream stream) const {
  if (round_x) {
    backend.run(round_x->quantize, stream);
    backend.run(round_x->dequantize, stream);
  }
  gate_up.parameters.run(backend, stream);
}

}  // namespace evenmoe::detail::layer
