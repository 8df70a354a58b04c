// The weighted sum of each token's rows. A thread owns sixteen bytes of one token's output, or one
// element where alignment forbids that, and adds in a fixed order. Nothing is shared.
#include <algorithm>
#include <cstdint>
#include <type_traits>

#include "core/math.hpp"
#include "cuda/common/numeric.cuh"
#include "cuda/kernels.hpp"
#include "cuda/ptx/grid.cuh"

namespace evenmoe::detail::gpu {
namespace {

constexpr int kThreads = 128;
constexpr int kVectorBytes = 16;

/// Some of a token's picks, whose rows are then in flight together.
template <int kBatch>
struct Batch {
  int rows[kBatch];
  std::uint32_t weights[kBatch];

  /// Through L2, since the kernel may not have waited for its predecessor yet.
  __device__ __forceinline__ void load(const CombineJob& job, std::int64_t token, int first) {
#pragma unroll
    for (int item = 0; item < kBatch; ++item) {
      const int pick = first + item;
      rows[item] = pick < job.top_k ? __ldcg(job.slot_row + (token * job.top_k) + pick) : -1;
      if (pick < job.top_k && job.weights.data != nullptr)
        weights[item] = load_bits_early(job.weights, token, pick);
    }
  }
};

template <class T, int kCount, int kBatch>
__global__ void __launch_bounds__(kThreads) combine_kernel(const CombineJob job) {
  using Piece = Vector<T, kCount>;
  const std::int64_t token = blockIdx.x;
  Batch<kBatch> picks{};
  ptx::release_successor();
  if (!job.follows_matmul) ptx::wait_for_predecessor();
  picks.load(job, token, 0);
  ptx::wait_for_predecessor();
  T* out = static_cast<T*>(job.out.data) + job.out.offset(token, 0);
  if (std::is_same_v<T, __half> && job.out.data == nullptr) {
    const std::int64_t row = first_row_of(job.slot_row, token, job.top_k);
    if (row < 0) return;
    out = static_cast<T*>(const_cast<void*>(job.rows)) + (row * job.width);
  }
  const auto& [rows, weights] = picks;
  const std::int64_t pieces = job.width / kCount;
  for (std::int64_t piece = (blockIdx.y * kThreads) + threadIdx.x; piece < pieces;
       piece += std::int64_t{gridDim.y} * kThreads) {
    float sums[kCount] = {};
    for (int first = 0; first < job.top_k; first += kBatch) {
      Piece values[kBatch];
#pragma unroll
      for (int item = 0; item < kBatch; ++item) {
        if (rows[item] < 0) continue;
        values[item] = static_cast<const Piece*>(job.rows)[(rows[item] * pieces) + piece];
      }
#pragma unroll
      for (int item = 0; item < kBatch; ++item) {
        if (rows[item] < 0) continue;
        const float weight =
            job.weights.data == nullptr ? 1.0F : to_float(weights[item], job.weights.dtype);
#pragma unroll
        for (int index = 0; index < kCount; ++index) {
          sums[index] = fmaf(weight, static_cast<float>(values[item].at[index]), sums[index]);
        }
      }
      if (job.top_k > kBatch)
        picks.load(job, token, first + kBatch < job.top_k ? first + kBatch : 0);
    }
    Piece result;
#pragma unroll
    for (int index = 0; index < kCount; ++index) result.at[index] = static_cast<T>(sums[index]);
    reinterpret_cast<Piece*>(out)[piece] = result;
  }
}

template <DType kType>
void combine_as(const CombineJob& job, const Queue& queue) {
  constexpr int kCount = kVectorBytes / size_of(kType);
  constexpr int kMaxGridRows = 65535;
  const bool vectors = job.width % kCount == 0 && job.out.row_stride % kCount == 0 &&
                       is_aligned(job.out.data, kVectorBytes) && is_aligned(job.rows, kVectorBytes);
  const int columns = ceil_div(job.width / (vectors ? kCount : 1), kThreads);
  using T = Element<kType>;
  const auto by_vectors =
      job.top_k > 4 ? combine_kernel<T, kCount, 8> : combine_kernel<T, kCount, 4>;
  launch(vectors ? by_vectors : combine_kernel<T, 1, 4>,
         {.grid = dim3(job.tokens, std::min(columns, kMaxGridRows)), .threads = kThreads}, queue,
         job);
}

}  // namespace

void run(const CombineJob& job, const Queue& queue) {
  with_float_type(job.out.dtype, [&]<DType kType>() { combine_as<kType>(job, queue); });
}

}  // namespace evenmoe::detail::gpu
