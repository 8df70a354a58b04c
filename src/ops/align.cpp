#include "evenmoe/align.hpp"

#include <algorithm>

#include "core/jobs/forward.hpp"
#include "core/math.hpp"
#include "ops/arena.hpp"
#include "ops/check.hpp"

namespace evenmoe {
namespace {

using detail::Arena;
using detail::Checker;
using detail::Elements;
using detail::kMaxRows;

constexpr std::string_view kAlign = "align_block_size";
constexpr std::string_view kBatchedAlign = "batched_align_block_size";

struct Scratch {
  detail::Group* groups;
  std::int32_t* histograms;
};

Scratch take_scratch(Arena& arena, int experts) {
  auto* groups = arena.take<detail::Group>(experts);
  return {.groups = groups,
          .histograms = arena.take<std::int32_t>(detail::sort_scratch_size(experts))};
}

AlignSizes sizes_for(const Checker& check, std::int64_t rows, int block_size, int experts) {
  check.range("the padded length", rows, 0, kMaxRows);
  Arena arena;
  take_scratch(arena, experts);
  return {.sorted_ids = rows,
          .expert_ids = detail::ceil_div<std::int64_t>(rows, block_size),
          .workspace_bytes = arena.bytes()};
}

void check_output(const Checker& check, std::string_view name, std::string_view length_name,
                  const TensorView& view, std::int64_t least) {
  check.tensor(name, view, DType::kInt32, {{"length"}});
  check.range(length_name, view.size(0), least, kMaxRows);
  check.contiguous(name, view);
}

/// Checks the outputs, and returns the job that completes them, less its Layout's groups.
detail::BlockViewJob block_view(const Checker& check, const AlignOutputs& outputs,
                                const AlignSizes& sizes, int block_size) {
  check_output(check, "sorted_ids", "the length of sorted_ids", outputs.sorted_ids,
               sizes.sorted_ids);
  check_output(check, "expert_ids", "the length of expert_ids", outputs.expert_ids,
               sizes.expert_ids);
  check.tensor("total", outputs.total, DType::kInt32, {{"", 1}});
  return {.layout = {.row_slot = outputs.sorted_ids.data<std::int32_t>(), .padding = block_size},
          .expert_ids = outputs.expert_ids.data<std::int32_t>(),
          .total = outputs.total.data<std::int32_t>(),
          .rows = static_cast<int>(outputs.sorted_ids.size(0)),
          .blocks = static_cast<int>(outputs.expert_ids.size(0))};
}

/// The sort leaves each slot's row there, for the view to replace.
std::int32_t* checked_scatter_idx(const Checker& check, const TensorView& view,
                                  const TensorView& ids, const TensorView& sorted_ids,
                                  Workspace used) {
  check.tensor("scatter_idx", view, DType::kInt32, {{"n", ids.numel()}, {"", 1}});
  check.contiguous("scatter_idx", view);
  check.distinct("scatter_idx", view, "topk_ids", ids);
  check.distinct("scatter_idx", view, "sorted_ids", sorted_ids);
  check.apart(used, "scatter_idx", view);
  return view.data<std::int32_t>();
}

/// The part that will be written, which holds none of the outputs.
Workspace checked_workspace(const Checker& check, Workspace workspace, const AlignSizes& sizes,
                            const AlignOutputs& outputs) {
  check.workspace(workspace, sizes.workspace_bytes);
  const Workspace used{.data = workspace.data, .bytes = sizes.workspace_bytes};
  check.apart(used, "sorted_ids", outputs.sorted_ids);
  check.apart(used, "expert_ids", outputs.expert_ids);
  check.apart(used, "total", outputs.total);
  return used;
}

}  // namespace

AlignSizes align_sizes(std::int64_t picks, const AlignOptions& options) {
  const Checker check(kAlign, "topk_ids", {});
  check.range("block_size", options.block_size, 1, kMaxRows);
  check.range("num_experts", options.num_experts, 1, kMaxExperts);
  check.range("the number of ids", picks, 0, kMaxRows);
  const std::int64_t block = options.block_size;
  std::int64_t rows = picks + (options.num_experts * (block - 1));
  if (options.pad_sorted_ids) rows = detail::round_up(rows, block);
  if (options.cap_length && picks < options.num_experts) rows = std::min(rows, picks * block);
  return sizes_for(check, rows, options.block_size, options.num_experts);
}

void align_block_size(const TensorView& ids, const std::optional<TensorView>& expert_map,
                      const AlignOutputs& outputs, const AlignOptions& options, Workspace workspace,
                      Stream stream) {
  const Checker check(kAlign, "topk_ids", ids.device());
  if (ids.rank() == 1) {
    check.tensor("topk_ids", ids, Elements::kInteger, {{"n"}});
  } else {
    check.tensor("topk_ids", ids, Elements::kInteger, {{"T"}, {"K"}});
  }
  const AlignSizes sizes = align_sizes(ids.numel(), options);
  if (expert_map) {
    check.tensor("expert_map", *expert_map, Elements::kInteger, {{"E", options.num_experts}});
  }
  detail::BlockViewJob view = block_view(check, outputs, sizes, options.block_size);
  const Workspace used = checked_workspace(check, workspace, sizes, outputs);
  check.apart(used, "topk_ids", ids);
  if (expert_map) check.apart(used, "expert_map", *expert_map);
  if (outputs.scatter_idx) {
    if (expert_map && !options.ignore_invalid_experts)
      check.fail("ignore_invalid_experts", "be set for scatter_idx with an expert_map", "false");
    view.layout.slot_row =
        checked_scatter_idx(check, *outputs.scatter_idx, ids, outputs.sorted_ids, used);
  }
  const detail::Backend& backend = check.backend();

  Arena arena(workspace);
  const Scratch scratch = take_scratch(arena, options.num_experts);
  const int slots = static_cast<int>(ids.numel());
  const detail::Matrix map = detail::as_matrix(expert_map);
  view.layout.groups = scratch.groups;
  view.layout.max_groups = detail::max_groups(slots, options.num_experts);
  view.expert_map = options.ignore_invalid_experts ? detail::Matrix{} : map;
  view.sentinel = slots;
  view.mark_unused = options.mark_unused;
  if (slots > 0) {
    backend.run(
        detail::SortJob{.ids = detail::as_matrix(ids),
                        .expert_map = options.ignore_invalid_experts ? map : detail::Matrix{},
                        .slots = slots,
                        .top_k = ids.rank() == 1 ? 1 : static_cast<int>(ids.size(1)),
                        .experts = options.num_experts,
                        .layout = view.layout,
                        .scratch = scratch.histograms},
        stream);
  }
  backend.run(view, stream);
}

AlignSizes batched_align_sizes(std::int64_t num_experts, const BatchedAlignOptions& options) {
  const Checker check(kBatchedAlign, "counts", {});
  check.range("block_size", options.block_size, 1, kMaxRows);
  check.range("capacity", options.capacity, 0, kMaxRows);
  check.range("the number of experts in counts", num_experts, 1, kMaxExperts);
  const auto rows = detail::round_up<std::int64_t>(options.capacity, options.block_size);
  return sizes_for(check, num_experts * rows, options.block_size, static_cast<int>(num_experts));
}

void batched_align_block_size(const TensorView& counts, const AlignOutputs& outputs,
                              const BatchedAlignOptions& options, Workspace workspace,
                              Stream stream) {
  const Checker check(kBatchedAlign, "counts", counts.device());
  check.tensor("counts", counts, Elements::kInteger, {{"E"}});
  if (outputs.scatter_idx) check.fail("scatter_idx", "be left out", "a tensor");
  const AlignSizes sizes = batched_align_sizes(counts.size(0), options);
  detail::BlockViewJob view = block_view(check, outputs, sizes, options.block_size);
  check.apart(checked_workspace(check, workspace, sizes, outputs), "counts", counts);
  const detail::Backend& backend = check.backend();

  Arena arena(workspace);
  const int experts = static_cast<int>(counts.size(0));
  view.layout.groups = take_scratch(arena, experts).groups;
  view.layout.max_groups = experts;
  view.sentinel = experts * options.capacity;
  view.mark_unused = true;
  backend.run(detail::BatchJob{.counts = detail::as_matrix(counts),
                               .experts = experts,
                               .capacity = options.capacity,
                               .layout = view.layout},
              stream);
  backend.run(view, stream);
}

}  // namespace evenmoe
