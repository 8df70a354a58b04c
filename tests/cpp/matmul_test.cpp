// The general matmul's C++ interface. tests/python covers its crossings, on every device.
#include "evenmoe/matmul.hpp"

#include <array>
#include <cmath>
#include <vector>

#include "support.hpp"

namespace evenmoe::testing {
namespace {

/// Two tokens with two picks each, among three experts: slots 0 and 2 go to expert 0, slot 1 to
/// expert 2, and slot 3 is dead. What must not be read is NaN.
struct Ragged {
  std::array<float, 4> x{1, 2, 3, 4};
  std::array<float, 6> w{1, 10, NAN, NAN, 100, 1000};
  std::array<float, 3> bias{0.5F, NAN, 7};
  std::array<float, 4> gammas{1, 2, 4, NAN};
  std::array<std::int32_t, 3> offs{2, 2, 3};
  std::array<std::int32_t, 4> gather{0, 2, 1, -1};
  std::array<std::int64_t, 4> scatter{0, 2, 1, -1};
  std::array<float, 2> out{NAN, NAN};

  MatmulTensors tensors() {
    return {.x = TensorView(x.data(), DType::kFloat32, {2, 2}),
            .w = TensorView(w.data(), DType::kFloat32, {3, 1, 2}),
            .bias = TensorView(bias.data(), DType::kFloat32, {3, 1}),
            .offs = TensorView(offs.data(), DType::kInt32, {3}),
            .gather = TensorView(gather.data(), DType::kInt32, {4}),
            .scatter = TensorView(scatter.data(), DType::kInt64, {4}),
            .gammas = TensorView(gammas.data(), DType::kFloat32, {4}),
            .out = TensorView(out.data(), DType::kFloat32, {2, 1})};
  }
};

void run(const MatmulTensors& tensors, const MatmulOptions& options) {
  std::vector<std::byte> workspace(plan_grouped_matmul(tensors, options).workspace_bytes);
  EXPECT_EQ(workspace.size(), grouped_matmul_workspace_bytes(tensors, options));
  grouped_matmul(tensors, options, {.data = workspace.data(), .bytes = workspace.size()});
}

TEST(GroupedMatmul, GathersMultipliesAndSums) {
  for (const MatmulSettings& settings :
       {MatmulSettings{}, MatmulSettings{.split_k = 5}, MatmulSettings{.fused_scatter = true}}) {
    Ragged problem;
    run(problem.tensors(), {.top_k = 2, .settings = settings});
    EXPECT_EQ(problem.out, (std::array{21.5F + (4 * 2107), 2 * 43.5F}));
  }
}

TEST(GroupedMatmul, LeavesUnusedRowsUnlessAskedToZeroThem) {
  Ragged problem;
  problem.offs = {1, 1, 1};
  MatmulTensors tensors = problem.tensors();
  tensors.gather = tensors.scatter = tensors.gammas = std::nullopt;
  run(tensors, {});
  EXPECT_EQ(problem.out[0], 21.5F);
  EXPECT_TRUE(std::isnan(problem.out[1]));
  run(tensors, {.zero_unused_rows = true});
  EXPECT_EQ(problem.out, (std::array{21.5F, 0.0F}));
}

TEST(GroupedMatmul, CountsItsCostFromHostTables) {
  Ragged problem;
  const MatmulCost cost = grouped_matmul_cost(problem.tensors(), {.top_k = 2});
  EXPECT_EQ(cost.flops, 2 * 3 * 1 * 2);
  EXPECT_EQ(cost.flop_bits, 32);
  EXPECT_EQ(cost.bytes, 4 * ((2 * 2) + 3 + (2 * 2)));
  const std::array<std::int32_t, 3> none{};
  const HostTables copies{.offs = TensorView(none.data(), DType::kInt32, {3})};
  EXPECT_EQ(grouped_matmul_cost(problem.tensors(), {.top_k = 2}, copies).bytes, 0);
}

TEST(GroupedMatmul, RefusesWhatOnlyTheCppInterfaceCanSay) {
  Ragged problem;
  MatmulTensors tensors = problem.tensors();
  EXPECT_TRUE(throws(ErrorCode::kInvalidArgument, {"top_k", "got 0"},
                     [&] { plan_grouped_matmul(tensors, {.top_k = 0}); }));
  EXPECT_TRUE(throws(ErrorCode::kInvalidArgument, {"grouped_matmul: expected workspace"},
                     [&] { grouped_matmul(tensors, {.top_k = 2}, {}); }));
  tensors.gather = tensors.gammas = std::nullopt;
  EXPECT_TRUE(throws(ErrorCode::kInapplicable, {"the inverse of scatter", "fused_scatter"}, [&] {
    plan_grouped_matmul(tensors, {.top_k = 2, .settings = {.fused_scatter = true}});
  }));

  const Floats values(DType::kFloat32, 8);
  const Floats out(DType::kFloat32, 8);
  const MatmulTensors batch{.x = values.view({2, 2, 2}, {2, 4, 1}),
                            .w = values.view({2, 2, 2}),
                            .out = out.view({2, 2, 2})};
  EXPECT_TRUE(throws(ErrorCode::kInvalidArgument, {"x to have matrices that follow each other"},
                     [&] { plan_grouped_matmul(batch); }));
}

TEST(GroupedMatmul, BackwardOverwritesOrAccumulates) {
  Ragged problem;
  problem.offs = {1, 1, 1};
  const std::array<float, 2> grad_out{3, NAN};
  std::array<float, 4> grad_x{NAN, NAN, NAN, NAN};
  std::array<float, 6> grad_w{NAN, NAN, NAN, NAN, NAN, NAN};
  const MatmulTensors forward = problem.tensors();
  const MatmulBackwardTensors tensors{
      .x = forward.x.data,
      .w = forward.w,
      .offs = *forward.offs,
      .grad_out = TensorView(grad_out.data(), DType::kFloat32, {2, 1}),
      .grad_x = TensorView(grad_x.data(), DType::kFloat32, {2, 2}),
      .grad_w = TensorView(grad_w.data(), DType::kFloat32, {3, 1, 2})};
  std::vector<std::byte> workspace(grouped_matmul_backward_workspace_bytes(tensors));
  for (const bool accumulate : {false, true}) {
    grouped_matmul_backward(tensors, {.accumulate = accumulate},
                            {.data = workspace.data(), .bytes = workspace.size()});
    const float turns = accumulate ? 2 : 1;
    EXPECT_EQ(grad_x, (std::array<float, 4>{3, 30, 0, 0}));
    EXPECT_EQ(grad_w, (std::array<float, 6>{3 * turns, 6 * turns, 0, 0, 0, 0}));
  }
}

}  // namespace
}  // namespace evenmoe::testing
