// The token kernel's two families, which differ in the tiles that they compete with.
#include <algorithm>
#include <limits>

#include "cuda/families.hpp"
#include "cuda/operands/checks.hpp"
#include "cuda/routing/top_k.hpp"
#include "cuda/token/tiles.hpp"

namespace evenmoe::detail::token {
namespace {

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
  return {};
}

Unmet fits(const MatmulJob& job, const DeviceInfo& device) {
  return TokenTiling::fit(job, device) ? ""
                                       : "at most 16 picks a token, whose rows fit shared memory";
}

/// An fp16 sum that overflows needs the picks in global memory, and rounded rows are too rare to
/// compile this for.
Fusions fusions(const MatmulJob& job) {
  const Picks& picks = job.picks;
  return {.routes = picks.route != nullptr && gpu::is_plain(*picks.route) &&
                    job.output_dtype == DType::kBFloat16 &&
                    !(picks.quantizes && takes_rounded_rows(operands_of(job)))};
}

/// To read the first projection's weights, once for each pick.
double microseconds(const MatmulJob& job, double bytes_per_second) {
  return 1e6 * bytes_per_weight(operands_of(job)) * job.max_rows * job.channels() * job.depth /
         bytes_per_second;
}

/// It shares no weights between tokens, and deals the SMs out among them, which leaves some idle.
/// So for more than one it pays only while the tiles have costs of their own.
double cost_if(const MatmulJob& job, double time, bool beats_tiles, int max_tokens) {
  const int tokens = job.max_rows / job.picks.top_k;
  return tokens == 1 || (tokens <= max_tokens && beats_tiles)
             ? time
             : std::numeric_limits<double>::infinity();
}

/// The tiles take two more launches, and their steps follow each other however many SMs are idle.
double portable_cost(const MatmulJob& job, const DeviceInfo& device) {
  constexpr double kLaunchesMicroseconds = 8;
  constexpr double kShareOfBandwidth = 0.77;
  constexpr double kTilesShareOfBandwidth = 0.9;
  constexpr double kClocksADepth = 13;
  constexpr int kMaxTokens = 4;
  const double time = microseconds(job, device.bytes_per_second);
  const double distinct = likely_experts(job) / job.max_rows;
  const double down = time * job.width / job.channels();
  const auto in_tiles = [&](double reading, int depth) {
    return std::max(distinct * reading / kTilesShareOfBandwidth,
                    1e6 * kClocksADepth * depth / device.clock_hertz);
  };
  const double tiles = in_tiles(time, job.depth) + in_tiles(down, job.width);
  return cost_if(job, time, (time + down) / kShareOfBandwidth < tiles + kLaunchesMicroseconds,
                 kMaxTokens);
}

/// It saves the tiles' launches, and loses the time to read an expert again for each token that
/// shares it. Weights that it must widen also come more slowly. The break-evens are an H100's.
double hopper_cost(const MatmulJob& job, const DeviceInfo& /*device*/) {
  constexpr double kMaxRepeatedMicroseconds = 3;
  constexpr double kMaxWideningMicroseconds = 30;
  constexpr int kMaxTokens = 8;
  const double time = microseconds(job, 3e12);
  const double repeated = time * (1 - (likely_experts(job, job.picks.top_k) / job.max_rows));
  const bool keeps_up = operands_of(job) == Operands::kPlain || time < kMaxWideningMicroseconds;
  return cost_if(job, time, keeps_up && repeated < kMaxRepeatedMicroseconds, kMaxTokens);
}

}  // namespace

constinit const KernelFamily kPortable{.kernel = Kernel::kPortableToken,
                                       .name = "portable_token",
                                       .whole_layer = true,
                                       .part_of = Kernel::kPortable,
                                       .min_capability = 80,
                                       .supports = supports,
                                       .fits = fits,
                                       .cost = portable_cost,
                                       .fusions = fusions,
                                       .launch = &kLaunchers};
constinit const KernelFamily kHopper{.kernel = Kernel::kHopperToken,
                                     .name = "hopper_token",
                                     .whole_layer = true,
                                     .min_capability = 90,
                                     .max_capability = 90,
                                     .supports = supports,
                                     .fits = fits,
                                     .cost = hopper_cost,
                                     .fusions = fusions,
                                     .launch = &sm90::kTokenLaunchers};

}  // namespace evenmoe::detail::token
