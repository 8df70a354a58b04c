// Hopper's kernel families: the jobs that each takes, and what they cost there.
#include <algorithm>
#include <limits>

#include "core/math.hpp"
#include "cuda/families.hpp"
#include "cuda/sm90/tiles.hpp"
#include "cuda/sm90/token/tiles.hpp"

namespace evenmoe::detail::sm90 {
namespace {

/// A tensor map takes strides of whole 16-byte units, below 2^40 bytes; gating doubles one.
bool tma_stride(std::int64_t elements, DType dtype) {
  return elements > 0 && elements < (std::int64_t{1} << 38) && elements * size_of(dtype) % 16 == 0;
}

/// Whether so many rows take `limit` elements or more.
bool spans(const Matrix& matrix, std::int64_t rows, std::int64_t limit) {
  return rows > 0 && matrix.row_stride >= limit / rows;
}

/// Of a ragged tensor map.
constexpr std::int64_t kMaxRowBytes = std::int64_t{1} << 34;

Unmet check_rows(const Matrix& input, int width, int other_width) {
  if (input.dtype == DType::kFloat32) return "float16 or bfloat16";
  if (width * size_of(input.dtype) % 16 != 0 || other_width % 8 != 0)
    return "widths that are multiples of 8, or 16 for fp8 rows";
  if (input.column_stride != 1 || !tma_stride(input.row_stride, input.dtype) ||
      input.row_stride * size_of(input.dtype) >= kMaxRowBytes || !is_aligned(input.data, 16)) {
    return "contiguous input rows, aligned to 16 bytes and less than 16 GiB apart";
  }
  return {};
}

Unmet check_settings(const MatmulJob& job) {
  const Tuning& tuning = job.tuning;
  if (job.terms.betas.data != nullptr || job.terms.alpha != 1 || !job.encoder.plain() ||
      job.partials != nullptr || job.splits > 1 || job.output_by_slot) {
    return "no betas, out_alpha, output scales, split_k or fused scatter";
  }
  if (tuning.block_m != 0 || tuning.block_k != 0 || tuning.num_stages != 0 ||
      tuning.epilogue_subtile != 0 || !tuning.persistent.value_or(true)) {
    return "its own tiles and stages, and a persistent grid";
  }
  return {};
}

/// Whether the scales of one matrix lie within 32 bits of bytes, ascending.
bool scales_are_near(const MatmulJob& job) {
  const Encoding& encoding = job.weights.encoding;
  const Matrix& scales = encoding.scales;
  if (std::min(scales.row_stride, scales.column_stride) < 0) return false;
  const double down =
      static_cast<double>(scales.row_stride) * (job.channels() >> encoding.traits.row_shift);
  const double along =
      static_cast<double>(scales.column_stride) * (job.depth >> encoding.traits.column_shift);
  return (down + along) * size_of(scales.dtype) < INT32_MAX;
}

Unmet check_formats(const MatmulJob& job) {
  const ExpertWeights& weights = job.weights;
  const Encoding& encoding = weights.encoding;
  const Format input_format = job.input_encoding.format;
  if (encoding.format == Format::kNone) {
    const bool alike = weights.dtype == job.input.dtype && job.output_dtype == weights.dtype;
    return alike && size_of(weights.dtype) == 2 ? "" : "float16 or bfloat16 throughout";
  }
  const bool bytes = weights.dtype == DType::kFloat8E4M3 || weights.dtype == DType::kInt8;
  if ((!bytes && !encoding.fast()) || encoding.format == Format::kFp8Row)
    return "quantised weights in the fast layout, in int8, or in e4m3 other than fp8_row";
  const Operands operands = operands_of(job);
  const bool fp8_rows = operands == Operands::kFp8 && input_format == Format::kFp8Row;
  if (size_of(job.output_dtype) != 2 || (job.input.dtype != job.output_dtype && !fp8_rows))
    return "16-bit activations of one type for quantised weights, or fp8 rows for fp8 ones";
  if (weights.rows_are_depth || (bytes && weights.depth_stride != 1))
    return "quantised weights that are contiguous along the depth, and no backward pass";
  const Matrix& row_scales = job.input_encoding.scales;
  if (!scales_are_near(job) || (input_format != Format::kNone &&
                                (row_scales.column_stride != 1 || row_scales.row_stride < 0 ||
                                 spans(row_scales, job.input_rows, INT32_MAX)))) {
    return "scales that lie within 2 GiB, and are contiguous along each input row";
  }
  // Each half must start on a packed tile, and an atom must lie within one block of 128.
  const int unit = encoding.fast()                        ? packed::kRows
                   : encoding.format == Format::kFp8Block ? kAtomChannels
                                                          : 1;
  if (job.activation.gated && !job.activation.interleaved && job.width % unit != 0)
    return "a gated width that is a multiple of 32 for 4-bit weights, or 64 for blocks of 128";
  return {};
}

Unmet tiles_support(const MatmulJob& job) {
  for (const auto unmet :
       {check_formats(job), check_settings(job), check_rows(job.input, job.depth, job.width)}) {
    if (!unmet.empty()) return unmet;
  }
  if (job.slots_per_input > 0 && is_fp8(job.input.dtype) &&
      spans(job.input, job.input_rows, std::int64_t{1} << 32)) {
    return "gathered fp8 rows that lie within 4 GiB";
  }
  if (!is_aligned(job.output, 16)) return "an output aligned to 16 bytes";
  if (!is_aligned(job.pre_activation, 16)) return "a pre-activation aligned to 16 bytes";
  const ExpertWeights& weights = job.weights;
  const auto stride = [&](std::int64_t elements) { return tma_stride(elements, weights.dtype); };
  const bool by_channel = weights.depth_stride == 1 && stride(weights.channel_stride);
  const bool by_depth = weights.channel_stride == 1 && stride(weights.depth_stride);
  if (!(by_channel || by_depth || weights.encoding.fast()) || !is_aligned(weights.data, 16) ||
      (weights.experts > 1 && !stride(weights.expert_stride))) {
    return "weights whose rows or columns are contiguous and aligned to 16 bytes";
  }
  return {};
}

Unmet token_supports(const MatmulJob& job) {
  if (const Unmet unmet = tiles_support(job); !unmet.empty()) return unmet;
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
  return TokenTiling::fit(job) ? "" : "at most 16 picks a token, whose rows fit shared memory";
}

/// One kernel serves all three tiles.
Unmet gradient_supports(const WeightGradientJob& job) {
  const Unmet unmet = check_rows(job.gathered.matrix, job.gathered.width, job.sorted_width);
  if (!unmet.empty() || (is_aligned(job.out.data, 16) && is_aligned(job.sorted.data, 16)))
    return unmet;
  return "gradients aligned to 16 bytes";
}

// The cost model, in microseconds. The tiles differ only while a matmul's time is that of reading
// its weights. A lower tile starts sooner; but a group that outgrows it passes over its weights
// again, from L2. The constants are an H100's, and docs/performance.md says how well they hold.

constexpr double kNever = std::numeric_limits<double>::infinity();
constexpr double kBytesPerMicrosecond = 3e6;
/// Past this many passes the tensor cores are the limit, and the wide tile uses them best.
constexpr double kMaxPasses = 4;

double bytes_per_weight(Operands operands) {
  if (is_packed(operands)) return 0.5 + (1.0 / kMxBlock);
  return operands == Operands::kPlain ? 2 : 1;
}

/// To read the weights once, if every pick that can has an expert of its own.
double reading_time(const MatmulJob& job) {
  return bytes_per_weight(operands_of(job)) * job.layout.max_groups * job.channels() * job.depth /
         kBytesPerMicrosecond;
}

template <Kernel kKernel, int kStart>
double low_tile_cost(const MatmulJob& job) {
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
  return kStart + (reading_time(job) * (1 + (further_pass * (passes - 1))));
}

/// With one block an SM, it has too few warps to expand 4-bit weights at the memory's speed.
double wide_cost(const MatmulJob& job) {
  return 4 + (reading_time(job) * (is_packed(operands_of(job)) ? 1.25 : 1));
}

/// It shares no weights between tokens, and deals the SMs out among them, which leaves some idle.
/// So for more than one it pays only while the launch that it saves counts for much.
double token_cost(const MatmulJob& job) {
  constexpr int kMaxTokens = 4;
  constexpr double kBreakEvenMicroseconds = 30;
  const int tokens = job.max_rows / job.picks.top_k;
  const double time = reading_time(job) * job.max_rows / job.layout.max_groups;
  const bool pays = tokens == 1 || (tokens <= kMaxTokens && time < kBreakEvenMicroseconds);
  return pays ? time : kNever;
}

/// Sorting for itself saves a launch; but its blocks then take fixed shares of the tiles, where
/// otherwise they claim them. Plain weights are read about 5% more slowly so, and MXFP4 no slower.
Fusions narrow_fusions(const MatmulJob& job) {
  constexpr double kBreakEvenMicroseconds = 45;
  const bool pays =
      operands_of(job) != Operands::kPlain || reading_time(job) < kBreakEvenMicroseconds;
  return {.sorts_picks = pays && job.max_rows <= kMaxPicks && !is_fp8(job.input.dtype)};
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
              std::int64_t{job.max_rows} * ceil_div(job.depth, kFp8Block) < INT32_MAX};
}

template <Kernel kKernel>
std::variant<LaunchPlan, BadSetting> plan(const MatmulJob& job, int sms) {
  const TileConfig config = tile_config(job, kKernel);
  return LaunchPlan{.tile_rows = config.tile.n,
                    .tile_channels = config.tile.m,
                    .tile_depth = config.tile.k,
                    .grid = grid_of(job, config, sms).blocks};
}

/// wgmma exists on no other architecture.
constexpr int kCapability = 90;

template <Kernel kKernel>
constexpr KernelFamily tile_family(std::string_view name, double (*cost)(const MatmulJob&),
                                   Fusions (*fusions)(const MatmulJob&) = no_fusions) {
  return {.kernel = kKernel,
          .name = name,
          .min_capability = kCapability,
          .max_capability = kCapability,
          .supports = tiles_support,
          .supports_gradient = gradient_supports,
          .cost = cost,
          .fusions = fusions,
          .plan = plan<kKernel>,
          .launch = &kTileLaunchers};
}

}  // namespace

constinit const KernelFamily kNarrow = tile_family<Kernel::kHopperNarrow>(
    "hopper_narrow", low_tile_cost<Kernel::kHopperNarrow, 0>, narrow_fusions);
constinit const KernelFamily kMedium =
    tile_family<Kernel::kHopperMedium>("hopper_medium", low_tile_cost<Kernel::kHopperMedium, 2>);
constinit const KernelFamily kWide =
    tile_family<Kernel::kHopperWide>("hopper_wide", wide_cost, wide_fusions);
constinit const KernelFamily kToken{.kernel = Kernel::kHopperToken,
                                    .name = "hopper_token",
                                    .whole_layer = true,
                                    .min_capability = kCapability,
                                    .max_capability = kCapability,
                                    .supports = token_supports,
                                    .cost = token_cost,
                                    .launch = &kTokenLaunchers};

}  // namespace evenmoe::detail::sm90
