// The CPU matmul's terms, outputs, splits and settings, and the jobs before and after it.
#include <bit>

#include "cpu/kernels.hpp"
#include "cpu_problem.hpp"

namespace evenmoe::testing {
namespace {

using detail::Group;

constexpr Storage kBFloat16{DType::kBFloat16};
constexpr Storage kMxfp4{DType::kUInt8, Format::kMxfp4};
constexpr std::array kActivations{detail::kNoActivation, Activation{.limit = 3},
                                  Activation{.interleaved = true, .limit = 3}};

ProblemShape shape_with(const Activation& activation, Storage weights = kBFloat16) {
  return {kBFloat16, weights, {3, 40, 9}, 150, 200, false, activation};
}

const cpu::Routines& widest() {
  return cpu::routines_for(device_info(Device::cpu()).kernels.back(), DType::kBFloat16);
}

/// The clamp hides the size of the sums, but not their error.
double bound_of(const Problem& problem) {
  return problem.bound() * (problem.job.activation.gated ? 8 : 1);
}

float rounded(float value, DType dtype) {
  if (detail::is_fp8(dtype)) return fp8_value(detail::encode_fp8(value, dtype), dtype);
  return cpu::with_float_type(dtype,
                              [&]<class T>(T) { return cpu::to_float(cpu::from_float<T>(value)); });
}

TEST(CpuGeneral, TermsApplyInOrderAndRowsGoToTheirSlots) {
  for (const Activation& activation : kActivations) {
    Problem problem(shape_with(activation));
    problem.add_bias();
    problem.add_terms();
    const std::vector<double> expected = problem.expected();
    for_each_table(DType::kBFloat16, [&](const cpu::Routines& routines) {
      problem.job.output_by_slot = false;
      const std::vector<double> sorted = problem.run(routines);
      EXPECT_LE(relative_error(sorted, expected), bound_of(problem));
      problem.job.output_by_slot = true;
      const std::vector<double> scattered = problem.run(routines);
      const int width = problem.job.width;
      for (int row = 0; row < problem.rows; ++row) {
        ASSERT_TRUE(std::equal(&sorted[row * width], &sorted[row * width] + width,
                               &scattered[problem.job.layout.row_slot[row] * width]));
      }
    });
  }
}

TEST(CpuGeneral, EveryOutputTypeRoundsTheSameSumsAndKeepsThePreActivation) {
  for (const Activation& activation : kActivations) {
    Problem problem(shape_with(activation, kMxfp4));
    problem.add_bias();
    const int channels = problem.job.channels();
    const int count = problem.rows * channels;
    std::vector<float> kept(count);
    problem.job.pre_activation = kept.data();
    const std::vector<double> exact = problem.run(widest());
    const std::vector<double> exact_kept(kept.begin(), kept.end());
    std::vector<double> last = problem.channels(problem.rows - 1);
    const std::vector<double> mixed = last;
    for (int n = 0; activation.interleaved && n < channels; ++n) {
      last[(n % 2 * channels / 2) + (n / 2)] = mixed[n];
    }
    EXPECT_LE(relative_error(std::span(exact_kept).last(channels), last), problem.bound());

    for (const DType dtype : {DType::kFloat16, DType::kBFloat16, DType::kFloat8E4M3,
                              DType::kFloat8E5M2, DType::kFloat8E4M3Fnuz}) {
      problem.job.output_dtype = dtype;
      const auto round = [&](std::vector<double> values) {
        for (double& value : values) value = rounded(static_cast<float>(value), dtype);
        return values;
      };
      EXPECT_TRUE(problem.run(widest()) == round(exact)) << to_string(dtype);
      EXPECT_TRUE(Problem::values_of(kept.data(), dtype, count) == round(exact_kept));
    }
  }
}

TEST(CpuGeneral, TheEncoderScalesSaturatesAndReports) {
  Problem problem(shape_with(detail::kNoActivation));
  const std::vector<double> exact = problem.run(widest());
  float amax = 0;
  std::uint32_t all_bits = 0;
  for (const double value : exact) {
    amax = std::max(amax, std::abs(static_cast<float>(value)));
    all_bits ^= std::bit_cast<std::uint32_t>(static_cast<float>(value));
  }
  for (const auto& [dtype, largest] :
       {std::pair{DType::kFloat8E4M3, 448.0F}, std::pair{DType::kFloat16, 65472.0F}}) {
    const float expected = amax / largest / 2;
    float actual = 0;
    std::uint32_t checksum = 0;
    problem.job.output_dtype = dtype;
    problem.job.encoder = {.expected_scale = &expected,
                           .actual_scale = &actual,
                           .checksum = &checksum,
                           .saturate = true};
    const std::vector<double> got = problem.run(widest(), 2);
    for (std::size_t at = 0; at < got.size(); ++at) {
      const float scaled = static_cast<float>(exact[at]) * (1 / expected);
      ASSERT_EQ(got[at], rounded(std::clamp(scaled, -largest, largest), dtype));
    }
    EXPECT_EQ(actual, std::fma(amax, 1 / largest, 1e-30F));
    EXPECT_EQ(checksum, all_bits);

    actual = 1e9F;
    problem.run(widest(), 2);
    EXPECT_EQ(actual, 1e9F);
    problem.job.terms.alpha = NAN;
    EXPECT_TRUE(std::isnan(problem.run(widest(), 2).front()));
    EXPECT_EQ(actual, HUGE_VALF);
    problem.job.terms.alpha = 1;
  }
}

TEST(CpuGeneral, AnMxOutputHasTheLeastScaleThatHoldsEachBlock) {
  Problem problem(shape_with(Activation{.interleaved = true}));
  const std::vector<double> exact = problem.run(widest());
  const int width = problem.job.width;
  const int blocks = detail::ceil_div(width, 32);
  std::vector<std::uint8_t> scales(static_cast<std::size_t>(problem.rows) * blocks);
  problem.job.output_dtype = DType::kFloat8E4M3;
  problem.job.encoder.mx_scales = scales.data();
  problem.job.tuning.epilogue_subtile = 4;
  const std::vector<double> got = problem.run(widest());
  for (int block = 0; block < std::ssize(scales); ++block) {
    const int column = block % blocks * 32;
    const int first = (block / blocks * width) + column;
    const double scale = mx_scale_value(scales[block]);
    double amax = 0;
    for (int at = first; at < first + std::min(32, width - column); ++at) {
      amax = std::max(amax, std::abs(exact[at] / scale));
      ASSERT_EQ(got[at], rounded(static_cast<float>(exact[at] / scale), DType::kFloat8E4M3));
    }
    ASSERT_TRUE(amax > 224 && amax <= 448) << block;
  }
}

TEST(CpuGeneral, SettingsChangeOnlyRoundingAndThreadsChangeNothing) {
  for (const Storage weights : {kBFloat16, kMxfp4}) {
    Problem problem(shape_with(Activation{.limit = 3}, weights));
    const std::vector<double> expected = problem.expected();
    for (const Tuning& tuning :
         {Tuning{}, Tuning{.block_m = 16, .block_k = 32, .epilogue_subtile = 4},
          Tuning{.block_k = 64, .epilogue_subtile = 2, .persistent = true},
          Tuning{.block_m = 32, .block_k = 128, .persistent = false},
          Tuning{.block_m = 128, .persistent = true, .idle_sms = 1}, Tuning{.idle_sms = 1000}}) {
      problem.job.tuning = tuning;
      for_each_table(DType::kBFloat16, [&](const cpu::Routines& routines) {
        const std::vector<double> alone = problem.run(routines);
        EXPECT_LE(relative_error(alone, expected), bound_of(problem));
        EXPECT_TRUE(problem.run(routines, 3) == alone);
      });
    }
  }
}

TEST(CpuGeneral, WithAFixedTileHeightARowDoesNotDependOnItsGroup) {
  for (const Storage weights : {kBFloat16, kMxfp4}) {
    Problem problem({kBFloat16, weights, {37}, 70, 300});
    problem.job.tuning.block_m = 16;
    for_each_table(DType::kBFloat16, [&](const cpu::Routines& routines) {
      Group& group = *problem.job.layout.groups;
      group = {.rows = 37};
      const std::vector<double> crowd = problem.run(routines);
      group = {.first_row = 36, .rows = 1};
      const std::vector<double> alone = problem.run(routines);
      EXPECT_TRUE(std::equal(alone.end() - 70, alone.end(), crowd.end() - 70));
    });
  }
}

/// Runs a FinishJob on an output whose every row is NaN at first.
std::vector<double> finish(const detail::MatmulJob& matmul, int top_k, int rows,
                           detail::OutputEncoder encoder = {}) {
  const Floats out(matmul.output_dtype, rows * matmul.width);
  void* data = out.view({rows, matmul.width}).data();
  cpu::run(
      detail::FinishJob{
          .matmul = matmul, .top_k = top_k, .rows = rows, .out = data, .encoder = encoder},
      {});
  return Problem::values_of(data, matmul.output_dtype, rows * matmul.width);
}

/// Token 0 has no row, and token 1 one.
std::vector<std::int32_t> slot_rows(const Problem& problem) {
  std::vector<std::int32_t> slot_row(problem.rows);
  std::iota(slot_row.rbegin(), slot_row.rend(), 0);
  std::fill_n(slot_row.begin(), 3, -1);
  return slot_row;
}

std::vector<double> sums_of_two(const std::vector<double>& rows,
                                const std::vector<std::int32_t>& slot_row, int width) {
  std::vector<double> sums(rows.size() / 2);
  for (int slot = 0; slot < std::ssize(slot_row); ++slot) {
    for (int n = 0; slot_row[slot] >= 0 && n < width; ++n) {
      sums[(slot / 2 * width) + n] += rows[(slot_row[slot] * width) + n];
    }
  }
  return sums;
}

TEST(CpuGeneral, SplitsAddUpToTheWholeWithTheBiasCountedOnce) {
  for (const Activation& activation : kActivations) {
    for (const Storage weights : {kBFloat16, kMxfp4, {DType::kFloat8E4M3, Format::kFp8Block}}) {
      Problem problem({kBFloat16, weights, {2, 10}, 530, 170, false, activation});
      problem.add_bias();
      problem.add_terms();
      detail::MatmulJob& job = problem.job;
      const std::vector<double> expected = problem.expected();
      std::vector<std::int32_t> slot_row = slot_rows(problem);
      job.layout.slot_row = slot_row.data();
      for (const int splits : {1, 2, 9}) {
        std::vector<float> partials(
            static_cast<std::size_t>(splits) * job.max_rows * job.channels(), NAN);
        job.partials = partials.data();
        job.splits = splits;
        EXPECT_TRUE(std::isnan(problem.run(widest(), 2).front()));
        const std::vector<double> rows = finish(job, 0, job.max_rows);
        EXPECT_LE(relative_error(rows, expected), bound_of(problem));
        EXPECT_TRUE(std::isnan(rows.back()));
        EXPECT_LE(relative_error(finish(job, 2, problem.rows / 2),
                                 sums_of_two(expected, slot_row, job.width)),
                  bound_of(problem));
      }
    }
  }
}

TEST(CpuGeneral, FinishSumsRoundedRowsWithTheirScales) {
  for (const bool mx : {false, true}) {
    for (const bool by_slot : {false, true}) {
      Problem problem(shape_with(detail::kNoActivation));
      detail::MatmulJob& job = problem.job;
      const int blocks = detail::ceil_div(job.width, 32);
      std::vector<std::uint8_t> scales(static_cast<std::size_t>(problem.rows) * blocks);
      const float scale = 0.25F;
      job.output_dtype = DType::kFloat8E4M3;
      job.encoder = {.expected_scale = mx ? nullptr : &scale,
                     .mx_scales = mx ? scales.data() : nullptr};
      std::vector<double> rows = problem.run(widest());
      for (int at = 0; at < std::ssize(rows); ++at) {
        rows[at] *=
            mx ? mx_scale_value(scales[(at / job.width * blocks) + (at % job.width / 32)]) : scale;
      }
      std::vector<std::int32_t> slot_row = slot_rows(problem);
      std::vector<double> expected = sums_of_two(rows, slot_row, job.width);
      for (double& value : expected)
        value = rounded(static_cast<float>(value / scale), job.output_dtype);

      job.layout.slot_row = slot_row.data();
      job.output_by_slot = by_slot;
      problem.run(widest());
      EXPECT_TRUE(finish(job, 2, problem.rows / 2, {.expected_scale = &scale}) == expected);
    }
  }
}

TEST(CpuGeneral, FinishInPlaceOnlyZeroesTheRowsOfNoSlot) {
  Problem problem(shape_with(detail::kNoActivation));
  detail::MatmulJob& job = problem.job;
  std::vector<std::int32_t> slot_row = slot_rows(problem);
  job.layout.slot_row = slot_row.data();
  job.output_by_slot = true;
  std::vector<double> expected = problem.run(widest());
  std::fill_n(expected.begin(), 3 * job.width, 0);
  cpu::run(detail::FinishJob{.matmul = job, .top_k = 1, .rows = problem.rows, .out = job.output},
           {});
  EXPECT_TRUE(Problem::values_of(job.output, job.output_dtype, problem.rows * job.width) ==
              expected);
}

TEST(CpuGeneral, GroupsClampWhatTheCallerGives) {
  constexpr std::int64_t kHuge = std::int64_t{1} << 40;
  std::vector<std::int64_t> ends{-5, 2, 1, 3, kHuge, 2};
  std::vector<std::int64_t> table{-1, kHuge, 3, 2, 4};
  const auto column = [](std::vector<std::int64_t>& values) {
    return detail::Matrix{.data = values.data(), .row_stride = 1, .dtype = DType::kInt64};
  };
  std::vector<Group> groups(4);
  std::vector<std::int32_t> row_slot(5);
  std::vector<std::int32_t> slot_row(4);
  std::array<std::uint32_t, detail::kClaimCounters> claims{7, 7};
  const auto spans = [&] {
    std::vector<int> all;
    for (const Group& group : groups)
      all.insert(all.end(), {group.first_row, group.rows, group.weight_index});
    return all;
  };
  detail::GroupsJob job{.ends = column(ends),
                        .experts = 6,
                        .max_rows = 5,
                        .row_slot = column(table),
                        .slot_row = column(table),
                        .slots = 4,
                        .layout = {.groups = groups.data(),
                                   .row_slot = row_slot.data(),
                                   .slot_row = slot_row.data(),
                                   .claims = claims.data(),
                                   .max_groups = 4}};
  cpu::run(job, {});
  EXPECT_EQ(spans(), (std::vector{0, 2, 1, 2, 1, 3, 3, 2, 4, 5, 0, 0}));
  EXPECT_EQ(row_slot, (std::vector{0, 3, 3, 2, 3}));
  EXPECT_EQ(slot_row, (std::vector{-1, -1, 3, 2}));
  EXPECT_EQ(claims[0] + claims[1], 0U);

  job.ends = job.slot_row = {};
  job.experts = 3;
  cpu::run(job, {});
  EXPECT_EQ(spans(), (std::vector{0, 1, 0, 1, 1, 1, 2, 1, 2, 3, 0, 0}));
  EXPECT_EQ(slot_row, (std::vector{0, 1, 2, -1}));
}

}  // namespace
}  // namespace evenmoe::testing
