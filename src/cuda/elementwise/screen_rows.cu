// The last step of a DownBackwardJob: it finds the dead rows, and those whose gradient overflowed
// fp16. A lane screens a row by its weight and its dots, and the whole warp then takes each of the
// few that stand out. Nothing is shared.
#include <cstdint>

#include "core/recompute.hpp"
#include "cuda/common/derivative.cuh"
#include "cuda/kernels.hpp"
#include "cuda/ptx/grid.cuh"

namespace evenmoe::detail::gpu {
namespace {

constexpr int kThreads = 128;

/// By a warp, which stops at the first 32 that hold an exception.
template <class Holds>
__device__ __forceinline__ bool all_of(int count, Holds holds) {
  for (int first = 0; first < count; first += ptx::kWarpSize) {
    const int at = first + ptx::lane_index();
    if (!__all_sync(ptx::kAllLanes, at >= count || holds(at))) return false;
  }
  return true;
}

__device__ __forceinline__ void store_dot(const DownBackwardJob& job, int row, float dot) {
  const int parts = dot_parts(job.matmul.width);
  for (int part = ptx::lane_index(); part < parts; part += ptx::kWarpSize) {
    job.dots[(std::int64_t{row} * parts) + part] = part == 0 ? dot : 0.0F;
  }
}

/// Takes the row through the activation again, with a gradient in fp32. Returns its dot.
__device__ __forceinline__ float recompute_row(const DownBackwardJob& job, int row, float weight) {
  const Group group = group_with_row(job.matmul.layout, row);
  float dot = 0;
  for (int column = ptx::lane_index(); column < job.matmul.width; column += ptx::kWarpSize) {
    const auto gradient = Words<DType::kFloat32, 1>::of([&](int /*at*/) {
      return channel_sum(job.matmul, group.source, group.weight_index, column, job.input_of(row));
    });
    Derivative<DType::kFloat16, 1> derivative;
    derivative.load(job, row, column);
    dot += job.quantized.elements != nullptr
               ? derivative.finish<true>(job, row, column, weight, gradient)
               : derivative.finish(job, row, column, weight, gradient);
  }
  return ptx::sum_over_lanes(dot);
}

/// By a warp. Returns whether the row is dead.
template <DType kType, bool kRepairs>
__device__ __forceinline__ bool examine(const DownBackwardJob& job, int row, float weight,
                                        float dot) {
  using T = Element<kType>;
  const MatmulJob& matmul = job.matmul;
  const int channels = job.activation.gated ? 2 * matmul.width : matmul.width;
  const std::int64_t start = std::int64_t{row} * channels;
  const int token = job.input_of(row);
  const auto input = [&](int k) { return load_float(matmul.input, token, k); };
  if constexpr (kRepairs) {
    const auto* kept = static_cast<const std::uint16_t*>(job.pre_activation) + start;
    if (!is_finite(dot) && all_of(channels, [&](int at) { return is_finite_fp16(kept[at]); }) &&
        all_of(matmul.depth, [&](int k) { return is_finite(input(k)); })) {
      dot = recompute_row(job, row, weight);
      store_dot(job, row, dot);
    }
  }
  if (weight != 0 && !job.has_scales_of_zeros(row) &&
      !all_of(matmul.depth, [&](int k) { return input(k) == 0; })) {
    return false;
  }

  __syncwarp();  // Other lanes may have written these elements just now.
  T* const output = static_cast<T*>(matmul.output) + (std::int64_t{row} * matmul.width);
  for (int at = ptx::lane_index(); at < channels; at += ptx::kWarpSize) {
    static_cast<T*>(job.grad_pre_activation)[start + at] = static_cast<T>(0.0F);
    if (at < matmul.width) output[at] = static_cast<T>(0.0F);
  }
  if (!is_finite(dot)) store_dot(job, row, 0);
  return true;
}

template <DType kType, bool kRepairs>
__global__ void __launch_bounds__(kThreads)
    screen_kernel(const __grid_constant__ DownBackwardJob job) {
  // The kernel before has waited for its own, so a matmul that follows may read the Layout.
  ptx::release_successor();
  ptx::wait_for_predecessor();
  const Layout& layout = job.matmul.layout;
  const int row = (ptx::block_index() * kThreads) + ptx::thread_index();
  const bool exists = group_with_row(layout, row).rows > 0;
  float weight = 1;
  float dot = 0;
  if (exists) {
    weight = load_weight(job.weights, layout, row);
    const int parts = dot_parts(job.matmul.width);
    for (int part = 0; part < parts; ++part) dot += job.dots[(std::int64_t{row} * parts) + part];
  }
  __syncwarp();
  bool dead = false;
  const bool suspect = weight == 0 || !is_finite(weight) || !is_finite(dot) ||
                       (exists && job.has_scales_of_zeros(row));
  for (unsigned lanes = __ballot_sync(ptx::kAllLanes, suspect); lanes != 0; lanes &= lanes - 1) {
    const int lane = __ffs(static_cast<int>(lanes)) - 1;
    const bool found = examine<kType, kRepairs>(job, row - ptx::lane_index() + lane,
                                                __shfl_sync(ptx::kAllLanes, weight, lane),
                                                __shfl_sync(ptx::kAllLanes, dot, lane));
    if (lane == ptx::lane_index()) dead = found;
  }
  if (exists) job.live_slots[row] = dead ? job.dead_slot() : job.slot_of(row);
}

}  // namespace

void screen_rows(const DownBackwardJob& job, bool repairs, const Queue& queue) {
  with_float_type(job.matmul.input.dtype, [&]<DType kType>() {
    launch(repairs ? screen_kernel<kType, kType == DType::kFloat16> : screen_kernel<kType, false>,
           {.grid = dim3(ceil_div(job.matmul.max_rows, kThreads)), .threads = kThreads}, queue,
           job);
  });
}

}  // namespace evenmoe::detail::gpu
