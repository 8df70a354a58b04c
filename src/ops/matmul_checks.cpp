#include "ops/matmul_checks.hpp"

#include <algorithm>
#include <array>
#include <string>
#include <utility>

#include "core/message.hpp"
#include "ops/scalars.hpp"

namespace evenmoe::detail {
namespace {

using Optional = std::optional<TensorView>;

MatmulMode mode_of(const Checker& check, const MatmulTensors& tensors) {
  const int rank = tensors.x.data.rank();
  if (rank != 2 && rank != 3) {
    check.fail("x", "have shape [M, K] or [B, M, K]", shape_text(tensors.x.data));
  }
  if (rank == 2) return tensors.offs ? MatmulMode::kRagged : MatmulMode::kPlain;
  if (tensors.offs || tensors.gather || tensors.scatter) {
    check.fail("offs, gather and scatter", "be left out for a batched x", "one of them");
  }
  return MatmulMode::kBatched;
}

/// The row stride of a stack's matrices as one matrix.
std::int64_t merged_stride(const Checker& check, std::string_view name, const TensorView& stack) {
  if (stack.size(1) == 1) return stack.stride(0);
  if (stack.size(0) > 1 && stack.numel() > 0 &&
      stack.stride(0) != stack.size(1) * stack.stride(1)) {
    check.fail(name, "have matrices that follow each other as their rows do", strides_text(stack));
  }
  return stack.stride(1);
}

/// Rows are gathered one by one, so a scale belongs to one of them or to all.
bool suits_input(const FormatTraits& traits) {
  return traits.element.packing == 1 && (traits.block.rows == 1 || traits.one_scale_a_matrix());
}

StoredStack checked_input(const Checker& check, const Operand& x, bool batched) {
  const FormatTraits& traits = checked_format(check, "x", x.format);
  if (!suits_input(traits))
    check.fail("x", "be plain, " + names_of_formats(suits_input), traits.name,
               ErrorCode::kWrongType);
  if (!batched) return checked_operand(check, "x", x, {{"M"}, {"K"}});
  StoredStack stack = checked_operand(check, "x", x, {{"B"}, {"M"}, {"K"}});
  stack.first.elements.row_stride = merged_stride(check, "x", x.data);
  if (x.scales && traits.one_scale_a_matrix()) {
    check.tensor("the scale of x", *x.scales, DType::kFloat32, {{"", 1}});
  } else if (x.scales) {
    stack.first.encoding.scales.row_stride = merged_stride(check, "the scales of x", *x.scales);
  }
  return stack;
}

StoredStack checked_weights(const Checker& check, const MatmulTensors& tensors, MatmulMode mode,
                            const StoredStack& x) {
  const Axis depth{"K", x.columns};
  const Axis experts = mode == MatmulMode::kBatched ? Axis{"B", x.experts} : Axis{"E"};
  const StoredStack w = mode == MatmulMode::kPlain
                            ? checked_operand(check, "w", tensors.w, {{"N"}, depth})
                            : checked_operand(check, "w", tensors.w, {experts, {"N"}, depth});
  const DType dtype = tensors.x.data.dtype();
  const DType other = tensors.w.data.dtype();
  if (size_of(dtype) > 1 && size_of(other) > 1 && dtype != other) {
    check.fail("w", concat("be ", to_string(dtype), " like x, or fp8 or quantised"),
               to_string(other), ErrorCode::kWrongType);
  }
  check.range("the number of matrices in w", w.experts, mode == MatmulMode::kBatched ? 0 : 1,
              kMaxExperts);
  check.range("N", w.rows, 0, kMaxWidth);
  check.range("K", w.columns, 0, kMaxWidth);

  const Axis matrices{experts.name, w.experts};
  if (tensors.offs) check.tensor("offs", *tensors.offs, Elements::kInteger, {matrices});
  if (tensors.bias && mode == MatmulMode::kPlain) {
    check.tensor("bias", *tensors.bias, Elements::kFloat, {{"N", w.rows}});
  } else if (tensors.bias) {
    check.tensor("bias", *tensors.bias, Elements::kFloat, {matrices, {"N", w.rows}});
  }
  return w;
}

int checked_rows(const Checker& check, std::string_view name, std::int64_t count) {
  check.range(name, count, 0, kMaxRows);
  return static_cast<int>(count);
}

/// Counts the problem's rows, slots and outputs from its inputs.
void count_rows(const Checker& check, const MatmulTensors& tensors, int top_k,
                MatmulProblem& problem) {
  check.range("top_k", top_k, 1, kMaxRows);
  problem.rows = problem.slots = problem.inputs;
  if (tensors.gather) {
    check.tensor("gather", *tensors.gather, Elements::kInteger,
                 {{"G", problem.inputs == 0 ? 0 : -1}});
    problem.rows = checked_rows(check, "the length of gather", tensors.gather->size(0));
    problem.slots = checked_rows(check, "T*k", std::int64_t{problem.inputs} * top_k);
  }
  problem.outputs = problem.rows;
  if (tensors.scatter) {
    check.tensor("scatter", *tensors.scatter, Elements::kInteger,
                 {{"T*k", tensors.gather ? problem.slots : -1}});
    problem.slots = checked_rows(check, "the length of scatter", tensors.scatter->size(0));
    if (problem.slots % top_k != 0) {
      check.fail("scatter", concat("have a length that top_k=", top_k, " divides"),
                 concat(problem.slots));
    }
    problem.outputs = problem.slots / top_k;
  }
  const Axis rows{"G", problem.rows};
  if (tensors.scatter_inverse) {
    check.tensor("the inverse of scatter", *tensors.scatter_inverse, Elements::kInteger, {rows});
  }
  if (tensors.betas) check.tensor("betas", *tensors.betas, Elements::kFloat, {rows});
  if (tensors.gammas) check.tensor("gammas", *tensors.gammas, Elements::kFloat, {rows});
}

int checked_width(const Checker& check, const MatmulOptions& options, int channels) {
  if (!options.activation) return channels;
  check_activation(check, *options.activation);
  if (!options.activation->gated) return channels;
  if (channels % 2 != 0) check.fail("N", "be even for a gated activation", concat(channels));
  return channels / 2;
}

void check_output(const Checker& check, const MatmulTensors& tensors,
                  const MatmulProblem& problem) {
  const TensorView& x = tensors.x.data;
  const auto check_rows = [&](std::string_view name, const TensorView& view, DType dtype,
                              int width) {
    if (problem.mode == MatmulMode::kBatched) {
      check.tensor(name, view, dtype, {{"B", x.size(0)}, {"M", x.size(1)}, {"", width}});
    } else {
      check.tensor(name, view, dtype, {{"", problem.outputs}, {"", width}});
    }
    check.contiguous(name, view);
  };
  const DType dtype = tensors.out.dtype();
  if (!is_any_float(dtype)) {
    check.fail("out", "be of a float type", to_string(dtype), ErrorCode::kWrongType);
  }
  check_rows("out", tensors.out, tensors.out_scales ? DType::kFloat8E4M3 : dtype, problem.width);
  check.distinct("out", tensors.out, "x", x);
  check.distinct("out", tensors.out, "w", tensors.w.data);
  checked_scale(check, "expected_scale", tensors.expected_scale);
  checked_scale(check, "actual_scale", tensors.actual_scale);
  checked_scalar(check, "checksum", tensors.checksum, DType::kInt32, DType::kFloat32);
  if (tensors.expected_scale && tensors.actual_scale) {
    check.distinct("actual_scale", *tensors.actual_scale, "expected_scale",
                   *tensors.expected_scale);
  }
  if (!tensors.out_scales) return;
  check_rows("the scales of out", *tensors.out_scales, DType::kUInt8,
             ceil_div(problem.width, kMxBlock));
  if (tensors.expected_scale || tensors.actual_scale) {
    check.fail("expected_scale and actual_scale", "be left out for an MX output", "one of them");
  }
}

void check_choice(const Checker& check, std::string_view name, int value,
                  std::initializer_list<int> choices) {
  if (value == 0 || std::ranges::find(choices, value) != choices.end()) return;
  std::string list;
  for (const int choice : choices) list += concat(list.empty() ? "" : ", ", choice);
  check.fail(name, "be one of " + list, concat(value), ErrorCode::kInapplicable);
}

/// Refuses, as inapplicable, values that no kernel has.
void check_settings(const Checker& check, const MatmulSettings& settings) {
  const Tuning& tuning = settings.tuning;
  check_choice(check, "block_m", tuning.block_m, {16, 32, 64, 128});
  check_choice(check, "block_k", tuning.block_k, {32, 64, 128});
  check_choice(check, "num_stages", tuning.num_stages, {2, 3, 4});
  check_choice(check, "epilogue_subtile", tuning.epilogue_subtile, {1, 2, 4});
  if (settings.split_k < 1) {
    check.fail("split_k", "be at least 1", concat(settings.split_k), ErrorCode::kInapplicable);
  }
  const DeviceInfo& device = check.backend().info();
  if (tuning.idle_sms < 0 || tuning.idle_sms >= device.processors) {
    check.fail("idle_sms",
               concat("be from 0 to ", device.processors - 1, " on ", to_string(device.device)),
               concat(tuning.idle_sms), ErrorCode::kInapplicable);
  }
}

void check_fused_scatter(const Checker& check, const MatmulTensors& tensors,
                         const MatmulSettings& settings) {
  if (!settings.fused_scatter || !tensors.scatter) return;
  if (settings.split_k > 1) {
    check.fail("split_k", "be 1 with fused_scatter", concat(settings.split_k),
               ErrorCode::kInapplicable);
  }
  if (!tensors.gather && !tensors.scatter_inverse) {
    check.fail("the inverse of scatter", "be given for fused_scatter", "none",
               ErrorCode::kInapplicable);
  }
}

}  // namespace

MatmulProblem checked_problem(const Checker& check, const MatmulTensors& tensors,
                              const MatmulOptions& options) {
  const MatmulMode mode = mode_of(check, tensors);
  const StoredStack x = checked_input(check, tensors.x, mode == MatmulMode::kBatched);
  const StoredStack w = checked_weights(check, tensors, mode, x);
  MatmulProblem problem{.mode = mode,
                        .input = x.first,
                        .weights = as_weights(w),
                        .inputs = checked_rows(check, "the rows of x", x.experts * x.rows),
                        .channels = static_cast<int>(w.rows),
                        .depth = static_cast<int>(w.columns)};
  count_rows(check, tensors, options.top_k, problem);
  problem.width = checked_width(check, options, problem.channels);
  check.finite("out_alpha", options.out_alpha);
  check_output(check, tensors, problem);
  check_settings(check, options.settings);
  check_fused_scatter(check, tensors, options.settings);
  return problem;
}

void check_workspace(const Checker& check, Workspace workspace, std::size_t bytes,
                     const MatmulTensors& tensors) {
  check.workspace(workspace, bytes);
  const Workspace used{.data = workspace.data, .bytes = bytes};
  check_apart(check, used, "x", tensors.x);
  check_apart(check, used, "w", tensors.w);
  check.apart(used, "out", tensors.out);
  const auto others = std::to_array<std::pair<std::string_view, const Optional*>>(
      {{"bias", &tensors.bias},
       {"offs", &tensors.offs},
       {"gather", &tensors.gather},
       {"scatter", &tensors.scatter},
       {"the inverse of scatter", &tensors.scatter_inverse},
       {"betas", &tensors.betas},
       {"gammas", &tensors.gammas},
       {"the scales of out", &tensors.out_scales},
       {"expected_scale", &tensors.expected_scale},
       {"actual_scale", &tensors.actual_scale},
       {"checksum", &tensors.checksum}});
  for (const auto& [name, view] : others) {
    if (*view) check.apart(used, name, **view);
  }
}

}  // namespace evenmoe::detail
