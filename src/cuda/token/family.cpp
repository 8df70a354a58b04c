// The token kernel's two families, which differ in the shared memory that they count on.
#include <limits>

#include "cuda/families.hpp"
#include "cuda/operands/checks.hpp"
#include "cuda/token/tiles.hpp"

namespace evenmoe::detail::token {
namespace {

template <const TokenLimits& kLimits>
Unmet supports(const MatmulJob& job) {
  if (const Unmet unmet = check_tuned(job); !unmet.empty()) return unmet;
  if (job.bitwise_invariance) return "a call without bitwise_invariance";
  const ExpertWeights& weights = job.weights;
  const Operands operands = operands_of(job);
  const bool takes_codes = operands == Operands::kFp8 || takes_rounded_rows(operands);
  if (job.picks.quantizes && (!takes_codes || job.picks.static_scales))
    return "quantised weights without input scales, for quantised activations";
  if (operands == Operands::kScaledFp8 &&
      (!weights.encoding.traits.mx || weights.encoding.scales.column_stride != 1)) {
    return "blocks of 128 or more, or MX scales that are contiguous along the depth";
  }
  if (!weights.encoding.fast() && weights.depth_stride != 1)
    return "weights that are contiguous along the depth";
  return TokenTiling::fit(job, kLimits) ? ""
                                        : "at most 16 picks a token, whose rows fit shared memory";
}

/// It shares no weights between tokens, and deals the SMs out among them, which leaves some idle.
/// So for more than one it pays only while the launch that it saves counts for much.
double cost_at(const MatmulJob& job, double bytes_per_second) {
  constexpr int kMaxTokens = 4;
  constexpr double kBreakEvenMicroseconds = 30;
  const int tokens = job.max_rows / job.picks.top_k;
  const double time = 1e6 * bytes_per_weight(operands_of(job)) * job.max_rows * job.channels() *
                      job.depth / bytes_per_second;
  const bool pays = tokens == 1 || (tokens <= kMaxTokens && time < kBreakEvenMicroseconds);
  return pays ? time : std::numeric_limits<double>::infinity();
}

double portable_cost(const MatmulJob& job, const DeviceInfo& device) {
  return cost_at(job, device.bytes_per_second);
}

/// At what an H100 reaches, where the break-even was measured.
double hopper_cost(const MatmulJob& job, const DeviceInfo& /*device*/) {
  return cost_at(job, 3e12);
}

}  // namespace

constinit const KernelFamily kPortable{.kernel = Kernel::kPortableToken,
                                       .name = "portable_token",
                                       .whole_layer = true,
                                       .part_of = Kernel::kPortable,
                                       .min_capability = 80,
                                       .supports = supports<kPortableLimits>,
                                       .cost = portable_cost,
                                       .launch = &kLaunchers};
constinit const KernelFamily kHopper{.kernel = Kernel::kHopperToken,
                                     .name = "hopper_token",
                                     .whole_layer = true,
                                     .min_capability = 90,
                                     .max_capability = 90,
                                     .supports = supports<kHopperLimits>,
                                     .cost = hopper_cost,
                                     .launch = &sm90::kTokenLaunchers};

}  // namespace evenmoe::detail::token
