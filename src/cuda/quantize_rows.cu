// Format::kFp8Row from floats. Eight lanes take a block of 128, and nothing else is shared.
//
// In the layer it hides between its neighbours. After the sort it runs beside it, and waits only
// before it ends, so that the matmul which waits for it has waited for both. After a matmul it lets
// the next one load weights at once.
#include <cuda_fp8.h>

#include <algorithm>
#include <cstdint>

#include "cuda/activation.cuh"
#include "cuda/kernels.hpp"
#include "cuda/numeric.cuh"
#include "cuda/ptx/grid.cuh"

namespace evenmoe::detail::gpu {
namespace {

constexpr int kThreads = 256;
constexpr int kQuantizedPerLane = 16;
constexpr int kLanesPerBlock = kFp8Block / kQuantizedPerLane;
constexpr int kRowsAtOnce = kThreads / kLanesPerBlock;

struct QuantizedPiece {
  uint4 codes;
  float scale;
};

/// All lanes of the warp call it, with zeros for values that do not exist.
__device__ __forceinline__ QuantizedPiece quantize_piece(const float (&values)[kQuantizedPerLane]) {
  float amax = 0;
#pragma unroll
  for (const float value : values) amax = max_or_nan(amax, fabsf(value));
#pragma unroll
  for (int distance = 1; distance < kLanesPerBlock; distance *= 2) {
    amax = max_or_nan(amax, __shfl_xor_sync(ptx::kAllLanes, amax, distance));
  }
  const Fp8Scale scale(amax, fp8_traits(DType::kFloat8E4M3).largest);
  const auto pair = [&](int at) -> std::uint32_t {
    return __nv_cvt_float2_to_fp8x2({scale.divide(values[at]), scale.divide(values[at + 1])},
                                    __NV_SATFINITE, __NV_E4M3);
  };
  const auto word = [&](int at) { return pair(at) | (pair(at + 2) << 16); };
  return {.codes = {word(0), word(4), word(8), word(12)}, .scale = scale.value()};
}

/// Through L2, since the kernel may not have waited for its predecessor.
template <class T, bool kVectors>
__device__ __forceinline__ void load(float (&values)[kQuantizedPerLane], const Matrix& from,
                                     std::int64_t row, int column, int count) {
  const T* source = static_cast<const T*>(from.data) + from.offset(row, column);
  if constexpr (kVectors) {
    constexpr int kCount = 16 / sizeof(T);
    using Piece = Vector<T, kCount>;
#pragma unroll
    for (int first = 0; first < kQuantizedPerLane; first += kCount) {
      const uint4 bits =
          count > 0 ? __ldcg(reinterpret_cast<const uint4*>(source + first)) : uint4{};
      const auto& piece = reinterpret_cast<const Piece&>(bits);
#pragma unroll
      for (int index = 0; index < kCount; ++index) {
        values[first + index] = static_cast<float>(piece.at[index]);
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

template <class T, bool kVectors>
__global__ void __launch_bounds__(kThreads)
    quantize_rows_kernel(const __grid_constant__ QuantizeJob job) {
  const Layout& layout = job.layout;
  const bool in_layer = job.follows_sort || layout.max_groups > 0;
  if (in_layer) ptx::release_successor();
  if (!job.follows_sort) ptx::wait_for_predecessor();
  if (!in_layer) ptx::release_successor();

  std::int64_t rows = job.from.rows;
  if (layout.max_groups > 0) {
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
      const int count = row < rows ? width - column : 0;
      float values[kQuantizedPerLane];
      load<T, kVectors>(values, from, row, column, count);
      const QuantizedPiece piece = quantize_piece(values);
      if (count <= 0) continue;
      if (in_block == 0) static_cast<float*>(to.encoding.scales.data)[index] = piece.scale;
      std::uint8_t* codes = static_cast<std::uint8_t*>(to.elements.data) + (row * width) + column;
      if constexpr (kVectors) {
        *reinterpret_cast<uint4*>(codes) = piece.codes;
      } else {
        const std::uint32_t words[] = {piece.codes.x, piece.codes.y, piece.codes.z, piece.codes.w};
#pragma unroll
        for (int at = 0; at < kQuantizedPerLane; ++at) {
          if (at < count) codes[at] = words[at / 4] >> (at % 4 * 8);
        }
      }
    }
  }
  if (job.follows_sort) ptx::wait_for_predecessor();
}

}  // namespace

void quantize_rows(const QuantizeJob& job, const Queue& queue) {
  constexpr std::int64_t kMostGridRows = 65535;
  constexpr std::int64_t kBlocksPerProcessor = 6;
  const Matrix& from = job.from.first.elements;
  const std::int64_t piece = 16 / size_of(from.dtype);
  const bool vectors = job.from.columns % kQuantizedPerLane == 0 && from.column_stride == 1 &&
                       from.row_stride % piece == 0 && job.from.expert_stride % piece == 0 &&
                       is_aligned(from.data, 16) && is_aligned(job.to.first.elements.data, 16);
  const std::int64_t blocks = job.from.rows * ceil_div<std::int64_t>(job.from.columns, kFp8Block);
  const dim3 grid(
      std::min(ceil_div<std::int64_t>(blocks, kRowsAtOnce), kBlocksPerProcessor * queue.processors),
      std::min(job.from.experts, kMostGridRows));
  with_float_type(from.dtype, [&]<DType kType>() {
    launch(vectors ? quantize_rows_kernel<Element<kType>, true>
                   : quantize_rows_kernel<Element<kType>, false>,
           {.grid = grid, .threads = kThreads}, queue, job);
  });
}

}  // namespace evenmoe::detail::gpu
