#include "evenmoe/matmul.hpp"

#include "ops/matmul_jobs.hpp"

namespace evenmoe {

std::size_t grouped_matmul_workspace_bytes(const MatmulTensors& tensors,
                                           const MatmulOptions& options) {
  const detail::Checker check("grouped_matmul", "x", tensors.x.data.device());
  detail::Arena arena;
  detail::prepare_jobs(check, arena, detail::checked_problem(check, tensors, options), tensors,
                       options);
  return arena.bytes();
}

void grouped_matmul(const MatmulTensors& tensors, const MatmulOptions& options, Workspace workspace,
                    Stream stream) {
  const detail::Checker check("grouped_matmul", "x", tensors.x.data.device());
  const detail::MatmulProblem problem = detail::checked_problem(check, tensors, options);
  detail::Arena arena(workspace);
  const detail::MatmulJobs jobs = detail::prepare_jobs(check, arena, problem, tensors, options);
  detail::check_workspace(check, workspace, arena.bytes(), tensors);
  if (tensors.out.numel() == 0) return;

  const detail::Backend& backend = check.backend();
  backend.run(jobs.groups, stream);
  jobs.run(backend, stream);
}

}  // namespace evenmoe
