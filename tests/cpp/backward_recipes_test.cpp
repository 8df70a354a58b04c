// Adapters and fp8 training, against the plain layer.
#include <cmath>
#include <list>

#include "evenmoe/backward.hpp"
#include "evenmoe/quantize.hpp"
#include "layer/backward_jobs.hpp"
#include "ops/choose_kernel.hpp"
#include "support.hpp"

namespace evenmoe::testing {
namespace {

constexpr int kTokens = 150;
constexpr int kExperts = 3;
constexpr int kTopK = 2;
constexpr int kHidden = 144;
constexpr int kInner = 64;
constexpr int kRank = 5;

/// Calls visit(i, j, k) for each index of a matrix, or of a stack of them.
template <class Visit>
void for_each_index(const TensorView& view, Visit visit) {
  for (int i = 0; i < view.size(0); ++i) {
    for (int j = 0; j < view.size(1); ++j) {
      for (int k = 0; k < (view.rank() > 2 ? view.size(2) : 1); ++k) visit(i, j, k);
    }
  }
}

/// The norm of the difference from expected(i, j, k), over the norm of that.
template <class Expected>
double error_of(const TensorView& got, Expected expected) {
  double errors = 0;
  double values = 0;
  for_each_index(got, [&](int i, int j, int k) {
    errors += std::pow(element(got, i, j, k) - expected(i, j, k), 2);
    values += std::pow(expected(i, j, k), 2);
  });
  return std::sqrt(errors / values);
}

double distance(const TensorView& got, const TensorView& expected) {
  return error_of(got, [&](int i, int j, int k) { return element(expected, i, j, k); });
}

/// Every instance of one type has the same inputs.
class Layer {
 public:
  explicit Layer(DType dtype) : dtype_(dtype) {
    for (int slot = 0; slot < kTokens * kTopK; ++slot) ids_.push_back(slot % 5 % (kExperts + 1));
    tensors = {.x = random({kTokens, kHidden}, 1),
               .ids = {ids_.data(), DType::kInt32, {kTokens, kTopK}},
               .weights = random({kTokens, kTopK}, 1),
               .gate_up = random({kExperts, 2 * kInner, kHidden}, 0.25F),
               .down = random({kExperts, kHidden, kInner}, 0.25F),
               .out = random({kTokens, kHidden}, 1),
               .pre_activation = random({kTokens * kTopK, 2 * kInner}, 1)};
    grad_x = random({kTokens, kHidden}, 1);
    grad_gate_up = random({kExperts, 2 * kInner, kHidden}, 1);
    grad_down = random({kExperts, kHidden, kInner}, 1);
    gradients = {.out = random({kTokens, kHidden}, 1),
                 .x = grad_x,
                 .gate_up = grad_gate_up,
                 .down = grad_down};
  }

  TensorView random(std::initializer_list<std::int64_t> shape, float bound) {
    const std::int64_t count = TensorView(nullptr, dtype_, shape).numel();
    return floats_.emplace_back(Floats::random(dtype_, count, bound, engine_)).view(shape);
  }

  /// In Format::kFp8Block, and contiguous along the rows.
  Operand transposed_fp8_copy(const TensorView& matrices) {
    const std::int64_t rows = matrices.size(1);
    const std::int64_t columns = matrices.size(2);
    const MatrixShape blocks = quantized_shapes(Format::kFp8Block, {columns, rows}).scales;
    const TensorView scales =
        floats_.emplace_back(DType::kFloat32, kExperts * blocks.rows * blocks.columns)
            .view({kExperts, blocks.rows, blocks.columns});
    const TensorView codes(codes_.emplace_back(matrices.numel()).data(), DType::kFloat8E4M3,
                           {kExperts, columns, rows});
    quantize(matrices.transposed(1, 2), {codes, Format::kFp8Block, scales});
    return {codes.transposed(1, 2), Format::kFp8Block, scales.transposed(1, 2)};
  }

  void run(const ExpertsOptions& options = {}) const {
    std::vector<std::byte> memory(plan_experts(tensors, options).workspace_bytes, std::byte{0xFF});
    experts(tensors, options, {.data = memory.data(), .bytes = memory.size()});
    memory = std::vector(plan_experts_backward(tensors, gradients, {options}).workspace_bytes,
                         std::byte{0xFF});
    experts_backward(tensors, gradients, {options},
                     {.data = memory.data(), .bytes = memory.size()});
  }

  // NOLINTBEGIN(misc-non-private-member-variables-in-classes)
  ExpertsTensors tensors;
  ExpertsGradients gradients;
  TensorView grad_x;
  TensorView grad_gate_up;
  TensorView grad_down;
  // NOLINTEND(misc-non-private-member-variables-in-classes)

 private:
  DType dtype_;
  std::mt19937 engine_{1};  // NOLINT(cert-msc32-c,cert-msc51-cpp)
  std::vector<std::int32_t> ids_;
  std::list<Floats> floats_;
  std::list<std::vector<std::uint8_t>> codes_;
};

template <class Term>
double sum_of(int count, Term term) {
  double sum = 0;
  for (int index = 0; index < count; ++index) sum += term(index);
  return sum;
}

TEST(Adapter, ActsAsIfItsProductWereAddedToTheWeights) {
  Layer adapted(DType::kFloat32);
  const Layer merged(DType::kFloat32);
  const TensorView a = adapted.random({kExperts, kRank, kInner}, 0.5F);
  const TensorView b = adapted.random({kExperts, kHidden, kRank}, 0.5F);
  const TensorView grad_a = adapted.random({kExperts, kRank, kInner}, 1);
  const TensorView grad_b = adapted.random({kExperts, kHidden, kRank}, 1);
  adapted.tensors.down_lora = {a, b};
  adapted.tensors.pre_activation = adapted.random(
      {kTokens * kTopK, pre_activation_width(2 * kInner, DType::kFloat32, {}, 0, kRank)}, 1);
  adapted.gradients.down_lora_a = grad_a;
  adapted.gradients.down_lora_b = grad_b;
  auto* weight = merged.tensors.down.data.data<float>();
  for_each_index(merged.tensors.down.data, [&](int e, int n, int k) {
    *weight++ += static_cast<float>(
        sum_of(kRank, [&](int r) { return element(b, e, n, r) * element(a, e, r, k); }));
  });
  adapted.run();
  merged.run();

  const TensorView& grad = merged.grad_down;
  const auto of_a = [&](int e, int r, int k) {
    return sum_of(kHidden, [&](int n) { return element(b, e, n, r) * element(grad, e, n, k); });
  };
  const auto of_b = [&](int e, int n, int r) {
    return sum_of(kInner, [&](int k) { return element(grad, e, n, k) * element(a, e, r, k); });
  };
  EXPECT_LT(distance(adapted.tensors.out, merged.tensors.out), 1e-5);
  EXPECT_LT(distance(adapted.grad_x, merged.grad_x), 1e-5);
  EXPECT_LT(error_of(grad_a, of_a), 1e-5);
  EXPECT_LT(error_of(grad_b, of_b), 1e-5);
}

// e4m3 errs by 2.7% of a value, in the rms, and up to eight roundings lead to a result.
TEST(Fp8Training, StaysNearThePlainLayer) {
  const Layer plain(DType::kBFloat16);
  Layer narrow(DType::kBFloat16);
  EXPECT_TRUE(throws(ErrorCode::kWrongType, {"gate_up to be fp8_block for fp8 training"},
                     [&] { narrow.run({.fp8_training = true}); }));
  narrow.tensors.gate_up = narrow.transposed_fp8_copy(narrow.tensors.gate_up.data);
  narrow.tensors.down = narrow.transposed_fp8_copy(narrow.tensors.down.data);
  narrow.run({.fp8_training = true});
  plain.run();
  for (const double error :
       {distance(narrow.tensors.out, plain.tensors.out), distance(narrow.grad_x, plain.grad_x),
        distance(narrow.grad_gate_up, plain.grad_gate_up),
        distance(narrow.grad_down, plain.grad_down)}) {
    EXPECT_GT(error, 0.02);
    EXPECT_LT(error, 0.027 * std::sqrt(8));
  }
}

TEST(Fp8Training, HoppersKernelsTakeEveryBackwardProduct) {
  using namespace detail;
  using namespace detail::layer;
  Layer given(DType::kBFloat16);
  const Checker check("test", "x", Device::cpu());
  const Projection gate_up{&kGateUp, given.transposed_fp8_copy(given.tensors.gate_up.data)};
  const Projection down{&kDown, given.transposed_fp8_copy(given.tensors.down.data)};
  Arena arena;
  const Rows rows = take_rows(arena, check.backend(), given.tensors.ids, kExperts);
  const DownOutputs outputs = take_down_outputs(arena, rows, kInner, 2 * kInner, DType::kBFloat16);
  const RowSource tokens = gathered(given.tensors.x, kTopK);
  const BackwardSteps steps(check, rows, {.fp8 = Fp8Operands{}});
  const DownJobs first = steps.through_down(down, {.weights = given.grad_down},
                                            {.grad_out = tokens, .outputs = outputs});
  const GateUpJobs second = steps.through_gate_up(
      gate_up, {.weights = given.grad_gate_up},
      {.x = tokens,
       .grad_pre_activation = outputs.grad_pre_activation,
       .grad_x = take_matrix(arena, rows.max_rows, kHidden, DType::kBFloat16)});

  const KernelFamily& hopper = family_of(Kernel::kHopperWide);
  for (const auto& product : {first.of_codes, second.matmul}) {
    EXPECT_EQ(product.value_or(MatmulJob{}).input.dtype, DType::kFloat8E4M3);
    EXPECT_EQ(hopper.supports(product.value_or(MatmulJob{})), "");
  }
  for (const auto& gradient : {first.parameters.weights, second.parameters.weights})
    EXPECT_EQ(hopper.supports_gradient(gradient.value_or(MatrixGradient{}).job), "");
}

}  // namespace
}  // namespace evenmoe::testing
