// What the C++ routing, swiglu and shuffles promise about memory that the caller owns. Their values
// are tested from Python, on every device.
#include <gtest/gtest.h>

#include <cstdint>
#include <vector>

#include "evenmoe/routing.hpp"
#include "evenmoe/shuffle.hpp"
#include "evenmoe/swiglu.hpp"
#include "support.hpp"

namespace evenmoe::testing {
namespace {

using Integers = std::vector<std::int32_t>;
constexpr std::int32_t kUntouched = 99;

TensorView view_of(const Integers& values, std::initializer_list<std::int64_t> shape) {
  return {values.data(), DType::kInt32, shape};
}

TEST(Routing, ListsSurvivorsFirstAndChecksItsOutputsBeforeWriting) {
  const std::vector<float> logits(8, 1.0F);
  const Integers given{3, 1, 0, 1};
  const std::int32_t live_tokens = 1;
  const RoutingOptions options{.top_k = 2, .simulated_ep = 2};
  const RoutingSizes sizes = routing_sizes(2, 4, options);
  std::vector<std::byte> memory(sizes.workspace_bytes);
  const Workspace workspace{memory.data(), memory.size()};
  std::vector<float> weights(4);
  Integers row_slot(4);
  Integers slot_row(4);
  Integers ids(4, kUntouched);
  Integers hist(2);
  Integers raw(3);
  Integers padded(12);
  Integers tiles(4 * sizes.tiles);
  const RoutingInputs inputs{.logits = {logits.data(), DType::kFloat32, {2, 4}},
                             .expt_indx = view_of(given, {2, 2}),
                             .n_rows = TensorView(&live_tokens, DType::kInt32, {1})};
  RoutingOutputs outputs{.gate_scal = {weights.data(), DType::kFloat32, {4}},
                         .row_slot = view_of(row_slot, {4}),
                         .slot_row = view_of(slot_row, {4}),
                         .ids = view_of(ids, {2, 2}),
                         .hist = view_of(hist, {2}),
                         .token_offs_raw = view_of(raw, {3}),
                         .token_offs_pad = view_of(padded, {4, 3}),
                         .block_pid_map = view_of(tiles, {4, 1})};
  EXPECT_TRUE(throws(ErrorCode::kInvalidArgument, {"routing", "block_pid_map", "tiles=2"},
                     [&] { routing(inputs, outputs, options, workspace); }));
  outputs.block_pid_map = view_of(tiles, {4, sizes.tiles});
  EXPECT_TRUE(throws(ErrorCode::kInvalidArgument, {"routing", "workspace"},
                     [&] { routing(inputs, outputs, options, {}); }));
  RoutingOutputs inside = outputs;
  inside.hist = {memory.data(), DType::kInt32, {2}};
  EXPECT_TRUE(throws(ErrorCode::kInvalidArgument, {"routing", "overlaps an output"},
                     [&] { routing(inputs, inside, options, workspace); }));
  EXPECT_EQ(ids, Integers(4, kUntouched));

  routing(inputs, outputs, options, workspace);
  EXPECT_EQ(ids, (Integers{1, 3, -1, -1}));
  EXPECT_EQ(slot_row, (Integers{0, -1, -1, -1}));
  EXPECT_EQ(weights, (std::vector<float>{0.5F, 0, 0, 0}));
}

TEST(Swiglu, LeavesDeadRowsAloneAndRefusesToWorkInPlace) {
  const std::vector<float> a{2, 3, 2, 3};
  std::vector<float> out(2, kUntouched);
  const std::int64_t rows = 1;
  SwigluTensors tensors{.a = {a.data(), DType::kFloat32, {2, 2}},
                        .out = {out.data(), DType::kFloat32, {2, 1}},
                        .rows = TensorView(&rows, DType::kInt64, {1})};
  swiglu(tensors, {.alpha = 0});
  EXPECT_EQ(out, (std::vector<float>{4, kUntouched}));

  tensors.out = {a.data(), DType::kFloat32, {2, 1}};
  EXPECT_TRUE(throws(ErrorCode::kInvalidArgument, {"swiglu", "out", "overlaps a"},
                     [&] { swiglu(tensors); }));
}

TEST(Shuffle, LeavesOtherRowsAloneAndRefusesToWorkInPlace) {
  const Integers tokens{10, 11, 12, 13, 14, 15};
  const Integers counts{1, 1, 0, 2};
  Integers out(6, kUntouched);
  Integers totals(2);
  std::vector<std::byte> memory(shuffle_workspace_bytes(2, 2));
  const Workspace workspace{memory.data(), memory.size()};
  ShuffleTensors tensors{.tokens = view_of(tokens, {6, 1}),
                         .counts = view_of(counts, {2, 2}),
                         .out = view_of(out, {6, 1})};
  const ShuffleOptions options{.expert_start = 1, .is_padded = true};
  combine_shuffling(tensors, view_of(totals, {2}), options, workspace);
  EXPECT_EQ(out, (Integers{11, 13, 14, kUntouched, kUntouched, kUntouched}));
  EXPECT_EQ(totals, (Integers{3, 3}));

  out.assign(6, kUntouched);
  split_shuffling(tensors, options, workspace);
  EXPECT_EQ(out, (Integers{kUntouched, 10, kUntouched, 11, 12, kUntouched}));

  EXPECT_TRUE(throws(ErrorCode::kInvalidArgument, {"split_shuffling", "expert_end", "got 3"},
                     [&] { split_shuffling(tensors, {.expert_end = 3}, workspace); }));
  tensors.out = tensors.tokens;
  EXPECT_TRUE(throws(ErrorCode::kInvalidArgument, {"split_shuffling", "out", "overlaps tokens"},
                     [&] { split_shuffling(tensors, options, workspace); }));
}

}  // namespace
}  // namespace evenmoe::testing
