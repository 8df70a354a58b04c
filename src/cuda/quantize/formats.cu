// Conversions between floats and the quantised formats, by the steps of
// core/formats/conversions.hpp.
//
// A thread owns a segment of 32 values, which is a whole MX block. For fp32 scales a block of
// threads owns a tile of 128 x 128 values, four threads to a row, and finds its largest magnitude
// in shared memory between two barriers. A warp reads a row or a smaller block twice, and a thread
// a group of int4.
// Dequantising gives a warp a span of one row, a value to a lane.
//
// These kernels write weights, which a matmul may read early, so none releases its successor.
#include <algorithm>
#include <cstdint>

#include "core/formats/repacking.hpp"
#include "cuda/common/numeric.cuh"
#include "cuda/kernels.hpp"
#include "cuda/ptx/grid.cuh"

namespace evenmoe::detail::gpu {
namespace {

using conversions::Coord;
using conversions::kSegment;
using conversions::Segment;
using conversions::Tiling;

constexpr int kThreads = 256;
constexpr int kSegmentsInTileRow = kFp8Block / kSegment;
constexpr int kTileThreads = kFp8Block * kSegmentsInTileRow;
constexpr int kSpan = 8 * ptx::kWarpSize;

template <class Job>
struct Work {
  Job job;
  Tiling tiling;
};

/// Gives each tile to kOwners neighbouring threads.
template <int kOwners, class Body>
__device__ __forceinline__ void each_tile(const Tiling& tiling, const Body& body) {
  ptx::wait_for_predecessor();
  const std::int64_t in_block = blockDim.x / kOwners;
  for (std::int64_t index = (blockIdx.x * in_block) + (threadIdx.x / kOwners);
       index < tiling.count(); index += gridDim.x * in_block) {
    body(tiling.origin(index));
  }
}

template <int kOwners, class Job>
void launch_over(void (*kernel)(Work<Job>), const Job& job, const Tiling& tiling,
                 const Queue& queue) {
  constexpr int kBlockThreads = std::max(kOwners, kThreads);
  constexpr std::int64_t kMaxBlocks = 1 << 16;
  const auto blocks = ceil_div<std::int64_t>(tiling.count(), kBlockThreads / kOwners);
  launch(kernel, {.grid = dim3(std::min(blocks, kMaxBlocks)), .threads = kBlockThreads}, queue,
         Work<Job>{.job = job, .tiling = tiling});
}

template <DType kType>
__global__ void __launch_bounds__(kThreads) mx_kernel(const Work<QuantizeJob> work) {
  each_tile<1>(work.tiling, [&](Coord coord) {
    conversions::store_mx(work.job, coord, conversions::load_segment<kType>(work.job.from, coord));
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

/// A scale a tile takes one pass, and a scale a matrix the other two.
enum class Pass : std::uint8_t { kBlocks, kMeasure, kEncode };

template <DType kType, Pass kPass>
__global__ void __launch_bounds__(kTileThreads, 2) tile_kernel(const Work<QuantizeJob> work) {
  const QuantizeJob& job = work.job;
  each_tile<kTileThreads>(work.tiling, [&](Coord coord) {
    const int thread = ptx::thread_index();
    coord.row += thread / kSegmentsInTileRow;
    coord.column += thread % kSegmentsInTileRow * kSegment;
    const bool inside = coord.row < job.from.rows && coord.column < job.from.columns;
    const Segment segment = inside ? conversions::load_segment<kType>(job.from, coord) : Segment{};
    const std::uint32_t amax = kPass == Pass::kEncode ? conversions::shared_amax(job, coord.expert)
                                                      : largest_in_tile(segment.amax());
    if constexpr (kPass == Pass::kMeasure) {
      if (thread == 0) atomicMax(&conversions::shared_amax(job, coord.expert), amax);
    } else {
      const Fp8Scale scale = conversions::scale_for(job, amax);
      if (kPass == Pass::kBlocks ? thread == 0 : conversions::leads_scale(job.to, coord))
        conversions::store_scale(job.to, coord, scale);
      if (inside) conversions::store_scaled(job.to, coord, segment, scale);
    }
  });
}

__global__ void __launch_bounds__(kThreads) warp_kernel(const Work<QuantizeJob> work) {
  const QuantizeJob& job = work.job;
  const int height = work.tiling.height();
  const int across = ceil_div(work.tiling.width(), kSegment);
  each_tile<ptx::kWarpSize>(work.tiling, [&](Coord first) {
    const auto each_segment = [&](const auto& body) {
      for (int index = ptx::lane_index(); index < height * across; index += ptx::kWarpSize) {
        const Coord coord{.expert = first.expert,
                          .row = first.row + (index / across),
                          .column = first.column + (index % across * kSegment)};
        if (coord.row < job.from.rows && coord.column < job.from.columns)
          body(coord, conversions::load_any_segment(job.from, coord));
      }
    };
    std::uint32_t amax = 0;
    each_segment([&](Coord, const Segment& segment) { amax = max(amax, segment.amax()); });
    const Fp8Scale scale = conversions::scale_for(job, __reduce_max_sync(ptx::kAllLanes, amax));
    if (ptx::lane_index() == 0) conversions::store_scale(job.to, first, scale);
    each_segment([&](Coord coord, const Segment& segment) {
      conversions::store_scaled(job.to, coord, segment, scale);
    });
  });
}

__global__ void __launch_bounds__(kThreads) int4_kernel(const Work<QuantizeJob> work) {
  each_tile<1>(work.tiling, [&](Coord coord) { conversions::store_int4_group(work.job, coord); });
}

__global__ void __launch_bounds__(kThreads) nvfp4_kernel(const Work<QuantizeJob> work) {
  each_tile<1>(work.tiling, [&](Coord coord) { conversions::store_nvfp4(work.job, coord); });
}

__global__ void __launch_bounds__(kThreads) clear_kernel(const Work<QuantizeJob> work) {
  each_tile<1>(work.tiling, [&](Coord coord) {
    static_cast<std::uint32_t*>(work.job.scratch)[coord.expert] = 0;
  });
}

__global__ void __launch_bounds__(kThreads) dequantize_kernel(const Work<DequantizeJob> work) {
  const DequantizeJob& job = work.job;
  each_tile<ptx::kWarpSize>(work.tiling, [&](Coord coord) {
    const StoredMatrix from = job.from.expert(coord.expert);
    const Matrix to = job.to.expert(coord.expert).elements;
    const int end = min(coord.column + kSpan, static_cast<int>(job.from.columns));
    for (int column = coord.column + ptx::lane_index(); column < end; column += ptx::kWarpSize)
      store_float(to.data, to.dtype, to.offset(coord.row, column), from.value(coord.row, column));
  });
}

__global__ void __launch_bounds__(kThreads) row_entry_kernel(const Work<RelayoutJob> work) {
  each_tile<1>(work.tiling, [&](Coord coord) { conversions::store_row_entry(work.job, coord); });
}

__global__ void __launch_bounds__(kThreads) pack_kernel(const Work<RelayoutJob> work) {
  each_tile<1>(work.tiling, [&](Coord coord) { conversions::pack_segment(work.job, coord); });
}

__global__ void __launch_bounds__(kThreads) unpack_kernel(const Work<RelayoutJob> work) {
  each_tile<1>(work.tiling, [&](Coord coord) { conversions::unpack_segment(work.job, coord); });
}

template <DType kType>
void quantize_as(const QuantizeJob& job, const Queue& queue) {
  const FormatTraits& traits = traits_of(job.to.first.encoding.format);
  const Tiling segments(job.from, 1, kSegment);
  const Tiling tiles(job.from, kFp8Block, kFp8Block);
  if (traits.is_mx()) return launch_over<1>(mx_kernel<kType>, job, segments, queue);
  if (traits.one_scale_a_matrix() || traits.extra == Extra::kGlobalScales) {
    const StoredStack one_each{.experts = job.from.experts, .rows = 1, .columns = 1};
    launch_over<1>(clear_kernel, job, {one_each, 1, 1}, queue);
    launch_over<kTileThreads>(tile_kernel<kType, Pass::kMeasure>, job, tiles, queue);
    if (!traits.one_scale_a_matrix()) return launch_over<1>(nvfp4_kernel, job, segments, queue);
    return launch_over<kTileThreads>(tile_kernel<kType, Pass::kEncode>, job, tiles, queue);
  }
  const auto [rows, columns] = traits.block;
  const Tiling blocks(job.from, static_cast<int>(rows),
                      static_cast<int>(columns == kWholeAxis ? job.from.columns : columns));
  if (traits.extra == Extra::kZeros) return launch_over<1>(int4_kernel, job, blocks, queue);
  if (rows != kFp8Block) return launch_over<ptx::kWarpSize>(warp_kernel, job, blocks, queue);
  launch_over<kTileThreads>(tile_kernel<kType, Pass::kBlocks>, job, tiles, queue);
}

}  // namespace

void run(const QuantizeJob& job, const Queue& queue) {
  if (job.to.first.encoding.format == Format::kFp8Row) return quantize_rows(job, queue);
  if (try_quantize_blocks(job, queue)) return;
  with_float_type(job.from.first.elements.dtype,
                  [&]<DType kType>() { quantize_as<kType>(job, queue); });
}

void run(const DequantizeJob& job, const Queue& queue) {
  if (try_dequantize_rows(job, queue)) return;
  launch_over<ptx::kWarpSize>(dequantize_kernel, job, {job.from, 1, kSpan}, queue);
}

void run(const RelayoutJob& job, const Queue& queue) {
  if (job.from.first.encoding.fast())
    return launch_over<1>(unpack_kernel, job, {job.to, 1, kSegment}, queue);
  const StoredStack padded = conversions::padded(job.to);
  launch_over<1>(row_entry_kernel, job, {padded, 1, static_cast<int>(padded.columns)}, queue);
  launch_over<1>(pack_kernel, job, {padded, 1, kSegment}, queue);
}

}  // namespace evenmoe::detail::gpu
