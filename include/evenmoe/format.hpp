// The quantised formats. Every shape, check, decoder and the Python package read kFormats, so a new
// format is a row of it and, if its element type is new too, a decoder for each kernel family.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <span>
#include <string_view>

#include "evenmoe/tensor.hpp"

namespace evenmoe {

/// In the order of kFormats.
enum class Format : std::uint8_t {
  kNone,  ///< Floats, or fp8 without a scale.
  kMxfp4,
  kMxfp8,
  kMxfp8E5M2,
  kFp8,
  kFp8Block,
  kFp8Row,
  kFp8Channel,
  kInt8Channel,
  kFp8BlockG64,
  kFp8BlockG32,
  kInt4,
  kInt4G64,
  kInt4G32,
  kNvfp4,
};

/// What a format's elements are.
struct ElementTraits {
  std::span<const DType> dtypes;  ///< Those that may hold them. The first is the usual one.
  int packing = 1;                ///< Elements in one of that type, from its low bits up.
};

namespace elements {

// NOLINTBEGIN(modernize-avoid-c-style-cast): clang spells a substituted enumerator as a cast.
template <DType... kTypes>
inline constexpr std::array kOneOf{kTypes...};
// NOLINTEND(modernize-avoid-c-style-cast)

inline constexpr ElementTraits kE2M1{.dtypes = kOneOf<DType::kUInt8>, .packing = 2};
/// From 0 to 15. An element stands for itself less its block's zero point, or less 8 without any.
inline constexpr ElementTraits kUInt4{.dtypes = kOneOf<DType::kUInt8>, .packing = 2};
inline constexpr ElementTraits kE4M3{.dtypes = kOneOf<DType::kFloat8E4M3>};
inline constexpr ElementTraits kE5M2{.dtypes = kOneOf<DType::kFloat8E5M2>};
inline constexpr ElementTraits kInt8{.dtypes = kOneOf<DType::kInt8>};
inline constexpr ElementTraits kAnyFp8{
    .dtypes = kOneOf<DType::kFloat8E4M3, DType::kFloat8E5M2, DType::kFloat8E4M3Fnuz>};
inline constexpr ElementTraits kAnyFloat{
    .dtypes = kOneOf<DType::kFloat32, DType::kFloat16, DType::kBFloat16, DType::kFloat8E4M3,
                     DType::kFloat8E5M2, DType::kFloat8E4M3Fnuz>};

}  // namespace elements

/// The types that a format's scales may have. The first is the usual one.
namespace scales {

/// A uint8 b stands for 2^(b - 127), or NaN if 255.
inline constexpr std::span<const DType> kE8M0 = elements::kOneOf<DType::kUInt8>;
inline constexpr std::span<const DType> kE4M3 = elements::kOneOf<DType::kFloat8E4M3>;
inline constexpr std::span<const DType> kFp32 = elements::kOneOf<DType::kFloat32>;
inline constexpr std::span<const DType> kAnyFloat =
    elements::kOneOf<DType::kBFloat16, DType::kFloat16, DType::kFloat32>;

}  // namespace scales

/// What a format has beside its elements and their scales.
enum class Extra : std::uint8_t {
  kNone,
  kZeros,         ///< Optional: a uint8 zero point for each scale.
  kGlobalScales,  ///< A float32 for each row, [E, N, 1], which multiplies the row's scales.
};

struct MatrixShape {
  std::int64_t rows = 0;
  std::int64_t columns = 0;
};

/// As a block's extent: all of the matrix's rows, or all of its columns.
inline constexpr std::int64_t kWholeAxis = 0;

/// A value is its element times the scale of its block. For [E, N, K] values the elements are
/// [E, N, K / packing], and the scales [E, scales_shape({N, K})]. Blocks at the edges may be short.
struct FormatTraits {
  Format format;
  std::string_view name;  ///< One that ends in "_g32" is another's with groups of 32.
  ElementTraits element;
  std::span<const DType> scale_dtypes;
  MatrixShape block;
  Extra extra = Extra::kNone;

  [[nodiscard]] constexpr bool is_mx() const { return scale_dtypes[0] == DType::kUInt8; }
  /// Whether to_fast_layout() takes it, unless its scales are float32.
  [[nodiscard]] constexpr bool has_fast_layout() const { return element.packing == 2; }
  /// Whether a matmul rounds each value to its input's type, as dequantize() would. Other formats'
  /// products are exact.
  [[nodiscard]] constexpr bool rounds_values() const {
    return extra == Extra::kZeros || block.rows == 32 || block.rows == 64;
  }
  /// Such scales are [E], or [1] for all matrices.
  [[nodiscard]] constexpr bool one_scale_a_matrix() const {
    return block.rows == kWholeAxis && block.columns == kWholeAxis;
  }
  /// Whether the transposes of the elements and the scales are in this format too.
  [[nodiscard]] constexpr bool is_transposable() const { return block.rows == block.columns; }

  [[nodiscard]] constexpr MatrixShape scales_shape(MatrixShape values) const {
    const auto blocks = [](std::int64_t size, std::int64_t extent) {
      return extent == kWholeAxis ? 1 : (size + extent - 1) / extent;
    };
    return {.rows = blocks(values.rows, block.rows),
            .columns = blocks(values.columns, block.columns)};
  }
};

// clang-format off
inline constexpr auto kFormats = std::to_array<FormatTraits>({
  // format              name             element              scales             block (N, K)
  {Format::kNone,        "none",          elements::kAnyFloat, scales::kFp32,     {kWholeAxis, kWholeAxis}},
  {Format::kMxfp4,       "mxfp4",         elements::kE2M1,     scales::kE8M0,     {1, 32}},
  {Format::kMxfp8,       "mxfp8",         elements::kE4M3,     scales::kE8M0,     {1, 32}},
  {Format::kMxfp8E5M2,   "mxfp8_e5m2",    elements::kE5M2,     scales::kE8M0,     {1, 32}},
  {Format::kFp8,         "fp8",           elements::kAnyFp8,   scales::kFp32,     {kWholeAxis, kWholeAxis}},
  {Format::kFp8Block,    "fp8_block",     elements::kE4M3,     scales::kFp32,     {128, 128}},
  {Format::kFp8Row,      "fp8_row",       elements::kE4M3,     scales::kFp32,     {1, 128}},
  {Format::kFp8Channel,  "fp8_channel",   elements::kE4M3,     scales::kFp32,     {1, kWholeAxis}},
  {Format::kInt8Channel, "int8_channel",  elements::kInt8,     scales::kFp32,     {1, kWholeAxis}},
  {Format::kFp8BlockG64, "fp8_block_g64", elements::kE4M3,     scales::kFp32,     {64, 64}},
  {Format::kFp8BlockG32, "fp8_block_g32", elements::kE4M3,     scales::kFp32,     {32, 32}},
  {Format::kInt4,        "int4",          elements::kUInt4,    scales::kAnyFloat, {1, 128}, Extra::kZeros},
  {Format::kInt4G64,     "int4_g64",      elements::kUInt4,    scales::kAnyFloat, {1, 64},  Extra::kZeros},
  {Format::kInt4G32,     "int4_g32",      elements::kUInt4,    scales::kAnyFloat, {1, 32},  Extra::kZeros},
  {Format::kNvfp4,       "nvfp4",         elements::kE2M1,     scales::kE4M3,     {1, 16},  Extra::kGlobalScales},
});
// clang-format on

/// For one of Format's enumerators.
constexpr const FormatTraits& traits_of(Format format) {
  return kFormats.at(static_cast<std::size_t>(format));
}

/// "mxfp4", "fp8_block" and so on.
constexpr std::string_view to_string(Format format) {
  return static_cast<std::size_t>(format) < kFormats.size() ? traits_of(format).name
                                                            : "an unknown format";
}

}  // namespace evenmoe
