// Conversions between floats and the formats of format.hpp. Each takes a matrix [N, K] or a stack
// [E, N, K]. None allocates or waits for the device, and all devices write the same bytes.
#pragma once

#include <cstddef>
#include <cstdint>

#include "evenmoe/operand.hpp"
#include "evenmoe/tensor.hpp"

namespace evenmoe {

/// Which way an MX scale goes from amax / (the largest element) to a power of two.
enum class ScaleRounding : std::uint8_t {
  kUp,
  kDown,  ///< Finer steps, but a block's largest values saturate.
};

struct QuantizeOptions {
  ScaleRounding scale_rounding = ScaleRounding::kUp;
};

/// What one matrix takes in the standard layout.
struct QuantizedShapes {
  MatrixShape data;
  MatrixShape scales;  ///< 1 x 1 for Format::kFp8, whose scales are [E] or [1].
};

QuantizedShapes quantized_shapes(Format format, MatrixShape values);

/// What one matrix takes in the fast layout, with its scales and extras.
std::int64_t fast_layout_bytes(MatrixShape values, FastContents contents = {});

/// 0 for all formats but Format::kFp8 and Format::kNvfp4.
std::size_t quantize_workspace_bytes(Format format, std::int64_t experts);

/// Writes the data and scales of `out`, which are contiguous and in the standard layout, from
/// float32, float16 or bfloat16 values of any strides; and its zero points or global scales, if it
/// has any. Without values it writes nothing.
void quantize(const TensorView& values, const Operand& out, const QuantizeOptions& options = {},
              Workspace workspace = {}, Stream stream = {});

/// Rounds element * scale, a product in fp32 that is exact for MX, to the type of `out`: float32,
/// float16 or bfloat16, of any strides that do not overlap.
void dequantize(const Operand& quantized, const TensorView& out, Stream stream = {});

/// Repacks 4-bit weights for Operand::in_fast_layout(). `out` is uint8 [E, fast_layout_bytes()],
/// contiguous and aligned to 16 bytes. The layout may change in any release, so do not store it.
void to_fast_layout(const Operand& standard, const TensorView& out, Stream stream = {});

/// Restores every byte. The data and scales of `out` are contiguous.
void from_fast_layout(const Operand& fast, const Operand& out, Stream stream = {});

}  // namespace evenmoe
