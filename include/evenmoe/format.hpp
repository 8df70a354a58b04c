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
inline constexpr ElementTraits kE4M3{.dtypes = kOneOf<DType::kFloat8E4M3>};
inline constexpr ElementTraits kE5M2{.dtypes = kOneOf<DType::kFloat8E5M2>};
inline constexpr ElementTraits kInt8{.dtypes = kOneOf<DType::kInt8>};
inline constexpr ElementTraits kAnyFp8{
    .dtypes = kOneOf<DType::kFloat8E4M3, DType::kFloat8E5M2, DType::kFloat8E4M3Fnuz>};
inline constexpr ElementTraits kAnyFloat{
    .dtypes = kOneOf<DType::kFloat32, DType::kFloat16, DType::kBFloat16, DType::kFloat8E4M3,
                     DType::kFloat8E5M2, DType::kFloat8E4M3Fnuz>};

}  // namespace elements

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
  std::string_view name;
  ElementTraits element;
  /// A uint8 b is e8m0: it stands for 2^(b - 127), or NaN if 255.
  DType scale_dtype;
  MatrixShape block;
  /// Whether to_fast_layout() takes it. All have the standard layout.
  bool has_fast_layout = false;

  [[nodiscard]] constexpr bool is_mx() const { return scale_dtype == DType::kUInt8; }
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
  // format              name            element              scale            block (N, K), fast layout
  {Format::kNone,        "none",         elements::kAnyFloat, DType::kFloat32, {kWholeAxis, kWholeAxis}},
  {Format::kMxfp4,       "mxfp4",        elements::kE2M1,     DType::kUInt8,   {1, 32}, true},
  {Format::kMxfp8,       "mxfp8",        elements::kE4M3,     DType::kUInt8,   {1, 32}},
  {Format::kMxfp8E5M2,   "mxfp8_e5m2",   elements::kE5M2,     DType::kUInt8,   {1, 32}},
  {Format::kFp8,         "fp8",          elements::kAnyFp8,   DType::kFloat32, {kWholeAxis, kWholeAxis}},
  {Format::kFp8Block,    "fp8_block",    elements::kE4M3,     DType::kFloat32, {128, 128}},
  {Format::kFp8Row,      "fp8_row",      elements::kE4M3,     DType::kFloat32, {1, 128}},
  {Format::kFp8Channel,  "fp8_channel",  elements::kE4M3,     DType::kFloat32, {1, kWholeAxis}},
  {Format::kInt8Channel, "int8_channel", elements::kInt8,     DType::kFloat32, {1, kWholeAxis}},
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
