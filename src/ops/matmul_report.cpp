// What a general matmul would launch, and what it costs.
#include <algorithm>
#include <string>
#include <vector>

#include "core/message.hpp"
#include "evenmoe/matmul.hpp"
#include "ops/choose_kernel.hpp"
#include "ops/matmul_jobs.hpp"

namespace evenmoe {
namespace detail {
namespace {

std::string type_name(const Operand& operand) {
  const FormatTraits& traits = traits_of(operand.format);
  return std::string(traits.is_mx() || traits.element.packing > 1
                         ? to_string(operand.format)
                         : to_string(operand.data.dtype()));
}

/// "grouped_matmul ragged bfloat16 x mxfp4 -> bfloat16 [E=8, M=64, N=256, K=128]"
std::string name_of(const MatmulProblem& problem, const MatmulTensors& tensors) {
  const int matrices = problem.weights.experts;
  std::string mode = "plain";
  std::string rows = concat("M=", problem.rows);
  if (problem.mode == MatmulMode::kRagged) {
    mode = "ragged";
    rows = concat("E=", matrices, ", ", rows);
  } else if (problem.mode == MatmulMode::kBatched) {
    mode = "batched";
    rows = concat("B=", matrices, ", M=", tensors.x.data.size(1));
  }
  return concat("grouped_matmul ", mode, " ", type_name(tensors.x), " x ", type_name(tensors.w),
                " -> ", tensors.out_scales ? "mxfp8" : to_string(tensors.out.dtype()), " [", rows,
                ", N=", problem.channels, ", K=", problem.depth, "]");
}

void describe_launch(const MatmulJob& job, const DeviceInfo& device, MatmulPlan& plan) {
  const auto launch = std::get<LaunchPlan>(family_of(plan.kernel).plan(job, device));
  plan.tile = {
      .rows = launch.tile_rows, .channels = launch.tile_channels, .depth = launch.tile_depth};
  plan.grid = launch.grid;
}

Matrix table_on_host(std::string_view name, const TensorView& table,
                     const std::optional<TensorView>& copy) {
  const Checker check("grouped_matmul_cost", "any host table", Device::cpu());
  const TensorView& view = copy ? *copy : table;
  check.tensor(name, view, Elements::kInteger, {{"", table.size(0)}});
  return as_matrix(view);
}

struct Usage {
  std::int64_t rows = 0;
  std::int64_t inputs = 0;
  std::int64_t outputs = 0;
  std::int64_t experts = 0;
};

/// Clamps the tables as GroupsJob does.
Usage ragged_usage(const MatmulProblem& problem, const MatmulTensors& tensors, int top_k,
                   const HostTables& copies) {
  const Matrix ends = table_on_host("offs", *tensors.offs, copies.offs);
  Usage usage;
  for (int expert = 0; expert < problem.weights.experts; ++expert) {
    const auto end = std::clamp<std::int64_t>(ends.integer(expert), usage.rows, problem.rows);
    usage.experts += end > usage.rows ? 1 : 0;
    usage.rows = end;
  }
  usage.inputs = usage.outputs = usage.rows;
  if (!tensors.gather) return usage;
  const Matrix slots = table_on_host("gather", *tensors.gather, copies.gather);
  std::vector<bool> read(problem.inputs);
  for (std::int64_t row = 0; row < usage.rows; ++row) {
    read[std::clamp<std::int64_t>(slots.integer(row), 0, problem.slots - 1) / top_k] = true;
  }
  usage.inputs = std::count(read.begin(), read.end(), true);
  return usage;
}

}  // namespace
}  // namespace detail

MatmulPlan plan_grouped_matmul(const MatmulTensors& tensors, const MatmulOptions& options) {
  const detail::Checker check("grouped_matmul", "x", tensors.x.data.device());
  const detail::MatmulProblem problem = detail::checked_problem(check, tensors, options);
  detail::Arena arena;
  const detail::MatmulJobs jobs = detail::prepare_jobs(check, arena, problem, tensors, options);
  MatmulPlan plan{.name = detail::name_of(problem, tensors),
                  .kernel = jobs.kernel,
                  .splits = jobs.matmul.splits,
                  .workspace_bytes = arena.bytes()};
  if (jobs.multiplies) detail::describe_launch(jobs.matmul, check.backend().info(), plan);
  return plan;
}

MatmulCost grouped_matmul_cost(const MatmulTensors& tensors, const MatmulOptions& options,
                               const HostTables& copies) {
  const detail::Checker check("grouped_matmul_cost", "x", tensors.x.data.device());
  const detail::MatmulProblem problem = detail::checked_problem(check, tensors, options);
  const detail::Usage usage = problem.mode == detail::MatmulMode::kRagged
                                  ? detail::ragged_usage(problem, tensors, options.top_k, copies)
                                  : detail::Usage{.rows = problem.rows,
                                                  .inputs = problem.inputs,
                                                  .outputs = problem.outputs,
                                                  .experts = problem.weights.experts};
  const std::int64_t weights = std::int64_t{problem.channels} * problem.depth;
  const std::int64_t weight_bytes =
      weights * size_of(tensors.w.data.dtype()) / traits_of(tensors.w.format).element.packing;
  const int input_size = size_of(tensors.x.data.dtype());
  return {.flops = 2 * usage.rows * weights,
          .flop_bits = 8 * input_size,
          .bytes = (usage.inputs * problem.depth * input_size) + (usage.experts * weight_bytes) +
                   (usage.outputs * problem.width * size_of(tensors.out.dtype()))};
}

}  // namespace evenmoe
