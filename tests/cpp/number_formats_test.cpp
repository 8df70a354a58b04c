// Every code and every tie of core/formats/numbers.hpp, and every bit and byte of
// core/formats/packed_layout.hpp.
#include "number_formats.hpp"

#include <algorithm>
#include <bit>
#include <limits>

#include "core/formats/numbers.hpp"
#include "core/formats/packed_layout.hpp"
#include "support.hpp"

namespace evenmoe::testing {
namespace {

namespace packed = detail::packed;
using detail::encode_fp4;
using detail::encode_fp8;
using detail::encode_mx_scale;

constexpr float kLargest = std::numeric_limits<float>::max();

float below(float value) { return std::nextafter(value, 0.0F); }
float above(float value) { return std::nextafter(value, HUGE_VALF); }

TEST(NumberFormats, EveryCodeDecodes) {
  for (int code = 0; code < 256; ++code) {
    for (const DType dtype : kFp8Types) {
      EXPECT_PRED2(same, detail::decode_fp8(code, dtype), fp8_value(code, dtype)) << code;
      const auto byte = static_cast<std::uint8_t>(code);
      EXPECT_PRED2(same, detail::read_float(&byte, dtype, 0), fp8_value(code, dtype)) << code;
    }
    EXPECT_PRED2(same, detail::decode_mx_scale(code), mx_scale_value(code)) << code;
    EXPECT_PRED2(same, detail::decode_fp4(code % 16), fp4_value(code % 16)) << code;
  }
  for (int code = 0; code < 1 << 16; ++code) {
    auto half = static_cast<std::uint16_t>(code);
    for (const DType dtype : {DType::kFloat16, DType::kBFloat16}) {
      ASSERT_PRED2(same, detail::read_float(&half, dtype, 0),
                   detail::cpu::float_at({.data = &half, .dtype = dtype}, 0));
    }
  }
}

TEST(NumberFormats, Fp8RoundsToNearestEvenAndSaturates) {
  for (const DType dtype : kFp8Types) {
    SCOPED_TRACE(to_string(dtype));
    const auto expect = [&](float value, int code) {
      EXPECT_EQ(encode_fp8(value, dtype), code) << value;
      const bool no_sign = code == 0 && dtype == DType::kFloat8E4M3Fnuz;
      EXPECT_EQ(encode_fp8(-value, dtype), no_sign ? 0 : code + 128) << -value;
    };
    const int last = last_fp8_code(dtype);
    for (int code = 0; code < last; ++code) {
      const auto value = static_cast<float>(fp8_value(code, dtype));
      const auto middle = static_cast<float>((value + fp8_value(code + 1, dtype)) / 2);
      for (const float near : {below(value), value, above(value), below(middle)})
        expect(near, code);
      expect(middle, code + (code % 2));
      expect(above(middle), code + 1);
    }
    const auto top = static_cast<float>(fp8_value(last, dtype));
    EXPECT_EQ(detail::fp8_traits(dtype).largest, top);
    for (const float value : {top, above(top), 1.25F * top, kLargest, HUGE_VALF})
      expect(value, last);
    for (const float nan : {NAN, -NAN, std::bit_cast<float>(0x7F800001U)}) {
      EXPECT_TRUE(std::isnan(fp8_value(encode_fp8(nan, dtype), dtype)));
    }
  }
}

TEST(NumberFormats, Fp4TiesGoAwayFromZero) {
  const auto expect = [](float value, int code) {
    EXPECT_EQ(encode_fp4(value), code) << value;
    EXPECT_EQ(encode_fp4(-value), code + 8) << -value;
  };
  for (int code = 0; code < 7; ++code) {
    const auto value = static_cast<float>(fp4_value(code));
    const auto middle = static_cast<float>((value + fp4_value(code + 1)) / 2);
    for (const float near : {below(value), value, above(value), below(middle)}) expect(near, code);
    expect(middle, code + 1);
    expect(above(middle), code + 1);
  }
  for (const float value : {6.0F, 7.0F, 8.0F, kLargest, HUGE_VALF, NAN}) expect(value, 7);
}

TEST(NumberFormats, MxScalesAreThePowersOfTwoAroundTheQuotient) {
  for (const float largest : {6.0F, 448.0F, 57344.0F}) {
    for (int byte = 2; largest * mx_scale_value(byte) <= kLargest; ++byte) {
      const auto amax = static_cast<float>(largest * mx_scale_value(byte));
      for (const bool up : {false, true}) {
        EXPECT_EQ(encode_mx_scale(amax, largest, up), byte);
        EXPECT_EQ(encode_mx_scale(above(amax), largest, up), up ? byte + 1 : byte);
        EXPECT_EQ(encode_mx_scale(below(amax), largest, up), up ? byte : byte - 1);
      }
    }
    EXPECT_EQ(encode_mx_scale(0, largest, true), 0);
    EXPECT_EQ(encode_mx_scale(HUGE_VALF, largest, false), 255);
    EXPECT_EQ(encode_mx_scale(NAN, largest, true), 255);
  }
  EXPECT_EQ(detail::mx_multiplier(0), 0);
  for (int byte = 1; byte < 255; ++byte) {
    EXPECT_EQ(detail::mx_multiplier(byte), 1 / mx_scale_value(byte)) << byte;
  }
}

TEST(NumberFormats, AnFp8ScaleDividesAsADivisionDoes) {
  std::mt19937 engine(1);
  std::uniform_real_distribution<float> uniform(-1, 1);
  for (int trial = 0; trial < 100000; ++trial) {
    const float amax = std::exp2(60 * uniform(engine));
    const float number = amax * uniform(engine);
    const detail::Fp8Scale scale(amax, 448);
    ASSERT_EQ(scale.value(), amax / 448);
    ASSERT_EQ(scale.divide(number), number / scale.value()) << number << " of " << amax;
  }
  EXPECT_EQ(detail::Fp8Scale(0, 448).value(), std::numeric_limits<float>::min());
  EXPECT_EQ(detail::Fp8Scale(0, 448).divide(0), 0);
}

/// Every combination of codes in the two columns of a part, among every code in all other columns.
TEST(PackedLayout, AWordExpandsToItsValuesInBfloat16) {
  for (int part = 0; part < 4; ++part) {
    for (int codes = 0; codes < 16 * 16 * 16; ++codes) {
      const auto code_at = [&](int column) {
        return column / 8 == part ? (codes >> (4 * (column % 2))) % 16 : codes / 256;
      };
      std::uint32_t word = 0;
      for (const int column : {0, 1, 8, 9, 16, 17, 24, 25}) {
        const std::uint32_t bits = packed::place(code_at(column), column);
        ASSERT_EQ(word & bits, 0U);
        word |= bits;
      }
      for (const int side : {0, 1}) {
        const int column = (8 * part) + side;
        const auto value = std::bit_cast<float>(packed::expand(word, part) >> (16 * side) << 16);
        ASSERT_PRED2(same, std::ldexp(double{value}, 126), fp4_value(code_at(column)));
        for (int lane = 0; lane < 4; ++lane) {
          ASSERT_EQ(packed::code_in(word, column + (2 * lane)), code_at(column));
        }
      }
    }
  }
}

TEST(PackedLayout, EveryByteHasOneUse) {
  const packed::Layout layout(70, 130);
  ASSERT_EQ(layout.bytes(), (96 * 192 / 2) + (96 * 192 / 32) + 96);
  std::vector<std::uint8_t> used(layout.bytes());
  const auto take = [&](std::int64_t byte, std::uint8_t bits) {
    EXPECT_EQ(used.at(byte) & bits, 0) << byte;
    used.at(byte) |= bits;
  };
  for (int row = 0; row < 96; ++row) {
    take(layout.row_entry(row), 0xFF);
    for (int column = 0; column < 192; ++column) {
      if (column % 32 == 0) take(layout.scale(row, column), 0xFF);
      ASSERT_EQ(layout.scale(row, column), layout.scale(row, column - (column % 32)));
      ASSERT_EQ(layout.word(row, column) % 4, 0);
      for (int byte = 0; byte < 4; ++byte) {
        const std::uint32_t bits = packed::place(7, column % 32) | packed::place(10, column % 32);
        take(layout.word(row, column) + byte, bits >> (8 * byte));
      }
    }
  }
  EXPECT_EQ(std::ranges::count(used, 0xFF), layout.bytes());
}

TEST(PackedLayout, StoredScalesAndTheRowsFactorGiveBackEveryScale) {
  for (int top = 0; top < 255; ++top) {
    for (int scale = 0; scale <= top; ++scale) {
      const int stored = scale + packed::scale_offset(top);
      ASSERT_TRUE(stored >= 0 && stored < 255) << scale << " under " << top;
      ASSERT_EQ(0x1p-126 * mx_scale_value(stored) * packed::row_factor(top), mx_scale_value(scale));
    }
  }
  EXPECT_EQ(packed::scale_offset(255), 0);
  EXPECT_TRUE(std::isnan(packed::row_factor(255)));
}

}  // namespace
}  // namespace evenmoe::testing
