// The layer's backward pass on one device. The down projection's output is never needed: a routing
// weight's gradient is the dot product of the activation with its own, unweighted, gradient.
#include "evenmoe/backward.hpp"

#include <optional>

#include "core/message.hpp"
#include "layer/stages.hpp"
#include "ops/choose_kernel.hpp"

namespace evenmoe {
namespace detail {
namespace {

struct WeightGradient {
  WeightGradientJob job;
  Kernel kernel;
};

/// What no gradient needs is absent.
struct Backward {
  SortJob sort;
  std::optional<DownBackwardJob> down;
  std::optional<MatmulJob> gate_up;
  std::optional<CombineJob> x;
  std::optional<RoutingGradientJob> routing;
  std::optional<WeightGradient> weights[2];
  std::optional<BiasGradientJob> biases[2];
  ExpertsPlan plan;
};

class Preparation {
 public:
  Preparation(const Checker& check, const ExpertsTensors& tensors,
              const ExpertsGradients& gradients, const BackwardOptions& options,
              Workspace workspace)
      : check_(check),
        tensors_(tensors),
        gradients_(gradients),
        options_(options),
        arena_(workspace) {}

  Backward run() {
    check_experts(check_, tensors_, options_.forward);
    const TensorView& x = tensors_.x;
    check_.tensor("the gradient of out", gradients_.out, x.dtype(),
                  {{"T", x.size(0)}, {"H", x.size(1)}});
    backward_.sort =
        prepare_sort(check_, arena_, tensors_.ids, tensors_.gate_up.size(0), "gate_up");
    const int top_k = backward_.sort.top_k;
    const auto by_token = [&](const TensorView& rows) {
      return RowSource{.matrix = as_matrix(rows),
                       .slots_per_row = top_k,
                       .width = static_cast<int>(rows.size(1))};
    };
    const RowWeights weights{.matrix = as_matrix(tensors_.weights), .top_k = top_k};

    backward_.biases[1] = bias_gradient("the gradient of down_bias", gradients_.down_bias,
                                        by_token(gradients_.out), weights);
    if (gradients_.x || gradients_.weights || gradients_.gate_up || gradients_.down ||
        gradients_.gate_up_bias) {
      const DownBackwardJob& down = backward_.down.emplace(through_down(weights));
      const auto channels = static_cast<int>(tensors_.gate_up.size(1));
      const RowSource inner{.matrix = output_of(down.matmul), .width = down.matmul.width};
      const RowSource grad_inner{.matrix = {.data = down.grad_pre_activation,
                                            .row_stride = channels,
                                            .column_stride = 1,
                                            .dtype = x.dtype()},
                                 .width = channels};
      backward_.weights[0] = weight_gradient("the gradient of gate_up", gradients_.gate_up,
                                             tensors_.gate_up, by_token(x), grad_inner, 1, down);
      backward_.weights[1] = weight_gradient("the gradient of down", gradients_.down, tensors_.down,
                                             by_token(gradients_.out), inner, 2, down);
      backward_.biases[0] =
          bias_gradient("the gradient of gate_up_bias", gradients_.gate_up_bias, grad_inner, {});
      if (gradients_.x) through_gate_up(*gradients_.x, grad_inner.matrix, down);
      if (gradients_.weights) to_routing(*gradients_.weights, down);
    }
    backward_.plan.workspace_bytes = arena_.bytes();
    return backward_;
  }

 private:
  template <class Job>
  [[nodiscard]] Kernel kernel_for(const Job& job) const {
    return choose_kernel(job, check_.backend().info(), options_.forward.kernel, check_);
  }

  DownBackwardJob through_down(const RowWeights& weights) {
    if (!tensors_.pre_activation)
      check_.fail("pre_activation", "be the one that experts wrote", "none");
    DownBackwardJob job{.matmul = prepare_matmul(check_, arena_, rows_of(backward_.sort),
                                                 {.input = as_matrix(gradients_.out),
                                                  .slots_per_input = weights.top_k,
                                                  .weights = tensors_.down.transposed(1, 2)}),
                        .activation = options_.forward.activation,
                        .pre_activation = tensors_.pre_activation->data(),
                        .weights = weights};
    job.grad_pre_activation =
        arena_.take(tensors_.pre_activation->numel() * size_of(tensors_.x.dtype()));
    job.dots = arena_.take<float>(std::int64_t{job.matmul.max_rows} * dot_parts(job.matmul.width));
    backward_.plan.down = kernel_for(job);
    return job;
  }

  void through_gate_up(const TensorView& grad_x, const Matrix& input, const DownBackwardJob& down) {
    check_rows_like_x(check_, "the gradient of x", grad_x, tensors_.x);
    const MatmulJob& job = backward_.gate_up.emplace(prepare_matmul(
        check_, arena_, rows_of(backward_.sort),
        {.input = input, .weights = tensors_.gate_up.transposed(1, 2), .after = &down.matmul}));
    backward_.plan.gate_up = kernel_for(job);
    backward_.x = {.rows = job.output,
                   .slot_row = job.layout.slot_row,
                   .out = as_matrix(grad_x),
                   .tokens = grad_x.size(0),
                   .top_k = backward_.sort.top_k,
                   .width = job.width};
  }

  void to_routing(const TensorView& out, const DownBackwardJob& down) {
    constexpr std::string_view kName = "the gradient of weights";
    check_.tensor(kName, out, DType::kFloat32,
                  {{"T", tensors_.ids.size(0)}, {"K", tensors_.ids.size(1)}});
    check_.contiguous(kName, out);
    backward_.routing = {.sort = backward_.sort,
                         .dots = down.dots,
                         .parts = dot_parts(down.matmul.width),
                         .grad_out = down.matmul.input,
                         .down_bias = as_matrix(tensors_.down_bias),
                         .width = down.matmul.depth,
                         .out = out.data<float>()};
  }

  [[nodiscard]] GradientOutput output_for(std::string_view name, const TensorView& view) const {
    if (options_.accumulate && view.dtype() != DType::kFloat32) {
      check_.fail(name, "be float32, to accumulate into", to_string(view.dtype()),
                  ErrorCode::kWrongType);
    }
    return {.data = view.data(),
            .dtype = view.dtype(),
            .experts = backward_.sort.experts,
            .expert_elements = view.numel() / view.size(0),
            .accumulate = options_.accumulate};
  }

  /// `sorted_axis` is the parameter's axis that runs along the sorted rows' width.
  [[nodiscard]] std::optional<WeightGradient> weight_gradient(
      std::string_view name, const std::optional<TensorView>& view, const TensorView& parameter,
      const RowSource& gathered, const RowSource& sorted, int sorted_axis,
      const DownBackwardJob& down) const {
    if (!view) return std::nullopt;
    const DType dtype = view->dtype() == DType::kFloat32 ? DType::kFloat32 : parameter.dtype();
    check_.tensor(name, *view, dtype,
                  {{"E", parameter.size(0)}, {"", parameter.size(1)}, {"", parameter.size(2)}});
    if (!view->is_contiguous() && !view->transposed(1, 2).is_contiguous()) {
      check_.fail(name, "be contiguous, or the transpose of that", strides_text(*view));
    }
    const WeightGradientJob job{.layout = backward_.sort.layout,
                                .max_rows = backward_.sort.slots,
                                .gathered = gathered,
                                .sorted = sorted.matrix,
                                .sorted_width = sorted.width,
                                .out = output_for(name, *view),
                                .sorted_is_inner = sorted_axis == (view->is_contiguous() ? 2 : 1),
                                .scratch = down.matmul.scratch};
    return WeightGradient{.job = job, .kernel = kernel_for(job)};
  }

  [[nodiscard]] std::optional<BiasGradientJob> bias_gradient(std::string_view name,
                                                             const std::optional<TensorView>& view,
                                                             const RowSource& rows,
                                                             const RowWeights& weights) const {
    if (!view) return std::nullopt;
    check_.tensor(name, *view, Elements::kFloat, {{"E", backward_.sort.experts}, {"", rows.width}});
    check_.contiguous(name, *view);
    return BiasGradientJob{.layout = backward_.sort.layout,
                           .rows = rows,
                           .weights = weights,
                           .out = output_for(name, *view)};
  }

  const Checker& check_;
  const ExpertsTensors& tensors_;
  const ExpertsGradients& gradients_;
  const BackwardOptions& options_;
  Arena arena_;
  Backward backward_;
};

}  // namespace
}  // namespace detail

ExpertsPlan plan_experts_backward(const ExpertsTensors& tensors, const ExpertsGradients& gradients,
                                  const BackwardOptions& options) {
  const detail::Checker check("experts_backward", "x", tensors.x.device());
  return detail::Preparation(check, tensors, gradients, options, {}).run().plan;
}

void experts_backward(const ExpertsTensors& tensors, const ExpertsGradients& gradients,
                      const BackwardOptions& options, Workspace workspace, Stream stream) {
  const detail::Checker check("experts_backward", "x", tensors.x.device());
  const detail::Backward backward =
      detail::Preparation(check, tensors, gradients, options, workspace).run();
  ExpertsTensors inputs = tensors;
  inputs.out = gradients.out;
  detail::check_workspace(check, workspace, backward.plan, inputs);
  for (const auto& output : {gradients.x, gradients.weights, gradients.gate_up, gradients.down,
                             gradients.gate_up_bias, gradients.down_bias}) {
    if (output)
      check.apart({.data = workspace.data, .bytes = backward.plan.workspace_bytes}, "a gradient",
                  *output);
  }

  const detail::Backend& backend = check.backend();
  if (backward.sort.slots > 0) {
    backend.sort(backward.sort, stream);
    if (backward.down) backend.down_backward(*backward.down, backward.plan.down, stream);
    if (backward.gate_up) backend.matmul(*backward.gate_up, backward.plan.gate_up, stream);
    if (backward.routing) backend.routing_gradient(*backward.routing, stream);
  }
  for (const auto& gradient : backward.weights) {
    if (gradient) backend.weight_gradient(gradient->job, gradient->kernel, stream);
  }
  for (const auto& job : backward.biases) {
    if (job) backend.bias_gradient(*job, stream);
  }
  // Last, so that x's gradient may take the place of out's.
  if (backward.x && backward.x->tokens > 0) backend.combine(*backward.x, stream);
}

}  // namespace evenmoe
