#include "evenmoe/experts.hpp"

#include <algorithm>
#include <numeric>
#include <span>
#include <utility>

#include "core/message.hpp"
#include "evenmoe/route.hpp"
#include "reference.hpp"

namespace evenmoe::testing {
namespace {

using detail::concat;

/// A layer with awkward widths. Expert 0 is crowded, expert 1 is empty, the last two get a few
/// rows, and some ids are skipped.
class Layer {
 public:
  static constexpr int kTokens = 90;
  static constexpr int kTopK = 3;
  static constexpr int kExperts = 5;
  static constexpr int kHidden = 271;
  static constexpr int kInner = 75;

  Layer(DType dtype, const Activation& activation, bool transposed)
      : activation_(activation),
        channels_(activation.gated ? 2 * kInner : kInner),
        x_(Floats::random(dtype, kTokens * kHidden, 1, engine_)),
        weights_(Floats::random(dtype, kTokens * kTopK, 1, engine_)),
        gate_up_(Floats::random(dtype, kExperts * channels_ * kHidden, 0.2F, engine_)),
        down_(Floats::random(dtype, kExperts * kHidden * kInner, 0.2F, engine_)),
        gate_up_bias_(Floats::random(DType::kFloat32, kExperts * channels_, 1, engine_)),
        down_bias_(Floats::random(dtype, kExperts * kHidden, 1, engine_)),
        dtype_(dtype),
        transposed_(transposed) {
    for (int token = 0; token < kTokens; ++token) {
      ids_.insert(ids_.end(), {0, token % 3 == 0 ? 2 : -1, token % 20 == 0 ? 3 : kExperts});
    }
    ids_.back() = 4;
  }

  [[nodiscard]] Floats run(Kernel kernel, Workspace workspace, int threads = 0) const {
    Floats out(dtype_, kTokens * kHidden);
    experts(tensors(out), {.activation = activation_, .kernel = kernel}, workspace,
            {.threads = threads});
    return out;
  }

  [[nodiscard]] std::size_t workspace_bytes() const {
    return plan_experts(tensors(x_), {.activation = activation_}).workspace_bytes;
  }

  [[nodiscard]] std::vector<double> reference() const {
    const ExpertsTensors views = tensors(x_);
    std::vector<double> out(std::size_t{kTokens} * kHidden);
    for (int slot = 0; slot < kTokens * kTopK; ++slot) {
      const int token = slot / kTopK;
      const int expert = ids_[slot];
      if (expert < 0 || expert >= kExperts) continue;
      const std::vector<double> inner =
          activate(activation_,
                   project(row_of(views.x, token), views.gate_up.data, views.gate_up_bias, expert));
      const std::vector<double> row = project(inner, views.down.data, views.down_bias, expert);
      for (int n = 0; n < kHidden; ++n) {
        out[(token * kHidden) + n] += element(views.weights, token, slot % kTopK) * row[n];
      }
    }
    return out;
  }

 private:
  [[nodiscard]] TensorView matrices(const Floats& values, int channels, int depth) const {
    return transposed_ ? values.view({kExperts, depth, channels}).transposed(1, 2)
                       : values.view({kExperts, channels, depth});
  }

  [[nodiscard]] ExpertsTensors tensors(const Floats& out) const {
    return {.x = x_.view({kTokens, kHidden}),
            .ids = {ids_.data(), DType::kInt32, {kTokens, kTopK}},
            .weights = weights_.view({kTokens, kTopK}),
            .gate_up = matrices(gate_up_, channels_, kHidden),
            .down = matrices(down_, kHidden, kInner),
            .gate_up_bias = gate_up_bias_.view({kExperts, channels_}),
            .down_bias = down_bias_.view({kExperts, kHidden}),
            .out = out.view({kTokens, kHidden})};
  }

  std::mt19937 engine_{2};
  Activation activation_;
  int channels_;
  std::vector<std::int32_t> ids_;
  Floats x_;
  Floats weights_;
  Floats gate_up_;
  Floats down_;
  Floats gate_up_bias_;
  Floats down_bias_;
  DType dtype_;
  bool transposed_;
};

constexpr Activation kClamped{.interleaved = true, .alpha = 1.702F, .limit = 2, .up_offset = 1};
constexpr Activation kUngated{.kind = ActivationKind::kGelu, .gated = false};

const std::vector<Kernel>& cpu_kernels() { return device_info(Device::cpu()).kernels; }

Workspace all_of(std::vector<std::byte>& bytes) {
  return {.data = bytes.data(), .bytes = bytes.size()};
}

TEST(Experts, EveryCpuKernelMatchesTheReference) {
  std::vector<std::byte> workspace;
  bool transposed = false;
  for (const DType dtype : kFloatTypes) {
    for (const Activation& activation : {Activation{}, kClamped, kUngated}) {
      transposed = !transposed;
      const Layer layer(dtype, activation, transposed);
      const std::vector<double> expected = layer.reference();
      workspace.resize(layer.workspace_bytes());
      // Three roundings to the type, and two fp32 sums of a few hundred terms.
      const double bound = (3 * unit_roundoff(dtype)) + (32 * unit_roundoff(DType::kFloat32));
      for (const Kernel kernel : cpu_kernels()) {
        const Floats out = layer.run(kernel, all_of(workspace));
        EXPECT_LE(relative_error(row_of(out.view({1, std::ssize(expected)}), 0), expected), bound)
            << concat(to_string(kernel), " ", to_string(dtype), ", gated ", activation.gated,
                      ", interleaved ", activation.interleaved, ", transposed ", transposed);
      }
    }
  }
}

TEST(Experts, BitsDoNotDependOnTheThreadCount) {
  for (const bool transposed : {false, true}) {
    const Layer layer(transposed ? DType::kBFloat16 : DType::kFloat32, {}, transposed);
    std::vector<std::byte> workspace(layer.workspace_bytes());
    for (const Kernel kernel : cpu_kernels()) {
      const Floats alone = layer.run(kernel, all_of(workspace), 1);
      for (const int threads : {2, 3, 7, 1000}) {
        EXPECT_TRUE(layer.run(kernel, all_of(workspace), threads).bytes() == alone.bytes())
            << to_string(kernel) << " on " << threads << " threads";
      }
    }
  }
}

// So many threads that each gets the smallest share of the scratch, and tiles shrink to fit.
TEST(Experts, AVeryLargeTeamStaysInsideTheWorkspace) {
  constexpr int kTokens = 1500;
  constexpr int kWidth = 1280;
  constexpr int kDepth = 64;
  constexpr std::size_t kGuard = 1 << 20;
  std::mt19937 engine(3);
  const Floats values = Floats::random(DType::kFloat32, 2 * kWidth * kDepth, 1, engine);
  const std::vector<std::int32_t> ids(kTokens);
  const auto run = [&](int threads) {
    Floats out(DType::kFloat32, kTokens * kWidth);
    const ExpertsTensors tensors{.x = values.view({kTokens, kWidth}, {7, 1}),
                                 .ids = {ids.data(), DType::kInt32, {kTokens, 1}},
                                 .weights = values.view({kTokens, 1}),
                                 .gate_up = values.view({1, 2 * kDepth, kWidth}),
                                 .down = values.view({1, kWidth, kDepth}),
                                 .out = out.view({kTokens, kWidth})};
    const std::size_t bytes = plan_experts(tensors).workspace_bytes;
    std::vector<char> memory(bytes + kGuard, 'x');
    experts(tensors, {}, {.data = memory.data(), .bytes = bytes}, {.threads = threads});
    EXPECT_EQ(std::ranges::count(std::span(memory).last(kGuard), 'x'), kGuard);
    return out;
  };
  const Floats alone = run(1);
  for (const int threads : {50, 1000})
    EXPECT_TRUE(run(threads).bytes() == alone.bytes()) << threads;
}

TEST(Experts, TakesAMisalignedPoisonedWorkspaceAndStaysInsideIt) {
  constexpr std::size_t kGuard = 4096;
  constexpr std::byte kPoison{0xFF};
  const Layer layer(DType::kBFloat16, kClamped, false);
  const std::size_t bytes = layer.workspace_bytes();
  std::vector<std::byte> memory;
  for (const Kernel kernel : cpu_kernels()) {
    memory.assign(bytes, std::byte{0});
    const Floats clean = layer.run(kernel, all_of(memory));
    for (const std::size_t front : {kGuard + 1, kGuard + 255}) {
      memory.assign(front + bytes + kGuard, kPoison);
      const Floats out = layer.run(kernel, {.data = &memory[front], .bytes = bytes});
      EXPECT_TRUE(out.bytes() == clean.bytes()) << to_string(kernel);
      EXPECT_EQ(std::ranges::count(std::span(memory).first(front), kPoison), front);
      EXPECT_EQ(std::ranges::count(std::span(memory).last(kGuard), kPoison), kGuard);
    }
  }
}

TEST(Experts, WorkspaceIsTheRowsAndTheirIndicesAndAConstant) {
  // Planning reads no contents, so one address serves every tensor.
  const std::int64_t somewhere = 0;
  constexpr std::int64_t kTopK = 8;
  constexpr std::int64_t kHidden = 7168;
  constexpr std::int64_t kInner = 2048;
  for (const DType dtype : kFloatTypes) {
    for (const std::int64_t count : {1, 256, kMaxExperts}) {
      std::size_t previous = 0;
      for (const std::int64_t tokens : {0, 1, 512, 37500, 1 << 22}) {
        const TensorView x(&somewhere, dtype, {tokens, kHidden});
        const std::size_t bytes =
            plan_experts({.x = x,
                          .ids = {&somewhere, DType::kInt32, {tokens, kTopK}},
                          .weights = {&somewhere, dtype, {tokens, kTopK}},
                          .gate_up = TensorView{&somewhere, dtype, {count, 2 * kInner, kHidden}},
                          .down = TensorView{&somewhere, dtype, {count, kHidden, kInner}},
                          .out = x})
                .workspace_bytes;
        const std::size_t per_slot =
            ((kHidden + kInner) * size_of(dtype)) + (2 * sizeof(std::int32_t));
        EXPECT_LE(bytes, (tokens * kTopK * per_slot) + (32 << 20)) << tokens << " tokens";
        EXPECT_GE(bytes, previous) << tokens << " tokens";
        previous = bytes;
      }
    }
  }
}

TEST(Route, CanRankEveryOneOfTheMostExperts) {
  constexpr int kTokens = 3;
  std::mt19937 engine(4);
  // bf16 has few values, so most experts tie with others.
  const Floats logits = Floats::random(DType::kBFloat16, kTokens * kMaxExperts, 4, engine);
  const TensorView view = logits.view({kTokens, kMaxExperts});
  for (const int threads : {1, 3}) {
    const Floats weights(DType::kFloat32, view.numel());
    std::vector<std::int32_t> ids(view.numel());
    route({.logits = view,
           .weights = weights.view({kTokens, kMaxExperts}),
           .ids = {ids.data(), DType::kInt32, {kTokens, kMaxExperts}}},
          {}, {.threads = threads});
    for (int token = 0; token < kTokens; ++token) {
      const std::vector<double> values = row_of(view, token);
      std::vector<std::int32_t> expected(kMaxExperts);
      std::iota(expected.begin(), expected.end(), 0);
      std::ranges::sort(expected, {}, [&](int id) { return std::pair(-values[id], id); });
      EXPECT_TRUE(
          std::ranges::equal(std::span(ids).subspan(token * kMaxExperts, kMaxExperts), expected));
      const std::vector<double> got = row_of(weights.view({kTokens, kMaxExperts}), token);
      EXPECT_NEAR(std::accumulate(got.begin(), got.end(), 0.0), 1, 1e-6);
    }
  }
}

}  // namespace
}  // namespace evenmoe::testing
