// The jobs that take a gradient back through each projection, wherever their rows come from. The
// down projection's output is never needed: a routing weight's gradient is the dot product of the
// activation with its own gradient.
#pragma once

#include <cstdint>
#include <optional>

#include "layer/adapter_jobs.hpp"

namespace evenmoe::detail::layer {

struct MatrixGradient {
  WeightGradientJob job;
  Kernel kernel = Kernel::kAuto;
  // In fp8, these write its operands.
  std::optional<RoundColumnsJob> round_gathered;
  std::optional<RoundColumnsJob> round_sorted;
};

/// The gradients of one projection's weights, bias and adapter.
struct ParameterJobs {
  std::optional<MatrixGradient> weights;
  std::optional<BiasGradientJob> bias;
  std::optional<MatrixGradient> a;
  std::optional<MatrixGradient> b;

  void run(const Backend& backend, Stream stream) const;
};

struct AdapterBackwardMemory {
  AdapterMemory through;
  RowSource by_a;  ///< The forward pass's product, once a LiveRowsJob has copied it.
};

/// `width` is that of the projection's input, or 0 if that needs no gradient.
AdapterBackwardMemory take_adapter(Arena& arena, const Rows& rows, int rank, int width,
                                   DType dtype);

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
  AdapterBackwardMemory adapter;
};

struct DownJobs {
  std::optional<DownBackwardJob> matmul;
  std::optional<MatmulJob> of_codes;  ///< In fp8: runs in the place of that job's own matmul.
  std::optional<ActivationBackwardJob::Codes> codes;  ///< What follows it writes these too.
  Kernel kernel = Kernel::kAuto;
  std::optional<AdapterJobs> adapter;
  std::optional<RoutingGradientJob> routing;
  ParameterJobs parameters;

  /// From the output's gradient to the pre-activation's, and to all that `parameters` read. Codes
  /// may still be arriving during their product, so `widen` runs after that.
  void multiply(const Backend& backend, Stream stream, const DequantizeJob* widen = nullptr) const;
};

struct GateUpArguments {
  RowSource x;
  RowSource grad_pre_activation;     ///< By the Layout's row, if the weights' gradient is wanted.
  std::int32_t* row_slot = nullptr;  ///< By which the weights' gradient gathers x.
  std::optional<RowSource> grad_x;   ///< For each row's share of x's gradient.
  RowSource adapter_x;               ///< x before any rounding.
  AdapterBackwardMemory adapter;
};

struct GateUpJobs {
  std::optional<QuantizeJob> quantize;  ///< In fp8: the matmul's input.
  std::optional<MatmulJob> matmul;
  Kernel kernel = Kernel::kAuto;
  std::optional<AdapterJobs> adapter;  ///< Its to_rank runs first, for all that follows.
  ParameterJobs parameters;

  [[nodiscard]] bool reads_x() const { return parameters.weights || parameters.a; }
  /// Each row's share of x's gradient, if that is wanted.
  void multiply(const Backend& backend, Stream stream) const;
  /// On one device: sums the rows' shares into x's gradient.
  void combine(const Backend& backend, const SortJob& sort, const TensorView& grad_x,
               Stream stream) const;
};

/// Where the operands of fp8 training lie.
struct Fp8Operands {
  QuantizedRows x;
  QuantizedRows grad_out;
  QuantizedRows grad_pre_activation;
  /// For those of each weight gradient in turn: rows of H, and of gate_up's channels.
  void* gathered = nullptr;
  void* sorted = nullptr;
};

/// Room for an operand of a weight gradient, in whichever form its kernel takes it. As CodeTiles,
/// a second one of `further_width` fits behind it.
void* take_rounded_operand(Arena& arena, const Backend& backend, const Rows& rows, DType dtype,
                           int width, int further_width = 0);

/// Describes the jobs, and chooses their kernels.
class BackwardSteps {
 public:
  struct Settings {
    Kernel kernel = Kernel::kAuto;
    bool bitwise_invariance = false;
    bool accumulate = false;
    std::optional<Fp8Operands> fp8 = std::nullopt;
  };

  BackwardSteps(const Checker& check, const Rows& rows, const Settings& settings)
      : check_(check), rows_(rows), settings_(settings) {}

  /// Through the down projection and the activation before it.
  [[nodiscard]] DownJobs through_down(const Projection& down, const ProjectionGradients& gradients,
                                      const DownArguments& arguments) const;
  [[nodiscard]] GateUpJobs through_gate_up(const Projection& gate_up,
                                           const ProjectionGradients& gradients,
                                           const GateUpArguments& arguments) const;
  /// In fp8: has the activation's backward round its own outputs, where its kernel can.
  void fuse_rounding(DownJobs& down, GateUpJobs& gate_up) const;

 private:
  template <class Job>
  [[nodiscard]] Kernel kernel_for(const Job& job) const;
  [[nodiscard]] MatmulJob matmul_through(const Projection& projection, const RowSource& gradient,
                                         const RowSource& output) const;
  [[nodiscard]] GradientOutput output_for(const TensorView& view) const;
  /// `sorted_axis` is the gradient's axis that runs along the sorted rows' width. With a
  /// `row_slot`, the other operand is gathered by that.
  [[nodiscard]] WeightGradientJob gradient_job(const TensorView& view, const RowSource& gathered,
                                               std::int32_t* row_slot, const RowSource& sorted,
                                               int sorted_axis) const;
  /// In fp8, `gathered` names the codes of that operand.
  [[nodiscard]] MatrixGradient of_weights(const WeightGradientJob& job,
                                          QuantizedRows Fp8Operands::* gathered) const;
  [[nodiscard]] MatrixGradient of_factor(WeightGradientJob job) const;
  [[nodiscard]] AdapterSteps adapter_steps() const {
    return {check_, rows_, settings_.kernel, settings_.bitwise_invariance};
  }

  const Checker& check_;
  const Rows& rows_;
  Settings settings_;
};

/// Rounds the rows of a [T, H] tensor to Format::kFp8Row. In fp8 training across ranks, the codes
/// travel between the two jobs. Otherwise the first does it all.
struct RoundingJobs {
  QuantizeJob quantize;
  DequantizeJob dequantize;
  bool travels = false;
  bool widens = true;  ///< If not, only the codes are read.

  /// What is left to do once the rows are there.
  void finish(const Backend& backend, Stream stream) const;
};

struct BackwardJobs {
  std::optional<RoundingJobs> round_grad_out;
  DownJobs down;
  std::optional<LiveRowsJob> thin_operands;  ///< Of the factors' gradients.
  /// Gives gate_up's gradient the values of x that the forward pass multiplied by.
  std::optional<RoundingJobs> round_x;
  GateUpJobs gate_up;

  /// Whether run_through_down() may run beside the transfer that brings its rows.
  [[nodiscard]] bool starts_with_overlap() const;
  /// Likewise run_gate_up_parameters().
  [[nodiscard]] bool ends_with_overlap() const;

  /// All that comes of the output's gradient alone, but for the sums over rows.
  void run_through_down(const Backend& backend, Stream stream) const;
  /// The gradients of gate_up's parameters, once x's rows are there.
  void run_gate_up_parameters(const Backend& backend, Stream stream) const;
};

}  // namespace evenmoe::detail::layer
