// Format::kFp8Row from floats. Eight lanes take a block of 128; or, where a row has one scale, a
// warp reads that row twice. Nothing else is shared.
//
// In the layer it hides between its neighbours. After the sort it runs beside it, and waits only
// before it ends, so that the matmul which waits for it has waited for both. After a matmul it lets
// the next one load weights at once.
#include <algorithm>
#include <cstdint>

#include "cuda/common/numeric.cuh"
#include "cuda/kernels.hpp"
#include "cuda/ptx/grid.cuh"
#include "cuda/quantize/fp8_rows.cuh"

namespace evenmoe::detail::gpu {
namespace {

constexpr int kThreads = 256;
constexpr int kQuantizedPerLane = 16;
constexpr int kLanesPerBlock = kFp8Block / kQuantizedPerLane;
constexpr int kRowsAtOnce = kThreads / kLanesPerBlock;
constexpr int kWarps = kThreads / ptx::kWarpSize;
constexpr int kWarpColumns = ptx::kWarpSize * kQuantizedPerLane;

/// Through L2, since the kernel may not have waited for its predecessor.
template <class T, bool kVectors>
__device__ __forceinline__ void load(float (&values)[kQuantizedPerLane], const Matrix& from,
                                     std::int64_t row, int column, int count) {
  const T* source = static_cast<const T*>(from.data) + from.offset(row, column);
  if constexpr (kVectors) {
    constexpr int kCount = 16 / sizeof(T);
    using Chunk = Vector<T, kCount>;
#pragma unroll
    for (int first = 0; first < kQuantizedPerLane; first += kCount) {
      const uint4 bits =
          count > 0 ? __ldcg(reinterpret_cast<const uint4*>(source + first)) : uint4{};
      const auto& chunk = reinterpret_cast<const Chunk&>(bits);
#pragma unroll
      for (int index = 0; index < kCount; ++index) {
        values[first + index] = static_cast<float>(chunk.at[index]);
      }
    }
  } else {
#pragma unroll
    for (int index = 0; index < kQuantizedPerLane; ++index) {
      values[index] =
          index < count ? static_cast<float>(__ldcg(source + (index * from.column_stride))) : 0.0F;
    }
  }
}

template <bool kVectors>
__device__ __forceinline__ void store(const QuantizedChunk<kQuantizedPerLane>& chunk,
                                      const StoredMatrix& to, std::int64_t row, int column,
                                      int count) {
  if (column % kFp8Block == 0) {
    const Matrix& scales = to.encoding.scales;
    static_cast<float*>(scales.data)[scales.offset(row, column / kFp8Block)] = chunk.scale;
  }
  auto* codes = static_cast<std::uint8_t*>(to.elements.data) + to.elements.offset(row, column);
  if constexpr (kVectors) {
    *reinterpret_cast<uint4*>(codes) = reinterpret_cast<const uint4&>(chunk.pairs);
  } else {
#pragma unroll
    for (int at = 0; at < kQuantizedPerLane; ++at) {
      if (at < count) codes[at] = chunk.pairs.at[at / 2] >> (at % 2 * 8);
    }
  }
}

/// The codes' values, for QuantizeJob::rounded.
template <class T, bool kVectors>
__device__ __forceinline__ void store_rounded(const QuantizedChunk<kQuantizedPerLane>& chunk, T* to,
                                              int count) {
  constexpr int kCount = 16 / sizeof(T);
#pragma unroll
  for (int first = 0; first < kQuantizedPerLane; first += kCount) {
    Vector<T, kCount> values;
#pragma unroll
    for (int at = 0; at < kCount; at += 2) {
      const float2 pair = chunk.values((first + at) / 2);
      values.at[at] = static_cast<T>(pair.x);
      values.at[at + 1] = static_cast<T>(pair.y);
    }
    if constexpr (kVectors) {
      *reinterpret_cast<Vector<T, kCount>*>(to + first) = values;
    } else {
#pragma unroll
      for (int at = 0; at < kCount; ++at) {
        if (first + at < count) to[first + at] = values.at[at];
      }
    }
  }
}

/// Waits for what it must, and returns how many rows there are.
__device__ __forceinline__ std::int64_t begin(const QuantizeJob& job) {
  const Layout& layout = job.layout;
  const bool in_layer = job.follows_sort || layout.max_groups > 0;
  if (in_layer) ptx::release_successor();
  if (!job.follows_sort) ptx::wait_for_predecessor();
  if (!in_layer) ptx::release_successor();
  if (layout.max_groups == 0 || job.top_k > 0) return job.to.rows;
  const Group last = layout.groups[layout.max_groups - 1];
  return min(job.to.rows, std::int64_t{last.first_row} + last.rows);
}

template <class T, bool kVectors>
__device__ __forceinline__ void store_all(const QuantizeJob& job, const StoredMatrix& to,
                                          const QuantizedChunk<kQuantizedPerLane>& chunk,
                                          std::int64_t row, int column) {
  const int count = static_cast<int>(job.to.columns) - column;
  if (job.rounded != nullptr)
    store_rounded<T, kVectors>(
        chunk, static_cast<T*>(job.rounded) + (row * job.to.columns) + column, count);
  for (int pick = 0; to.elements.data != nullptr && pick < max(job.top_k, 1); ++pick) {
    const std::int64_t target = job.top_k > 0 ? job.layout.slot_row[(row * job.top_k) + pick] : row;
    if (target >= 0) store<kVectors>(chunk, to, target, column, count);
  }
}

template <class T, bool kVectors>
__global__ void __launch_bounds__(kThreads)
    quantize_blocks_kernel(const __grid_constant__ QuantizeJob job) {
  const std::int64_t rows = begin(job);
  const int width = static_cast<int>(job.from.columns);
  const std::int64_t blocks = ceil_div(width, kFp8Block);
  const int in_block = ptx::thread_index() % kLanesPerBlock * kQuantizedPerLane;
  for (std::int64_t expert = blockIdx.y; expert < job.from.experts; expert += gridDim.y) {
    const Matrix from = job.from.expert(expert).elements;
    const StoredMatrix to = job.to.expert(expert);
    for (std::int64_t first = std::int64_t{blockIdx.x} * kRowsAtOnce; first < rows * blocks;
         first += std::int64_t{gridDim.x} * kRowsAtOnce) {
      const std::int64_t index = first + (ptx::thread_index() / kLanesPerBlock);
      const std::int64_t row = index / blocks;
      const int column = (static_cast<int>(index - (row * blocks)) * kFp8Block) + in_block;
      const int count = row < rows ? width - column : 0;
      float values[kQuantizedPerLane];
      load<T, kVectors>(values, from, row, column, count);
      const auto chunk = quantize_chunk(values, job.scale_format);
      if (count > 0) store_all<T, kVectors>(job, to, chunk, row, column);
    }
  }
  if (job.follows_sort) ptx::wait_for_predecessor();
}

template <class T, bool kVectors>
__device__ __forceinline__ Fp8Scale measure_row(const QuantizeJob& job, std::int64_t row) {
  const int width = static_cast<int>(job.from.columns);
  float amax = 0;
#pragma unroll 4
  for (int column = ptx::lane_index() * kQuantizedPerLane; column < width; column += kWarpColumns) {
    float values[kQuantizedPerLane];
    load<T, kVectors>(values, job.from.first.elements, row, column, width - column);
#pragma unroll
    for (const float value : values) amax = max_or_nan(amax, fabsf(value));
  }
  // Magnitudes order as their bits, with NaN above all.
  return {from_bits(__reduce_max_sync(ptx::kAllLanes, bits_of(amax))),
          largest_element(DType::kFloat8E4M3), job.scale_format};
}

/// A lane and its neighbour hold a run of 32. Each keeps half of its codes, and takes the half of
/// the other's that alternate with those.
__device__ __forceinline__ void interleave(QuantizedChunk<kQuantizedPerLane>& chunk) {
  static_assert(packed::interleaved_column(1) == 16 && packed::interleaved_column(16) == 8);
  auto& words = reinterpret_cast<uint4&>(chunk.pairs);
  const bool second = ptx::lane_index() % 2 != 0;
  const auto trade = [&](std::uint32_t early, std::uint32_t late) {
    const std::uint32_t other = __shfl_xor_sync(ptx::kAllLanes, second ? early : late, 1);
    const uint2 both = second ? uint2{other, late} : uint2{early, other};
    return uint2{__byte_perm(both.x, both.y, 0x5140), __byte_perm(both.x, both.y, 0x7362)};
  };
  const uint2 low = trade(words.x, words.z);
  const uint2 high = trade(words.y, words.w);
  words = {low.x, low.y, high.x, high.y};
}

template <class T, bool kVectors>
__global__ void __launch_bounds__(kThreads)
    quantize_rows_kernel(const __grid_constant__ QuantizeJob job) {
  const std::int64_t rows = begin(job);
  const int width = static_cast<int>(job.from.columns);
  const bool is_static = job.static_scales.data != nullptr;
  for (std::int64_t row = (std::int64_t{blockIdx.x} * kWarps) + ptx::warp_index(); row < rows;
       row += std::int64_t{gridDim.x} * kWarps) {
    const Group* group = is_static ? job.layout.group_of(static_cast<int>(row)) : nullptr;
    if (is_static && group == nullptr) continue;
    const std::int64_t source =
        job.slots_per_input > 0 ? job.layout.row_slot[row] / job.slots_per_input : row;
    const Fp8Scale scale =
        is_static ? job.static_scale(*group) : measure_row<T, kVectors>(job, source);
#pragma unroll 2
    for (int first = 0; first < width; first += kWarpColumns) {
      const int column = first + (ptx::lane_index() * kQuantizedPerLane);
      float values[kQuantizedPerLane];
      load<T, kVectors>(values, job.from.first.elements, source, column, width - column);
      if (is_static) {
#pragma unroll
        for (float& value : values) value = scale.saturate(value);
      }
      auto chunk = quantize_chunk(values, scale);
      if (job.interleaves) interleave(chunk);
      if (column < width) store_all<T, kVectors>(job, job.to.first, chunk, row, column);
    }
  }
  if (job.follows_sort) ptx::wait_for_predecessor();
}

}  // namespace

void quantize_rows(const QuantizeJob& job, const Queue& queue) {
  constexpr std::int64_t kMaxGridRows = 65535;
  constexpr std::int64_t kBlocksPerSm = 6;
  const Matrix& from = job.from.first.elements;
  const std::int64_t chunk = 16 / size_of(from.dtype);
  const bool vectors = job.from.columns % kQuantizedPerLane == 0 && from.column_stride == 1 &&
                       from.row_stride % chunk == 0 && job.from.expert_stride % chunk == 0 &&
                       is_aligned(from.data, 16) && is_aligned(job.to.first.elements.data, 16);
  const std::int64_t blocks = job.to.rows * ceil_div<std::int64_t>(job.from.columns, kFp8Block);
  const bool by_row = job.whole_rows || job.static_scales.data != nullptr;
  const auto units = by_row ? ceil_div<std::int64_t>(job.to.rows, kWarps)
                            : ceil_div<std::int64_t>(blocks, kRowsAtOnce);
  const dim3 grid(std::min(units, kBlocksPerSm * queue.sms),
                  std::min(job.from.experts, kMaxGridRows));
  with_float_type(from.dtype, [&]<DType kType>() {
    using T = Element<kType>;
    const auto rows = vectors ? quantize_rows_kernel<T, true> : quantize_rows_kernel<T, false>;
    const auto each = vectors ? quantize_blocks_kernel<T, true> : quantize_blocks_kernel<T, false>;
    launch(by_row ? rows : each, {.grid = grid, .threads = kThreads}, queue, job);
  });
}

}  // namespace evenmoe::detail::gpu
