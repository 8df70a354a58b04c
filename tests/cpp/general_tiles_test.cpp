#include <gtest/gtest.h>

#include <cstdint>
#include <utility>
#include <variant>
#include <vector>

#include "cuda/sm80/general/tiles.hpp"

namespace evenmoe::detail::portable {
namespace {

constexpr int kSms = 108;

/// Eight groups of 512 rows, and four tiles of channels.
MatmulJob job_of(DType input, DType weights, const Encoding& encoding = {}) {
  constexpr int kSide = 512;
  return {.layout = {.max_groups = 8},
          .max_rows = 4096,
          .input = {.row_stride = kSide, .column_stride = 1, .dtype = input},
          .weights = {.channel_stride = kSide,
                      .depth_stride = 1,
                      .experts = 8,
                      .dtype = weights,
                      .encoding = encoding},
          .output_dtype = input,
          .width = kSide,
          .depth = kSide};
}

MatmulJob plain_job() { return job_of(DType::kBFloat16, DType::kBFloat16); }

MatmulJob backward(MatmulJob job) {
  std::swap(job.weights.channel_stride, job.weights.depth_stride);
  job.weights.rows_are_depth = true;
  return job;
}

std::vector<MatmulJob> quantized_jobs() {
  std::vector<MatmulJob> jobs;
  for (const DType input : {DType::kBFloat16, DType::kFloat32}) {
    for (const MatmulJob& job :
         {job_of(input, DType::kFloat8E4M3, {.format = Format::kFp8Block}),
          job_of(input, DType::kFloat8E4M3, {.format = Format::kFp8Row}),
          job_of(input, DType::kFloat8E4M3, {.format = Format::kFp8Channel}),
          job_of(input, DType::kInt8, {.format = Format::kInt8Channel}),
          job_of(input, DType::kFloat8E4M3, {.format = Format::kMxfp8}),
          job_of(input, DType::kUInt8, {.format = Format::kMxfp4}),
          job_of(input, DType::kUInt8, {.format = Format::kMxfp4, .packed = {512, 512}})}) {
      jobs.push_back(job);
      jobs.push_back(backward(job));
    }
  }
  return jobs;
}

Launch launch_of(MatmulJob job, const Tuning& tuning = {}) {
  job.tuning = tuning;
  return std::get<Launch>(plan_launch(job, kSms));
}

BadSetting refusal_of(MatmulJob job, const Tuning& tuning) {
  job.tuning = tuning;
  return std::get<BadSetting>(plan_launch(job, kSms));
}

TEST(GeneralTiles, PlainJobsKeepTheirOwnKernels) {
  EXPECT_FALSE(launch_of(plain_job()).general);
  EXPECT_FALSE(launch_of(plain_job(), {.idle_sms = 8, .allow_tf32 = true}).general);
  EXPECT_EQ(launch_of(plain_job()).tile, kManyRows.cta);
}

TEST(GeneralTiles, EverySettingReachesTheLaunch) {
  const Launch launch = launch_of(
      plain_job(), {.block_m = 16, .block_k = 128, .num_stages = 2, .epilogue_subtile = 4});
  EXPECT_TRUE(launch.general);
  EXPECT_EQ(launch.tile, (mma::Tile{16, 128, 128}));
  EXPECT_EQ(launch.stages, 2);
  EXPECT_EQ(launch.subtiles, 4);
  EXPECT_EQ(launch_of(plain_job(), {.persistent = true, .idle_sms = 8}).grid, kSms - 8);
  // Seven groups of one row, and one of the other 4089.
  EXPECT_EQ(launch_of(plain_job(), {.persistent = false}).grid, (7 + 32) * 4);
  EXPECT_TRUE(launch_of(job_of(DType::kFloat32, DType::kFloat32), {.allow_tf32 = true}).tf32);
}

TEST(GeneralTiles, EveryFormatFitsEveryHeightAndIsReadInVectors) {
  for (const MatmulJob& job : quantized_jobs()) {
    for (const int rows : {0, 16, 32, 64, 128}) {
      const Launch launch = launch_of(job, {.block_m = rows});
      EXPECT_LE(launch.shared_bytes, kMaxSharedBytes);
      EXPECT_EQ(launch.weights.path,
                job.weights.encoding.fast() ? Path::kPackedTiles : Path::kBytes);
      EXPECT_TRUE(launch.weights.vectorized);
    }
  }
}

TEST(GeneralTiles, OnlyScalesThatChangeWithEveryStepOfDepthNeedAnFp32Product) {
  const auto scaling = [](const MatmulJob& job) {
    const Launch launch = launch_of(job);
    return std::pair(launch.weights.scaling, launch.type);
  };
  const auto job = [](DType weights, Format format) {
    return job_of(DType::kBFloat16, weights, {.format = format});
  };
  const MatmulJob channels = job(DType::kInt8, Format::kInt8Channel);
  EXPECT_EQ(scaling(channels), std::pair(Scaling::kAccumulators, DType::kBFloat16));
  EXPECT_EQ(scaling(backward(channels)), std::pair(Scaling::kElements, DType::kFloat32));
  EXPECT_EQ(scaling(backward(job(DType::kFloat8E4M3, Format::kFp8Block))),
            std::pair(Scaling::kAccumulators, DType::kBFloat16));
  EXPECT_EQ(scaling(backward(job(DType::kFloat8E4M3, Format::kMxfp8))),
            std::pair(Scaling::kElements, DType::kBFloat16));
  EXPECT_EQ(scaling(job(DType::kFloat8E4M3, Format::kNone)),
            std::pair(Scaling::kNone, DType::kBFloat16));
}

TEST(GeneralTiles, ImpossibleSettingsAreNamed) {
  EXPECT_EQ(refusal_of(plain_job(), {.idle_sms = kSms}).setting, "idle_sms");
  EXPECT_EQ(refusal_of(plain_job(), {.block_m = 128, .block_k = 128}).setting,
            "block_m, block_k and num_stages");
  std::uint8_t scale = 0;
  MatmulJob job = plain_job();
  job.activation = {};
  job.encoder.mx_scales = &scale;
  EXPECT_EQ(refusal_of(job, {.epilogue_subtile = 4}).setting, "epilogue_subtile");
}

}  // namespace
}  // namespace evenmoe::detail::portable
