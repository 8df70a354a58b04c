// Runs one bf16 MoE layer on the CPU, and on the GPU if there is one, and checks the result.
#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>
#include <iostream>
#include <numeric>
#include <random>
#include <utility>
#include <vector>

#include <evenmoe/experts.hpp>
#include <evenmoe/route.hpp>

#include "buffer.hpp"

namespace {

constexpr int kTokens = 48;
constexpr int kHidden = 256;
constexpr int kInner = 128;
constexpr int kExperts = 8;
constexpr int kTopK = 2;

using BFloat16 = std::uint16_t;

double widen(BFloat16 value) { return std::bit_cast<float>(std::uint32_t{value} << 16); }

std::vector<BFloat16> random_values(int count, float deviation, unsigned seed) {
  std::mt19937 engine(seed);
  std::normal_distribution<float> normal(0, deviation);
  std::vector<BFloat16> values(count);
  for (BFloat16& value : values) value = std::bit_cast<std::uint32_t>(normal(engine)) >> 16;
  return values;
}

struct Inputs {
  std::vector<BFloat16> x = random_values(kTokens * kHidden, 1, 1);
  std::vector<BFloat16> logits = random_values(kTokens * kExperts, 1, 2);
  std::vector<BFloat16> gate_up = random_values(kExperts * 2 * kInner * kHidden, 0.06F, 3);
  std::vector<BFloat16> down = random_values(kExperts * kHidden * kInner, 0.09F, 4);
};

std::vector<BFloat16> run_layer(const Inputs& inputs, evenmoe::Device device) {
  using evenmoe::DType;
  const Buffer x(device, inputs.x);
  const Buffer logits(device, inputs.logits);
  const Buffer gate_up(device, inputs.gate_up);
  const Buffer down(device, inputs.down);
  const Buffer ids(device, sizeof(std::int32_t) * kTokens * kTopK);
  const Buffer weights(device, sizeof(float) * kTokens * kTopK);
  const Buffer out(device, sizeof(BFloat16) * kTokens * kHidden);

  const evenmoe::RouteTensors routing{
      .logits = {logits.data(), DType::kBFloat16, {kTokens, kExperts}, device},
      .weights = {weights.data(), DType::kFloat32, {kTokens, kTopK}, device},
      .ids = {ids.data(), DType::kInt32, {kTokens, kTopK}, device}};
  evenmoe::route(routing);

  const evenmoe::ExpertsTensors tensors{
      .x = {x.data(), DType::kBFloat16, {kTokens, kHidden}, device},
      .ids = routing.ids,
      .weights = routing.weights,
      .gate_up =
          evenmoe::TensorView{
              gate_up.data(), DType::kBFloat16, {kExperts, 2 * kInner, kHidden}, device},
      .down =
          evenmoe::TensorView{down.data(), DType::kBFloat16, {kExperts, kHidden, kInner}, device},
      .out = {out.data(), DType::kBFloat16, {kTokens, kHidden}, device}};
  const evenmoe::ExpertsOptions options;  // SwiGLU, and the best kernel for these tensors.
  const evenmoe::ExpertsPlan plan = evenmoe::plan_experts(tensors, options);
  const Buffer workspace(device, plan.workspace_bytes);
  evenmoe::experts(tensors, options, {.data = workspace.data(), .bytes = plan.workspace_bytes});

  std::cout << evenmoe::device_info(device).name << ", " << to_string(plan.gate_up) << ": ";
  return out.read<BFloat16>();
}

/// Adds weight * expert(x[token]) to `out`.
void add_expert(const Inputs& inputs, int token, int expert, double weight, double* out) {
  const auto channel = [&](int n) {
    double sum = 0;
    for (int k = 0; k < kHidden; ++k) {
      sum += widen(inputs.x[(token * kHidden) + k]) *
             widen(inputs.gate_up[(((expert * 2 * kInner) + n) * kHidden) + k]);
    }
    return sum;
  };
  for (int i = 0; i < kInner; ++i) {
    const double gate = channel(i);
    const double inner = gate / (1 + std::exp(-gate)) * channel(kInner + i);
    for (int n = 0; n < kHidden; ++n) {
      out[n] += weight * inner * widen(inputs.down[(((expert * kHidden) + n) * kInner) + i]);
    }
  }
}

/// The same layer in plain double precision.
std::vector<double> reference(const Inputs& inputs) {
  std::vector<double> out(inputs.x.size());
  for (int token = 0; token < kTokens; ++token) {
    const auto score = [&](int expert) {
      return std::exp(widen(inputs.logits[(token * kExperts) + expert]));
    };
    std::vector<int> picks(kExperts);
    std::iota(picks.begin(), picks.end(), 0);
    std::ranges::sort(picks, {}, [&](int expert) { return std::pair(-score(expert), expert); });
    picks.resize(kTopK);
    double total = 0;
    for (const int expert : picks) total += score(expert);
    for (const int expert : picks) {
      add_expert(inputs, token, expert, score(expert) / total, &out[token * kHidden]);
    }
  }
  return out;
}

bool is_close(const std::vector<BFloat16>& got, const std::vector<double>& expected) {
  double error = 0;
  double size = 0;
  for (std::size_t index = 0; index < expected.size(); ++index) {
    error += std::pow(widen(got[index]) - expected[index], 2);
    size += std::pow(expected[index], 2);
  }
  // The layer rounds to bf16 three times, each time by about 0.0017 on average.
  const double relative = std::sqrt(error / size);
  const bool close = relative <= 0.004;
  std::cout << "relative error " << relative << (close ? ", ok\n" : ", WRONG\n");
  return close;
}

}  // namespace

int main() try {
  const Inputs inputs;
  const std::vector<double> expected = reference(inputs);
  bool ok = is_close(run_layer(inputs, evenmoe::Device::cpu()), expected);
  if (evenmoe::cuda_device_count() > 0) {
    ok = is_close(run_layer(inputs, evenmoe::Device::cuda()), expected) && ok;
  }
  return ok ? 0 : 1;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
