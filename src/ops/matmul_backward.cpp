// The gradient of x is the ragged matmul through the weights' transposes. That of w is a matmul
// whose depth is a group's rows. They share one Layout.
#include "evenmoe/matmul.hpp"
#include "ops/choose_kernel.hpp"
#include "ops/matmul_jobs.hpp"

namespace evenmoe {
namespace detail {
namespace {

struct Backward {
  GroupsJob groups;
  std::optional<MatmulJobs> of_x;
  std::optional<WeightGradientJob> of_w;
  Kernel kernel_of_w = Kernel::kAuto;
  std::size_t workspace_bytes = 0;
};

Checker checker_for(const MatmulBackwardTensors& tensors) {
  return {"grouped_matmul_backward", "x", tensors.x.device()};
}

/// With the output's gradient for the output, which has its shape.
MatmulTensors forward_of(const MatmulBackwardTensors& tensors) {
  return {.x = tensors.x, .w = tensors.w, .offs = tensors.offs, .out = tensors.grad_out};
}

/// The problem whose output is the gradient of x.
MatmulProblem checked_transpose(const Checker& check, const MatmulBackwardTensors& tensors,
                                const MatmulSettings& settings) {
  check.tensor("x", tensors.x, Elements::kFloat, {{"M"}, {"K"}});
  const Axis rows{"M", tensors.x.size(0)};
  const Axis depth{"K", tensors.x.size(1)};
  const StoredStack w = checked_operand(check, "w", tensors.w, {{"E"}, {"N"}, depth});
  check.tensor("grad_out", tensors.grad_out, tensors.x.dtype(), {rows, {"N", w.rows}});
  check.contiguous("grad_out", tensors.grad_out);
  MatmulProblem problem = checked_problem(check, forward_of(tensors), {.settings = settings});
  if (tensors.grad_x) {
    check.tensor("grad_x", *tensors.grad_x, tensors.x.dtype(), {rows, depth});
    check.contiguous("grad_x", *tensors.grad_x);
    check.distinct("grad_x", *tensors.grad_x, "grad_out", tensors.grad_out);
    check.distinct("grad_x", *tensors.grad_x, "w", tensors.w.data);
  }
  problem.input = {.elements = {.data = tensors.grad_out.data(),
                                .row_stride = w.rows,
                                .column_stride = 1,
                                .dtype = tensors.x.dtype()}};
  problem.weights = as_weights(w, /*transposed=*/true);
  std::swap(problem.channels, problem.depth);
  problem.width = problem.channels;
  return problem;
}

GradientOutput checked_gradient_of_w(const Checker& check, const MatmulBackwardTensors& tensors,
                                     bool accumulate) {
  const TensorView& w = tensors.w.data;
  const TensorView& view = *tensors.grad_w;
  if (w.dtype() != tensors.x.dtype()) {
    check.fail("grad_w", "be left out, as quantised weights are frozen", "a tensor");
  }
  check.tensor("grad_w", view,
               accumulate || view.dtype() == DType::kFloat32 ? DType::kFloat32 : w.dtype(),
               {{"E", w.size(0)}, {"N", w.size(1)}, {"K", w.size(2)}});
  check.contiguous_or_transposed("grad_w", view);
  check.distinct("grad_w", view, "grad_out", tensors.grad_out);
  check.distinct("grad_w", view, "x", tensors.x);
  return {.data = view.data(),
          .dtype = view.dtype(),
          .experts = static_cast<int>(w.size(0)),
          .expert_elements = w.size(1) * w.size(2),
          .accumulate = accumulate};
}

Backward prepare(const Checker& check, const MatmulBackwardTensors& tensors,
                 const MatmulBackwardOptions& options, Workspace workspace) {
  const MatmulProblem problem = checked_transpose(check, tensors, options.settings);
  const Backend& backend = check.backend();
  Arena arena(workspace);
  Backward jobs;
  if (tensors.grad_x) {
    jobs.of_x = prepare_jobs(check, arena, problem, {.offs = tensors.offs, .out = *tensors.grad_x},
                             {.zero_unused_rows = true, .settings = options.settings});
  }
  jobs.groups =
      jobs.of_x ? jobs.of_x->groups : prepare_groups(arena, problem, {.offs = tensors.offs}, {});
  if (tensors.grad_w) {
    WeightGradientJob job{.layout = problem.rows > 0 ? jobs.groups.layout : Layout{},
                          .max_rows = problem.rows,
                          .gathered = {.matrix = as_matrix(tensors.x), .width = problem.width},
                          .sorted = problem.input.elements,
                          .sorted_width = problem.depth,
                          .out = checked_gradient_of_w(check, tensors, options.accumulate),
                          .sorted_is_inner = !tensors.grad_w->is_contiguous(),
                          .scratch = jobs.of_x ? jobs.of_x->matmul.scratch
                                               : arena.take(backend.matmul_scratch_bytes())};
    if (job.out.expert_elements > 0) {
      jobs.kernel_of_w = choose_kernel(job, backend.info(), options.settings.kernel, check);
      jobs.of_w = job;
    }
  }
  jobs.workspace_bytes = arena.bytes();
  return jobs;
}

}  // namespace
}  // namespace detail

std::size_t grouped_matmul_backward_workspace_bytes(const MatmulBackwardTensors& tensors,
                                                    const MatmulBackwardOptions& options) {
  return detail::prepare(detail::checker_for(tensors), tensors, options, {}).workspace_bytes;
}

void grouped_matmul_backward(const MatmulBackwardTensors& tensors,
                             const MatmulBackwardOptions& options, Workspace workspace,
                             Stream stream) {
  const detail::Checker check = detail::checker_for(tensors);
  const detail::Backward jobs = detail::prepare(check, tensors, options, workspace);
  detail::check_workspace(check, workspace, jobs.workspace_bytes, detail::forward_of(tensors));
  const Workspace used{.data = workspace.data, .bytes = jobs.workspace_bytes};
  if (tensors.grad_x) check.apart(used, "grad_x", *tensors.grad_x);
  if (tensors.grad_w) check.apart(used, "grad_w", *tensors.grad_w);

  const detail::Backend& backend = check.backend();
  if (jobs.groups.max_rows > 0) backend.run(jobs.groups, stream);
  // In this order grad_x may be x.
  if (jobs.of_w) backend.weight_gradient(*jobs.of_w, jobs.kernel_of_w, stream);
  if (jobs.of_x) jobs.of_x->run(backend, stream);
}

}  // namespace evenmoe
