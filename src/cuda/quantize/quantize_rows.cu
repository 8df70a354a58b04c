// Format::kFp8Row from floats. Eight lanes take a block of 128; or, where a row has one scale, a
// warp takes that row. Nothing else is shared.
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

/// A lane's columns of a row, as they were loaded. Those that do not exist are zeros.
template <DType kType, bool kVectors>
class Columns {
  static constexpr int kCount = kVectors ? 16 / size_of(kType) : 1;
  using Piece = Words<kType, kCount>;

 public:
  __device__ __forceinline__ void load(const Matrix& from, std::int64_t row, int column,
                                       int count) {
    const auto* source = static_cast<const Element<kType>*>(from.data) + from.offset(row, column);
#pragma unroll
    for (int first = 0; first < kQuantizedPerLane; first += kCount) {
      const auto* piece = source + (kVectors ? first : first * from.column_stride);
      pieces_[first / kCount] = {};
      if ((kVectors ? 0 : first) < count)
        pieces_[first / kCount] = *reinterpret_cast<const Piece*>(piece);
    }
  }

  __device__ __forceinline__ void widen(float (&values)[kQuantizedPerLane]) const {
#pragma unroll
    for (int at = 0; at < kQuantizedPerLane; ++at) values[at] = pieces_[at / kCount][at % kCount];
  }

  /// The largest magnitude of these and `amax`.
  [[nodiscard]] __device__ __forceinline__ float measure(float amax) const {
    float values[kQuantizedPerLane];
    widen(values);
#pragma unroll
    for (const float value : values) amax = max_or_nan(amax, fabsf(value));
    return amax;
  }

 private:
  Piece pieces_[kQuantizedPerLane / kCount];
};

__device__ __forceinline__ void store_scale(const StoredMatrix& to, std::int64_t row, int block,
                                            float scale) {
  const Matrix& scales = to.encoding.scales;
  static_cast<float*>(scales.data)[scales.offset(row, block)] = scale;
}

template <bool kVectors>
__device__ __forceinline__ void store_codes(const QuantizedChunk<kQuantizedPerLane>& chunk,
                                            const StoredMatrix& to, std::int64_t row, int column,
                                            int count) {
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
template <DType kType, bool kVectors>
__device__ __forceinline__ void store_rounded(const QuantizeJob& job,
                                              const QuantizedChunk<kQuantizedPerLane>& chunk,
                                              std::int64_t row, int column) {
  constexpr int kCount = kVectors ? 16 / size_of(kType) : 1;
  using Piece = Words<kType, kCount>;
  if (job.rounded == nullptr) return;
  auto* const to = static_cast<Element<kType>*>(job.rounded) + (row * job.to.columns) + column;
#pragma unroll
  for (int first = 0; first < kQuantizedPerLane; first += kCount) {
    if (!kVectors && column + first >= job.to.columns) break;
    *reinterpret_cast<Piece*>(to + first) = Piece::of([&](int at) {
      const float2 pair = chunk.values((first + at) / 2);
      return (first + at) % 2 == 0 ? pair.x : pair.y;
    });
  }
}

/// Waits for what it must, and returns how many rows there are.
__device__ __forceinline__ std::int64_t begin(const QuantizeJob& job) {
  const Layout& layout = job.layout;
  const bool in_layer = job.follows_sort || layout.max_groups > 0;
  if (in_layer) ptx::release_successor();
  if (job.follows_sort) ptx::forget_cached_reads();
  if (!job.follows_sort) ptx::wait_for_predecessor();
  if (!in_layer) ptx::release_successor();
  if (layout.max_groups == 0 || job.top_k > 0) return job.to.rows;
  const Group last = layout.groups[layout.max_groups - 1];
  return min(job.to.rows, std::int64_t{last.first_row} + last.rows);
}

/// Calls visit(row) for each row of `to` that a row of `from` goes to.
template <class Visit>
__device__ __forceinline__ void for_each_target(const QuantizeJob& job, std::int64_t row,
                                                Visit visit) {
  if (job.to.first.elements.data == nullptr) return;
#pragma unroll 1
  for (int pick = 0; pick < max(job.top_k, 1); ++pick) {
    const std::int64_t target = job.top_k > 0 ? job.layout.slot_row[(row * job.top_k) + pick] : row;
    if (target >= 0) visit(target);
  }
}

template <DType kType, bool kVectors>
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
      const int block = static_cast<int>(index - (row * blocks));
      const int column = (block * kFp8Block) + in_block;
      const int count = row < rows ? width - column : 0;
      Columns<kType, kVectors> own;
      own.load(from, row < rows ? job.source_of(row) : 0, column, count);
      float values[kQuantizedPerLane];
      own.widen(values);
      const auto chunk = quantize_chunk(values, job.scale_format);
      if (count <= 0) continue;
      store_rounded<kType, kVectors>(job, chunk, row, column);
      for_each_target(job, row, [&](std::int64_t target) {
        if (in_block == 0) store_scale(to, target, block, chunk.scale);
        store_codes<kVectors>(chunk, to, target, column, count);
      });
    }
  }
  if (job.follows_sort) ptx::wait_for_predecessor();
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

/// A warp keeps a row's first kKept times kWarpColumns in registers, and reads the rest twice.
template <DType kType, bool kVectors, int kKept>
__global__ void __launch_bounds__(kThreads)
    quantize_rows_kernel(const __grid_constant__ QuantizeJob job) {
  const std::int64_t rows = begin(job);
  const int width = static_cast<int>(job.from.columns);
  const bool is_static = job.static_scales.data != nullptr;
  const int own_column = ptx::lane_index() * kQuantizedPerLane;
  for (std::int64_t row = (std::int64_t{blockIdx.x} * kWarps) + ptx::warp_index(); row < rows;
       row += std::int64_t{gridDim.x} * kWarps) {
    const Group* group = is_static ? job.layout.group_of(static_cast<int>(row)) : nullptr;
    if (is_static && group == nullptr) continue;
    const std::int64_t source = job.source_of(row);
    const auto load = [&](int first) {
      Columns<kType, kVectors> own;
      own.load(job.from.first.elements, source, first + own_column, width - first - own_column);
      return own;
    };
    Columns<kType, kVectors> kept[kKept];
#pragma unroll
    for (int index = 0; index < kKept; ++index) kept[index] = load(index * kWarpColumns);

    const auto measure = [&] {
      float amax = 0;
#pragma unroll 2
      for (int first = kKept * kWarpColumns; first < width; first += kWarpColumns)
        amax = load(first).measure(amax);
#pragma unroll
      for (const auto& own : kept) amax = own.measure(amax);
      // Magnitudes order as their bits, with NaN above all.
      return Fp8Scale(from_bits(__reduce_max_sync(ptx::kAllLanes, bits_of(amax))),
                      largest_element(DType::kFloat8E4M3), job.scale_format);
    };
    const Fp8Scale scale = is_static ? job.static_scale(*group) : measure();
    for_each_target(job, row, [&](std::int64_t target) {
#pragma unroll 1
      for (int block = ptx::lane_index(); block * kFp8Block < width; block += ptx::kWarpSize)
        store_scale(job.to.first, target, block, scale.value());
    });

    const auto quantize = [&](const Columns<kType, kVectors>& own, int column) {
      float values[kQuantizedPerLane];
      own.widen(values);
      if (is_static) {
#pragma unroll
        for (float& value : values) value = scale.saturate(value);
      }
      auto chunk = quantize_chunk(values, scale);
      if (job.interleaves) interleave(chunk);
      if (column >= width) return;
      store_rounded<kType, kVectors>(job, chunk, row, column);
      for_each_target(job, row, [&](std::int64_t target) {
        store_codes<kVectors>(chunk, job.to.first, target, column, width - column);
      });
    };
#pragma unroll
    for (int index = 0; index < kKept; ++index) {
      if (index * kWarpColumns < width) quantize(kept[index], (index * kWarpColumns) + own_column);
    }
#pragma unroll 1
    for (int first = kKept * kWarpColumns; first < width; first += kWarpColumns)
      quantize(load(first), first + own_column);
  }
  if (job.follows_sort) ptx::wait_for_predecessor();
}

template <DType kType>
auto kernel_for(const QuantizeJob& job, bool by_row) {
  const Matrix& from = job.from.first.elements;
  const std::int64_t chunk = 16 / size_of(kType);
  const bool vectors = job.from.columns % kQuantizedPerLane == 0 && from.column_stride == 1 &&
                       from.row_stride % chunk == 0 && job.from.expert_stride % chunk == 0 &&
                       is_aligned(from.data, 16) && is_aligned(job.to.first.elements.data, 16);
  if (!by_row)
    return vectors ? quantize_blocks_kernel<kType, true> : quantize_blocks_kernel<kType, false>;
  if (!vectors) return quantize_rows_kernel<kType, false, 1>;
  if constexpr (size_of(kType) == 2) {
    if (job.from.columns > 2 * kWarpColumns) return quantize_rows_kernel<kType, true, 6>;
  }
  return quantize_rows_kernel<kType, true, 2>;
}

}  // namespace

void quantize_rows(const QuantizeJob& job, const Queue& queue) {
  constexpr std::int64_t kMaxGridRows = 65535;
  constexpr std::int64_t kBlocksPerSm = 6;
  const std::int64_t blocks = job.to.rows * ceil_div<std::int64_t>(job.from.columns, kFp8Block);
  const bool by_row = job.whole_rows || job.static_scales.data != nullptr;
  const dim3 grid(
      by_row ? std::min<std::int64_t>(ceil_div<std::int64_t>(job.to.rows, kWarps), INT32_MAX)
             : std::min(ceil_div<std::int64_t>(blocks, kRowsAtOnce), kBlocksPerSm * queue.sms),
      std::min(job.from.experts, kMaxGridRows));
  with_float_type(job.from.first.elements.dtype, [&]<DType kType>() {
    launch(kernel_for<kType>(job, by_row), {.grid = grid, .threads = kThreads}, queue, job);
  });
}

}  // namespace evenmoe::detail::gpu
