// The choice among the mma.sync tiles, on GPUs that no test can count on. Only what any tuning of
// the cost model must keep.
#include <gtest/gtest.h>

#include <array>
#include <cstdint>
#include <utility>

#include "cuda/sm80/divisor.hpp"
#include "cuda/sm80/tiles.hpp"
#include "gpu_descriptions.hpp"

namespace evenmoe::testing {
namespace {

using detail::MatmulJob;
using detail::sm80::Height;
using detail::sm80::Launch;

struct Model {
  int hidden;
  int inner;
  int experts;
  int top_k;
};

constexpr Model kQwen{2048, 768, 128, 8};
constexpr Model kMixtral{4096, 14336, 8, 2};
constexpr std::array kModels{kQwen, kMixtral, Model{2880, 2880, 32, 4}, Model{7168, 256, 256, 8}};
constexpr std::array kServed{Format::kNone,       Format::kMxfp4,       Format::kNvfp4,
                             Format::kInt4G32,    Format::kMxfp8,       Format::kFp8Block,
                             Format::kFp8Channel, Format::kInt8Channel, Format::kFp8BlockG32};

/// Of gate and up, in bfloat16.
MatmulJob forward(const Model& model, int tokens, Format format = Format::kNone) {
  const int rows = tokens * model.top_k;
  MatmulJob job{
      .layout = {.max_groups = detail::max_groups(rows, model.experts)},
      .max_rows = rows,
      .expected_group_rows = detail::ceil_div(rows, model.experts),
      .input = {.row_stride = model.hidden, .column_stride = 1, .dtype = DType::kBFloat16},
      .weights = {.expert_stride = std::int64_t{2} * model.inner * model.hidden,
                  .channel_stride = model.hidden,
                  .depth_stride = 1,
                  .experts = model.experts,
                  .dtype = DType::kBFloat16},
      .activation = {},
      .output_dtype = DType::kBFloat16,
      .width = model.inner,
      .depth = model.hidden};
  if (format == Format::kNone) return job;
  const FormatTraits& traits = traits_of(format);
  job.weights.dtype = traits.element.dtypes.front();
  detail::Encoding& encoding = job.weights.encoding = {.format = format};
  if (!encoding.is_4bit()) return job;
  encoding.scales.dtype = encoding.traits.int4 ? DType::kBFloat16 : DType::kUInt8;
  encoding.packed = {
      job.channels(),
      job.depth,
      {.format = format, .scale_dtype = encoding.scales.dtype, .has_zeros = encoding.traits.int4}};
  return job;
}

MatmulJob backward(MatmulJob job) {
  std::swap(job.weights.channel_stride, job.weights.depth_stride);
  job.weights.rows_are_depth = true;
  job.width = std::exchange(job.depth, job.channels());
  job.activation = detail::kNoActivation;
  return job;
}

Launch launch_of(const MatmulJob& job, const DeviceInfo& device) {
  return detail::sm80::plan_launch(job, device, device.processors);
}

void expect_fits(const Launch& launch, const DeviceInfo& device) {
  EXPECT_GE(launch.stages, 2) << device.name;
  EXPECT_LE(launch.resident * (launch.shared_bytes() + 1024), device.shared_bytes) << device.name;
  EXPECT_GE(launch.grid, 1) << device.name;
  EXPECT_LE(launch.grid, launch.resident * device.processors) << device.name;
}

TEST(Sm80Tiles, ASlotIsDividedExactly) {
  for (const int divisor : {1, 2, 3, 6, 7, 8, 10, 31, 33, 1000, 65537, INT32_MAX}) {
    const detail::sm80::Divisor slots(divisor);
    const int last = INT32_MAX / divisor * divisor;
    for (const int slot : {0, divisor - 1, divisor, last - 1, last, INT32_MAX})
      EXPECT_EQ(slots.quotient(slot), slot / divisor) << slot << " / " << divisor;
    EXPECT_EQ(slots.quotient(-1), -1);
  }
}

TEST(Sm80Tiles, TheRatesAreThoseOfTheDataSheets) {
  EXPECT_NEAR(a100().flops_per_second, 312e12, 5e12);
  EXPECT_NEAR(l40s().flops_per_second, 362e12, 5e12);
  EXPECT_NEAR(rtx4090().flops_per_second, 165e12, 5e12);
  EXPECT_NEAR(rtx5090().flops_per_second, 209e12, 5e12);
}

TEST(Sm80Tiles, EveryServedFormatIsTunedInBothPassesAndFitsEveryGpu) {
  for (const Model& model : kModels) {
    for (const Format format : kServed) {
      for (int tokens = 1; tokens <= 1 << 16; tokens *= 4) {
        const MatmulJob job = forward(model, tokens, format);
        MatmulJob in_fp16 = backward(job);
        in_fp16.input.dtype = in_fp16.output_dtype = DType::kFloat16;
        if (format == Format::kNone) in_fp16.weights.dtype = DType::kFloat16;
        for (const MatmulJob& pass : {job, backward(job), in_fp16}) {
          ASSERT_EQ(detail::sm80::check(pass), "") << to_string(format);
          for (const DeviceInfo& device : gpus()) expect_fits(launch_of(pass, device), device);
        }
      }
    }
  }
}

TEST(Sm80Tiles, AWeightGradientFitsEveryGpu) {
  const detail::WeightGradientJob job{
      .layout = {.max_groups = 128}, .gathered = {.width = 2048}, .sorted_width = 768};
  for (const DeviceInfo& device : gpus())
    expect_fits(detail::sm80::plan_launch(job, device, device.processors), device);
}

TEST(Sm80Tiles, DecodingGetsTheLowestTileAndLargeGroupsNeverDo) {
  for (const DeviceInfo& device : gpus()) {
    for (const Format format : kServed) {
      for (const Model& model : {kQwen, kMixtral}) {
        const auto narrow = [&](int tokens) {
          return launch_of(forward(model, tokens, format), device).config.height == Height::kNarrow;
        };
        EXPECT_TRUE(narrow(4)) << device.name;
        for (int rows = 64; rows <= 4096; rows *= 2)
          EXPECT_FALSE(narrow(rows * model.experts / model.top_k)) << device.name << ", " << rows;
      }
    }
  }
}

TEST(Sm80Tiles, MoreSharedMemoryBuysStagesOrBlocks) {
  const MatmulJob prefill = forward(kQwen, 16384);
  EXPECT_GT(launch_of(prefill, a100()).stages, launch_of(prefill, rtx4090()).stages);
  EXPECT_GT(launch_of(prefill, b200()).stages, launch_of(prefill, a100()).stages);
  const MatmulJob decode = forward(kQwen, 32);
  EXPECT_GT(launch_of(decode, b200()).resident, launch_of(decode, rtx4090()).resident);
}

TEST(Sm80Tiles, BlockMChoosesATileThatExists) {
  MatmulJob job = forward(kQwen, 16);
  for (const int rows : {16, 64, 128}) {
    job.tuning.block_m = rows;
    ASSERT_EQ(detail::sm80::check(job), "");
    EXPECT_EQ(launch_of(job, a100()).config.rows(), rows);
  }
  job.bitwise_invariance = true;
  EXPECT_NE(detail::sm80::check(job), "");
  job.bitwise_invariance = false;
  job.tuning.block_m = 32;
  EXPECT_NE(detail::sm80::check(job), "");
}

TEST(Sm80Tiles, FewerSmsGetFewerBlocks) {
  MatmulJob job = forward(kQwen, 16);
  EXPECT_LE(detail::sm80::plan_launch(job, a100(), 16).grid, 16 * 4);
  job.tuning.idle_sms = 8;
  EXPECT_EQ(launch_of(job, a100()).grid, a100().processors - 8);
}

TEST(Sm80Tiles, TheGeneralKernelKeepsWhatTheTilesCannotRead) {
  MatmulJob odd = forward(kQwen, 16);
  odd.width = 33;
  MatmulJob ragged_bytes = forward(kQwen, 16, Format::kFp8Channel);
  ragged_bytes.depth -= 8;
  MatmulJob far_apart = forward(kQwen, 16);
  far_apart.input.row_stride = 1 << 30;
  for (const MatmulJob& job : {odd, ragged_bytes, far_apart, forward(kQwen, 16, Format::kFp8Row)})
    EXPECT_NE(detail::sm80::check(job), "");
}

}  // namespace
}  // namespace evenmoe::testing
