#include "ops/choose_kernel.hpp"

#include <algorithm>

#include "core/math.hpp"
#include "core/message.hpp"
#include "cuda/sm90/tiles.hpp"

namespace evenmoe::detail {
namespace {

bool runs_on(const DeviceInfo& device, Kernel kernel) {
  return std::ranges::find(device.kernels, kernel) != device.kernels.end();
}

bool is_hopper(Kernel kernel) {
  return kernel == Kernel::kHopperNarrow || kernel == Kernel::kHopperWide ||
         kernel == Kernel::kHopperPaired;
}

/// A tensor map takes strides of whole 16-byte units, below 2^40 bytes; gating doubles one.
bool tma_stride(std::int64_t elements) {
  return elements > 0 && elements % 8 == 0 && elements < (std::int64_t{1} << 38);
}

/// A ragged tensor map takes row strides below 2^34 bytes.
constexpr std::int64_t kMaxRowStride = std::int64_t{1} << 33;

/// What the Hopper kernels need of their input rows and these lack, or nothing.
std::string_view rows_lack(const Matrix& input, int width, int other_width) {
  if (size_of(input.dtype) != 2) return "float16 or bfloat16";
  if (width % 8 != 0 || other_width % 8 != 0) return "widths that are multiples of 8";
  if (input.column_stride != 1 || !tma_stride(input.row_stride) ||
      input.row_stride >= kMaxRowStride || !is_aligned(input.data, 16)) {
    return "contiguous input rows, aligned to 16 bytes and less than 16 GiB apart";
  }
  return {};
}

std::string_view hopper_lacks(const MatmulJob& job) {
  if (const auto lack = rows_lack(job.input, job.depth, job.width); !lack.empty()) return lack;
  if (!is_aligned(job.pre_activation, 16)) return "a pre-activation aligned to 16 bytes";
  const ExpertWeights& weights = job.weights;
  const bool by_channel = weights.depth_stride == 1 && tma_stride(weights.channel_stride);
  const bool by_depth = weights.channel_stride == 1 && tma_stride(weights.depth_stride);
  if (!(by_channel || by_depth) || !is_aligned(weights.data, 16) ||
      (weights.experts > 1 && !tma_stride(weights.expert_stride))) {
    return "weights whose rows or columns are contiguous and aligned to 16 bytes";
  }
  return {};
}

/// The host does not know the routing, only a mean. Every kernel takes any routing; a group that
/// outgrows a tile reads its weights again from L2.
Kernel choose_hopper(const MatmulJob& job) {
  const std::int64_t rows = job.expected_group_rows;
  if (4 * rows <= sm90::kNarrow.tiles.cta.n) return Kernel::kHopperNarrow;
  return rows <= sm90::kWide.tiles.cta.n ? Kernel::kHopperWide : Kernel::kHopperPaired;
}

/// `lacks` is what the Hopper kernels miss, and `hopper` the one to take if that is nothing.
Kernel choose(std::string_view lacks, Kernel hopper, const DeviceInfo& device, Kernel requested,
              const Checker& check) {
  if (requested == Kernel::kAuto) {
    if (device.device.type == DeviceType::kCpu) return device.kernels.back();
    return runs_on(device, hopper) && lacks.empty() ? hopper : Kernel::kPortable;
  }
  if (!runs_on(device, requested)) {
    std::string names;
    for (const Kernel kernel : device.kernels) {
      names += concat(names.empty() ? "" : ", ", to_string(kernel));
    }
    check.fail("kernel", concat("be one that runs on ", to_string(device.device), " (", names, ")"),
               to_string(requested), ErrorCode::kInapplicable);
  }
  if (is_hopper(requested) && !lacks.empty()) {
    check.fail("kernel", "be applicable to these tensors",
               concat(to_string(requested), ", which needs ", lacks), ErrorCode::kInapplicable);
  }
  return requested;
}

}  // namespace

Kernel choose_kernel(const MatmulJob& job, const DeviceInfo& device, Kernel requested,
                     const Checker& check) {
  return choose(job.max_rows > 0 ? hopper_lacks(job) : "", choose_hopper(job), device, requested,
                check);
}

bool quantizes_output(const MatmulJob& job, Kernel kernel) {
  return is_hopper(kernel) && size_of(job.input.dtype) == 1;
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
  if (lacks.empty() && !is_aligned(job.out.data, 16)) lacks = "gradients aligned to 16 bytes";
  return choose(job.max_rows > 0 ? lacks : "", Kernel::kHopperPaired, device, requested, check);
}

}  // namespace evenmoe::detail
