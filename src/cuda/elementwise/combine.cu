// The weighted sum of each token's rows. A thread owns sixteen bytes of one token's output, or one
// element where alignment forbids that, and adds in a fixed order. A warp's lanes hold the token's
// picks between them. In fp16 the block meets at the end, to see whether a sum overflowed.
#include <cuda/std/bit>

#include <cstdint>

#include "core/math.hpp"
#include "cuda/common/numeric.cuh"
#include "cuda/common/recompute.cuh"
#include "cuda/kernels.hpp"
#include "cuda/ptx/cache.cuh"
#include "cuda/ptx/grid.cuh"

namespace evenmoe::detail::gpu {
namespace {

constexpr int kMaxThreads = 128;
constexpr int kBlocksPerSm = 7;
constexpr int kVectorBytes = 16;

/// A lane's of 32 picks. One that is skipped adds zero times zero.
struct Pick {
  int row = -1;
  float weight = 0;

  /// Through L2, since the kernel may not have waited for its predecessor yet.
  __device__ __forceinline__ Pick(const CombineJob& job, std::int64_t token, int first) {
    const int pick = first + ptx::lane_index();
    if (pick >= job.top_k) return;
    row = __ldcg(job.slot_row + (token * job.top_k) + pick);
    weight = job.weights.data == nullptr
                 ? 1.0F
                 : to_float(load_bits_early(job.weights, token, pick), job.weights.dtype);
    if (row < 0) weight = 0;
  }
};

template <DType kType>
struct Arguments {
  CombineJob job;
  bool discards;
  FusedRecompute<kType> recompute;
};

template <class Piece>
__device__ __forceinline__ Piece load_if(bool live, const Piece* from) {
  if constexpr (sizeof(Piece) == kVectorBytes) {
    return cuda::std::bit_cast<Piece>(ptx::load_streaming(from, live));
  } else {
    return live ? *from : Piece{};
  }
}

/// The rows of kBatch picks are in flight together.
template <DType kType, int kCount, int kBatch>
__global__ void __launch_bounds__(kMaxThreads, kBlocksPerSm)
    combine_kernel(const __grid_constant__ Arguments<kType> arguments) {
  using T = Element<kType>;
  using Piece = Words<kType, kCount>;
  constexpr int kLinePieces = ptx::kCacheLineBytes / kVectorBytes;
  static_assert(kBatch <= kLinePieces);
  const CombineJob& job = arguments.job;
  const std::int64_t token = (std::int64_t{blockIdx.z} * gridDim.y) + blockIdx.y;
  ptx::release_successor();
  if (token >= job.tokens) return;
  if (!job.follows_matmul) ptx::wait_for_predecessor();
  Pick picks(job, token, 0);
  ptx::wait_for_predecessor();
  T* out = static_cast<T*>(job.out.data) + job.out.offset(token, 0);
  if (kType == DType::kFloat16 && job.out.data == nullptr) {
    const std::int64_t row = first_row_of(job.slot_row, token, job.top_k);
    if (row < 0) return;
    out = static_cast<T*>(const_cast<void*>(job.rows)) + (row * job.width);
  }
  const auto* const rows = static_cast<const Piece*>(job.rows);
  const int pieces = job.width / kCount;
  const int piece = (ptx::block_index() * static_cast<int>(blockDim.x)) + ptx::thread_index();
  float sums[kCount] = {};
#pragma unroll 1
  for (int first = 0; first < job.top_k; first += kBatch) {
    if (first > 0 && first % ptx::kWarpSize == 0) picks = Pick(job, token, first);
    const auto row_of = [&](int item) -> std::int64_t {
      const int row = __shfl_sync(ptx::kAllLanes, picks.row, first + item);
      return piece < pieces ? row : -1;
    };
    Piece values[kBatch];
#pragma unroll
    for (int item = 0; item < kBatch; ++item) {
      const std::int64_t row = row_of(item);
      values[item] = load_if(row >= 0, rows + (row * pieces) + piece);
    }
#pragma unroll
    for (int item = 0; item < kBatch; ++item) {
      const float weight = __shfl_sync(ptx::kAllLanes, picks.weight, first + item);
#pragma unroll
      for (int at = 0; at < kCount; ++at) sums[at] = fmaf(weight, values[item][at], sums[at]);
    }
    if (arguments.discards) {  // Of the lanes that have read a line, one for each pick.
      __syncwarp();
      const int item = ptx::lane_index() % kLinePieces;
      const std::int64_t row = row_of(item);
      if (row >= 0 && item < kBatch) ptx::discard_from_l2(rows + (row * pieces) + piece - item);
    }
  }
  const Piece rounded = Piece::of([&](int at) { return sums[at]; });
  if (piece < pieces) reinterpret_cast<Piece*>(out)[piece] = rounded;
  if constexpr (kType == DType::kFloat16) {
    __shared__ RecomputeScratch scratch;
    float total = 0;
#pragma unroll
    for (int at = 0; at < kCount; ++at) total += rounded[at];
    if (RecomputingBlock::all(is_finite(total)) || arguments.recompute.tokens == 0) return;
    const int begin = (piece - ptx::thread_index()) * kCount;
    recompute_columns(arguments.recompute, token, begin,
                      min(begin + (RecomputingBlock::size() * kCount), job.width), scratch);
  }
}

/// The rows that are still in L2 need never reach memory. That pays while they are a fair share.
bool discards(const CombineJob& job, const Queue& queue) {
  constexpr std::int64_t kMaxCaches = 4;
  const std::int64_t row_bytes = std::int64_t{job.width} * size_of(job.out.dtype);
  return job.consumes_rows && job.out.data != nullptr && row_bytes % ptx::kCacheLineBytes == 0 &&
         is_aligned(job.rows, ptx::kCacheLineBytes) &&
         job.tokens * job.top_k * row_bytes <= kMaxCaches * queue.device->l2_bytes;
}

template <DType kType>
void combine_as(const CombineJob& job, const Queue& queue) {
  constexpr int kCount = kVectorBytes / size_of(kType);
  const bool vectors = job.width % kCount == 0 && job.out.row_stride % kCount == 0 &&
                       is_aligned(job.out.data, kVectorBytes) && is_aligned(job.rows, kVectorBytes);
  const int pieces = job.width / (vectors ? kCount : 1);
  const int blocks = ceil_div(pieces, kMaxThreads);
  constexpr std::int64_t kMaxGridRows = 65535;
  const std::int64_t layers = ceil_div(job.tokens, kMaxGridRows);
  const auto by_vectors =
      job.top_k > 4 ? combine_kernel<kType, kCount, 8> : combine_kernel<kType, kCount, 4>;
  launch(vectors ? by_vectors : combine_kernel<kType, 1, 4>,
         {.grid = dim3(blocks, ceil_div(job.tokens, layers), layers),
          .threads = round_up(ceil_div(pieces, blocks), ptx::kWarpSize)},
         queue,
         Arguments<kType>{.job = job,
                          .discards = vectors && discards(job, queue),
                          .recompute = fused_part<kType>(job.recompute)});
}

}  // namespace

void run(const CombineJob& job, const Queue& queue) {
  with_float_type(job.out.dtype, [&]<DType kType>() { combine_as<kType>(job, queue); });
  recompute_unless_fused(job.recompute, queue);
}

}  // namespace evenmoe::detail::gpu
