// The CPU's vector code below the public API, which cannot reach all of it on any one processor.
#include <array>
#include <bit>
#include <cmath>
#include <limits>
#include <numeric>
#include <string>

#include "cpu_support.hpp"
#include "reference.hpp"

namespace evenmoe::testing {
namespace {

constexpr float kNaN = std::numeric_limits<float>::quiet_NaN();

/// Runs one group of `input`'s rows against the one matrix in `weights`.
Floats multiply(const cpu::Routines& routines, const TensorView& input, const TensorView& weights,
                const Activation& activation) {
  const auto rows = static_cast<int>(input.size(0));
  const auto width = static_cast<int>(weights.size(1) / (activation.gated ? 2 : 1));
  detail::Group group{.rows = rows};
  Floats output(input.dtype(), std::int64_t{rows} * width);
  cpu::matmul({.layout = {.groups = &group, .max_groups = 1},
               .max_rows = rows,
               .input = detail::as_matrix(input),
               .weights = {.data = weights.data(),
                           .channel_stride = weights.stride(1),
                           .depth_stride = weights.stride(2),
                           .experts = 1,
                           .dtype = weights.dtype()},
               .activation = activation,
               .output = output.view({rows, width}).data(),
               .output_dtype = input.dtype(),
               .width = width,
               .depth = static_cast<int>(input.size(1)),
               .scratch = matmul_scratch()},
              routines, {});
  return output;
}

/// Passes each of `channels` through the epilogue, as its product with one.
std::vector<double> through_epilogue(const cpu::Routines& routines, const Floats& channels,
                                     int count, const Activation& activation) {
  const TensorView weights = channels.view({1, count, 1});
  Floats one(weights.dtype(), 1);
  one.set(0, 1);
  const Floats output = multiply(routines, one.view({1, 1}), weights, activation);
  return row_of(output.view({1, count / (activation.gated ? 2 : 1)}), 0);
}

struct Shape {
  int rows;
  int channels;
  int depth;
};

void check_product(DType dtype, Shape shape, std::mt19937& engine) {
  const auto [rows, channels, depth] = shape;
  const Floats inputs = Floats::random(dtype, 2 * rows * depth, 1, engine);
  const Floats weights = Floats::random(dtype, 2 * channels * depth, 1, engine);
  const std::array<std::array<int, 3>, 3> all_strides{
      {{depth, 1, 1}, {1, channels, 2}, {2 * depth, 2, 1}}};
  for (const auto& strides : all_strides) {
    const auto [channel_stride, depth_stride, input_stride] = strides;
    SCOPED_TRACE(concat(rows, " x ", channels, " x ", depth, ", weight strides ", channel_stride,
                        " and ", depth_stride));
    const TensorView input = inputs.view({rows, depth}, {2 * depth, input_stride});
    const TensorView matrix = weights.view({1, channels, depth}, {0, channel_stride, depth_stride});
    std::vector<double> expected;
    for (int row = 0; row < rows; ++row) {
      const std::vector<double> sums = project(row_of(input, row), matrix, {}, 0);
      expected.insert(expected.end(), sums.begin(), sums.end());
    }
    // One rounding of the result, after fp32 sums whose errors add up like a random walk.
    const double bound =
        unit_roundoff(dtype) + (2 * std::sqrt(depth) * unit_roundoff(DType::kFloat32));
    for_each_table(dtype, [&](const cpu::Routines& routines) {
      const Floats output = multiply(routines, input, matrix, detail::kNoActivation);
      EXPECT_LE(relative_error(row_of(output.view({1, rows * channels}), 0), expected), bound);
    });
  }
}

TEST(CpuMatmul, IsRightAtTheEdgesOfEveryBlock) {
  std::mt19937 engine(1);
  for (const DType dtype : kFloatTypes) {
    for (int rows = 1; rows <= 2 * cpu::kMaxStreamRows; ++rows) {
      check_product(dtype, {rows, 67, 37}, engine);
    }
    for (const Shape shape : {Shape{1, 1, 1}, Shape{2, 1100, 9}, Shape{3, 70, 2051},
                              Shape{20, 128, 512}, Shape{19, 65, 259}, Shape{300, 330, 5}}) {
      check_product(dtype, shape, engine);
    }
  }
}

TEST(CpuMatmul, ActivationsHaveFloatAccuracy) {
  std::vector<double> points{1e-30, -1e-30, 1e4, -1e4, 1e18, -1e18};
  for (int step = -6400; step <= 6400; ++step) points.push_back(step / 64.0);
  const auto count = static_cast<int>(points.size());
  Floats channels(DType::kFloat32, count);
  for (int index = 0; index < count; ++index)
    channels.set(index, static_cast<float>(points[index]));
  points = row_of(channels.view({1, count}), 0);

  for (const ActivationKind kind :
       {ActivationKind::kSilu, ActivationKind::kGelu, ActivationKind::kGeluTanh,
        ActivationKind::kRelu2, ActivationKind::kSitu}) {
    const Activation activation{.kind = kind, .gated = false};
    for_each_table(DType::kFloat32, [&](const cpu::Routines& routines) {
      const std::vector<double> got = through_epilogue(routines, channels, count, activation);
      for (int index = 0; index < count; ++index) {
        const double expected = unary(activation, points[index]);
        const double scale = std::max(std::abs(expected), std::min(std::abs(points[index]), 1.0));
        ASSERT_NEAR(got[index], expected, 4 * unit_roundoff(DType::kFloat32) * scale)
            << "kind " << static_cast<int>(kind) << " at " << points[index];
      }
    });
  }
}

TEST(CpuMatmul, NanPassesThroughEveryActivationAndTheLimit) {
  for (const DType dtype : kFloatTypes) {
    Floats channels(dtype, 6);
    int index = 0;
    for (const float value : {kNaN, 1.0F, 1.0F, kNaN, 9.0F, -9.0F}) channels.set(index++, value);
    for (int kind = 0; kind <= static_cast<int>(ActivationKind::kIdentity); ++kind) {
      const Activation activation{
          .kind = static_cast<ActivationKind>(kind), .interleaved = true, .limit = 2};
      const double clamped = unary(activation, 2) * -2;
      for_each_table(dtype, [&](const cpu::Routines& routines) {
        const std::vector<double> got = through_epilogue(routines, channels, 6, activation);
        EXPECT_TRUE(std::isnan(got[0]) && std::isnan(got[1])) << "kind " << kind;
        EXPECT_NEAR(got[2], clamped, -4 * unit_roundoff(dtype) * clamped) << "kind " << kind;
      });
    }
  }
}

TEST(CpuElements, EveryTableKeepsEveryHalf) {
  constexpr int kCodes = 1 << 16;
  Floats channels(DType::kFloat16, kCodes);
  const TensorView codes = channels.view({1, kCodes});
  std::iota(codes.data<std::uint16_t>(), codes.data<std::uint16_t>() + kCodes, 0);
  const std::vector<double> expected = row_of(codes, 0);
  for_each_table(DType::kFloat16, [&](const cpu::Routines& routines) {
    const std::vector<double> got =
        through_epilogue(routines, channels, kCodes, detail::kNoActivation);
    for (int code = 0; code < kCodes; ++code) {
      ASSERT_TRUE(std::isnan(expected[code]) ? std::isnan(got[code]) : got[code] == expected[code])
          << code;
    }
  });
}

/// Between each finite code and the next, the midpoint goes to the even one and all else to the
/// nearer. Past the largest, the next is infinity.
template <class T>
void check_rounding(int mantissa_bits, int bias, int infinity) {
  const auto value_of = [&](int code) {
    const int exponent = code >> mantissa_bits;
    const int mantissa = code - (std::max(exponent - 1, 0) << mantissa_bits);
    return std::ldexp(static_cast<double>(mantissa), std::max(exponent, 1) - bias - mantissa_bits);
  };
  const auto code_of = [](float value) { return static_cast<int>(cpu::from_float<T>(value)); };
  for (int code = 0; code < infinity; ++code) {
    ASSERT_EQ(cpu::to_float(static_cast<T>(code)), value_of(code));
    const auto middle = static_cast<float>((value_of(code) + value_of(code + 1)) / 2);
    ASSERT_EQ(code_of(std::nextafter(middle, 0.0F)), code);
    ASSERT_EQ(code_of(middle), code + (code % 2));
    ASSERT_EQ(code_of(-std::nextafter(middle, HUGE_VALF)), 0x8000 + code + 1);
  }
  EXPECT_EQ(code_of(std::numeric_limits<float>::max()), infinity);
  EXPECT_TRUE(std::isnan(cpu::to_float(cpu::from_float<T>(std::bit_cast<float>(0x7F800001U)))));
}

TEST(CpuElements, RoundToNearestEven) {
  check_rounding<cpu::Float16>(10, 15, 0x7C00);
  check_rounding<cpu::BFloat16>(7, 127, 0x7F80);
}

}  // namespace
}  // namespace evenmoe::testing
