#include "evenmoe/experts.hpp"

#include "layer/projections.hpp"
#include "ops/choose_kernel.hpp"

namespace evenmoe {
namespace detail {
namespace {

struct Forward {
  SortJob sort;
  std::optional<QuantizeJob> quantize;
  Projections projections;
  CombineJob combine;
};

Forward prepare(const Checker& check, const ExpertsTensors& tensors, const ExpertsOptions& options,
                Workspace workspace) {
  check_experts(check, tensors, options);
  check_rows_like_x(check, "out", tensors.out, tensors.x);

  Arena arena(workspace);
  Forward forward;
  forward.sort = prepare_sort(check, arena, tensors.ids, tensors.gate_up.data.size(0), "gate_up");
  Projections& projections = forward.projections =
      prepare_projections(check, arena, rows_of(forward.sort), tensors, options.activation,
                          {.matrix = as_matrix(tensors.x), .slots_per_row = forward.sort.top_k});
  if (options.quantize_activations) {
    forward.quantize.emplace(quantize_input(arena, projections.gate_up, tensors.x.size(0)))
        .follows_sort = true;
  }
  projections.choose_kernels(check, arena, options);
  if (sorts_picks(projections.gate_up, projections.plan.gate_up) &&
      sorts_picks(projections.down, projections.plan.down)) {
    projections.gate_up.picks =
        projections.down.picks = {.ids = forward.sort.ids, .top_k = forward.sort.top_k};
  }
  forward.combine = {.rows = projections.down.output,
                     .slot_row = forward.sort.layout.slot_row,
                     .weights = as_matrix(tensors.weights),
                     .out = as_matrix(tensors.out),
                     .tokens = tensors.x.size(0),
                     .top_k = forward.sort.top_k,
                     .width = projections.down.width,
                     .follows_matmul = forward.sort.slots > 0};
  return forward;
}

}  // namespace
}  // namespace detail

ExpertsPlan plan_experts(const ExpertsTensors& tensors, const ExpertsOptions& options) {
  return detail::prepare({"experts", "x", tensors.x.device()}, tensors, options, {})
      .projections.plan;
}

void experts(const ExpertsTensors& tensors, const ExpertsOptions& options, Workspace workspace,
             Stream stream) {
  const detail::Checker check("experts", "x", tensors.x.device());
  const detail::Forward forward = detail::prepare(check, tensors, options, workspace);
  detail::check_workspace(check, workspace, forward.projections.plan, tensors);

  const detail::Backend& backend = check.backend();
  if (forward.sort.slots > 0) {
    if (forward.projections.gate_up.picks.top_k == 0) backend.sort(forward.sort, stream);
    if (forward.quantize) backend.quantize(*forward.quantize, stream);
    forward.projections.run(backend, stream);
  }
  if (forward.combine.tokens > 0) backend.combine(forward.combine, stream);
}

}  // namespace evenmoe
