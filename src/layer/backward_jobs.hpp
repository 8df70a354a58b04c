// The jobs that take a gradient back through each projection, wherever their rows come from. The
// down projection's output is never needed: a routing weight's gradient is the dot product of the
// activation with its own gradient.
#pragma once

#include <cstdint>
#include <optional>

#include "layer/jobs.hpp"

namespace evenmoe::detail::layer {

/// The gradients of one projection's weights and bias.
struct ParameterJobs {
  std::optional<WeightGradientJob> weights;
  Kernel kernel = Kernel::kAuto;
  std::optional<BiasGradientJob> bias;

  void run(const Backend& backend, Stream stream) const;
};

/// What a DownBackwardJob writes.
struct DownOutputs {
  RowSource weighted_activation;
  RowSource grad_pre_activation;
  float* dots = nullptr;
  std::int32_t* live_slots = nullptr;
};

DownOutputs take_down_outputs(Arena& arena, const Rows& rows, int inner, int channels, DType dtype);

/// What is not needed for any gradient is absent, here and below.
struct DownArguments {
  RowSource grad_out;
  RowWeights weights;
  Activation activation = kNoActivation;
  const void* pre_activation = nullptr;
  QuantizedRows quantized;  ///< As in DownBackwardJob.
  std::optional<DownOutputs> outputs;
  std::optional<float*> grad_weights;  ///< See RoutingGradientJob.
};

struct DownJobs {
  std::optional<DownBackwardJob> matmul;
  Kernel kernel = Kernel::kAuto;
  std::optional<RoutingGradientJob> routing;
  ParameterJobs parameters;
};

struct GateUpArguments {
  RowSource x;
  RowSource grad_pre_activation;     ///< By the Layout's row, if the weights' gradient is wanted.
  std::int32_t* row_slot = nullptr;  ///< By which the weights' gradient gathers x.
  std::optional<RowSource> grad_x;   ///< For each row's share of x's gradient.
};

struct GateUpJobs {
  std::optional<MatmulJob> matmul;
  Kernel kernel = Kernel::kAuto;
  ParameterJobs parameters;

  /// On one device: sums the rows' shares into x's gradient.
  void combine(const Backend& backend, const SortJob& sort, const TensorView& grad_x,
               Stream stream) const;
};

/// Describes the jobs, and chooses their kernels.
class BackwardSteps {
 public:
  struct Settings {
    Kernel kernel = Kernel::kAuto;
    bool bitwise_invariance = false;
    bool accumulate = false;
  };

  BackwardSteps(const Checker& check, const Rows& rows, const Settings& settings)
      : check_(check), rows_(rows), settings_(settings) {}

  /// Through the down projection and the activation before it.
  [[nodiscard]] DownJobs through_down(const Projection& down, const ProjectionGradients& gradients,
                                      const DownArguments& arguments) const;
  [[nodiscard]] GateUpJobs through_gate_up(const Projection& gate_up,
                                           const ProjectionGradients& gradients,
                                           const GateUpArguments& arguments) const;

 private:
  template <class Job>
  [[nodiscard]] Kernel kernel_for(const Job& job) const;
  [[nodiscard]] MatmulJob matmul_through(const Projection& projection, const RowSource& gradient,
                                         const RowSource& output) const;
  [[nodiscard]] GradientOutput output_for(const TensorView& view) const;
  /// `sorted_axis` is the gradient's axis that runs along the sorted rows' width.
  void add_weight_gradient(ParameterJobs& jobs, const TensorView& view, const RowSource& gathered,
                           std::int32_t* row_slot, const RowSource& sorted, int sorted_axis) const;

  const Checker& check_;
  const Rows& rows_;
  Settings settings_;
};

/// Gives gate_up's gradient the values of x that the forward pass multiplied by.
struct RoundingJobs {
  QuantizeJob quantize;
  DequantizeJob dequantize;
};

struct BackwardJobs {
  DownJobs down;
  std::optional<RoundingJobs> round_x;
  GateUpJobs gate_up;

  /// The gradients of gate_up's parameters, once x's rows are there.
  void run_gate_up_parameters(const Backend& backend, Stream stream) const;
};

}  // namespace evenmoe::detail::layer
