#include "evenmoe/routing.hpp"

#include "core/jobs/routing.hpp"
#include "core/math.hpp"
#include "core/message.hpp"
#include "ops/arena.hpp"
#include "ops/check.hpp"
#include "ops/route_jobs.hpp"
#include "ops/scalars.hpp"

namespace evenmoe {
namespace {

using detail::Arena;
using detail::Axis;
using detail::Checker;
using detail::concat;
using detail::Elements;

struct Scratch {
  float* slot_weights;
  detail::Group* groups;
  std::int32_t* histograms;
};

Scratch take_scratch(Arena& arena, std::int64_t slots, int experts) {
  return {.slot_weights = arena.take<float>(slots),
          .groups = arena.take<detail::Group>(experts),
          .histograms = arena.take<std::int32_t>(detail::sort_scratch_size(experts))};
}

void check_sizes(const Checker& check, std::int64_t tokens, std::int64_t experts,
                 const RoutingOptions& options) {
  check.range("the number of experts in logits", experts, 1, kMaxExperts);
  check.range("k", options.top_k, 1, experts);
  check.range("the number of tokens in logits", tokens, 0, detail::kMaxRows / options.top_k);
  if (options.simulated_ep < 1 || experts % options.simulated_ep != 0) {
    check.fail("simulated_ep", concat("divide the ", experts, " experts"),
               concat(options.simulated_ep));
  }
}

std::int32_t* checked_indices(const Checker& check, std::string_view name, const TensorView& view,
                              std::initializer_list<Axis> axes) {
  check.tensor(name, view, DType::kInt32, axes);
  check.contiguous(name, view);
  return view.data<std::int32_t>();
}

/// Checks the outputs but the ids, and returns the job that completes them, less its scratch.
detail::RoutingTablesJob tables_job(const Checker& check, const RoutingOutputs& outputs,
                                    DType dtype, int slots, int experts, int tiles) {
  const Axis all{"G", slots};
  const Axis heights{"", kRoutingBlockSizes.size()};
  const Axis bounds{"L+1", experts + 1};
  check.tensor("gate_scal", outputs.gate_scal, dtype, {all});
  check.contiguous("gate_scal", outputs.gate_scal);
  detail::RoutingTablesJob job{
      .layout = {.row_slot = checked_indices(check, "row_slot", outputs.row_slot, {all}),
                 .slot_row = checked_indices(check, "slot_row", outputs.slot_row, {all}),
                 .max_groups = detail::max_groups(slots, experts)},
      .row_weights = detail::as_matrix(outputs.gate_scal),
      .slots = slots,
      .experts = experts,
      .tiles = tiles};
  job.tables.back() = {
      .offsets = checked_indices(check, "token_offs_raw", outputs.token_offs_raw, {bounds}),
      .counts = checked_indices(check, "hist", outputs.hist, {{"L", experts}})};
  std::int32_t* const offsets =
      checked_indices(check, "token_offs_pad", outputs.token_offs_pad, {heights, bounds});
  std::int32_t* const maps =
      checked_indices(check, "block_pid_map", outputs.block_pid_map, {heights, {"tiles", tiles}});
  for (std::size_t index = 0; index < kRoutingBlockSizes.size(); ++index) {
    job.tables.at(index) = {.height = kRoutingBlockSizes.at(index),
                            .offsets = offsets + (index * (experts + 1)),
                            .map = maps + (index * tiles)};
  }
  return job;
}

/// That it has so many bytes, and that they hold none of the tensors.
void check_workspace(const Checker& check, Workspace workspace, std::size_t bytes,
                     const RoutingInputs& inputs, const RoutingOutputs& outputs) {
  check.workspace(workspace, bytes);
  const Workspace used{.data = workspace.data, .bytes = bytes};
  check.apart(used, "logits", inputs.logits);
  if (inputs.expt_indx) check.apart(used, "expt_indx", *inputs.expt_indx);
  if (inputs.n_rows) check.apart(used, "n_rows", *inputs.n_rows);
  for (const TensorView& output :
       {outputs.gate_scal, outputs.row_slot, outputs.slot_row, outputs.ids, outputs.hist,
        outputs.token_offs_raw, outputs.token_offs_pad, outputs.block_pid_map}) {
    check.apart(used, "an output", output);
  }
}

}  // namespace

RoutingSizes routing_sizes(std::int64_t tokens, std::int64_t experts,
                           const RoutingOptions& options) {
  check_sizes(Checker("routing", "logits", {}), tokens, experts, options);
  const std::int64_t slots = tokens * options.top_k;
  const int kept = static_cast<int>(experts / options.simulated_ep);
  Arena arena;
  take_scratch(arena, slots, kept);
  // At worst, every expert but one has a single row.
  const std::int64_t rest = slots - (kept - 1);
  return {.tiles = rest <= 0
                       ? slots
                       : kept - 1 + detail::ceil_div<std::int64_t>(rest, kRoutingBlockSizes[0]),
          .workspace_bytes = arena.bytes()};
}

void routing(const RoutingInputs& inputs, const RoutingOutputs& outputs,
             const RoutingOptions& options, Workspace workspace, Stream stream) {
  const TensorView& logits = inputs.logits;
  const Checker check("routing", "logits", logits.device());
  check.tensor("logits", logits, Elements::kFloat, {{"T"}, {"E"}});
  const RoutingSizes sizes = routing_sizes(logits.size(0), logits.size(1), options);
  const Axis tokens{"T", logits.size(0)};
  const Axis picks{"k", options.top_k};
  const int slots = static_cast<int>(tokens.size * picks.size);
  const int experts = static_cast<int>(logits.size(1));
  const int kept = experts / options.simulated_ep;
  if (inputs.expt_indx) {
    check.tensor("expt_indx", *inputs.expt_indx, Elements::kInteger, {tokens, picks});
  }
  const detail::Matrix live_tokens = detail::checked_count(check, "n_rows", inputs.n_rows);
  std::int32_t* const ids = checked_indices(check, "ids", outputs.ids, {tokens, picks});
  detail::RoutingTablesJob tables =
      tables_job(check, outputs, logits.dtype(), slots, kept, static_cast<int>(sizes.tiles));
  check_workspace(check, workspace, sizes.workspace_bytes, inputs, outputs);
  const detail::Backend& backend = check.backend();

  Arena arena(workspace);
  const Scratch scratch = take_scratch(arena, slots, kept);
  tables.layout.groups = scratch.groups;
  tables.slot_weights = scratch.slot_weights;
  if (slots > 0) {
    const detail::SelectJob select{.route = {.logits = detail::as_matrix(logits),
                                             .weights = scratch.slot_weights,
                                             .ids = ids,
                                             .tokens = tokens.size,
                                             .experts = experts,
                                             .top_k = options.top_k},
                                   .given = detail::as_matrix(inputs.expt_indx),
                                   .live_tokens = live_tokens,
                                   .kept_experts = kept,
                                   .softmax_first = options.sm_first};
    backend.run(select, stream);
    backend.run(detail::SortJob{.ids = select.ids(),
                                .slots = slots,
                                .top_k = options.top_k,
                                .experts = kept,
                                .layout = tables.layout,
                                .scratch = scratch.histograms},
                stream);
  }
  backend.run(tables, stream);
}

void routing_backward(const TensorView& logits, const TensorView& ids, const TensorView& slot_row,
                      const RoutingGradients& gradients, const RoutingOptions& options,
                      Stream stream) {
  const Checker check("routing_backward", "logits", logits.device());
  check.tensor("logits", logits, Elements::kFloat, {{"T"}, {"E"}});
  const Axis tokens{"T", logits.size(0)};
  check_sizes(check, tokens.size, logits.size(1), options);
  const Axis slots{"G", tokens.size * options.top_k};
  check.tensor("ids", ids, DType::kInt32, {tokens, {"k", options.top_k}});
  const std::int32_t* const rows = checked_indices(check, "slot_row", slot_row, {slots});
  check.tensor("the gradient of gate_scal", gradients.gate_scal, Elements::kFloat, {slots});
  detail::RouteBackwardJob job =
      route_backward_job(check, logits, ids, gradients.gate_scal, gradients.logits,
                         {.renormalize = !options.sm_first});
  job.slot_row = rows;
  job.softmax_over_picks = !options.sm_first;

  const detail::Backend& backend = check.backend();
  if (tokens.size > 0) backend.run(job, stream);
}

}  // namespace evenmoe
