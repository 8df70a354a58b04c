// The kinds of operands that the tuned kernels are compiled for. Kernel choice reads this too, also
// in builds without CUDA.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>

#include "core/jobs/forward.hpp"

namespace evenmoe::detail {

/// The rows have the output's 16-bit type, but where they are said to be fp8.
enum class Operands : std::uint8_t {
  kPlain,
  kFp8Weights,  ///< e4m3 weights in blocks of 128, whose scales multiply each step's sums.
  kFp8,         ///< e4m3 weights, and rows in Format::kFp8Row.
  // All the others are expanded in registers. These lie in the standard layout:
  kFp8Channel,  ///< Or with one scale a matrix.
  kInt8Channel,
  kScaledFp8,  ///< e4m3 in blocks of 32 or 64, whose scales multiply the elements.
  // And these in the fast one:
  kMxfp4,
  kNvfp4,
  kInt4,  ///< With zero points.
  kInt4Symmetric,
  kInt4Mixed,  ///< With scales of the other 16-bit type than the rows.
  // These take MatmulJob::input_interleaved, and have only a wide tile:
  kMxfp4ByFp8,
  kInt4ByFp8,  ///< Groups of 128, without zero points.
};

EVENMOE_HOST_DEVICE constexpr bool is_packed(Operands operands) {
  return operands >= Operands::kMxfp4;
}
EVENMOE_HOST_DEVICE constexpr bool is_int4(Operands operands) {
  return operands >= Operands::kInt4 && operands <= Operands::kInt4Mixed;
}
/// Quantised rows come to these as their values, in 16 bits.
EVENMOE_HOST_DEVICE constexpr bool takes_rounded_rows(Operands operands) {
  return operands >= Operands::kInt8Channel && operands <= Operands::kInt4Mixed;
}
EVENMOE_HOST_DEVICE constexpr bool is_interleaved(Operands operands) {
  return operands >= Operands::kMxfp4ByFp8;
}

/// Of a job that check_tuned() accepts.
constexpr Operands operands_of(const MatmulJob& job) {
  const Encoding& encoding = job.weights.encoding;
  if (encoding.format == Format::kNone) return Operands::kPlain;
  if (job.input_interleaved)
    return encoding.traits.mx ? Operands::kMxfp4ByFp8 : Operands::kInt4ByFp8;
  if (encoding.format == Format::kMxfp4) return Operands::kMxfp4;
  if (encoding.traits.nvfp4) return Operands::kNvfp4;
  if (encoding.traits.int4) {
    if (encoding.scales.dtype != job.output_dtype) return Operands::kInt4Mixed;
    return encoding.packed.zero_bytes == 0 ? Operands::kInt4Symmetric : Operands::kInt4;
  }
  if (encoding.format == Format::kInt8Channel) return Operands::kInt8Channel;
  if (encoding.traits.mx || encoding.traits.rounds_values) return Operands::kScaledFp8;
  if (size_of(job.input.dtype) == 1 || job.picks.quantizes) return Operands::kFp8;
  return encoding.format == Format::kFp8Block ? Operands::kFp8Weights : Operands::kFp8Channel;
}

/// The most that a packed tile takes. Only int4's differ: by group size, and with zero points.
EVENMOE_HOST_DEVICE constexpr int max_tile_bytes(Operands operands) {
  if (operands == Operands::kNvfp4 || operands == Operands::kInt4Symmetric)
    return packed::tile_bytes(4);
  return packed::tile_bytes(is_int4(operands) ? 6 : 2);
}

constexpr double bytes_per_weight(Operands operands) {
  if (is_packed(operands)) return 0.5 + (1.0 / kMxBlock);
  return operands == Operands::kPlain ? 2 : 1;
}

/// The rows that a tile should hold. The host knows only a group's mean, so this allows for skew.
inline double likely_rows(const MatmulJob& job, double skew = 1.5) {
  return (skew * job.expected_group_rows) + std::sqrt(job.expected_group_rows);
}

/// That have rows, under even routing in which each `top_k` picks are distinct.
inline double likely_experts(const MatmulJob& job, int top_k = 1) {
  const double experts = std::max({job.weights.experts, job.layout.max_groups, top_k});
  return std::max(experts * (1 - std::pow(1 - (top_k / experts), 1.0 * job.max_rows / top_k)), 1.0);
}

/// Calls visit<type, operands>() for those of a job that the kernels take.
template <class Visit>
auto with_operands(const MatmulJob& job, Visit visit) {
  const auto with_type = [&]<Operands kOperands>() {
    if (job.output_dtype == DType::kBFloat16)
      return visit.template operator()<DType::kBFloat16, kOperands>();
    return visit.template operator()<DType::kFloat16, kOperands>();
  };
  using enum Operands;
  switch (operands_of(job)) {
    case kFp8Weights: return with_type.template operator()<kFp8Weights>();
    case kFp8: return with_type.template operator()<kFp8>();
    case kFp8Channel: return with_type.template operator()<kFp8Channel>();
    case kInt8Channel: return with_type.template operator()<kInt8Channel>();
    case kScaledFp8: return with_type.template operator()<kScaledFp8>();
    case kMxfp4: return with_type.template operator()<kMxfp4>();
    case kNvfp4: return with_type.template operator()<kNvfp4>();
    case kInt4: return with_type.template operator()<kInt4>();
    case kInt4Symmetric: return with_type.template operator()<kInt4Symmetric>();
    case kInt4Mixed: return with_type.template operator()<kInt4Mixed>();
    case kMxfp4ByFp8: return with_type.template operator()<kMxfp4ByFp8>();
    case kInt4ByFp8: return with_type.template operator()<kInt4ByFp8>();
    case kPlain: break;
  }
  return with_type.template operator()<kPlain>();
}

}  // namespace evenmoe::detail
