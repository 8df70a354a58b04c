// The conversions that fp8 training makes in every step, at the memory's speed. formats.cu takes
// the same jobs at any strides, and gives the same bits.
//
// blocks_kernel  A block takes 128 x 128 weights. Each of its eight warps keeps 16 of the source's
//                lines in registers, four elements to a lane. One barrier follows the warps'
//                amaxes. If the lines are columns, the codes pass through shared memory, after a
//                second. It writes weights, which a matmul may read early, so it releases no
//                successor.
// rows_kernel    A thread widens eight codes of a row. Nothing is shared.
#include <algorithm>
#include <cstdint>

#include "core/formats/conversions.hpp"
#include "cuda/kernels.hpp"
#include "cuda/quantize/fp8_rows.cuh"

namespace evenmoe::detail::gpu {
namespace {

constexpr int kWarps = 8;
constexpr int kThreads = kWarps * ptx::kWarpSize;
constexpr int kWarpLines = kFp8Block / kWarps;
constexpr int kLaneElements = kFp8Block / ptx::kWarpSize;
constexpr int kMaxGridRows = 65535;

/// By the block. Magnitudes order as their bits, with NaN above all.
template <class Elements>
__device__ __forceinline__ std::uint32_t amax_of(const Elements (&kept)[kWarpLines]) {
  __shared__ std::uint32_t of_warp[kWarps];
  float own = 0;
#pragma unroll
  for (int at = 0; at < kWarpLines * kLaneElements; ++at)
    own = max_or_nan(own, fabsf(kept[at / kLaneElements][at % kLaneElements]));
  const std::uint32_t amax = __reduce_max_sync(ptx::kAllLanes, bits_of(own));
  const int warp = ptx::warp_index();
  if (ptx::lane_index() == 0) of_warp[warp] = amax;
  __syncthreads();
  return __reduce_max_sync(ptx::kAllLanes, of_warp[ptx::lane_index() % kWarps]);
}

/// `to` is the block's first code, and the matrix has so many rows and columns from there on.
template <class Elements>
__device__ __forceinline__ void store_transposed(const Elements (&kept)[kWarpLines], Fp8Scale scale,
                                                 std::uint8_t* to, std::int64_t stride,
                                                 std::int64_t rows, std::int64_t columns) {
  __shared__ uint4 staged[kFp8Block][kWarps];
  const auto place = [](int row, int run) { return &staged[row][run ^ (row / kLaneElements % 8)]; };
#pragma unroll
  for (int at = 0; at < kLaneElements; ++at) {
    float values[kWarpLines];
#pragma unroll
    for (int line = 0; line < kWarpLines; ++line) values[line] = kept[line][at];
    const auto chunk = quantize_chunk(values, scale);
    *place((ptx::lane_index() * kLaneElements) + at, ptx::warp_index()) =
        reinterpret_cast<const uint4&>(chunk.pairs);
  }
  __syncthreads();
  const int run = ptx::thread_index() % kWarps;
#pragma unroll
  for (int first = 0; first < kFp8Block; first += kThreads / kWarps) {
    const int row = first + (ptx::thread_index() / kWarps);
    if (row < rows && run * kWarpLines < columns)
      reinterpret_cast<uint4*>(to + (row * stride))[run] = *place(row, run);
  }
}

/// The grid runs along the source's lines first.
template <DType kType, bool kTransposed>
__global__ void __launch_bounds__(kThreads) blocks_kernel(const __grid_constant__ QuantizeJob job) {
  using Elements = Words<kType, kLaneElements>;
  ptx::wait_for_predecessor();
  const Matrix from = job.from.expert(blockIdx.z).elements;
  const Matrix to = job.to.expert(blockIdx.z).elements;
  const conversions::Coord corner{
      .expert = blockIdx.z,
      .row = std::int64_t{kTransposed ? blockIdx.x : blockIdx.y} * kFp8Block,
      .column = static_cast<int>(kTransposed ? blockIdx.y : blockIdx.x) * kFp8Block};
  const std::int64_t rows = job.from.rows - corner.row;
  const std::int64_t columns = job.from.columns - corner.column;
  const int first_line = ptx::warp_index() * kWarpLines;
  const int along = ptx::lane_index() * kLaneElements;
  // Both sizes are multiples of a warp's lines.
  const bool exists =
      first_line < (kTransposed ? columns : rows) && along < (kTransposed ? rows : columns);
  const std::int64_t stride = kTransposed ? from.column_stride : from.row_stride;
  const auto* source = static_cast<const Element<kType>*>(from.data) +
                       from.offset(corner.row, corner.column) + (first_line * stride) + along;
  Elements kept[kWarpLines] = {};
#pragma unroll
  for (int line = 0; exists && line < kWarpLines; ++line)
    kept[line] = *reinterpret_cast<const Elements*>(source + (line * stride));

  const Fp8Scale scale = conversions::scale_for(job, amax_of(kept));
#pragma unroll
  for (Elements& line : kept) line.forget_widened();
  if (ptx::thread_index() == 0) conversions::store_scale(job.to, corner, scale);
  auto* const codes = static_cast<std::uint8_t*>(to.data) + to.offset(corner.row, corner.column);
  if constexpr (kTransposed) store_transposed(kept, scale, codes, to.row_stride, rows, columns);
#pragma unroll
  for (int line = 0; !kTransposed && exists && line < kWarpLines; ++line) {
    const float values[] = {kept[line][0], kept[line][1], kept[line][2], kept[line][3]};
    *reinterpret_cast<Vector<std::uint16_t, 2>*>(codes + ((first_line + line) * to.row_stride) +
                                                 along) = quantize_chunk(values, scale).pairs;
  }
}

constexpr int kWidened = 8;

template <DType kType>
__global__ void __launch_bounds__(kThreads) rows_kernel(const __grid_constant__ DequantizeJob job) {
  ptx::wait_for_predecessor();
  const StoredMatrix& from = job.from.first;
  const Matrix& to = job.to.first.elements;
  const auto column = static_cast<int>((blockIdx.x * kThreads) + threadIdx.x) * kWidened;
  if (column >= job.from.columns) return;
#pragma unroll 4
  for (std::int64_t row = blockIdx.y; row < job.from.rows; row += gridDim.y) {
    const QuantizedChunk<kWidened> chunk{
        .pairs = *reinterpret_cast<const Vector<std::uint16_t, kWidened / 2>*>(
            from.bytes() + from.elements.offset(row, column)),
        .scale = *from.fp32_scale(row, column)};
    *reinterpret_cast<Words<kType, kWidened>*>(static_cast<Element<kType>*>(to.data) +
                                               to.offset(row, column)) =
        Words<kType, kWidened>::of(
            [&](int at) { return at % 2 == 0 ? chunk.values(at / 2).x : chunk.values(at / 2).y; });
  }
}

/// Whether its lines along one axis are contiguous, and all start on 16 bytes.
bool has_lines(const StoredStack& stack, bool columns) {
  const Matrix& matrix = stack.first.elements;
  const auto aligned = [&](std::int64_t stride) {
    return stride * size_of(matrix.dtype) % 16 == 0;
  };
  return (columns ? matrix.row_stride : matrix.column_stride) == 1 &&
         aligned(columns ? matrix.column_stride : matrix.row_stride) &&
         aligned(stack.expert_stride) && is_aligned(matrix.data, 16);
}

}  // namespace

bool try_quantize_blocks(const QuantizeJob& job, const Queue& queue) {
  const StoredStack& from = job.from;
  const bool transposed = has_lines(from, true);
  const auto down = ceil_div<std::int64_t>(from.rows, kFp8Block);
  const auto across = ceil_div<std::int64_t>(from.columns, kFp8Block);
  if (job.to.first.encoding.format != Format::kFp8Block ||
      job.to.first.elements.dtype != DType::kFloat8E4M3 || !has_lines(job.to, false) ||
      !(transposed || has_lines(from, false)) || from.rows % kWarpLines != 0 ||
      from.columns % kWarpLines != 0 || std::max({down, across, from.experts}) > kMaxGridRows) {
    return false;
  }
  with_float_type(from.first.elements.dtype, [&]<DType kType>() {
    launch(transposed ? blocks_kernel<kType, true> : blocks_kernel<kType, false>,
           {.grid = dim3(transposed ? down : across, transposed ? across : down, from.experts),
            .threads = kThreads},
           queue, job);
  });
  return true;
}

bool try_dequantize_rows(const DequantizeJob& job, const Queue& queue) {
  constexpr std::int64_t kBlocksPerSm = 8;
  const StoredStack& from = job.from;
  if (from.first.encoding.format != Format::kFp8Row || from.experts != 1 ||
      from.first.elements.dtype != DType::kFloat8E4M3 ||
      job.to.first.elements.dtype != DType::kBFloat16 || from.columns % kWidened != 0 ||
      !has_lines(from, false) || !has_lines(job.to, false)) {
    return false;
  }
  const auto across = ceil_div<std::int64_t>(from.columns, std::int64_t{kThreads} * kWidened);
  launch(rows_kernel<DType::kBFloat16>,
         {.grid = dim3(across, std::min(from.rows, ceil_div(kBlocksPerSm * queue.sms, across))),
          .threads = kThreads},
         queue, job);
  return true;
}

}  // namespace evenmoe::detail::gpu
