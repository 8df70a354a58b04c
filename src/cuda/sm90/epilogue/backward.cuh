// The activation's backward, fused into the down projection's. It moves six times the bytes of the
// product, and would keep the tensor cores waiting. So the consumers only store the product, and go
// on. A further warpgroup reads it back while it is still in L2, and writes the results over it.
// There each thread takes eight columns of a row, so every access is a whole line.
#pragma once

#include <cuda/std/bit>

#include <cstdint>

#include "core/jobs/backward.hpp"
#include "cuda/common/derivative.cuh"
#include "cuda/sm90/epilogue/output.cuh"

namespace evenmoe::detail::sm90 {

/// A thread of that warpgroup, at work on a tile.
template <class M>
class TileDerivative {
  static constexpr int kColumns = mma::kCoreMatrixBytes / size_of(M::kType);
  static constexpr int kRowThreads = M::kTile.m / kColumns;
  static constexpr int kRowsAtOnce = ptx::kWarpgroupSize / kRowThreads;
  static constexpr int kWeights = ceil_div(M::kTile.n / kRowsAtOnce, kRowThreads);
  static constexpr int kPartThreads = kConsumerChannels / kColumns;
  /// The pre-activation is brought to L2 so many passes before it is loaded.
  static constexpr int kPassesAhead = 8;
  static_assert(dot_parts(kConsumerChannels + 1) == 2 && kWeights <= 2);

 public:
  /// Before the product is stored.
  __device__ TileDerivative(const DownBackwardJob& job, const WorkTile& tile)
      : job_(job),
        first_row_(tile.first_row + (thread() / kRowThreads)),
        last_row_(tile.first_row + tile.rows - 1),
        passes_(ceil_div(tile.rows, kRowsAtOnce)),
        column_((tile.channel_tile * M::kTile.m) + (thread() % kRowThreads * kColumns)) {
    if (passes_ == 0) return;
#pragma unroll
    for (int index = 0; index < kWeights; ++index) {
      weights_[index] = gpu::load_weight(job.weights, job.matmul.layout,
                                         row_in((index * kRowThreads) + (thread() % kRowThreads)));
    }
#pragma unroll 1
    for (int pass = 0; pass < min(kPassesAhead, passes_); ++pass)
      gpu::Derivative<M::kType, kColumns>::prefetch(job_, row_in(pass), own_column());
  }

  __device__ __forceinline__ void run() const {
    if (passes_ == 0) return;
    // As many passes in flight as the registers allow.
    if (gpu::is_swiglu(job_.activation)) return run_with<true, 3>();
    run_with<false, 2>();
  }

 private:
  static __device__ int thread() { return ptx::thread_index() % ptx::kWarpgroupSize; }

  // Threads past the edges load the last row and columns, so no branch parts the loads.
  [[nodiscard]] __device__ int row_in(int pass) const {
    return min(first_row_ + (pass * kRowsAtOnce), last_row_);
  }
  [[nodiscard]] __device__ int own_column() const {
    return min(column_, job_.matmul.width - kColumns);
  }

  template <bool kSwiglu, int kInFlight>
  __device__ __forceinline__ void run_with() const {
    using Derivative = gpu::Derivative<M::kType, kColumns, kSwiglu>;
    const int width = job_.matmul.width;
    Derivative derivatives[kInFlight];
    uint4 products[kInFlight];
    const auto load = [&](int index, int pass) {
      const int row = row_in(pass);
      derivatives[index].load(job_, row, own_column());
      products[index] = __ldcg(
          reinterpret_cast<const uint4*>(static_cast<const std::uint16_t*>(job_.matmul.output) +
                                         (std::int64_t{row} * width) + own_column()));
    };
#pragma unroll
    for (int index = 0; index < kInFlight; ++index) load(index, index);
    float weights = weights_[0];
#pragma unroll 1
    for (int first = 0; first < passes_; first += kInFlight) {
#pragma unroll
      for (int index = 0; index < kInFlight; ++index) {
        const int pass = first + index;
        if (pass == kRowThreads) weights = weights_[kWeights - 1];
        const float weight = __shfl_sync(ptx::kAllLanes, weights, pass, kRowThreads);
        const int row = first_row_ + (pass * kRowsAtOnce);
        const bool exists = row <= last_row_ && column_ < width;
        float dot = 0;
        if (exists) {
          dot = derivatives[index].finish(
              job_, row, column_, weight,
              cuda::std::bit_cast<typename Derivative::Elements>(products[index]));
        }
        load(index, pass + kInFlight);
        Derivative::prefetch(job_, row_in(pass + kPassesAhead), own_column());
        dot = ptx::sum_over_lanes<kPartThreads>(dot);
        if (exists && thread() % kPartThreads == 0)
          job_.dots[(std::int64_t{row} * dot_parts(width)) + dot_parts(column_)] = dot;
      }
    }
  }

  const DownBackwardJob& job_;
  int first_row_;
  int last_row_;
  int passes_;
  int column_;
  float weights_[kWeights] = {};  ///< A row's threads hold those of one pass each.
};

template <class M>
class BackwardEpilogue {
 public:
  struct Arguments : OutputMaps {
    DownBackwardJob job;
  };
  using Storage = typename Staging<M>::Storage;
  using OwnWarps = TileDerivative<M>;
  static constexpr bool kForward = false;

  static Arguments prepare(const DownBackwardJob& job) {
    return {{job.matmul, Staging<M>::kRows}, job};
  }

  __device__ BackwardEpilogue(const Staging<M>& staging, const Arguments& arguments)
      : out_{staging, arguments} {}

  [[nodiscard]] __device__ int stages_needed() const { return out_.stages_needed(M::kAtoms); }

  __device__ void apply_factors(Accumulators<M>& /*accumulators*/) const {}

  __device__ __forceinline__ void store(const Accumulators<M>& accumulators) const {
    out_.store_sums(accumulators, false);
  }

 private:
  Output<M> out_;
};

}  // namespace evenmoe::detail::sm90
