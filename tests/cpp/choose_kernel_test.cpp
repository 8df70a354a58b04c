// Only what any tuning of the thresholds must keep.
#include "ops/choose_kernel.hpp"

#include <algorithm>
#include <optional>
#include <utility>
#include <vector>

#include "cuda/families.hpp"
#include "gpu_descriptions.hpp"
#include "support.hpp"

namespace evenmoe::testing {
namespace {

using detail::MatmulJob;

constexpr std::array kHopperKernels{Kernel::kHopperNarrow, Kernel::kHopperMedium,
                                    Kernel::kHopperWide};

/// Never read: only its alignment matters.
std::byte* address(int misalignment = 0) {
  alignas(256) static std::array<std::byte, 256> memory;
  return &memory.at(misalignment);
}

MatmulJob job_for(int tokens) {
  constexpr int kExperts = 64;
  constexpr int kTopK = 4;
  constexpr int kWidth = 1024;
  constexpr int kDepth = 4096;
  return {.layout = {.max_groups = detail::max_groups(tokens * kTopK, kExperts)},
          .max_rows = tokens * kTopK,
          .expected_group_rows = ((tokens * kTopK) + kExperts - 1) / kExperts,
          .input = {.data = address(),
                    .row_stride = kDepth,
                    .column_stride = 1,
                    .dtype = DType::kBFloat16},
          .slots_per_input = kTopK,
          .weights = {.data = address(),
                      .expert_stride = kWidth * kDepth,
                      .channel_stride = kDepth,
                      .depth_stride = 1,
                      .experts = kExperts,
                      .dtype = DType::kBFloat16},
          .output_dtype = DType::kBFloat16,
          .width = kWidth,
          .depth = kDepth};
}

Kernel choose(const MatmulJob& job, const DeviceInfo& device, Kernel requested = Kernel::kAuto) {
  return detail::choose_kernel(job, device, requested, {"experts", "x", device.device});
}

TEST(ChooseKernel, HopperFollowsTheRowsOfAnExpert) {
  EXPECT_EQ(choose(job_for(1), h100()), Kernel::kHopperNarrow);
  EXPECT_EQ(choose(job_for(1 << 20), h100()), Kernel::kHopperWide);
}

TEST(ChooseKernel, TheTokenKernelIsForAFewTokensOfTheLayer) {
  const auto takes = [](int tokens, const DeviceInfo& device, bool invariant = false) {
    MatmulJob job = job_for(tokens);
    job.bitwise_invariance = invariant;
    job.picks.top_k = job.slots_per_input;
    return detail::choose_layer_kernel(job, job, device, Kernel::kAuto,
                                       {"experts", "x", device.device}) ==
           device.layer_kernels.back();
  };
  EXPECT_TRUE(takes(1, h100()));
  EXPECT_TRUE(takes(2, h100()));
  EXPECT_FALSE(takes(4, h100()));  // These experts are too large for that.
  EXPECT_FALSE(takes(16, h100()));
  EXPECT_FALSE(takes(1, h100(), true));
  EXPECT_TRUE(takes(1, a100()));
  EXPECT_FALSE(takes(2, rtx4090()));  // A launch counts for less beside a slower memory.
  EXPECT_THROW(choose(job_for(1), h100(), Kernel::kHopperToken), Error);
}

/// For one token, whose picks' rows of so many elements the down projection must hold.
std::optional<Kernel> layer_kernel(const DeviceInfo& device, Kernel requested, int inner = 1024) {
  MatmulJob gate_up = job_for(1);
  gate_up.picks.top_k = gate_up.slots_per_input;
  MatmulJob down = gate_up;
  down.picks.combines = true;
  down.depth = inner;
  return detail::choose_layer_kernel(gate_up, down, device, requested,
                                     {"experts", "x", device.device});
}

TEST(ChooseKernel, ThePortableFamilyIncludesItsTokenKernel) {
  for (const DeviceInfo& device : gpus())
    EXPECT_EQ(layer_kernel(device, Kernel::kPortable), Kernel::kPortableToken) << device.name;
  EXPECT_EQ(layer_kernel(h100(), Kernel::kHopperNarrow), std::nullopt);
}

TEST(ChooseKernel, TheTokenKernelTakesWhatTheDevicesSharedMemoryHolds) {
  EXPECT_EQ(layer_kernel(a100(), Kernel::kAuto, 8192), Kernel::kPortableToken);
  EXPECT_EQ(layer_kernel(rtx4090(), Kernel::kAuto, 8192), std::nullopt);
  EXPECT_TRUE(throws(ErrorCode::kInapplicable, {"portable_token", "shared memory"},
                     [] { layer_kernel(rtx4090(), Kernel::kPortableToken, 8192); }));
}

MatmulJob in_packed_layout(MatmulJob job) {
  const detail::packed::Layout layout(job.width, job.depth);
  job.weights = {.data = address(),
                 .expert_stride = layout.bytes(),
                 .experts = job.weights.experts,
                 .dtype = DType::kUInt8,
                 .encoding = {.format = Format::kMxfp4, .packed = layout}};
  return job;
}

MatmulJob in_fp8(MatmulJob job) {
  job.weights.dtype = job.input.dtype = DType::kFloat8E4M3;
  job.weights.encoding = {.format = Format::kFp8Block, .scales = {.column_stride = 1}};
  job.input_encoding = {.format = Format::kFp8Row, .scales = {.column_stride = 1}};
  return job;
}

TEST(ChooseKernel, OnlyAFormatWithoutAHopperMainloopGetsThePortableKernel) {
  const auto in = [](Format format) {
    MatmulJob job = job_for(16);
    job.weights.dtype = traits_of(format).element.dtypes.front();
    job.weights.encoding = {.format = format, .scales = {.row_stride = 1}};
    return job;
  };
  EXPECT_EQ(choose(in(Format::kFp8Channel), h100()), Kernel::kHopperNarrow);
  EXPECT_EQ(choose(in(Format::kInt8Channel), h100()), Kernel::kHopperNarrow);
  EXPECT_EQ(choose(in(Format::kFp8Row), h100()), Kernel::kPortable);
  for (const Kernel kernel : kHopperKernels)
    EXPECT_THROW(choose(in(Format::kFp8Row), h100(), kernel), Error);
}

TEST(ChooseKernel, TheNarrowKernelSortsFewPicksUnlessPlainWeightsTakeLongToRead) {
  const auto sorts = [](const MatmulJob& job) {
    return detail::family_of(Kernel::kHopperNarrow).fusions(job).sorts_picks;
  };
  MatmulJob heavy = job_for(2);
  heavy.width *= 16;
  EXPECT_TRUE(sorts(job_for(2)));
  EXPECT_FALSE(sorts(heavy));
  EXPECT_TRUE(sorts(in_packed_layout(heavy)));
  EXPECT_FALSE(sorts(in_packed_layout(job_for(9))));
  EXPECT_FALSE(sorts(in_fp8(job_for(2))));
}

TEST(ChooseKernel, MoreRowsNeverGetALowerTile) {
  for (const auto format : {+[](MatmulJob job) { return job; }, in_packed_layout, in_fp8}) {
    std::vector<Kernel> seen;
    for (int tokens = 1; tokens < 1 << 16; tokens += 1 + (tokens / 8)) {
      const Kernel kernel = choose(format(job_for(tokens)), h100());
      if (seen.empty() || seen.back() != kernel) seen.push_back(kernel);
    }
    EXPECT_TRUE(std::ranges::equal(seen, kHopperKernels));
  }
}

TEST(ChooseKernel, ATileFitsTheGroupsAndTheDepth) {
  const auto rows = [](const MatmulJob& job) {
    const auto plan = detail::family_of(choose(job, h100())).plan(job, h100());
    return std::get<detail::LaunchPlan>(plan).tile_rows;
  };
  EXPECT_EQ(rows(in_packed_layout(job_for(512))), 64);  // 32 rows an expert.
  EXPECT_EQ(rows(in_packed_layout(job_for(1024))), 96);
  EXPECT_EQ(rows(in_packed_layout(job_for(2048))), 160);
  MatmulJob job = job_for(1 << 14);
  EXPECT_EQ(rows(job), 160);
  job.depth = 256;
  EXPECT_EQ(rows(job), 128);
}

TEST(ChooseKernel, GradientsThroughQuantisedWeightsTakeTheWideTile) {
  for (const int tokens : {1, 512, 1 << 14}) {
    MatmulJob job = in_packed_layout(job_for(tokens));
    job.weights.rows_are_depth = true;
    job.activation = detail::kNoActivation;
    EXPECT_EQ(choose(job, h100()), Kernel::kHopperWide);
  }
}

TEST(ChooseKernel, RareQuantisedJobsArePortable) {
  MatmulJob backward = in_packed_layout(job_for(512));
  backward.weights.rows_are_depth = true;
  backward.activation = {};
  MatmulJob standard = in_packed_layout(job_for(512));
  standard.weights.encoding.packed = {};
  MatmulJob straddling = in_fp8(job_for(512));
  straddling.activation = {};
  straddling.width = 96;
  MatmulJob far_apart = in_fp8(job_for(512));
  far_apart.input_rows = ((std::int64_t{1} << 32) / far_apart.depth) + 1;
  for (const MatmulJob& job : {backward, standard, straddling, far_apart}) {
    EXPECT_EQ(choose(job, h100()), Kernel::kPortable);
    EXPECT_THROW(choose(job, h100(), Kernel::kHopperWide), Error);
  }
}

TEST(ChooseKernel, HalfAndTransposedWeightsStayOnHopper) {
  MatmulJob job = job_for(512);
  job.input.dtype = job.weights.dtype = job.output_dtype = DType::kFloat16;
  job.weights.channel_stride = 1;
  job.weights.depth_stride = job.width;
  EXPECT_NE(choose(job, h100()), Kernel::kPortable);
}

TEST(ChooseKernel, WithBitwiseInvarianceTheRowsCannotDecideForTheGeneralKernel) {
  MatmulJob job = job_for(16);
  job.bitwise_invariance = true;
  EXPECT_NE(choose(job, h100()), Kernel::kPortable);
  job.input.data = address(2);
  for (const DeviceInfo& device : {h100(), a100()}) {
    EXPECT_TRUE(throws(ErrorCode::kInvalidArgument, {"aligned to 16 bytes", "bitwise_invariance"},
                       [&] { choose(job, device); }));
  }
  EXPECT_THROW(choose(job, h100(), Kernel::kPortable), Error);
  job.width = 33;
  EXPECT_EQ(choose(job, h100()), Kernel::kPortable);
}

TEST(ChooseKernel, OlderGpusGetThePortableKernel) {
  for (const int tokens : {1, 512, 1 << 20}) {
    EXPECT_EQ(choose(job_for(tokens), a100()), Kernel::kPortable);
  }
  EXPECT_TRUE(throws(ErrorCode::kInapplicable,
                     {"experts", "cuda:0 (portable)", "got hopper_medium"},
                     [] { choose(job_for(1), a100(), Kernel::kHopperMedium); }));
}

TEST(ChooseKernel, TheCpuGetsItsWidestKernel) {
  const DeviceInfo cpu{.kernels = {Kernel::kCpuGeneric, Kernel::kCpuAvx2}};
  EXPECT_EQ(choose(job_for(1), cpu), Kernel::kCpuAvx2);
  EXPECT_EQ(choose(job_for(1), cpu, Kernel::kCpuGeneric), Kernel::kCpuGeneric);
  EXPECT_TRUE(throws(ErrorCode::kInapplicable, {"cpu_generic, cpu_avx2", "got cpu_avx512"},
                     [&] { choose(job_for(1), cpu, Kernel::kCpuAvx512); }));
}

TEST(ChooseKernel, AnApplicableRequestIsHonouredAtAnySize) {
  const DeviceInfo device = h100();
  for (const Kernel kernel : device.kernels) {
    for (const int tokens : {1, 1 << 20})
      EXPECT_EQ(choose(job_for(tokens), device, kernel), kernel);
  }
}

TEST(ChooseKernel, AwkwardJobsFallBackOrAreRefusedWithTheReason) {
  using Spoil = void (*)(MatmulJob&);
  const std::vector<std::pair<std::string_view, Spoil>> cases{
      {"float16 or bfloat16", [](MatmulJob& job) { job.input.dtype = DType::kFloat32; }},
      {"multiples of", [](MatmulJob& job) { job.width = 33; }},
      {"multiples of", [](MatmulJob& job) { job.depth = 257; }},
      {"input", [](MatmulJob& job) { job.input.data = address(2); }},
      {"input", [](MatmulJob& job) { job.input.row_stride += 1; }},
      {"input", [](MatmulJob& job) { job.input.column_stride = 2; }},
      {"weights", [](MatmulJob& job) { job.weights.data = address(8); }},
      {"weights", [](MatmulJob& job) { job.weights.depth_stride = 2; }},
      {"weights", [](MatmulJob& job) { job.weights.expert_stride += 1; }}};
  for (const auto& [reason, spoil] : cases) {
    MatmulJob job = job_for(512);
    spoil(job);
    EXPECT_EQ(choose(job, h100()), Kernel::kPortable) << reason;
    for (const Kernel kernel : kHopperKernels) {
      EXPECT_TRUE(throws(ErrorCode::kInapplicable, {to_string(kernel), reason},
                         [&] { choose(job, h100(), kernel); }));
    }
  }
}

TEST(ChooseKernel, AGpuListsTheFamiliesThatTheBuildHasForIt) {
  const auto listed = [](int capability) {
    DeviceInfo device{.compute_capability = capability};
    detail::gpu::list_kernels(device);
    return std::pair(device.kernels, device.layer_kernels);
  };
  const auto expected = [](const DeviceInfo& device) {
    const bool built = detail::portable::kLaunchers.matmul != nullptr;
    const DeviceInfo& has = built ? device : DeviceInfo{};
    return std::pair(has.kernels, has.layer_kernels);
  };
  const bool with_hopper = detail::sm90::kTileLaunchers.matmul != nullptr;
  EXPECT_EQ(listed(75), expected({}));
  EXPECT_EQ(listed(86), expected(a100()));
  EXPECT_EQ(listed(90), expected(with_hopper ? h100() : a100()));
  EXPECT_EQ(listed(100), expected(a100()));
}

TEST(ChooseKernel, NamesGoBothWays) {
  for (int index = 0; index <= static_cast<int>(Kernel::kHopperToken); ++index) {
    const auto kernel = static_cast<Kernel>(index);
    EXPECT_EQ(kernel_from_string(to_string(kernel)), kernel);
  }
  EXPECT_TRUE(throws(ErrorCode::kInvalidArgument, {"cpu_generic", "got 'fastest'"},
                     [] { kernel_from_string("fastest"); }));
}

}  // namespace
}  // namespace evenmoe::testing
