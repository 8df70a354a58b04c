#include "evenmoe/experts.hpp"

#include "layer/stages.hpp"
#include "ops/choose_kernel.hpp"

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

void check_tensors(const Checker& check, const ExpertsTensors& tensors, bool gated) {
  check.tensor("x", tensors.x, Elements::kFloat, {{"T"}, {"H"}});
  const DType dtype = tensors.x.dtype();
  const Axis tokens{"T", tensors.x.size(0)};
  const Axis hidden{"H", tensors.x.size(1)};
  check.tensor("ids", tensors.ids, Elements::kInteger, {tokens, {"K"}});
  check.tensor("weights", tensors.weights, Elements::kFloat, {tokens, {"K", tensors.ids.size(1)}});

  const std::string_view channels_name = gated ? "2I" : "I";
  check.tensor("gate_up", tensors.gate_up, dtype, {{"E"}, {channels_name}, hidden});
  const Axis experts{"E", tensors.gate_up.size(0)};
  const Axis channels{channels_name, tensors.gate_up.size(1)};
  if (gated && channels.size % 2 != 0) {
    check.fail("gate_up", "have shape [E, 2I, H] with an even 2I", shape_text(tensors.gate_up));
  }
  check.tensor("down", tensors.down, dtype,
               {experts, hidden, {"I", channels.size / (gated ? 2 : 1)}});
  if (tensors.gate_up_bias) {
    check.tensor("gate_up_bias", *tensors.gate_up_bias, Elements::kFloat, {experts, channels});
  }
  if (tensors.down_bias) {
    check.tensor("down_bias", *tensors.down_bias, Elements::kFloat, {experts, hidden});
  }
  check.tensor("out", tensors.out, dtype, {tokens, hidden});
  check.contiguous_rows("out", tensors.out);
}

void check_apart(const Checker& check, Workspace used, const ExpertsTensors& tensors) {
  check.apart(used, "x", tensors.x);
  check.apart(used, "ids", tensors.ids);
  check.apart(used, "weights", tensors.weights);
  check.apart(used, "gate_up", tensors.gate_up);
  check.apart(used, "down", tensors.down);
  if (tensors.gate_up_bias) check.apart(used, "gate_up_bias", *tensors.gate_up_bias);
  if (tensors.down_bias) check.apart(used, "down_bias", *tensors.down_bias);
  check.apart(used, "out", tensors.out);
}

Forward prepare(const Checker& check, const ExpertsTensors& tensors, const ExpertsOptions& options,
                Workspace workspace) {
  check_activation(check, options.activation);
  check_tensors(check, tensors, options.activation.gated);

  Arena arena(workspace);
  Forward forward;
  forward.sort = prepare_sort(check, arena, tensors.ids, tensors.gate_up.size(0), "gate_up");
  forward.gate_up = prepare_matmul(check, arena, forward.sort,
                                   {.input = as_matrix(tensors.x),
                                    .slots_per_input = forward.sort.top_k,
                                    .weights = tensors.gate_up,
                                    .bias = tensors.gate_up_bias,
                                    .activation = options.activation});
  forward.down = prepare_matmul(
      check, arena, forward.sort,
      {.input = output_of(forward.gate_up), .weights = tensors.down, .bias = tensors.down_bias});
  forward.down.follows_matmul = true;
  forward.combine = {.rows = forward.down.output,
                     .slot_row = forward.sort.layout.slot_row,
                     .weights = as_matrix(tensors.weights),
                     .out = as_matrix(tensors.out),
                     .tokens = tensors.x.size(0),
                     .top_k = forward.sort.top_k,
                     .width = forward.down.width};

  const DeviceInfo& device = check.backend().info();
  forward.plan = {.gate_up = choose_kernel(forward.gate_up, device, options.kernel, check),
                  .down = choose_kernel(forward.down, device, options.kernel, check),
                  .workspace_bytes = arena.bytes()};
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
  check.workspace(workspace, forward.plan.workspace_bytes);
  detail::check_apart(check, {.data = workspace.data, .bytes = forward.plan.workspace_bytes},
                      tensors);

  const detail::Backend& backend = check.backend();
  if (forward.sort.slots > 0) {
    backend.sort(forward.sort, stream);
    backend.matmul(forward.gate_up, forward.plan.gate_up, stream);
    backend.matmul(forward.down, forward.plan.down, stream);
  }
  if (forward.combine.tokens > 0) backend.combine(forward.combine, stream);
}

}  // namespace evenmoe
