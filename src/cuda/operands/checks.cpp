#include "cuda/operands/checks.hpp"

#include <algorithm>
#include <cstdint>

#include "cuda/operands/operands.hpp"

namespace evenmoe::detail {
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
  const int rows = job.weights.rows_are_depth ? job.depth : job.channels();
  const int columns = job.weights.rows_are_depth ? job.channels() : job.depth;
  const double down = static_cast<double>(scales.row_stride) * (rows >> encoding.traits.row_shift);
  const double along =
      static_cast<double>(scales.column_stride) * (columns >> encoding.traits.column_shift);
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
  if (bytes && (weights.rows_are_depth ? weights.channel_stride : weights.depth_stride) != 1)
    return "quantised weights that are contiguous along the depth";
  const Matrix& row_scales = job.input_encoding.scales;
  if (!scales_are_near(job) || (input_format != Format::kNone &&
                                (row_scales.column_stride != 1 || row_scales.row_stride < 0 ||
                                 spans(row_scales, job.input_rows, INT32_MAX)))) {
    return "scales that lie within 2 GiB, and are contiguous along each input row";
  }
  // Each half must start on a packed tile, and 64 channels must share a block of 128.
  const int unit = encoding.fast()                        ? packed::kRows
                   : encoding.format == Format::kFp8Block ? kFp8Block / 2
                                                          : 1;
  if (job.in_halves() && job.width % unit != 0)
    return "a gated width that is a multiple of 32 for 4-bit weights, or 64 for blocks of 128";
  return {};
}

}  // namespace

Unmet check_tuned(const MatmulJob& job) {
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

bool takes_update(const MatmulJob& job) {
  const LowRankUpdate& update = job.update;
  if (update.rank == 0) return false;
  const auto stride = [&](std::int64_t elements) { return tma_stride(elements, job.output_dtype); };
  // A forward pass reads b along the rank, and a backward pass reads a along the channels.
  const bool backward = !job.activation.gated && (job.weights.rows_are_depth ||
                                                  job.weights.encoding.format == Format::kNone);
  const bool lines = update.rank_stride == 1
                         ? stride(update.channel_stride)
                         : backward && update.channel_stride == 1 && stride(update.rank_stride);
  return update.rank % 8 == 0 && lines && is_aligned(update.rows, 16) &&
         is_aligned(update.data, 16) && (job.weights.experts == 1 || stride(update.expert_stride));
}

Unmet check_tuned_gradient(const WeightGradientJob& job) {
  const Unmet unmet = check_rows(job.gathered.matrix, job.gathered.width, job.sorted_width);
  if (!unmet.empty() || (is_aligned(job.out.data, 16) && is_aligned(job.sorted.data, 16)))
    return unmet;
  return "gradients aligned to 16 bytes";
}

}  // namespace evenmoe::detail
