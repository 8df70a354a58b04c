// The weighted sum of each token's rows. A thread owns sixteen bytes of one token's output, or one
// element where alignment forbids that, and adds in a fixed order. Nothing is shared.
#include <algorithm>
#include <cstdint>

#include "core/math.hpp"
#include "cuda/kernels.hpp"
#include "cuda/numeric.cuh"
#include "cuda/ptx/grid.cuh"

namespace evenmoe::detail::gpu {
namespace {

constexpr int kThreads = 128;
constexpr int kBatch = 4;  // Rows that a thread has in flight.
constexpr int kVectorBytes = 16;

template <class T, int kCount>
__global__ void __launch_bounds__(kThreads) combine_kernel(const CombineJob job) {
  using Piece = Vector<T, kCount>;
  ptx::release_successor();
  ptx::wait_for_predecessor();
  const std::int64_t token = blockIdx.x;
  const std::int64_t pieces = job.width / kCount;
  for (std::int64_t piece = (blockIdx.y * kThreads) + threadIdx.x; piece < pieces;
       piece += std::int64_t{gridDim.y} * kThreads) {
    float sums[kCount] = {};
    for (int first = 0; first < job.top_k; first += kBatch) {
      int rows[kBatch];
      std::uint32_t weights[kBatch] = {};
      Piece values[kBatch];
#pragma unroll
      for (int turn = 0; turn < kBatch; ++turn) {
        const int pick = first + turn;
        rows[turn] = pick < job.top_k ? job.slot_row[(token * job.top_k) + pick] : -1;
        if (pick < job.top_k && job.weights.data != nullptr) {
          weights[turn] = load_bits(job.weights, token, pick);
        }
      }
#pragma unroll
      for (int turn = 0; turn < kBatch; ++turn) {
        if (rows[turn] < 0) continue;
        values[turn] = static_cast<const Piece*>(job.rows)[(rows[turn] * pieces) + piece];
      }
#pragma unroll
      for (int turn = 0; turn < kBatch; ++turn) {
        if (rows[turn] < 0) continue;
        const float weight =
            job.weights.data == nullptr ? 1.0F : to_float(weights[turn], job.weights.dtype);
#pragma unroll
        for (int index = 0; index < kCount; ++index) {
          sums[index] = fmaf(weight, static_cast<float>(values[turn].at[index]), sums[index]);
        }
      }
    }
    Piece result;
#pragma unroll
    for (int index = 0; index < kCount; ++index) result.at[index] = static_cast<T>(sums[index]);
    reinterpret_cast<Piece*>(static_cast<T*>(job.out.data) + job.out.offset(token, 0))[piece] =
        result;
  }
}

template <DType kType>
void combine_as(const CombineJob& job, const Queue& queue) {
  constexpr int kCount = kVectorBytes / size_of(kType);
  constexpr int kMostGridRows = 65535;
  const bool vectors = job.width % kCount == 0 && job.out.row_stride % kCount == 0 &&
                       is_aligned(job.out.data, kVectorBytes) && is_aligned(job.rows, kVectorBytes);
  const int columns = ceil_div(job.width / (vectors ? kCount : 1), kThreads);
  launch(vectors ? combine_kernel<Element<kType>, kCount> : combine_kernel<Element<kType>, 1>,
         {.grid = dim3(job.tokens, std::min(columns, kMostGridRows)), .threads = kThreads}, queue,
         job);
}

}  // namespace

void combine(const CombineJob& job, const Queue& queue) {
  with_float_type(job.out.dtype, [&]<DType kType>() { combine_as<kType>(job, queue); });
}

}  // namespace evenmoe::detail::gpu
