// What a channel's sum is multiplied by, in fp32, once it is complete: a scale that holds for the
// whole depth, and the power of two that a decoder (decoders.cuh) leaves out.
#pragma once

#include <cstdint>

#include "core/jobs/forward.hpp"
#include "cuda/operands/operands.hpp"

namespace evenmoe::detail {

/// Stands in for the scales of a step where they are the channels', and so come last.
static __device__ const float kUnitScale = 1;

/// Of the weights beside fp8 rows.
__device__ __forceinline__ bool has_channel_scales(const MatmulJob& job) {
  return job.weights.encoding.format == Format::kFp8Channel;
}

/// Loading is apart from the arithmetic, so that nothing waits for it while a tile is multiplied.
template <Operands kOperands, DType kType>
struct ChannelFactor {
  static constexpr bool kAlways =
      kOperands == Operands::kFp8Channel || kOperands == Operands::kInt8Channel;
  static constexpr bool kSometimes = kOperands == Operands::kFp8;
  static constexpr bool kFp16Scales =
      is_int4(kOperands) && (kType == DType::kFloat16) != (kOperands == Operands::kInt4Mixed);
  /// Otherwise value() is a constant.
  static constexpr bool kLoads = kAlways || kSometimes || (is_packed(kOperands) && !kFp16Scales);

  static __device__ __forceinline__ std::uint32_t load(const MatmulJob& job, WeightSource source,
                                                       int expert, int channel) {
    if constexpr (is_packed(kOperands)) {
      const packed::Layout& layout = job.weights.encoding.packed;
      const auto* entry = static_cast<const std::uint8_t*>(job.matrix_of(source, expert)) +
                          layout.row_entry(channel);
      if (kOperands == Operands::kNvfp4)
        return __ldcg(reinterpret_cast<const std::uint32_t*>(entry));
      return kLoads && layout.offsets_scales() ? __ldcg(entry) : 0;
    } else {
      if (!kAlways && !(kSometimes && has_channel_scales(job))) return bits_of(1.0F);
      return bits_of(__ldcg(job.stored_weights(source, expert).fp32_scale(channel, 0)));
    }
  }

  static __device__ __forceinline__ float value(std::uint32_t loaded) {
    if (kOperands == Operands::kNvfp4) return from_bits(loaded) * 0x1p7F;
    if (kOperands == Operands::kMxfp4ByFp8) return decode_mx_scale(loaded) * 0.5F;
    if (kFp16Scales) return kType == DType::kFloat16 ? 1 : 0x1p23F;
    if (!is_packed(kOperands)) return kLoads ? from_bits(loaded) : 1;
    const bool subnormal_nibbles = is_int4(kOperands) && kType == DType::kBFloat16;
    return packed::row_factor(static_cast<int>(loaded)) * (subnormal_nibbles ? 0x1p7F : 1);
  }
};

}  // namespace evenmoe::detail
