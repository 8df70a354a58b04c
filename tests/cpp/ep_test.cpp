// ep::Buffer with ranks as threads of one C++ program. The Python suite covers the arithmetic.
#include "evenmoe/ep.hpp"

#include <algorithm>
#include <numeric>

#include "ep_support.hpp"
#include "reference.hpp"

namespace evenmoe::testing {
namespace {

// Loads of 8, 8 and 2: rank 0 fills rank 2 wholly, and is then filled from rank 1.
TEST(Buffer, ADonorMayBecomeAReceiver) {
  const std::vector<Ids> ids{{0, 0, 0, 0, 1, 1}, {1, 1, 2, 2, 2, 2}, {3, 3, 3, 3, 4, 5}};
  const std::vector<Ids> ends{
      {0, 4, 4, 4, 4, 4, 6, 6}, {0, 0, 2, 6, 6, 6, 6, 6}, {0, 0, 0, 0, 1, 2, 6, 6}};
  on_ranks(3, {.max_tokens = 6, .hidden = 8, .top_k = 1, .experts = 6, .token_padding = 1},
           [&](ep::Buffer& buffer) {
             const OwnedPlan owned(buffer, ids[buffer.rank()]);
             EXPECT_EQ(OwnedPlan::values(owned.plan.experts_to_copy), (Ids{2, -1, -1, -1, 0, -1}));
             EXPECT_EQ(OwnedPlan::values(owned.plan.cu_seqlens), ends[buffer.rank()]);
           });
}

TEST(Buffer, RowsComeBackInPlace) {
  constexpr int kHidden = 37;
  constexpr int kTopK = 4;
  on_ranks(
      4,
      {.max_tokens = 9, .hidden = kHidden, .top_k = kTopK, .experts = 8, .dtype = DType::kFloat32},
      [&](ep::Buffer& buffer) {
        const int tokens = 3 * buffer.rank();
        Ids ids(std::size_t{kTopK} * tokens);
        std::mt19937 engine(buffer.rank());
        std::ranges::generate(ids, [&] { return static_cast<int>(engine() % 4) - 1; });
        std::vector<float> x(std::size_t{kHidden} * tokens);
        std::iota(x.begin(), x.end(), static_cast<float>(1000 * buffer.rank()));
        std::vector<float> y(x.size(), NAN);

        const OwnedPlan owned(buffer, ids);
        buffer.dispatch(owned.plan, {.x = {x.data(), DType::kFloat32, {tokens, kHidden}}});
        buffer.combine(owned.plan, {.rows = buffer.combine_rows(),
                                    .out = {y.data(), DType::kFloat32, {tokens, kHidden}}});
        for (std::size_t index = 0; index < x.size(); ++index) {
          const auto picks = std::span(ids).subspan(index / kHidden * kTopK, kTopK);
          ASSERT_EQ(y[index], x[index] * static_cast<float>(kTopK - std::ranges::count(picks, -1)));
        }
      });
}

TEST(Buffer, TheLayerEqualsOneDevice) {
  constexpr std::int64_t kTokens = 20;
  constexpr std::int64_t kHidden = 24;
  constexpr std::int64_t kInner = 10;
  constexpr std::int64_t kOwn = 2;
  constexpr int kRanks = 3;
  constexpr DType kType = DType::kFloat32;
  std::mt19937 engine(1);
  const Floats gate_up = Floats::random(kType, kRanks * kOwn * 2 * kInner * kHidden, 0.3F, engine);
  const Floats down = Floats::random(kType, kRanks * kOwn * kHidden * kInner, 0.3F, engine);

  on_ranks(kRanks,
           {.max_tokens = kTokens,
            .hidden = kHidden,
            .top_k = 2,
            .experts = kRanks * kOwn,
            .dtype = kType},
           [&](ep::Buffer& buffer) {
             std::mt19937 own(buffer.rank());
             const Floats x = Floats::random(kType, kTokens * kHidden, 1, own);
             const Floats weights = Floats::random(kType, kTokens * 2, 1, own);
             Ids ids(kTokens * 2);
             std::ranges::generate(
                 ids, [&] { return static_cast<int>(own() % 3 == 0 ? own() % 6 : 1); });
             const Floats expected(kType, kTokens * kHidden);
             const Floats got(kType, kTokens * kHidden);
             ExpertsTensors tensors{.x = x.view({kTokens, kHidden}),
                                    .ids = {ids.data(), DType::kInt32, {kTokens, 2}},
                                    .weights = weights.view({kTokens, 2}),
                                    .gate_up = gate_up.view({kRanks * kOwn, 2 * kInner, kHidden}),
                                    .down = down.view({kRanks * kOwn, kHidden, kInner}),
                                    .out = expected.view({kTokens, kHidden})};
             std::vector<std::byte> memory(plan_experts(tensors).workspace_bytes);
             experts(tensors, {}, {.data = memory.data(), .bytes = memory.size()});

             for (TensorView* all : {&tensors.gate_up.data, &tensors.down.data}) {
               *all = {all->data<float>() + (buffer.rank() * kOwn * all->stride(0)),
                       kType,
                       {kOwn, all->size(1), all->size(2)}};
             }
             tensors.out = got.view({kTokens, kHidden});
             memory.resize(buffer.plan_experts(tensors).workspace_bytes);
             const Workspace workspace{.data = memory.data(), .bytes = memory.size()};
             EXPECT_TRUE(throws(ErrorCode::kInvalidArgument, {"experts", "reserve"},
                                [&] { buffer.experts(tensors, {}, workspace); }));
             buffer.reserve(std::array{tensors.gate_up.data, tensors.down.data});
             buffer.experts(tensors, {}, workspace);
             const std::int64_t count = kTokens * kHidden;
             EXPECT_LT(relative_error(row_of(got.view({1, count}), 0),
                                      row_of(expected.view({1, count}), 0)),
                       1e-5);
           });
}

TEST(Buffer, ACallThatOneRankRefusesIsDroppedOnAll) {
  for (const ep::Transport transport : {ep::Transport::kSymmetric, ep::Transport::kCollective}) {
    on_ranks(3, {.max_tokens = 2, .hidden = 8, .top_k = 1, .experts = 3, .transport = transport},
             [&](ep::Buffer& buffer) {
               const bool odd = buffer.rank() == 1;
               EXPECT_TRUE(throws(ErrorCode::kInvalidArgument,
                                  {odd ? "plan:" : "rank 1 refused the call: plan:", "max_tokens"},
                                  [&] { const OwnedPlan owned(buffer, Ids(odd ? 3 : 2)); }));
               if (odd) {
                 buffer.refuse("no data");
               } else {
                 EXPECT_TRUE(throws(ErrorCode::kInvalidArgument, {"rank 1 refused", "no data"},
                                    [&] { buffer.barrier(); }));
               }
               const OwnedPlan owned(buffer, {buffer.rank(), buffer.rank()});
               EXPECT_EQ(OwnedPlan::values(owned.plan.experts_to_copy), Ids(3, -1));
             });
  }
}

TEST(Buffer, ARankThatHasLeftIsNotWaitedFor) {
  auto team = comm::make_thread_team(2);
  const ep::BufferOptions options{.max_tokens = 1, .hidden = 8, .top_k = 1, .experts = 2};
  const std::jthread leaver([&, member = std::move(team[1])]() mutable {
    ep::Buffer(std::move(member), options).barrier();
  });
  ep::Buffer buffer(team[0], options);
  buffer.barrier();
  EXPECT_TRUE(throws(ErrorCode::kPeerTimeout, {"rank 1 left"}, [&] { buffer.barrier(); }));
}

TEST(Buffer, AMissingRankIsNamedFromThenOn) {
  const auto team = comm::make_thread_team(2);
  ep::BufferOptions options{.max_tokens = 1, .hidden = 8, .top_k = 1, .experts = 2, .timeout = 1};
  const std::jthread absent([&] { const ep::Buffer buffer(team[1], options); });
  ep::Buffer buffer(team[0], options);
  EXPECT_TRUE(throws(ErrorCode::kPeerTimeout, {"barrier on rank 0", "rank 1 did not"},
                     [&] { buffer.barrier(); }));
  EXPECT_TRUE(throws(ErrorCode::kPeerTimeout, {"synchronize", "rank 1 did not"},
                     [&] { buffer.synchronize(); }));
  buffer.destroy();
  EXPECT_TRUE(throws(ErrorCode::kInvalidArgument, {"destroyed"}, [&] { buffer.barrier(); }));
}

}  // namespace
}  // namespace evenmoe::testing
