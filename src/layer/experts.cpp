#include "evenmoe/experts.hpp"

#include "layer/stages.hpp"

namespace evenmoe {
namespace detail {
namespace {

struct Forward {
  SortJob sort;
  MatmulJob gate_up;
  MatmulJob down;
  CombineJob combine;
  ExpertsPlan plan;
};

Forward prepare(const Checker& check, const ExpertsTensors& tensors, const ExpertsOptions& options,
                Workspace workspace) {
  check_experts(check, tensors, options);
  check_rows_like_x(check, "out", tensors.out, tensors.x);

  Arena arena(workspace);
  Forward forward;
  forward.sort = prepare_sort(check, arena, tensors.ids, tensors.gate_up.size(0), "gate_up");
  forward.gate_up = prepare_matmul(check, arena, rows_of(forward.sort),
                                   {.input = as_matrix(tensors.x),
                                    .slots_per_input = forward.sort.top_k,
                                    .weights = tensors.gate_up,
                                    .bias = tensors.gate_up_bias,
                                    .activation = options.activation});
  forward.gate_up.pre_activation = checked_pre_activation(check, tensors, rows_of(forward.sort));
  forward.down = prepare_matmul(check, arena, rows_of(forward.sort),
                                {.input = output_of(forward.gate_up),
                                 .weights = tensors.down,
                                 .bias = tensors.down_bias,
                                 .after = &forward.gate_up});
  forward.combine = {.rows = forward.down.output,
                     .slot_row = forward.sort.layout.slot_row,
                     .weights = as_matrix(tensors.weights),
                     .out = as_matrix(tensors.out),
                     .tokens = tensors.x.size(0),
                     .top_k = forward.sort.top_k,
                     .width = forward.down.width};
  forward.plan = plan_matmuls(check, forward.gate_up, forward.down, options.kernel, arena);
  return forward;
}

}  // namespace
}  // namespace detail

ExpertsPlan plan_experts(const ExpertsTensors& tensors, const ExpertsOptions& options) {
  return detail::prepare({"experts", "x", tensors.x.device()}, tensors, options, {}).plan;
}

void experts(const ExpertsTensors& tensors, const ExpertsOptions& options, Workspace workspace,
             Stream stream) {
  const detail::Checker check("experts", "x", tensors.x.device());
  const detail::Forward forward = detail::prepare(check, tensors, options, workspace);
  detail::check_workspace(check, workspace, forward.plan, tensors);

  const detail::Backend& backend = check.backend();
  if (forward.sort.slots > 0) {
    backend.sort(forward.sort, stream);
    backend.matmul(forward.gate_up, forward.plan.gate_up, stream);
    backend.matmul(forward.down, forward.plan.down, stream);
  }
  if (forward.combine.tokens > 0) backend.combine(forward.combine, stream);
}

}  // namespace evenmoe
