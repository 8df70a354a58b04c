// Hopper's kernel families: the jobs that each takes, and what they cost there.
#include <algorithm>
#include <cmath>
#include <limits>

#include "core/math.hpp"
#include "cuda/families.hpp"
#include "cuda/operands/checks.hpp"
#include "cuda/sm90/tiles.hpp"

namespace evenmoe::detail::sm90 {
namespace {

Unmet tiles_support(const MatmulJob& job) {
  const Activation& activation = job.activation;
  if (takes_transposed(job) &&
      (size_of(job.input.dtype) == 1 || job.bias.data != nullptr ||
       job.terms.gammas.data != nullptr || activation.gated ||
       activation.kind != ActivationKind::kIdentity || !std::isinf(activation.limit))) {
    return "16-bit rows and a bare product, for weights that are quantised along the channels";
  }
  return check_tuned(job);
}

// The cost model, in microseconds. The tiles differ only while a matmul's time is that of reading
// its weights. A lower tile starts sooner; but a group that outgrows it passes over its weights
// again, from L2. The constants are an H100's, and docs/performance.md says how well they hold.

constexpr double kNever = std::numeric_limits<double>::infinity();
constexpr double kBytesPerMicrosecond = 3e6;
/// Past this many passes the tensor cores are the limit, and the wide tile uses them best.
constexpr double kMaxPasses = 4;

/// To read the weights once, if every pick that can has an expert of its own.
double reading_time(const MatmulJob& job) {
  return bytes_per_weight(operands_of(job)) * job.layout.max_groups * job.channels() * job.depth /
         kBytesPerMicrosecond;
}

/// A narrow block alone on its SM is too slow for 4-bit weights, so a second wave takes about as
/// long however few tiles the routing leaves it. The second matmul's tiles are short, and it may
/// sort.
double narrow_tail(const MatmulJob& job, const DeviceInfo& device) {
  if (!is_packed(operands_of(job)) || job.follows_matmul) return 0;
  const TileConfig config = tile_config(job, Kernel::kHopperNarrow);
  const double waves = likely_experts(job, std::max(job.slots_per_input, 1)) *
                       ceil_div(job.channels(), config.tile.m) /
                       (config.resident * device.processors);
  return waves > 1 && waves < 2 ? reading_time(job) / (2 * waves) : 0;
}

template <Kernel kKernel, int kStart>
double low_tile_cost(const MatmulJob& job, const DeviceInfo& device) {
  if (takes_transposed(job)) return kNever;
  const Operands operands = operands_of(job);
  // Where the next tile up is almost as fast, a hot expert would cost more than this one can gain.
  constexpr double kHotSkew = 3;
  const bool wary = kKernel == Kernel::kHopperNarrow || operands == Operands::kPlain;
  const double rows = wary ? likely_rows(job, kHotSkew) : likely_rows(job);
  const double passes = std::max(rows / tile_config(job, kKernel).tile.n, 1.0);
  if (passes > kMaxPasses) return kNever;
  // As a share of the first pass. Most of it hides behind other tiles' reading, but expanding the
  // weights does not.
  const bool expands = operands != Operands::kPlain && operands != Operands::kFp8;
  const double further_pass = expands ? 0.5 : 0.05;
  const double tail = kKernel == Kernel::kHopperNarrow ? narrow_tail(job, device) : 0;
  return kStart + (reading_time(job) * (1 + (further_pass * (passes - 1)))) + tail;
}

/// With one block an SM, it has too few warps to expand 4-bit weights at the memory's speed.
double wide_cost(const MatmulJob& job, const DeviceInfo& /*device*/) {
  return 4 + (reading_time(job) * (is_packed(operands_of(job)) ? 1.25 : 1));
}

Fusions medium_fusions(const MatmulJob& job) { return {.adds_update = takes_update(job)}; }

/// Sorting for itself saves a launch; but its blocks then take fixed shares of the tiles, where
/// otherwise they claim them. Plain weights are read about 5% more slowly so, and MXFP4 no slower.
Fusions narrow_fusions(const MatmulJob& job) {
  constexpr double kBreakEvenMicroseconds = 45;
  const bool pays =
      operands_of(job) != Operands::kPlain || reading_time(job) < kBreakEvenMicroseconds;
  return {.sorts_picks = pays && job.max_rows <= kMaxPicks && !is_fp8(job.input.dtype),
          .adds_update = takes_update(job)};
}

/// Gathering fp8 rows slows each channel's product a little, and writing a row costs the same for
/// any number of channels. Codes sum to other bits than the lower tiles' rounded rows do.
Fusions wide_fusions(const MatmulJob& job) {
  constexpr int kBreakEvenChannels = 4096;
  const Encoding& encoding = job.weights.encoding;
  const bool has_fp8_decoder =
      encoding.format == Format::kMxfp4 ||
      (encoding.format == Format::kInt4 && encoding.packed.zero_bytes == 0);
  return {.quantizes_output = tile_config(operands_of(job), Kernel::kHopperWide).unswapped() &&
                              job.activation.gated && job.width % kAtomChannels == 0,
          .sorted_input = is_fp8(job.input.dtype) && job.channels() >= kBreakEvenChannels,
          .interleaved_input =
              has_fp8_decoder && job.depth % kMxBlock == 0 && !job.bitwise_invariance &&
              std::int64_t{job.max_rows} * ceil_div(job.depth, kFp8Block) < INT32_MAX,
          .adds_update = takes_update(job)};
}

template <Kernel kKernel>
std::variant<LaunchPlan, BadSetting> plan(const MatmulJob& job, const DeviceInfo& device) {
  const TileConfig config = tile_config(job, kKernel);
  return LaunchPlan{.tile_rows = config.tile.n,
                    .tile_channels = config.tile.m,
                    .tile_depth = config.tile.k,
                    .grid = grid_of(job, config, device.processors).blocks};
}

/// wgmma exists on no other architecture.
constexpr int kCapability = 90;

template <Kernel kKernel>
constexpr KernelFamily tile_family(std::string_view name, decltype(KernelFamily::cost) cost,
                                   Fusions (*fusions)(const MatmulJob&)) {
  return {.kernel = kKernel,
          .name = name,
          .min_capability = kCapability,
          .max_capability = kCapability,
          .supports = tiles_support,
          .supports_gradient = check_tuned_gradient,
          .takes_code_tiles = true,
          .rounds_by_expert = true,
          .overlaps = true,
          .cost = cost,
          .fusions = fusions,
          .plan = plan<kKernel>,
          .launch = &kTileLaunchers};
}

}  // namespace

constinit const KernelFamily kNarrow = tile_family<Kernel::kHopperNarrow>(
    "hopper_narrow", low_tile_cost<Kernel::kHopperNarrow, 0>, narrow_fusions);
constinit const KernelFamily kMedium = tile_family<Kernel::kHopperMedium>(
    "hopper_medium", low_tile_cost<Kernel::kHopperMedium, 2>, medium_fusions);
constinit const KernelFamily kWide =
    tile_family<Kernel::kHopperWide>("hopper_wide", wide_cost, wide_fusions);

}  // namespace evenmoe::detail::sm90
