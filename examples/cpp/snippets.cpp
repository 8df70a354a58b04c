// The manual's C++ examples, run on the CPU with inputs whose results are known.
#include <algorithm>
#include <array>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <future>
#include <iostream>
#include <memory>
#include <stdexcept>
#include <string>
#include <vector>

#include <evenmoe/communicator.hpp>
#include <evenmoe/ep.hpp>
#include <evenmoe/experts.hpp>
#include <evenmoe/matmul.hpp>

namespace {

using namespace evenmoe;

// NOLINTNEXTLINE(readability-identifier-naming, readability-isolate-declaration): as in the manual.
constexpr std::int64_t T = 4, H = 32, I = 16, E = 4, K = 2;
constexpr int kRanks = 2;

/// With these, every gate and up channel is 1, and every result is silu(1).
struct Inputs {
  std::vector<float> x = std::vector(T * H, 1.0F);
  std::vector<std::int32_t> ids = {0, 1, 0, 2, 0, 3, 0, 1};
  std::vector<float> weights = std::vector(T * K, 1.0F / K);
  std::vector<float> gate_up = std::vector(E * 2 * I * H, 1.0F / H);
  std::vector<float> down = std::vector(E * H * I, 1.0F / I);
};
constexpr float kSiluOfOne = 0.7310586F;

/// Also clears the values, for the next example.
void expect(const std::string& example, std::vector<float>& values, float expected) {
  const auto is_close = [&](float value) { return std::abs(value - expected) < 1e-5F; };
  if (!std::ranges::all_of(values, is_close)) throw std::runtime_error(example + ": WRONG");
  std::ranges::fill(values, 0.0F);
}

ExpertsTensors on_one_device(const float* x, const std::int32_t* ids, const float* weights,
                             const float* gate_up, const float* down, void* y, void* stream) {
  const Device device = Device::cpu();  // Or Device::cuda(0), with all memory on that GPU.
  const ExpertsTensors tensors{
      .x = {x, DType::kFloat32, {T, H}, device},
      .ids = {ids, DType::kInt32, {T, K}, device},
      .weights = {weights, DType::kFloat32, {T, K}, device},
      .gate_up = TensorView{gate_up, DType::kFloat32, {E, 2 * I, H}, device},
      .down = TensorView{down, DType::kFloat32, {E, H, I}, device},
      .out = {y, DType::kFloat32, {T, H}, device}};
  std::vector<std::byte> memory(plan_experts(tensors).workspace_bytes);
  experts(tensors, {}, {.data = memory.data(), .bytes = memory.size()}, {.handle = stream});
  return tensors;
}

void across_ranks(const std::shared_ptr<comm::Team>& team, const ExpertsTensors& tensors) {
  ep::Buffer buffer(team, {.max_tokens = T,
                           .hidden = H,
                           .top_k = K,
                           .experts = E,
                           .dtype = tensors.x.dtype(),
                           .device = tensors.x.device()});
  buffer.reserve(std::array{tensors.gate_up.data, tensors.down.data});  // This rank's experts.
  std::vector<std::byte> scratch(buffer.plan_experts(tensors).workspace_bytes);
  buffer.experts(tensors, {}, {.data = scratch.data(), .bytes = scratch.size()});
  buffer.destroy();
}

void matmul(const TensorView& x, const TensorView& w, const TensorView& offs,
            const TensorView& row_slots, const TensorView& out) {
  const MatmulTensors tensors{.x = x, .w = w, .offs = offs, .gather = row_slots, .out = out};
  const MatmulOptions options{.top_k = 2, .activation = Activation{}};
  std::vector<std::byte> memory(plan_grouped_matmul(tensors, options).workspace_bytes);
  grouped_matmul(tensors, options, {.data = memory.data(), .bytes = memory.size()});
}

void allreduce(const std::shared_ptr<comm::Team>& team, const TensorView& x) {
  comm::Communicator communicator(*team, {.device = x.device()});
  const comm::Collective sum(comm::CollectiveType::kAllreduce, {0, 1},
                             {.op = comm::ReduceOp::kSum});
  const comm::CollectiveTensors tensors{.input = x, .output = x};
  std::vector<std::byte> memory(communicator.workspace_bytes(sum, tensors));
  communicator.post(sum, tensors, {.data = memory.data(), .bytes = memory.size()}).wait();
}

void run_rank(const std::shared_ptr<comm::Team>& team) {
  Inputs in;
  std::vector<float> y(T * H);
  ExpertsTensors tensors = on_one_device(in.x.data(), in.ids.data(), in.weights.data(),
                                         in.gate_up.data(), in.down.data(), y.data(), nullptr);
  expect("experts", y, kSiluOfOne);

  const std::array<std::int32_t, E> offs{4, 6, 7, 8};
  const std::array<std::int32_t, T * K> row_slots{0, 2, 4, 6, 1, 7, 3, 5};
  std::vector<float> hidden(T * K * I);
  matmul(tensors.x, tensors.gate_up.data, {offs.data(), DType::kInt32, {E}},
         {row_slots.data(), DType::kInt32, {T * K}}, {hidden.data(), DType::kFloat32, {T * K, I}});
  expect("grouped_matmul", hidden, kSiluOfOne);

  tensors.gate_up = TensorView{in.gate_up.data(), DType::kFloat32, {E / kRanks, 2 * I, H}};
  tensors.down = TensorView{in.down.data(), DType::kFloat32, {E / kRanks, H, I}};
  across_ranks(team, tensors);
  expect("experts across ranks", y, kSiluOfOne);

  allreduce(team, tensors.x);
  expect("allreduce", in.x, kRanks);
}

}  // namespace

int main() try {
  std::vector<std::future<void>> ranks;
  for (const auto& team : comm::make_thread_team(kRanks)) {
    ranks.push_back(std::async(std::launch::async, run_rank, team));
  }
  for (auto& rank : ranks) rank.get();
  std::cout << "The manual's examples: ok\n";
  return 0;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
