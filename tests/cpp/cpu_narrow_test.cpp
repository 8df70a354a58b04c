// The CPU matmul's quantised operands, on every instruction set.
#include "cpu_problem.hpp"

namespace evenmoe::testing {
namespace {

constexpr Storage kMxfp4{DType::kUInt8, Format::kMxfp4};
constexpr Storage kFastMxfp4{.dtype = DType::kUInt8, .format = Format::kMxfp4, .fast = true};
constexpr Storage kMxfp8{DType::kFloat8E4M3, Format::kMxfp8};
constexpr Storage kMxfp8E5M2{DType::kFloat8E5M2, Format::kMxfp8E5M2};
constexpr Storage kBlocks{DType::kFloat8E4M3, Format::kFp8Block};
constexpr Storage kRows{DType::kFloat8E4M3, Format::kFp8Row};
constexpr Storage kFp8Channels{DType::kFloat8E4M3, Format::kFp8Channel};
constexpr Storage kInt8Channels{DType::kInt8, Format::kInt8Channel};

constexpr Storage column_major(Storage storage) {
  storage.column_major = true;
  return storage;
}

constexpr std::array kWeights{kMxfp4,
                              kFastMxfp4,
                              kMxfp8,
                              kMxfp8E5M2,
                              kBlocks,
                              kRows,
                              kFp8Channels,
                              kInt8Channels,
                              Storage{DType::kFloat8E5M2},
                              Storage{DType::kFloat8E4M3Fnuz, Format::kFp8},
                              column_major({DType::kFloat8E4M3, Format::kFp8}),
                              column_major(kBlocks),
                              column_major(kRows),
                              column_major(kInt8Channels)};

/// The output is fp32, so a scale folded into a narrower type would show.
void check(const ProblemShape& shape, Tuning tuning = {}) {
  SCOPED_TRACE(concat(shape.input.name(), " by ", shape.weights.name(), ", ", shape.width, " x ",
                      shape.depth, shape.rows_are_depth ? ", rows are depth" : ""));
  Problem problem(shape);
  problem.job.tuning = tuning;
  const std::vector<double> expected = problem.expected();
  for_each_table(problem.job.product_dtype(), [&](const cpu::Routines& routines) {
    EXPECT_LE(relative_error(problem.run(routines), expected), problem.bound());
  });
}

TEST(CpuNarrow, EveryWeightEncodingIsRightAtEveryEdgeInBothDirections) {
  for (const Storage weights : kWeights) {
    for (const bool swap : {false, true}) {
      check({{DType::kBFloat16}, weights, {1, 2, 3, 4, 5, 6, 7, 8, 9, 14}, 134, 294, swap});
      check({{DType::kFloat32}, weights, {1, 10}, 2, 2, swap});
      check({{DType::kFloat16}, weights, {2, 9}, 64, 128, swap});
    }
  }
}

TEST(CpuNarrow, DeepAndWideWeightsTakeSeveralKBlocksAndTiles) {
  for (const Storage weights : {kMxfp4, kBlocks, kInt8Channels}) {
    check({{DType::kBFloat16}, weights, {1, 3, 8}, 9, 8300});
    check({{DType::kBFloat16}, weights, {2, 12}, 1100, 40});
    check({{DType::kBFloat16}, weights, {2, 12}, 1100, 40, true});
    check({{DType::kBFloat16}, weights, {2, 12}, 70, 300}, {.block_k = 32});
  }
}

TEST(CpuNarrow, UpChannelsMayStartWithinABlock) {
  for (const Storage weights : kWeights) {
    for (const bool swap : {false, true}) {
      check({{DType::kBFloat16},
             weights,
             {3, 11},
             75,
             70,
             swap,
             {.kind = ActivationKind::kIdentity}});
    }
  }
}

TEST(CpuNarrow, EveryInputEncodingMeetsWideAndNarrowWeights) {
  for (const Storage input :
       {kMxfp8, kMxfp8E5M2, kRows, column_major(kRows), kFp8Channels, kInt8Channels,
        Storage{DType::kFloat8E4M3Fnuz, Format::kFp8}, Storage{DType::kFloat8E5M2}}) {
    for (const Storage weights : {kMxfp4, kBlocks, Storage{DType::kBFloat16},
                                  column_major({DType::kFloat16}), Storage{DType::kFloat32}}) {
      check({input, weights, {3, 11}, 37, 278});
    }
  }
}

/// Channel n holds code n among zeros, so its product with a row of ones is
/// that code's value, in streams and in panels.
void check_every_code(Storage storage, int codes, int scale) {
  constexpr int kDepth = 128;
  std::vector<std::uint8_t> elements(std::size_t{kDepth} * codes);
  for (int code = 0; code < codes; ++code) elements[(code * kDepth) + (code * 7 % kDepth)] = code;
  const bool mx = traits_of(storage.format).is_mx();
  Stack stack(storage, kDepth, elements, std::vector<std::uint8_t>(mx ? 4 * codes : 0, scale));
  float one = 1;
  for (const int rows : {1, cpu::kMaxStreamRows + 1}) {
    detail::Group group{.rows = rows};
    std::vector<float> output(static_cast<std::size_t>(rows) * codes);
    for_each_table(DType::kFloat32, [&](const cpu::Routines& routines) {
      cpu::matmul({.layout = {.groups = &group, .max_groups = 1},
                   .max_rows = rows,
                   .input = {.data = &one},
                   .weights = detail::as_weights(stack.stored(), false),
                   .output = output.data(),
                   .width = codes,
                   .depth = kDepth,
                   .scratch = matmul_scratch()},
                  routines, {});
      for (int code = 0; code < codes; ++code) {
        const auto value = static_cast<float>(stack.value(0, code, code * 7 % kDepth));
        ASSERT_PRED2(same, output[code], value + 0.0F)
            << storage.name() << " code " << code << ", scale " << scale << ", rows " << rows;
      }
    });
  }
}

TEST(CpuNarrow, EveryCodeIsExactUnderEveryScale) {
  for (const DType dtype : kFp8Types) check_every_code({dtype}, 256, 0);
  check_every_code(kInt8Channels, 256, 0);
  for (int scale = 0; scale < 256; ++scale) {
    check_every_code(kMxfp4, 16, scale);
    check_every_code(kFastMxfp4, 16, scale);
  }
  for (const int scale : {0, 1, 9, 127, 246, 247, 254, 255}) {
    check_every_code(kMxfp8, 256, scale);
    check_every_code(kMxfp8E5M2, 256, scale);
  }
}

}  // namespace
}  // namespace evenmoe::testing
