// Format::kFp8Row from floats. Eight lanes take a block of 128, and nothing else is shared.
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
      const float2 codes =
          __half22float2(__nv_cvt_fp8x2_to_halfraw2(chunk.pairs.at[(first + at) / 2], __NV_E4M3));
      values.at[at] = static_cast<T>(codes.x * chunk.scale);
      values.at[at + 1] = static_cast<T>(codes.y * chunk.scale);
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

template <class T, bool kVectors>
__global__ void __launch_bounds__(kThreads)
    quantize_rows_kernel(const __grid_constant__ QuantizeJob job) {
  const Layout& layout = job.layout;
  const bool in_layer = job.follows_sort || layout.max_groups > 0;
  if (in_layer) ptx::release_successor();
  if (!job.follows_sort) ptx::wait_for_predecessor();
  if (!in_layer) ptx::release_successor();

  const bool is_static = job.static_scales.data != nullptr;
  std::int64_t rows = job.to.rows;
  if (layout.max_groups > 0 && job.top_k == 0) {
    const Group last = layout.groups[layout.max_groups - 1];
    rows = min(rows, std::int64_t{last.first_row} + last.rows);
  }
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
      const Group* group =
          is_static && row < rows ? layout.group_of(static_cast<int>(row)) : nullptr;
      const int count = (is_static ? group != nullptr : row < rows) ? width - column : 0;
      const bool gathers = group != nullptr && job.slots_per_input > 0;
      float values[kQuantizedPerLane];
      load<T, kVectors>(values, from, gathers ? layout.row_slot[row] / job.slots_per_input : row,
                        column, count);
      QuantizedChunk<kQuantizedPerLane> chunk{};
      if (!is_static) chunk = quantize_chunk(values, job.scale_format);
      if (count <= 0) continue;
      if (group != nullptr) {
        const Fp8Scale scale = job.static_scale(*group);
#pragma unroll
        for (float& value : values) value = scale.saturate(value);
        chunk = quantize_chunk(values, scale);
      }
      if (job.rounded != nullptr)
        store_rounded<T, kVectors>(chunk, static_cast<T*>(job.rounded) + (row * width) + column,
                                   count);
      if (to.elements.data == nullptr) continue;
      for (int pick = 0; pick < max(job.top_k, 1); ++pick) {
        const std::int64_t target = job.top_k > 0 ? layout.slot_row[(row * job.top_k) + pick] : row;
        if (target >= 0) store<kVectors>(chunk, to, target, column, count);
      }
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
  const dim3 grid(std::min(ceil_div<std::int64_t>(blocks, kRowsAtOnce), kBlocksPerSm * queue.sms),
                  std::min(job.from.experts, kMaxGridRows));
  with_float_type(from.dtype, [&]<DType kType>() {
    launch(vectors ? quantize_rows_kernel<Element<kType>, true>
                   : quantize_rows_kernel<Element<kType>, false>,
           {.grid = grid, .threads = kThreads}, queue, job);
  });
}

}  // namespace evenmoe::detail::gpu
