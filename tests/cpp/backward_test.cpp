// The backward pass on each CPU kernel, against the chain rule in double precision.
#include "evenmoe/backward.hpp"

#include <array>
#include <cmath>
#include <limits>
#include <numeric>

#include "core/message.hpp"
#include "reference.hpp"

namespace evenmoe::testing {
namespace {

using detail::concat;
using Values = std::vector<double>;

constexpr int kExperts = 4;
constexpr int kIdleExpert = 1;
constexpr int kTopK = 2;
enum Output : std::uint8_t { kX, kWeights, kGateUp, kDown, kGateUpBias, kDownBias, kOutputs };

struct Case {
  DType dtype = DType::kFloat32;
  int tokens = 23;
  int hidden = 37;
  int inner = 21;
  Activation activation;
  bool transposed = false;  ///< Of x, the gradient of out, the matrices and their gradients.
  bool wide = false;        ///< The parameters' gradients are fp32.
};

Values values_of(const TensorView& view) {
  Values values;
  for (int i = 0; i < view.size(0); ++i) {
    for (int j = 0; j < view.size(1); ++j) {
      for (int k = 0; k < (view.rank() > 2 ? view.size(2) : 1); ++k) {
        values.push_back(element(view, i, j, k));
      }
    }
  }
  return values;
}

/// The gradient of the channels, given that of activate().
Values activate_backward(const Activation& activation, const Values& channels, const Values& grad) {
  constexpr double kStep = 1e-7;
  const double limit = activation.limit;
  Values result(channels.size());
  for (std::size_t n = 0; n < grad.size(); ++n) {
    const std::size_t gate = activation.interleaved ? 2 * n : n;
    const std::size_t up = activation.interleaved ? gate + 1 : grad.size() + n;
    const bool limited = activation.kind != ActivationKind::kSiluClamp && channels[gate] > limit;
    const double g = limited ? limit : channels[gate];
    const double slope = (unary(activation, g + kStep) - unary(activation, g - kStep)) / 2 / kStep;
    if (!limited) result[gate] = grad[n] * slope;
    if (!activation.gated) continue;
    const double u = capped(channels[up], activation.up_cap);
    const double share = u / activation.up_cap;
    result[gate] *= std::clamp(u, -limit, limit) + activation.up_offset;
    if (std::abs(u) <= limit) result[up] = grad[n] * unary(activation, g) * (1 - (share * share));
  }
  return result;
}

/// A layer's tensors. What feeds the pre-activation lies on a grid, so that it is exact in every
/// type and rounding cannot move it across a limit. Outputs and the workspace start as NaN.
class Layer {
 public:
  explicit Layer(const Case& c) : case_(c), channels_(c.inner * (c.activation.gated ? 2 : 1)) {
    for (int token = 0; token < c.tokens; ++token) {
      ids_.push_back(token % 7 == 3 ? -1 : 0);
      ids_.push_back(2 + (token % 3));  // The last of these is out of range.
    }
    tensors = {.x = input({c.tokens, c.hidden}, 1, 1),
               .ids = {ids_.data(), DType::kInt32, {c.tokens, kTopK}},
               .weights = input({c.tokens, kTopK}, 1),
               .gate_up = input({kExperts, channels_, c.hidden}, 0.25F, 0.125F),
               .down = input({kExperts, c.hidden, c.inner}, 0.25F),
               .gate_up_bias = input({kExperts, channels_}, 1, 0.125F),
               .down_bias = input({kExperts, c.hidden}, 1),
               .out = output(c.dtype, {c.tokens, c.hidden}),
               .pre_activation = output(c.dtype, {c.tokens * kTopK, channels_})};
    const DType dtype = c.wide ? DType::kFloat32 : c.dtype;
    gradients = {.out = input({c.tokens, c.hidden}, 1),
                 .x = output(c.dtype, {c.tokens, c.hidden}),
                 .weights = output(DType::kFloat32, {c.tokens, kTopK}),
                 .gate_up = output(dtype, {kExperts, channels_, c.hidden}, c.transposed),
                 .down = output(dtype, {kExperts, c.hidden, c.inner}, c.transposed),
                 .gate_up_bias = output(dtype, {kExperts, channels_}),
                 .down_bias = output(dtype, {kExperts, c.hidden})};
  }

  void run(Kernel kernel = Kernel::kAuto, int threads = 1, bool accumulate = false) const {
    const ExpertsBackwardOptions options{
        .forward = {.activation = case_.activation, .kernel = kernel}, .accumulate = accumulate};
    const std::size_t bytes =
        std::max(plan_experts(tensors, options.forward).workspace_bytes,
                 plan_experts_backward(tensors, gradients, options).workspace_bytes);
    std::vector<std::byte> memory(bytes, std::byte{0xFF});
    const Workspace workspace{.data = memory.data(), .bytes = bytes};
    experts(tensors, options.forward, workspace, {.threads = threads});
    std::ranges::fill(memory, std::byte{0xFF});
    experts_backward(tensors, gradients, options, workspace, {.threads = threads});
  }

  [[nodiscard]] std::array<Values, kOutputs> results() const {
    return {values_of(*gradients.x),
            values_of(*gradients.weights),
            values_of(*gradients.gate_up),
            values_of(*gradients.down),
            values_of(*gradients.gate_up_bias),
            values_of(*gradients.down_bias)};
  }

  [[nodiscard]] std::array<Values, kOutputs> expected() const {
    std::array<Values, kOutputs> sums = results();
    for (Values& values : sums) std::ranges::fill(values, 0);
    for (int slot = 0; slot < case_.tokens * kTopK; ++slot) {
      if (ids_[slot] >= 0 && ids_[slot] < kExperts) add_slot(slot, sums);
    }
    return sums;
  }

  ExpertsTensors tensors;
  ExpertsGradients gradients;

 private:
  void add_slot(int slot, std::array<Values, kOutputs>& sums) const {
    const int token = slot / kTopK;
    const int expert = ids_[slot];
    const Values x = row_of(tensors.x, token);
    const Values channels = project(x, tensors.gate_up.data, tensors.gate_up_bias, expert);
    const Values inner = activate(case_.activation, channels);
    const Values out = project(inner, tensors.down.data, tensors.down_bias, expert);
    Values grad_out = row_of(gradients.out, token);
    sums[kWeights][slot] = std::inner_product(out.begin(), out.end(), grad_out.begin(), 0.0);
    for (double& value : grad_out) value *= element(tensors.weights, token, slot % kTopK);

    const auto project_backward = [&](const Values& in, const Values& grad,
                                      const TensorView& weights, Values& matrix, Values& bias) {
      for (std::size_t n = 0; n < grad.size(); ++n) {
        const std::size_t row = (expert * grad.size()) + n;
        bias[row] += grad[n];
        for (std::size_t k = 0; k < in.size(); ++k)
          matrix[(row * in.size()) + k] += grad[n] * in[k];
      }
      return project(grad, weights.transposed(1, 2), {}, expert);
    };
    const Values grad_inner =
        project_backward(inner, grad_out, tensors.down.data, sums[kDown], sums[kDownBias]);
    const Values grad_x =
        project_backward(x, activate_backward(case_.activation, channels, grad_inner),
                         tensors.gate_up.data, sums[kGateUp], sums[kGateUpBias]);
    for (int k = 0; k < case_.hidden; ++k) sums[kX][(token * case_.hidden) + k] += grad_x[k];
  }

  TensorView output(DType dtype, std::initializer_list<std::int64_t> shape,
                    bool transposed = false) {
    const std::int64_t rows = shape.end()[-2];
    const std::int64_t columns = shape.end()[-1];
    const Floats& floats =
        storage_.emplace_back(dtype, (shape.size() == 3 ? kExperts : 1) * rows * columns);
    if (!transposed) return floats.view(shape);
    return shape.size() == 3 ? floats.view(shape, {rows * columns, 1, rows})
                             : floats.view(shape, {1, rows});
  }

  TensorView input(std::initializer_list<std::int64_t> shape, float bound, float grid = 0x1p-20F) {
    const TensorView view = output(case_.dtype, shape, case_.transposed);
    std::uniform_real_distribution<float> uniform(-bound, bound);
    for (std::int64_t index = 0; index < view.numel(); ++index) {
      storage_.back().set(index, std::round(uniform(engine_) / grid) * grid);
    }
    return view;
  }

  Case case_;
  int channels_;
  std::mt19937 engine_{1};
  std::vector<std::int32_t> ids_;
  std::vector<Floats> storage_;
};

void check(const Case& c) {
  const std::array<Values, kOutputs> expected = Layer(c).expected();
  // At most four roundings to the type, and fp32 sums whose errors add up like a random walk.
  const int longest = std::max({c.tokens, c.hidden, 2 * c.inner});
  const double bound =
      (4 * unit_roundoff(c.dtype)) + (2 * std::sqrt(longest) * unit_roundoff(DType::kFloat32));
  for (const Kernel kernel : device_info(Device::cpu()).kernels) {
    SCOPED_TRACE(concat(to_string(kernel), " ", to_string(c.dtype), " ", c.tokens, " x ", c.hidden,
                        " x ", c.inner, c.transposed ? " transposed" : "", c.wide ? " wide" : ""));
    const Layer layer(c);
    layer.run(kernel);
    const std::array<Values, kOutputs> got = layer.results();
    for (int output = 0; output < kOutputs; ++output) {
      EXPECT_LE(relative_error(got[output], expected[output]), bound) << "output " << output;
      if (output < kGateUp) continue;
      const std::size_t size = got[output].size() / kExperts;
      EXPECT_EQ(std::ranges::count(std::span(got[output]).subspan(kIdleExpert * size, size), 0),
                size);
    }
    for (std::size_t slot = 0; slot < got[kWeights].size(); ++slot) {
      EXPECT_TRUE(expected[kWeights][slot] != 0 || got[kWeights][slot] == 0) << slot;
    }
  }
}

TEST(Backward, IsRightForEveryActivation) {
  for (int index = 0; index <= static_cast<int>(ActivationKind::kSiluClamp); ++index) {
    SCOPED_TRACE(concat("kind ", index));
    const auto kind = static_cast<ActivationKind>(index);
    const DType dtype = kFloatTypes[index % kFloatTypes.size()];
    const float alpha = kind == ActivationKind::kSilu ? 1.702F : 1;
    check({.activation = {.kind = kind}});
    check({.dtype = dtype, .activation = {.kind = kind, .gated = false, .limit = 1}});
    check({.dtype = dtype,
           .activation = {
               .kind = kind, .interleaved = true, .alpha = alpha, .limit = 1, .up_offset = 1}});
  }
  check({.activation = {.kind = ActivationKind::kSitu, .gate_cap = 2, .up_cap = 1.5F}});
}

TEST(Backward, IsRightAtTheEdgesOfEveryTile) {
  for (const DType dtype : kFloatTypes) {
    for (const bool transposed : {false, true}) {
      check({.dtype = dtype, .tokens = 2, .hidden = 3, .inner = 1, .transposed = transposed});
      check({.dtype = dtype, .tokens = 5, .hidden = 391, .inner = 9, .transposed = transposed});
      check({.dtype = dtype, .tokens = 5, .hidden = 16, .inner = 270, .transposed = transposed});
      check({.dtype = dtype, .tokens = 310, .transposed = transposed, .wide = transposed});
    }
  }
}

TEST(Backward, BitsDoNotDependOnTheThreads) {
  const Case c{.dtype = DType::kBFloat16, .tokens = 200, .hidden = 400, .inner = 140, .wide = true};
  const Layer one(c);
  one.run();
  for (const int threads : {3, 40}) {  // The second takes smaller tiles.
    const Layer many(c);
    many.run(Kernel::kAuto, threads);
    EXPECT_TRUE(many.results() == one.results()) << threads;
  }
}

TEST(Backward, AccumulatesEachSumOnce) {
  for (const Kernel kernel : device_info(Device::cpu()).kernels) {
    const Layer layer({.dtype = DType::kBFloat16, .tokens = 200, .wide = true});
    layer.run(kernel);
    std::array<Values, kOutputs> expected = layer.results();
    const std::array views{*layer.gradients.gate_up, *layer.gradients.down,
                           *layer.gradients.gate_up_bias, *layer.gradients.down_bias};
    for (int output = kGateUp; output < kOutputs; ++output) {
      const TensorView& view = views[output - kGateUp];
      std::fill_n(view.data<float>(), view.numel(), 3.0F);
      for (double& value : expected[output]) value = static_cast<float>(value + 3);
    }
    layer.run(kernel, 1, true);
    EXPECT_TRUE(layer.results() == expected) << to_string(kernel);
  }
}

TEST(Backward, NoTokensGiveZeros) {
  const Layer layer({.tokens = 0});
  layer.run();
  EXPECT_TRUE(layer.results() == layer.expected());
}

TEST(Backward, KeepingThePreActivationLeavesTheOutputAlone) {
  for (const Kernel kernel : device_info(Device::cpu()).kernels) {
    for (const DType dtype : kFloatTypes) {
      Layer layer({.dtype = dtype});
      // Off the grid, so that rounding the pre-activation would show.
      layer.tensors.x = layer.gradients.out;
      layer.run(kernel);
      const Values kept = values_of(layer.tensors.out);
      layer.tensors.pre_activation.reset();
      layer.gradients = {.out = layer.gradients.out};
      layer.run(kernel);
      EXPECT_EQ(values_of(layer.tensors.out), kept);
    }
  }
}

TEST(Backward, NanReachesItsOwnTokenAlone) {
  for (const Kernel kernel : device_info(Device::cpu()).kernels) {
    for (int kind = 0; kind <= static_cast<int>(ActivationKind::kSiluClamp); ++kind) {
      const Case c{.activation = {.kind = static_cast<ActivationKind>(kind), .limit = 1}};
      const Layer layer(c);
      *layer.tensors.x.data<float>() = std::numeric_limits<float>::quiet_NaN();
      layer.run(kernel);
      const Values grad_x = layer.results()[kX];
      for (int index = 0; index < c.tokens * c.hidden; ++index) {
        ASSERT_EQ(std::isnan(grad_x[index]), index < c.hidden) << "kind " << kind;
      }
    }
  }
}

TEST(Backward, QuantizedActivationsNeedAWiderPreActivation) {
  const ExpertsOptions options{.quantize_activations = true};
  EXPECT_EQ(pre_activation_width(512, DType::kBFloat16, {}), 512);
  EXPECT_EQ(pre_activation_width(512, DType::kBFloat16, {}, 16, 3), 512 + 16 + 8);
  EXPECT_EQ(pre_activation_width(512, DType::kBFloat16, options), 512 + ((256 + 12) / 2));
  const Layer layer({.dtype = DType::kBFloat16});
  EXPECT_TRUE(throws(ErrorCode::kInvalidArgument, {"pre_activation", "shape"},
                     [&] { plan_experts(layer.tensors, options); }));
}

TEST(Backward, SaysWhatIsWrong) {
  Layer layer({.dtype = DType::kBFloat16});
  EXPECT_TRUE(throws(ErrorCode::kWrongType, {"experts_backward", "float32", "accumulate"},
                     [&] { layer.run(Kernel::kAuto, 1, true); }));
  layer.gradients.down = layer.gradients.gate_up;
  EXPECT_TRUE(throws(ErrorCode::kInvalidArgument, {"the gradient of down"}, [&] { layer.run(); }));
  layer.tensors.pre_activation.reset();
  EXPECT_TRUE(throws(ErrorCode::kInvalidArgument, {"pre_activation"}, [&] { layer.run(); }));
}

/// The sum of a token's routing weights times their gradients.
double routing_loss(Values scores, std::span<const std::int32_t> ids, const Values& gradients,
                    const RouteOptions& options) {
  for (double& score : scores) score = std::exp(score);
  const double total = std::accumulate(scores.begin(), scores.end(), 0.0);
  for (double& score : scores) score /= options.scoring == Scoring::kSoftmax ? total : 1 + score;
  double sum = 0;
  double loss = 0;
  for (std::size_t pick = 0; pick < ids.size(); ++pick) {
    if (ids[pick] < 0) continue;
    sum += scores[ids[pick]];
    loss += scores[ids[pick]] * gradients[pick];
  }
  return options.scale * loss / (options.renormalize ? sum : 1);
}

TEST(RouteBackward, MatchesFiniteDifferences) {
  constexpr int kLogits = 9;
  constexpr double kStep = 1e-5;
  const std::array<std::int32_t, 6> ids{4, 0, 8, 2, -1, 7};
  std::mt19937 engine(1);
  for (const DType dtype : kFloatTypes) {
    const Floats inputs = Floats::random(dtype, 2 * kLogits, 2, engine);
    const Floats upstream = Floats::random(dtype, 6, 1, engine);
    const TensorView logits = inputs.view({2, kLogits}, {1, 2});
    for (int variant = 0; variant < 4; ++variant) {
      const RouteOptions options{.scoring = variant < 2 ? Scoring::kSoftmax : Scoring::kSigmoid,
                                 .renormalize = variant % 2 == 0,
                                 .scale = 2.5F};
      const Floats result(dtype, 2 * kLogits);
      const RouteGradients gradients{.weights = upstream.view({2, 3}),
                                     .logits = result.view({2, kLogits})};
      route_backward(logits, {ids.data(), DType::kInt32, {2, 3}}, gradients, options);
      Values expected;
      for (int index = 0; index < 2 * kLogits; ++index) {
        const int token = index / kLogits;
        const auto loss = [&](double step) {
          Values moved = row_of(logits, token);
          moved[index % kLogits] += step;
          return routing_loss(moved, std::span(ids).subspan(3 * token, 3),
                              row_of(gradients.weights, token), options);
        };
        expected.push_back((loss(kStep) - loss(-kStep)) / 2 / kStep);
      }
      // One rounding of the result, after a few in each fp32 score.
      EXPECT_LE(relative_error(values_of(gradients.logits), expected),
                unit_roundoff(dtype) + (8 * unit_roundoff(DType::kFloat32)))
          << to_string(dtype) << ", variant " << variant;
    }
  }
}

}  // namespace
}  // namespace evenmoe::testing
