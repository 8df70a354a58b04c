// What only C++ callers can ask of the conversions. The Python tests check their bytes.
#include "evenmoe/quantize.hpp"

#include "support.hpp"

namespace evenmoe::testing {
namespace {

constexpr ErrorCode kInvalid = ErrorCode::kInvalidArgument;

/// Room for one matrix in an MX format, as quantized_shapes() asks.
struct MxMatrix {
  MxMatrix(Format format, DType dtype, MatrixShape shape) {
    const auto [of_data, of_scales] = quantized_shapes(format, shape);
    data.resize(of_data.rows * of_data.columns);
    scales.resize(of_scales.rows * of_scales.columns);
    operand = {{data.data(), dtype, {of_data.rows, of_data.columns}},
               format,
               {scales.data(), DType::kUInt8, {of_scales.rows, of_scales.columns}}};
  }

  std::vector<std::uint8_t> data;
  std::vector<std::uint8_t> scales;
  Operand operand;
};

TEST(Quantize, Int4KeepsItsZeroPointsInTheFastLayout) {
  constexpr MatrixShape kShape{.rows = 3, .columns = 40};
  Floats values(DType::kFloat32, 120);
  // Each group spans -2 to 5.5, in steps of a half.
  const auto value_at = [](int index) { return index % 2 == 0 ? -2.0F : 5.5F; };
  for (int index = 0; index < 120; ++index) values.set(index, value_at(index));
  std::vector<std::uint8_t> data(60);
  std::vector<std::uint8_t> zeros(6);
  const Floats scales(DType::kBFloat16, 6);
  Operand standard({data.data(), DType::kUInt8, {3, 20}}, Format::kInt4G32, scales.view({3, 2}));
  standard.zeros = TensorView(zeros.data(), DType::kUInt8, {3, 2});
  quantize(values.view({3, 40}), standard);
  EXPECT_EQ(zeros, std::vector<std::uint8_t>(6, 4));

  std::vector<std::uint8_t> memory(fast_layout_bytes(kShape, standard.fast_contents()));
  const TensorView bytes(memory.data(), DType::kUInt8, {1, std::ssize(memory)});
  to_fast_layout(standard, bytes);
  const Operand fast = Operand::in_fast_layout(bytes, kShape, standard.fast_contents());
  const Floats decoded(DType::kFloat32, 120);
  const TensorView out = decoded.view({3, 40});
  dequantize(fast, out);
  for (int index = 0; index < 120; ++index)
    EXPECT_EQ(element(out, index / 40, index % 40), value_at(index));

  standard.zeros.reset();
  EXPECT_TRUE(throws(kInvalid, {"from_fast_layout: ", "bfloat16 scales and zeros, got"},
                     [&] { from_fast_layout(fast, standard); }));
}

TEST(Quantize, AMatrixGoesThroughTheFastLayoutAndOutTransposed) {
  constexpr MatrixShape kShape{.rows = 5, .columns = 70};
  constexpr std::array kExact{-6.0F, 0.5F, 0.0F, 3.0F, -1.5F};
  Floats values(DType::kBFloat16, 350);
  for (int index = 0; index < 350; ++index) values.set(index, 8 * kExact.at(index % 5));
  const MxMatrix first(Format::kMxfp4, DType::kUInt8, kShape);
  quantize(values.view({5, 70}), first.operand);

  std::vector<std::uint8_t> memory(fast_layout_bytes(kShape));
  const TensorView bytes(memory.data(), DType::kUInt8, {1, std::ssize(memory)});
  to_fast_layout(first.operand, bytes);
  const Operand fast = Operand::in_fast_layout(bytes, kShape);
  const MxMatrix second(Format::kMxfp4, DType::kUInt8, kShape);
  from_fast_layout(fast, second.operand);
  EXPECT_EQ(second.data, first.data);
  EXPECT_EQ(second.scales, first.scales);

  const Floats decoded(DType::kFloat32, 350);
  const TensorView out = decoded.view({5, 70}, {1, 5});
  dequantize(fast, out);
  for (int index = 0; index < 350; ++index)
    EXPECT_EQ(element(out, index / 70, index % 70), 8 * kExact.at(index % 5));
}

TEST(Quantize, OneFp8ScaleCoversAllMatrices) {
  Floats values(DType::kFloat32, 2);
  values.set(0, 2);
  values.set(1, -896);
  std::array<std::uint8_t, 2> codes{};
  std::array<float, 2> scales{};
  const Operand out({codes.data(), DType::kFloat8E4M3, {2, 1, 1}}, Format::kFp8,
                    {scales.data(), DType::kFloat32, {1}});
  EXPECT_TRUE(throws(kInvalid, {"quantize: ", "workspace"},
                     [&] { quantize(values.view({2, 1, 1}), out); }));
  std::vector<std::byte> memory(quantize_workspace_bytes(Format::kFp8, 2), std::byte{0x7F});
  quantize(values.view({2, 1, 1}), out, {}, {.data = memory.data(), .bytes = memory.size()});
  EXPECT_EQ(scales, (std::array{2.0F, 0.0F}));
  EXPECT_EQ(codes, (std::array<std::uint8_t, 2>{0x38, 0xFE}));
}

TEST(Quantize, RefusesWrongOutputs) {
  const Floats values(DType::kFloat32, 128);
  const TensorView matrix = values.view({2, 64});
  const MxMatrix narrow(Format::kMxfp8, DType::kFloat8E4M3, {.rows = 2, .columns = 32});
  const MxMatrix fp4(Format::kMxfp4, DType::kUInt8, {.rows = 2, .columns = 64});
  const TensorView few(fp4.data.data(), DType::kUInt8, {1, 64});
  EXPECT_TRUE(throws(kInvalid, {"quantize: ", "out to have shape [N=2, K=64], got [2, 32]"},
                     [&] { quantize(matrix, narrow.operand); }));
  EXPECT_TRUE(throws(kInvalid, {"out to have a format"}, [&] { quantize(matrix, matrix); }));
  EXPECT_TRUE(throws(kInvalid, {"dequantize: ", "do not overlap"},
                     [&] { dequantize(fp4.operand, values.view({2, 64}, {0, 1})); }));
  EXPECT_TRUE(throws(kInvalid, {"to_fast_layout: ", "be mxfp4, int4, ", " or nvfp4, got mxfp8"},
                     [&] { to_fast_layout(narrow.operand, few); }));
  EXPECT_TRUE(throws(kInvalid, {"to_fast_layout: ", "bytes=", "got [1, 64]"},
                     [&] { to_fast_layout(fp4.operand, few); }));
  EXPECT_TRUE(throws(kInvalid, {"from_fast_layout: ", "got the standard one"},
                     [&] { from_fast_layout(fp4.operand, fp4.operand); }));
  EXPECT_TRUE(throws(kInvalid, {"even number of columns for mxfp4, got 3"},
                     [] { quantized_shapes(Format::kMxfp4, {.rows = 1, .columns = 3}); }));
}

}  // namespace
}  // namespace evenmoe::testing
