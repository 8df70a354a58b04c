// Conversions between floats and the quantised formats, by the steps of
// core/formats/conversions.hpp.
//
// A thread owns a run of 32 values, which is a whole MX block. For fp32 scales a block of threads
// owns a tile of 128 x 128 values, four threads to a row, and finds its largest magnitude in shared
// memory between two barriers. Dequantising gives a warp a span of one row, a value to a lane.
//
// These kernels write weights, which a matmul may read early, so none releases its successor.
#include <algorithm>
#include <cstdint>

#include "core/formats/conversions.hpp"
#include "cuda/common/numeric.cuh"
#include "cuda/kernels.hpp"
#include "cuda/ptx/grid.cuh"

namespace evenmoe::detail::gpu {
namespace {

using conversions::kRun;
using conversions::Patches;
using conversions::Place;
using conversions::Run;

constexpr int kThreads = 256;
constexpr int kRunsInTileRow = kFp8Block / kRun;
constexpr int kTileThreads = kFp8Block * kRunsInTileRow;
constexpr int kSpan = 8 * ptx::kWarpSize;

template <class Job>
struct Work {
  Job job;
  Patches patches;
};

/// Gives each patch to kOwners neighbouring threads.
template <int kOwners, class Body>
__device__ __forceinline__ void each_patch(const Patches& patches, const Body& body) {
  ptx::wait_for_predecessor();
  const std::int64_t in_block = blockDim.x / kOwners;
  for (std::int64_t index = (blockIdx.x * in_block) + (threadIdx.x / kOwners);
       index < patches.count(); index += gridDim.x * in_block) {
    body(patches.place(index));
  }
}

template <int kOwners, class Job>
void launch_over(void (*kernel)(Work<Job>), const Job& job, const Patches& patches,
                 const Queue& queue) {
  constexpr int kBlockThreads = std::max(kOwners, kThreads);
  constexpr std::int64_t kMaxBlocks = 1 << 16;
  const auto blocks = ceil_div<std::int64_t>(patches.count(), kBlockThreads / kOwners);
  launch(kernel, {.grid = dim3(std::min(blocks, kMaxBlocks)), .threads = kBlockThreads}, queue,
         Work<Job>{.job = job, .patches = patches});
}

template <DType kType>
__global__ void __launch_bounds__(kThreads) mx_kernel(const Work<QuantizeJob> work) {
  each_patch<1>(work.patches, [&](Place place) {
    conversions::store_mx(work.job, place, conversions::load_run<kType>(work.job.from, place));
  });
}

__device__ __forceinline__ std::uint32_t largest_in_tile(std::uint32_t amax) {
  constexpr int kWarps = kTileThreads / ptx::kWarpSize;
  __shared__ std::uint32_t of_warp[kWarps];
  amax = __reduce_max_sync(ptx::kAllLanes, amax);
  if (ptx::lane_index() == 0) of_warp[ptx::thread_index() / ptx::kWarpSize] = amax;
  __syncthreads();
  amax = __reduce_max_sync(ptx::kAllLanes, of_warp[ptx::lane_index() % kWarps]);
  __syncthreads();
  return amax;
}

/// Format::kFp8Block takes one pass, and Format::kFp8 the other two.
enum class Pass : std::uint8_t { kBlocks, kMeasure, kEncode };

template <DType kType, Pass kPass>
__global__ void __launch_bounds__(kTileThreads) tile_kernel(const Work<QuantizeJob> work) {
  const QuantizeJob& job = work.job;
  each_patch<kTileThreads>(work.patches, [&](Place place) {
    const int thread = ptx::thread_index();
    place.row += thread / kRunsInTileRow;
    place.column += thread % kRunsInTileRow * kRun;
    const bool inside = place.row < job.from.rows && place.column < job.from.columns;
    const Run run = inside ? conversions::load_run<kType>(job.from, place) : Run{};
    const std::uint32_t amax = kPass == Pass::kEncode ? conversions::shared_amax(job, place.expert)
                                                      : largest_in_tile(run.amax());
    if constexpr (kPass == Pass::kMeasure) {
      if (thread == 0) atomicMax(&conversions::shared_amax(job, place.expert), amax);
    } else {
      const Fp8Scale scale = conversions::fp8_scale(job, amax);
      if (kPass == Pass::kBlocks ? thread == 0 : conversions::leads_scale(job.to, place))
        conversions::store_fp8_scale(job.to, place, scale);
      if (inside) conversions::store_fp8(job.to, place, run, scale);
    }
  });
}

__global__ void __launch_bounds__(kThreads) clear_kernel(const Work<QuantizeJob> work) {
  each_patch<1>(work.patches, [&](Place place) {
    static_cast<std::uint32_t*>(work.job.scratch)[place.expert] = 0;
  });
}

__global__ void __launch_bounds__(kThreads) dequantize_kernel(const Work<DequantizeJob> work) {
  const DequantizeJob& job = work.job;
  each_patch<ptx::kWarpSize>(work.patches, [&](Place place) {
    const StoredMatrix from = job.from.expert(place.expert);
    const Matrix to = job.to.expert(place.expert).elements;
    const int end = min(place.column + kSpan, static_cast<int>(job.from.columns));
    for (int column = place.column + ptx::lane_index(); column < end; column += ptx::kWarpSize)
      store_float(to.data, to.dtype, to.offset(place.row, column), from.value(place.row, column));
  });
}

__global__ void __launch_bounds__(kThreads) top_kernel(const Work<RelayoutJob> work) {
  each_patch<1>(work.patches, [&](Place place) { conversions::store_top(work.job, place); });
}

__global__ void __launch_bounds__(kThreads) pack_kernel(const Work<RelayoutJob> work) {
  each_patch<1>(work.patches, [&](Place place) { conversions::pack_run(work.job, place); });
}

__global__ void __launch_bounds__(kThreads) unpack_kernel(const Work<RelayoutJob> work) {
  each_patch<1>(work.patches, [&](Place place) { conversions::unpack_run(work.job, place); });
}

template <DType kType>
void quantize_as(const QuantizeJob& job, const Queue& queue) {
  const Format format = job.to.first.encoding.format;
  if (is_mx(format)) return launch_over<1>(mx_kernel<kType>, job, {job.from, 1, kRun}, queue);
  const Patches tiles(job.from, kFp8Block, kFp8Block);
  if (format == Format::kFp8Block)
    return launch_over<kTileThreads>(tile_kernel<kType, Pass::kBlocks>, job, tiles, queue);
  const StoredStack one_each{.experts = job.from.experts, .rows = 1, .columns = 1};
  launch_over<1>(clear_kernel, job, {one_each, 1, 1}, queue);
  launch_over<kTileThreads>(tile_kernel<kType, Pass::kMeasure>, job, tiles, queue);
  launch_over<kTileThreads>(tile_kernel<kType, Pass::kEncode>, job, tiles, queue);
}

}  // namespace

void quantize(const QuantizeJob& job, const Queue& queue) {
  with_float_type(job.from.first.elements.dtype,
                  [&]<DType kType>() { quantize_as<kType>(job, queue); });
}

void dequantize(const DequantizeJob& job, const Queue& queue) {
  launch_over<ptx::kWarpSize>(dequantize_kernel, job, {job.from, 1, kSpan}, queue);
}

void relayout(const RelayoutJob& job, const Queue& queue) {
  if (job.from.first.encoding.fast())
    return launch_over<1>(unpack_kernel, job, {job.to, 1, kRun}, queue);
  const StoredStack padded = conversions::padded(job.to);
  launch_over<1>(top_kernel, job, {padded, 1, static_cast<int>(padded.columns)}, queue);
  launch_over<1>(pack_kernel, job, {padded, 1, kRun}, queue);
}

}  // namespace evenmoe::detail::gpu
