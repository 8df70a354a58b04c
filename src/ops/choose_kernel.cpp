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

/// What the Hopper kernels need and this job lacks, or nothing.
std::string_view hopper_lacks(const MatmulJob& job) {
  if (size_of(job.input.dtype) != 2) return "float16 or bfloat16";
  if (job.depth % 8 != 0 || job.width % 8 != 0) return "widths that are multiples of 8";
  if (job.input.column_stride != 1 || !tma_stride(job.input.row_stride) ||
      job.input.row_stride >= kMaxRowStride || !is_aligned(job.input.data, 16)) {
    return "contiguous input rows, aligned to 16 bytes and less than 16 GiB apart";
  }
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

}  // namespace

Kernel choose_kernel(const MatmulJob& job, const DeviceInfo& device, Kernel requested,
                     const Checker& check) {
  if (requested == Kernel::kAuto) {
    if (device.device.type == DeviceType::kCpu) return device.kernels.back();
    const bool hopper = runs_on(device, Kernel::kHopperWide) && hopper_lacks(job).empty();
    return hopper ? choose_hopper(job) : Kernel::kPortable;
  }
  if (!runs_on(device, requested)) {
    std::string names;
    for (const Kernel kernel : device.kernels) {
      names += concat(names.empty() ? "" : ", ", to_string(kernel));
    }
    check.fail("kernel", concat("be one that runs on ", to_string(device.device), " (", names, ")"),
               to_string(requested), ErrorCode::kInapplicable);
  }
  if (is_hopper(requested) && job.max_rows > 0 && !hopper_lacks(job).empty()) {
    check.fail("kernel", "be applicable to these tensors",
               concat(to_string(requested), ", which needs ", hopper_lacks(job)),
               ErrorCode::kInapplicable);
  }
  return requested;
}

}  // namespace evenmoe::detail
