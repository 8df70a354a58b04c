// The conversions that fp8 training makes in every step, at the memory's speed. formats.cu takes
// the same jobs at any strides, and gives the same bits.
//
// blocks_kernel  A block takes 128 x 128 weights. Each of its eight warps keeps 16 of the source's
//                lines in registers, four elements to a lane. One barrier follows the warps'
//                amaxes and fingerprints, and a block that has not changed ends there. Codes for a
//                transposed copy pass through shared memory, and a second barrier. It writes
//                weights, which a matmul may read early, so it releases no successor.
// rows_kernel    A thread widens eight codes of a row. Nothing is shared.
#include <algorithm>
#include <cstdint>
#include <utility>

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

/// `from` has contiguous rows. Either copy may lack data, and `fingerprints` may be null.
struct BlockCopies {
  StoredStack from;
  StoredStack straight;
  StoredStack transposed;
  ScaleFormat scale_format = ScaleFormat::kFloat32;
  std::uint64_t* fingerprints = nullptr;
};

struct Summary {
  std::uint32_t amax;  ///< Magnitudes order as their bits, with NaN above all.
  uint2 fingerprint;   ///< No carry passes between its halves.

  [[nodiscard]] __device__ Summary over_lanes() const {
    return {.amax = __reduce_max_sync(ptx::kAllLanes, amax),
            .fingerprint = {__reduce_add_sync(ptx::kAllLanes, fingerprint.x),
                            __reduce_add_sync(ptx::kAllLanes, fingerprint.y)}};
  }
};

/// By the block.
template <class Elements>
__device__ __forceinline__ Summary summary_of(const Elements (&kept)[kWarpLines]) {
  constexpr int kWords = kWarpLines * sizeof(Elements) / sizeof(std::uint64_t);
  __shared__ Summary of_warp[kWarps];
  float amax = 0;
#pragma unroll
  for (int at = 0; at < kWarpLines * kLaneElements; ++at)
    amax = max_or_nan(amax, fabsf(kept[at / kLaneElements][at % kLaneElements]));
  Summary own{.amax = bits_of(amax)};
  std::uint64_t words[kWords];
  memcpy(words, kept, sizeof words);
#pragma unroll
  for (int at = 0; at < kWords; ++at) {
    const std::uint64_t term = fingerprint_term(words[at], (ptx::thread_index() * kWords) + at);
    own.fingerprint.x += static_cast<std::uint32_t>(term);
    own.fingerprint.y += static_cast<std::uint32_t>(term >> 32);
  }
  own = own.over_lanes();
  const int lane = ptx::lane_index();
  const int warp = ptx::warp_index();
  if (lane == 0) of_warp[warp] = own;
  __syncthreads();
  return (lane < kWarps ? of_warp[lane] : Summary{}).over_lanes();
}

/// `to` is the block's first code, and the matrix has so many rows and columns from there on.
__device__ __forceinline__ void store_transposed(const std::uint32_t (&codes)[kWarpLines],
                                                 std::uint8_t* to, std::int64_t stride,
                                                 std::int64_t rows, std::int64_t columns) {
  __shared__ uint4 staged[kFp8Block][kWarps];
  const auto place = [](int row, int run) { return &staged[row][run ^ (row / kLaneElements % 8)]; };
#pragma unroll
  for (int at = 0; at < kLaneElements; ++at) {
    const auto word = [&](int line) {
      const unsigned pairs = at < 2 ? 0x5140 : 0x7362;
      return __byte_perm(__byte_perm(codes[line], codes[line + 1], pairs),
                         __byte_perm(codes[line + 2], codes[line + 3], pairs),
                         at % 2 == 0 ? 0x5410 : 0x7632);
    };
    *place((ptx::lane_index() * kLaneElements) + at, ptx::warp_index()) = {word(0), word(4),
                                                                           word(8), word(12)};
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

/// The grid runs along the source's rows first.
template <DType kType>
__global__ void __launch_bounds__(kThreads) blocks_kernel(const __grid_constant__ BlockCopies job) {
  using Elements = Words<kType, kLaneElements>;
  ptx::wait_for_predecessor();
  const conversions::Coord corner{.expert = blockIdx.z,
                                  .row = std::int64_t{blockIdx.y} * kFp8Block,
                                  .column = static_cast<int>(blockIdx.x) * kFp8Block};
  const std::int64_t rows = job.from.rows - corner.row;
  const std::int64_t columns = job.from.columns - corner.column;
  const int first_line = ptx::warp_index() * kWarpLines;
  const int along = ptx::lane_index() * kLaneElements;
  const bool exists = first_line < rows && along < columns;  // Both are multiples of kWarpLines.
  const std::int64_t stride = job.from.first.elements.row_stride;
  const auto* source =
      conversions::elements_at<Element<kType>>(job.from, corner) + (first_line * stride) + along;
  const std::int64_t index = (((corner.expert * gridDim.y) + blockIdx.y) * gridDim.x) + blockIdx.x;
  auto* const stored = reinterpret_cast<uint2*>(job.fingerprints);
  const uint2 known = stored != nullptr ? stored[index] : uint2{};
  Elements kept[kWarpLines] = {};
#pragma unroll
  for (int line = 0; exists && line < kWarpLines; ++line)
    kept[line] = *reinterpret_cast<const Elements*>(source + (line * stride));

  const auto [amax, fingerprint] = summary_of(kept);
  if (stored != nullptr) {
    if (known.x == fingerprint.x && known.y == fingerprint.y) return;
    if (ptx::thread_index() == 0) stored[index] = fingerprint;
  }
  const Fp8Scale scale(from_bits(amax), fp8_traits(DType::kFloat8E4M3).largest, job.scale_format);
  std::uint32_t codes[kWarpLines];
#pragma unroll
  for (int line = 0; line < kWarpLines; ++line) {
    kept[line].forget_widened();
    const float values[] = {kept[line][0], kept[line][1], kept[line][2], kept[line][3]};
    const auto chunk = quantize_chunk(values, scale);
    codes[line] = reinterpret_cast<const std::uint32_t&>(chunk.pairs);
  }
  if (const Matrix& to = job.straight.first.elements; to.data != nullptr) {
    if (ptx::thread_index() == 0) conversions::store_scale(job.straight, corner, scale);
    std::uint8_t* const first = conversions::elements_at(job.straight, corner) + along;
#pragma unroll
    for (int line = 0; exists && line < kWarpLines; ++line)
      *reinterpret_cast<std::uint32_t*>(first + ((first_line + line) * to.row_stride)) =
          codes[line];
  }
  if (const Matrix& to = job.transposed.first.elements; to.data != nullptr) {
    const conversions::Coord turned{
        .expert = corner.expert, .row = corner.column, .column = static_cast<int>(corner.row)};
    if (ptx::thread_index() == 0) conversions::store_scale(job.transposed, turned, scale);
    store_transposed(codes, conversions::elements_at(job.transposed, turned), to.row_stride,
                     columns, rows);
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
        Words<kType, kWidened>::of([&](int at) { return chunk.value(at); });
  }
}

/// Whether its rows are contiguous, and all start on 16 bytes.
bool has_lines(const StoredStack& stack) {
  const Matrix& matrix = stack.first.elements;
  const auto aligned = [&](std::int64_t stride) {
    return stride * size_of(matrix.dtype) % 16 == 0;
  };
  return matrix.column_stride == 1 && aligned(matrix.row_stride) && aligned(stack.expert_stride) &&
         is_aligned(matrix.data, 16);
}

bool try_copying(BlockCopies job, const Queue& queue) {
  if (!has_lines(job.from)) {
    job.from = job.from.transposed();
    std::swap(job.straight, job.transposed);
  }
  const auto takes = [](const StoredStack& copy) {
    const StoredMatrix& first = copy.first;
    return first.elements.data == nullptr ||
           (first.encoding.format == Format::kFp8Block &&
            first.elements.dtype == DType::kFloat8E4M3 && has_lines(copy));
  };
  const StoredStack& from = job.from;
  const auto down = ceil_div<std::int64_t>(from.rows, kFp8Block);
  const auto across = ceil_div<std::int64_t>(from.columns, kFp8Block);
  if (!has_lines(from) || !takes(job.straight) || !takes(job.transposed) ||
      from.rows % kWarpLines != 0 || from.columns % kWarpLines != 0 ||
      std::max({down, across, from.experts}) > kMaxGridRows) {
    return false;
  }
  with_float_type(from.first.elements.dtype, [&]<DType kType>() {
    launch(blocks_kernel<kType>, {.grid = dim3(across, down, from.experts), .threads = kThreads},
           queue, job);
  });
  return true;
}

}  // namespace

bool try_quantize_blocks(const QuantizeJob& job, const Queue& queue) {
  return try_copying({.from = job.from, .straight = job.to, .scale_format = job.scale_format},
                     queue);
}

void run(const RefreshJob& job, const Queue& queue) {
  if (try_copying({.from = job.copy.from,
                   .straight = job.copy.to,
                   .transposed = job.transposed,
                   .fingerprints = job.fingerprints},
                  queue)) {
    return;
  }
  run(job.copy, queue);
  if (job.transposes()) run(job.second_copy(), queue);
}

bool try_dequantize_rows(const DequantizeJob& job, const Queue& queue) {
  constexpr std::int64_t kBlocksPerSm = 8;
  const StoredStack& from = job.from;
  if (from.first.encoding.format != Format::kFp8Row || from.experts != 1 ||
      from.first.elements.dtype != DType::kFloat8E4M3 ||
      job.to.first.elements.dtype != DType::kBFloat16 || from.columns % kWidened != 0 ||
      !has_lines(from) || !has_lines(job.to)) {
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
