#include "ops/choose_kernel.hpp"

#include <algorithm>

#include "core/math.hpp"
#include "core/message.hpp"
#include "cuda/sm90/strips.hpp"
#include "cuda/sm90/tiles.hpp"
#include "ops/cost_model.hpp"

namespace evenmoe::detail {
namespace {

bool runs_on(const DeviceInfo& device, Kernel kernel) {
  if (kernel == Kernel::kHopperToken) kernel = Kernel::kHopperNarrow;
  return std::ranges::find(device.kernels, kernel) != device.kernels.end();
}

bool is_hopper(Kernel kernel) {
  return kernel == Kernel::kHopperNarrow || kernel == Kernel::kHopperMedium ||
         kernel == Kernel::kHopperWide;
}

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

/// What the Hopper kernels need of their input rows and these lack, or nothing.
std::string_view rows_lack(const Matrix& input, int width, int other_width) {
  if (input.dtype == DType::kFloat32) return "float16 or bfloat16";
  if (width * size_of(input.dtype) % 16 != 0 || other_width % 8 != 0)
    return "widths that are multiples of 8, or 16 for fp8 rows";
  if (input.column_stride != 1 || !tma_stride(input.row_stride, input.dtype) ||
      input.row_stride * size_of(input.dtype) >= kMaxRowBytes || !is_aligned(input.data, 16)) {
    return "contiguous input rows, aligned to 16 bytes and less than 16 GiB apart";
  }
  return {};
}

std::string_view settings_lack(const MatmulJob& job) {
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

std::string_view formats_lack(const MatmulJob& job) {
  const ExpertWeights& weights = job.weights;
  const Format format = weights.encoding.format;
  const Format input_format = job.input_encoding.format;
  if (format == Format::kNone) {
    const bool alike = weights.dtype == job.input.dtype && job.output_dtype == weights.dtype;
    return alike && size_of(weights.dtype) == 2 ? "" : "float16 or bfloat16 throughout";
  }
  const bool fp8 = weights.dtype == DType::kFloat8E4M3 &&
                   (format == Format::kFp8 || format == Format::kFp8Block);
  if (!fp8 && !weights.encoding.fast())
    return "quantised weights in e4m3 with block or expert scales, or in MXFP4's fast layout";
  const bool rows = job.input.dtype == DType::kBFloat16 || (fp8 && input_format == Format::kFp8Row);
  if (job.output_dtype != DType::kBFloat16 || !rows) {
    return "bfloat16 activations for quantised weights, or fp8 rows for fp8 ones";
  }
  if (is_fp8(job.input.dtype) && job.terms.gammas.data != nullptr) return "no gammas for fp8 rows";
  if (weights.rows_are_depth || (fp8 && weights.depth_stride != 1))
    return "quantised weights that are contiguous along the depth, and no backward pass";
  const std::int64_t scale_stride = weights.encoding.scales.column_stride;
  const Matrix& row_scales = job.input_encoding.scales;
  if (scale_stride < 0 || scale_stride * job.depth > INT32_MAX ||
      (input_format != Format::kNone &&
       (row_scales.column_stride != 1 || row_scales.row_stride < 0 ||
        spans(row_scales, job.input_rows, INT32_MAX)))) {
    return "scales that are less than 8 GiB apart, and contiguous along each input row";
  }
  // Each half must start on a packed tile, and a panel must lie within one block of scales.
  const int unit = fp8 ? sm90::kPanelChannels : packed::kRows;
  if (job.activation.gated && !job.activation.interleaved && job.width % unit != 0)
    return "a gated width that is a multiple of 32 for MXFP4, or 64 for fp8";
  return {};
}

std::string_view hopper_lacks(const MatmulJob& job) {
  for (const auto lack :
       {formats_lack(job), settings_lack(job), rows_lack(job.input, job.depth, job.width)}) {
    if (!lack.empty()) return lack;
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

std::string_view token_lacks(const MatmulJob& job) {
  if (const std::string_view lack = hopper_lacks(job); !lack.empty()) return lack;
  const ExpertWeights& weights = job.weights;
  if (job.picks.quantizes && !is_fp8(weights.dtype)) return "fp8 weights for fp8 rows";
  if (!weights.encoding.fast() && weights.depth_stride != 1)
    return "weights that are contiguous along the depth";
  return sm90::Strips::fit(job) ? "" : "at most 16 picks a token, whose rows fit shared memory";
}

[[noreturn]] void refuse(Kernel requested, std::string_view lacks, const Checker& check) {
  check.fail("kernel", "be applicable to these tensors",
             concat(to_string(requested), ", which needs ", lacks), ErrorCode::kInapplicable);
}

/// `lacks` is what the Hopper kernels miss, and `hopper` the one to take if that is nothing.
/// Without rows nothing runs, so any of the device's kernels will do.
Kernel choose(int rows, std::string_view lacks, Kernel hopper, const DeviceInfo& device,
              Kernel requested, const Checker& check) {
  if (requested == Kernel::kAuto) {
    if (device.device.type == DeviceType::kCpu) return device.kernels.back();
    return runs_on(device, hopper) && (rows == 0 || lacks.empty()) ? hopper : Kernel::kPortable;
  }
  if (!runs_on(device, requested)) {
    std::string names;
    for (const Kernel kernel : device.kernels) {
      names += concat(names.empty() ? "" : ", ", to_string(kernel));
    }
    check.fail("kernel", concat("be one that runs on ", to_string(device.device), " (", names, ")"),
               to_string(requested), ErrorCode::kInapplicable);
  }
  if (rows == 0) return requested;
  if (requested == Kernel::kHopperToken && lacks.empty())
    lacks = "a call of experts on one device that wants no gradient";
  if (requested >= Kernel::kHopperNarrow && !lacks.empty()) refuse(requested, lacks, check);
  return requested;
}

}  // namespace

Kernel choose_kernel(const MatmulJob& job, const DeviceInfo& device, Kernel requested,
                     const Checker& check) {
  return choose(job.max_rows, hopper_lacks(job), fastest_hopper_kernel(job), device, requested,
                check);
}

bool takes_token_kernel(const MatmulJob& gate_up, const MatmulJob& down, const DeviceInfo& device,
                        Kernel requested, const Checker& check) {
  const bool wanted = requested == Kernel::kHopperToken ||
                      (requested == Kernel::kAuto && token_kernel_is_fastest(gate_up));
  if (!wanted || gate_up.pre_activation != nullptr || !runs_on(device, Kernel::kHopperToken))
    return false;
  std::string_view lacks = token_lacks(gate_up);
  if (lacks.empty()) lacks = token_lacks(down);
  if (!lacks.empty() && requested != Kernel::kAuto) refuse(requested, lacks, check);
  return lacks.empty();
}

bool wants_sorted_input(const MatmulJob& job, Kernel kernel) {
  return kernel == Kernel::kHopperWide && is_fp8(job.input.dtype) && sorting_input_pays(job);
}

bool quantizes_output(const MatmulJob& job, Kernel kernel) {
  return is_hopper(kernel) && sm90::schedule_of(sm90::operands_of(job), kernel).upright() &&
         job.activation.gated && job.width % sm90::kPanelChannels == 0;
}

bool sorts_picks(const MatmulJob& job, Kernel kernel) {
  return kernel == Kernel::kHopperNarrow && job.max_rows <= kMaxPicks && !is_fp8(job.input.dtype) &&
         own_sort_pays(job);
}

Kernel choose_kernel(const DownBackwardJob& job, const DeviceInfo& device, Kernel requested,
                     const Checker& check) {
  MatmulJob matmul = job.matmul;
  matmul.pre_activation = const_cast<void*>(job.pre_activation);  // For its alignment alone.
  return choose_kernel(matmul, device, requested, check);
}

Kernel choose_kernel(const WeightGradientJob& job, const DeviceInfo& device, Kernel requested,
                     const Checker& check) {
  std::string_view lacks = rows_lack(job.gathered.matrix, job.gathered.width, job.sorted_width);
  if (lacks.empty() && !(is_aligned(job.out.data, 16) && is_aligned(job.sorted.data, 16)))
    lacks = "gradients aligned to 16 bytes";
  return choose(job.max_rows, lacks, Kernel::kHopperWide, device, requested, check);
}

}  // namespace evenmoe::detail
