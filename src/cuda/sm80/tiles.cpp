// Which tile a job gets. The cost model counts what each keeps busy on the given device: the tensor
// cores, the schedulers, shared memory, L2 and the memory. The constants of a warp's own
// work were fitted on Hopper, and all others are the device's.
#include "cuda/sm80/tiles.hpp"

#include <algorithm>
#include <array>
#include <cmath>
#include <initializer_list>
#include <limits>

#include "cuda/operands/checks.hpp"

namespace evenmoe::detail::sm80 {
namespace {

/// The kernels form an offset from two factors of 32 bits.
bool is_short(std::int64_t stride, DType dtype) { return stride * size_of(dtype) <= INT32_MAX; }

bool is_transposed(const ExpertWeights& weights) {
  return weights.encoding.format == Format::kNone ? weights.depth_stride != 1
                                                  : weights.rows_are_depth;
}

constexpr std::array kHeights{Height::kWide, Height::kMedium, Height::kNarrow};

/// Whether the job may take this tile.
bool allows(const MatmulJob& job, const TileConfig& config) {
  return config.exists() && (job.tuning.block_m == 0 || job.tuning.block_m == config.rows());
}

/// The most blocks an SM that fit and that the units of work can use, and then the most stages.
Launch fit(const TileConfig& config, std::int64_t units, const DeviceInfo& device, int sms,
           int max_resident) {
  const auto room_for = [&](int stages) {
    return device.shared_bytes / (config.shared_bytes(stages) + kSystemSharedBytes);
  };
  const auto resident = static_cast<int>(
      std::clamp<std::int64_t>(ceil_div<std::int64_t>(units, sms), 1,
                               std::min(max_resident, room_for(config.few_stages()))));
  int stages = config.few_stages();
  for (const int longer : {config.more_stages(), config.many_stages()}) {
    if (room_for(longer) >= resident) stages = longer;
  }
  return {.config = config,
          .stages = stages,
          .resident = resident,
          .grid = static_cast<int>(std::min(units, std::int64_t{sms} * resident))};
}

/// The time of work that runs side by side: little more than the longest's, unless others come
/// near.
double overlapped(std::initializer_list<double> times) {
  double cubes = 0;
  for (const double time : times) cubes += time * time * time;
  return std::cbrt(cubes);
}

bool multiplies_fp8(int capability) { return capability == 89 || capability >= 120; }

/// The instructions that a warp spends on an atom's weights for one slice.
int decoding_instructions(Operands operands, int capability) {
  if (operands == Operands::kPlain) return 1;
  if (operands == Operands::kFp8) return multiplies_fp8(capability) ? 1 : capability > 89 ? 16 : 48;
  if (is_packed(operands)) return operands == Operands::kNvfp4 ? 17 : 14;
  const int widening = capability >= 89 || operands == Operands::kInt8Channel ? 24 : 32;
  return operands == Operands::kScaledFp8 ? widening + 20 : widening;
}

constexpr double kInstructionsAClock = 4;

/// Of all warps, for one step, beside the products.
double step_instructions(const TileConfig& config, const DeviceInfo& device) {
  constexpr double kCopying = 50;  // With the loop and its barrier.
  return config.warps() *
         (kCopying + (config.atoms() * kSlices *
                      decoding_instructions(config.operands, device.compute_capability)));
}

/// An SM's clocks for one step of one tile of so many rows. Products and other instructions compete
/// for the registers' ports, so their times add up.
double step_clocks(const TileConfig& config, double rows, const DeviceInfo& device) {
  constexpr double kSharedBytesAClock = 128;
  constexpr double kL2BytesAClock = 48;
  const double row_bytes = rows * kLineBytes;
  const double flops_a_clock = device.flops_per_second / device.clock_hertz / device.processors;
  const bool in_fp8 =
      config.operands == Operands::kFp8 && multiplies_fp8(device.compute_capability);
  const double tensor_cores =
      2 * rows * config.channels() * config.depth() / (flops_a_clock * (in_fp8 ? 2 : 1));
  const double shared_memory =
      ((1 + config.row_warps()) * config.weight_bytes()) + ((1 + kChannelWarps) * row_bytes);
  return overlapped({tensor_cores + (step_instructions(config, device) / kInstructionsAClock),
                     shared_memory / kSharedBytesAClock,
                     (config.weight_bytes() + row_bytes) / kL2BytesAClock});
}

/// Between two tiles. That code mostly waits for itself, unless other warps share its scheduler.
double epilogue_clocks(const Launch& launch, double rows) {
  constexpr double kInstructionsAWarp = 500;
  constexpr double kInstructionsASum = 0.57;
  constexpr double kWaitsAnInstruction = 7;
  const TileConfig& config = launch.config;
  const double instructions =
      (config.warps() * kInstructionsAWarp) + (config.channels() * rows * kInstructionsASum);
  return instructions / kInstructionsAClock *
         (1 + (kWaitsAnInstruction / (launch.resident * config.row_warps())));
}

/// A group's tiles down the rows, as the mean over the sizes that chance and a little skew give.
double mean_row_tiles(double mean_rows, int tile_rows) {
  constexpr std::array kSextiles{-1.4, -0.7, -0.2, 0.2, 0.7, 1.4};
  const double deviation = std::sqrt(mean_rows) + (mean_rows / 10);
  double sum = 0;
  for (const double each : kSextiles)
    sum += std::max(std::ceil((mean_rows + (each * deviation)) / tile_rows), 1.0);
  return sum / kSextiles.size();
}

double seconds(const MatmulJob& job, const Launch& launch, const DeviceInfo& device, int sms) {
  constexpr double kLoneWarpClocksAnInstruction = 3.4;
  constexpr double kShareOfBandwidth = 0.9;
  const TileConfig& config = launch.config;
  const double groups = likely_experts(job);
  const double group_rows = job.max_rows / groups;
  const double passes = mean_row_tiles(group_rows, config.rows());
  // The last fragment or granule is half full.
  const double unit = config.has_loop(1) ? kFragmentRows : kGranule;
  const double rows = std::clamp<double>((group_rows / passes) + (unit / 2),
                                         unit * config.row_warps(), config.rows());
  const double tiles = groups * passes * ceil_div(job.channels(), config.channels());
  const double steps = ceil_div(job.depth, config.depth());

  // The last SM ends half a tile after the mean.
  const double computing = ((tiles / sms) + 0.5) * ((steps * step_clocks(config, rows, device)) +
                                                    epilogue_clocks(launch, rows));
  const double waiting = std::ceil(tiles / launch.grid) * steps * kLoneWarpClocksAnInstruction *
                         step_instructions(config, device) / config.warps();
  // The tiles in flight form a square, which shares its weights while L2 holds them.
  const double in_flight = std::sqrt(launch.grid) * steps * config.stage_bytes();
  const double reads = in_flight <= device.l2_bytes ? 1 : std::sqrt(passes);
  const double reading = reads * tiles / passes * steps * config.weight_bytes() /
                         (kShareOfBandwidth * device.bytes_per_second);
  return overlapped({computing / device.clock_hertz, waiting / device.clock_hertz, reading});
}

}  // namespace

Unmet check(const MatmulJob& job) {
  // With block_m and bitwise_invariance the general kernel takes all rows, so that their alignment
  // changes no bit.
  MatmulJob any_height = job;
  if (!job.bitwise_invariance) any_height.tuning.block_m = 0;
  if (const Unmet unmet = check_tuned(any_height); !unmet.empty()) return unmet;
  const ExpertWeights& weights = job.weights;
  const bool transposed = is_transposed(weights);
  if (!is_short(job.input.row_stride, job.input.dtype))
    return "input rows that are less than 2 GiB apart";
  const auto has_tile = [&](Height height) {
    return allows(job, {operands_of(job), transposed, height});
  };
  if (std::ranges::none_of(kHeights, has_tile) ||
      (transposed && weights.encoding.format != Format::kNone && job.activation.gated)) {
    return "a pass and a block_m that have a tuned kernel";
  }
  if (weights.encoding.fast()) return {};
  const int line = transposed ? job.width : job.depth;
  if (line * size_of(weights.dtype) % kChunkBytes != 0 ||
      !is_short(transposed ? weights.depth_stride : weights.channel_stride, weights.dtype)) {
    return "weights whose rows are multiples of 16 bytes, less than 2 GiB apart";
  }
  return {};
}

Unmet check(const WeightGradientJob& job) {
  if (const Unmet unmet = check_tuned_gradient(job); !unmet.empty()) return unmet;
  const Matrix& gathered = job.gathered.matrix;
  return is_short(gathered.row_stride, gathered.dtype) ? "" : "rows that are less than 2 GiB apart";
}

Launch plan_launch(const MatmulJob& job, const DeviceInfo& device, int sms) {
  const Tuning& tuning = job.tuning;
  const bool one_block_an_sm = tuning.persistent.has_value() || tuning.idle_sms > 0;
  const int working = std::max(sms - tuning.idle_sms, 1);
  const auto launch_of = [&](const TileConfig& config) {
    const std::int64_t units = max_units(job.layout, job.max_rows, config.rows(),
                                         ceil_div(job.channels(), config.channels()));
    return fit(config, std::max<std::int64_t>(units, 1), device, working,
               one_block_an_sm ? 1 : config.max_resident());
  };
  // Groups that fit the narrow tile gain nothing from a taller one, whatever its waves.
  TileConfig config{operands_of(job), is_transposed(job.weights), Height::kNarrow};
  if (allows(job, config) && mean_row_tiles(job.max_rows / likely_experts(job), config.rows()) == 1)
    return launch_of(config);

  Launch best{};
  double least = std::numeric_limits<double>::infinity();
  for (const Height height : kHeights) {
    config.height = height;
    if (!allows(job, config)) continue;
    const Launch launch = launch_of(config);
    const double time = seconds(job, launch, device, working);
    if (best.grid == 0 || time < least) {
      best = launch;
      least = time;
    }
  }
  return best;
}

Launch plan_launch(const WeightGradientJob& job, const DeviceInfo& device, int sms) {
  const int inner = job.sorted_is_inner ? job.sorted_width : job.gathered.width;
  const int outer = job.sorted_is_inner ? job.gathered.width : job.sorted_width;
  const std::int64_t units = std::int64_t{job.layout.max_groups} *
                             ceil_div(inner, kGradientTile.channels()) *
                             ceil_div(outer, kGradientTile.rows());
  return fit(kGradientTile, units, device, sms, kGradientTile.max_resident());
}

}  // namespace evenmoe::detail::sm80
