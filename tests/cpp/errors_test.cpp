// Bad arguments are refused with a code and a message, before anything is written.
#include <cmath>

#include "evenmoe/align.hpp"
#include "evenmoe/experts.hpp"
#include "evenmoe/route.hpp"
#include "support.hpp"

namespace evenmoe::testing {
namespace {

constexpr ErrorCode kInvalid = ErrorCode::kInvalidArgument;
constexpr DType kFloat = DType::kFloat32;

/// What every input points to.
const std::byte* zeros(int offset = 0) {
  alignas(8) static constexpr std::array<std::byte, 4096> kZeros{};
  return &kZeros.at(offset);
}

struct ExpertsCall {
  ExpertsTensors tensors;
  ExpertsOptions options;
  Workspace workspace;
};

/// Spoils one part of a valid call with T=2, H=8, I=4, E=3 and K=2.
void expect_experts_error(ErrorCode code, std::string_view message, void (*spoil)(ExpertsCall&)) {
  const Floats out(kFloat, 16);
  ExpertsCall call{.tensors = {.x = {zeros(), kFloat, {2, 8}},
                               .ids = {zeros(), DType::kInt32, {2, 2}},
                               .weights = {zeros(), kFloat, {2, 2}},
                               .gate_up = TensorView{zeros(), kFloat, {3, 8, 8}},
                               .down = TensorView{zeros(), kFloat, {3, 8, 4}},
                               .out = out.view({2, 8})}};
  static std::vector<std::byte> memory(plan_experts(call.tensors).workspace_bytes);
  call.workspace = {.data = memory.data(), .bytes = memory.size()};
  spoil(call);
  EXPECT_TRUE(throws(code, {"experts: ", message},
                     [&] { experts(call.tensors, call.options, call.workspace); }));
  EXPECT_TRUE(out.bytes() == Floats(kFloat, 16).bytes()) << message;
}

TEST(Errors, ExpertsNamesTheWrongTensor) {
  expect_experts_error(
      kInvalid, "expected down to have shape [E=3, H=8, I=4], got [3, 4, 8]",
      [](ExpertsCall& call) { call.tensors.down = call.tensors.down.data.transposed(1, 2); });
  expect_experts_error(kInvalid, "even 2I, got [3, 7, 8]", [](ExpertsCall& call) {
    call.tensors.gate_up = TensorView{zeros(), kFloat, {3, 7, 8}};
  });
  expect_experts_error(
      kInvalid, "down_bias to have shape [E=3, H=8], got [8]",
      [](ExpertsCall& call) { call.tensors.down_bias = TensorView(zeros(), kFloat, {8}); });
  expect_experts_error(ErrorCode::kWrongType, "expected down to be float32, got bfloat16",
                       [](ExpertsCall& call) {
                         call.tensors.down = TensorView{zeros(), DType::kBFloat16, {3, 8, 4}};
                       });
  expect_experts_error(ErrorCode::kWrongType, "expected ids to be int32 or int64, got float32",
                       [](ExpertsCall& call) { call.tensors.ids = call.tensors.weights; });
  expect_experts_error(
      kInvalid, "expected weights to be on cpu like x, got cuda:0",
      [](ExpertsCall& call) { call.tensors.weights = {zeros(), kFloat, {2, 2}, Device::cuda()}; });
  expect_experts_error(kInvalid, "expected x to point to memory",
                       [](ExpertsCall& call) { call.tensors.x = {nullptr, kFloat, {2, 8}}; });
  expect_experts_error(kInvalid, "aligned to 4 bytes",
                       [](ExpertsCall& call) { call.tensors.x = {zeros(2), kFloat, {2, 8}}; });
  expect_experts_error(kInvalid, "expected out to have contiguous rows", [](ExpertsCall& call) {
    call.tensors.out = TensorView(call.tensors.out.data(), kFloat, {8, 2}).transposed(0, 1);
  });
}

TEST(Errors, ExpertsChecksItsWorkspace) {
  expect_experts_error(kInvalid, "expected workspace to have at least",
                       [](ExpertsCall& call) { --call.workspace.bytes; });
  expect_experts_error(kInvalid, "bytes, got 0",
                       [](ExpertsCall& call) { call.workspace.data = nullptr; });
  expect_experts_error(kInvalid, "overlaps x", [](ExpertsCall& call) {
    call.tensors.x = {call.workspace.data, kFloat, {2, 8}};
  });
}

TEST(Errors, ExpertsChecksItsOptions) {
  expect_experts_error(kInvalid, "activation.limit to be positive, got -1",
                       [](ExpertsCall& call) { call.options.activation.limit = -1; });
  expect_experts_error(kInvalid, "activation.alpha to be finite",
                       [](ExpertsCall& call) { call.options.activation.alpha = NAN; });
  expect_experts_error(kInvalid, "activation.kind", [](ExpertsCall& call) {
    call.options.activation.kind = ActivationKind{99};
  });
  expect_experts_error(ErrorCode::kInapplicable, "got portable",
                       [](ExpertsCall& call) { call.options.kernel = Kernel::kPortable; });
}

TEST(Errors, RouteChecksGroupsAndPicks) {
  std::array<float, 3> weights{};
  std::array<std::int32_t, 3> ids{};
  const RouteTensors tensors{.logits = {zeros(), kFloat, {1, 8}},
                             .weights = {weights.data(), kFloat, {1, 3}},
                             .ids = {ids.data(), DType::kInt32, {1, 3}}};
  EXPECT_TRUE(throws(kInvalid, {"route: expected groups to divide the 8 experts, got 3"},
                     [&] { route(tensors, {.groups = 3}); }));
  EXPECT_TRUE(throws(kInvalid, {"top_groups to be from 1 to 2, got 3"},
                     [&] { route(tensors, {.groups = 2, .top_groups = 3}); }));
  EXPECT_TRUE(
      throws(kInvalid, {"top_k to be from 1 to 2, got 3"}, [&] { route(tensors, {.groups = 4}); }));
  EXPECT_EQ(ids, (std::array{0, 0, 0}));
}

TEST(Errors, AlignChecksSizes) {
  EXPECT_TRUE(throws(kInvalid, {"align_block_size: expected block_size", "got 0"},
                     [] { align_sizes(4, {.num_experts = 2}); }));
  EXPECT_TRUE(throws(kInvalid, {"num_experts to be from 1 to 32767, got 32768"},
                     [] { align_sizes(4, {.block_size = 4, .num_experts = kMaxExperts + 1}); }));
  EXPECT_TRUE(throws(kInvalid, {"padded length"},
                     [] { align_sizes(4, {.block_size = 1 << 20, .num_experts = 1 << 14}); }));
  std::array<std::int32_t, 9> output{};
  const TensorView view(output.data(), DType::kInt32, {9});
  EXPECT_TRUE(throws(kInvalid, {"the length of sorted_ids to be from 10", "got 9"}, [&] {
    align_block_size({zeros(), DType::kInt32, {4}}, {}, {view, view, view},
                     {.block_size = 4, .num_experts = 2}, {});
  }));
}

TEST(Errors, BatchedAlignHasNoScatterIdx) {
  const TensorView view(zeros(), DType::kInt32, {1});
  EXPECT_TRUE(
      throws(kInvalid, {"batched_align_block_size: expected scatter_idx to be left out"}, [&] {
        batched_align_block_size(view, {view, view, view, view}, {.block_size = 1, .capacity = 1},
                                 {});
      }));
}

TEST(Errors, AlignRefusesAWorkspaceThatHoldsItsIds) {
  const AlignOptions options{.block_size = 4, .num_experts = 2};
  std::vector<std::byte> memory(align_sizes(4, options).workspace_bytes);
  std::array<std::int32_t, 14> output{};
  const AlignOutputs outputs{.sorted_ids = {output.data(), DType::kInt32, {10}},
                             .expert_ids = {output.data() + 10, DType::kInt32, {3}},
                             .total = {output.data() + 13, DType::kInt32, {1}}};
  EXPECT_TRUE(throws(kInvalid, {"workspace", "overlaps topk_ids"}, [&] {
    align_block_size({memory.data(), DType::kInt32, {4}}, {}, outputs, options,
                     {.data = memory.data(), .bytes = memory.size()});
  }));
}

TEST(Errors, AMissingGpuIsUnavailable) {
  const Device missing = Device::cuda(cuda_device_count());
  EXPECT_TRUE(throws(ErrorCode::kUnavailable, {}, [&] { device_info(missing); }));
  EXPECT_TRUE(throws(ErrorCode::kUnavailable, {"route: logits is on cuda:"}, [&] {
    route({.logits = {zeros(), kFloat, {1, 8}, missing},
           .weights = {zeros(), kFloat, {1, 2}, missing},
           .ids = {zeros(), DType::kInt32, {1, 2}, missing}});
  }));
}

}  // namespace
}  // namespace evenmoe::testing
