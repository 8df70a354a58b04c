#include "cpu/encoder.hpp"

#include <algorithm>
#include <atomic>
#include <span>

#include "core/math.hpp"
#include "cpu/elements.hpp"

namespace evenmoe::detail::cpu {
namespace {

/// Magnitudes order as their bits, with NaN above infinity.
std::uint32_t largest_bits(std::span<const float> values) {
  std::uint32_t largest = 0;
  for (const float value : values) largest = std::max(largest, bits_of(value) & ~kSignBit);
  return largest;
}

}  // namespace

RowEncoder::RowEncoder(const OutputEncoder& encoder, void* output, DType dtype, std::int64_t width)
    : encoder_(encoder), output_(output), dtype_(dtype), width_(width) {}

void RowEncoder::store(float* values, std::int64_t row, int column, int count) {
  const std::span<float> all(values, count);
  stored_ = true;
  if (encoder_.actual_scale != nullptr) largest_bits_ = std::max(largest_bits_, largest_bits(all));
  if (encoder_.checksum != nullptr) {
    for (const float value : all) checksum_ ^= bits_of(value);
  }
  if (encoder_.expected_scale != nullptr) {
    const float inverse = 1 / *encoder_.expected_scale;
    for (float& value : all) value *= inverse;
  }
  if (encoder_.mx_scales != nullptr) scale_blocks(values, row, column, count);

  const DType dtype = dtype_;
  const std::int64_t first = (row * width_) + column;
  if (is_fp8(dtype)) {
    std::ranges::transform(all, static_cast<std::uint8_t*>(output_) + first,
                           [dtype](float value) { return encode_fp8(value, dtype); });
    return;
  }
  if (encoder_.saturate) {
    const float largest = largest_output(dtype);
    for (float& value : all) value = std::clamp(value, -largest, largest);
  }
  with_float_type(dtype, [&]<class T>(T) {
    std::ranges::transform(all, static_cast<T*>(output_) + first,
                           [](float value) { return from_float<T>(value); });
  });
}

void RowEncoder::scale_blocks(float* values, std::int64_t row, int column, int count) const {
  std::uint8_t* scale =
      encoder_.mx_scales + (row * ceil_div<std::int64_t>(width_, kMxBlock)) + (column / kMxBlock);
  for (int first = 0; first < count; first += kMxBlock, ++scale) {
    const std::span<float> block(values + first, std::min(kMxBlock, count - first));
    *scale = encode_mx_scale(from_bits(largest_bits(block)), largest_output(dtype_), true);
    const float multiplier = mx_multiplier(*scale);
    for (float& value : block) value *= multiplier;
  }
}

void RowEncoder::publish() const {
  if (!stored_) return;
  if (encoder_.checksum != nullptr) std::atomic_ref(*encoder_.checksum) ^= checksum_;
  if (encoder_.actual_scale == nullptr) return;
  const float scale = actual_scale_of(from_bits(largest_bits_), dtype_);
  const std::atomic_ref actual(*encoder_.actual_scale);
  float seen = actual.load();
  while (seen < scale && !actual.compare_exchange_weak(seen, scale)) continue;
}

}  // namespace evenmoe::detail::cpu
