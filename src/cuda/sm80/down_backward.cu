// The down projection's backward pass for SwiGLU, in the wide tile of matmul.cuh. Its product never
// reaches memory: once that is transposed, each lane has eight columns of a row for the derivative.
//
// Barriers. Those of matmul.cuh, and one before the four warps' shares of a row's dot are added.
#include <cuda/std/bit>

#include <cstddef>
#include <cstdint>

#include "cuda/common/derivative.cuh"
#include "cuda/sm80/matmul.cuh"

namespace evenmoe::detail::sm80 {
namespace {

template <class S, class Weights>
class DerivativeEpilogue {
  using Derivative = gpu::Derivative<S::kType, kRun, /*kSwiglu=*/true>;
  using Staging = Transposer<S, Weights>;
  static constexpr int kRounds = Staging::kRounds;

 public:
  __device__ DerivativeEpilogue(const DownBackwardJob& job, const gpu::WorkTile& tile,
                                std::byte* stage)
      : job_(job),
        tile_(tile),
        transposer_(stage, false),
        dots_(reinterpret_cast<float*>(stage + Staging::kBytes)),
        column_((tile.channel_tile * S::kChannels) + Weights::run_channel(Staging::own_run())) {
    static_assert(Staging::kBytes + (sizeof(float) * kChannelWarps * S::kRows) <= S::kStageBytes);
  }

  __device__ __forceinline__ void store(const typename S::Sums& sums) const {
    const int lane = ptx::lane_index();
    // A lane sees to one row of every other granule.
    const auto own_row = [&](int index) {
      return row_at(S::first_row((2 * index) + (lane / kGranule)) + (lane % kGranule));
    };
#pragma unroll
    for (int at = 0; at < S::kGranules; ++at)
      Derivative::prefetch(job_, own_row(at / 2), column_at(at % 2));
    const float weights[] = {gpu::load_weight(job_.weights, job_.matmul.layout, own_row(0)),
                             gpu::load_weight(job_.weights, job_.matmul.layout, own_row(1))};
    int granule = 0;
    for_each_granule<S>(
        sums, tile_.rows, [](float sum, int /*atom*/, int /*half*/) { return sum; },
        [&](int row, const Side<S>& first, const Side<S>& second) {
          static_assert(S::kGranules == 4);
          finish_granule(row, first, second, granule < 2 ? weights[0] : weights[1],
                         granule % 2 * kGranule);
          ++granule;
        });
    ptx::sync_block();
    add_dots();
  }

 private:
  // Lanes past the edges load the last row and columns, so no branch parts the loads.
  [[nodiscard]] __device__ int row_at(int row) const {
    return tile_.first_row + min(row, tile_.rows - 1);
  }
  [[nodiscard]] __device__ int column_at(int side) const {
    return min(column_ + (side * S::kSide), job_.matmul.width - kRun);
  }

  /// The lanes from `first_lane` on have its rows' weights.
  __device__ __forceinline__ void finish_granule(int first_row, const Side<S>& first,
                                                 const Side<S>& second, float weights,
                                                 int first_lane) const {
    Derivative derivatives[2][kRounds];
#pragma unroll
    for (int at = 0; at < 2 * kRounds; ++at) {
      derivatives[at % 2][at / 2].load(job_, row_at(first_row + transposer_.row(at / 2)),
                                       column_at(at % 2));
    }
    uint4 runs[2][kRounds];
    transposer_.transpose(first, runs[0]);
    transposer_.transpose(second, runs[1]);
#pragma unroll
    for (int round = 0; round < kRounds; ++round) {
      const int row = first_row + transposer_.row(round);
      const float weight =
          __shfl_sync(ptx::kAllLanes, weights, first_lane + transposer_.row(round));
      float dot = 0;
#pragma unroll
      for (int side = 0; side < 2; ++side) {
        const int column = column_ + (side * S::kSide);
        if (row >= tile_.rows || column >= job_.matmul.width) continue;
        dot += derivatives[side][round].finish(
            job_, tile_.first_row + row, column, weight,
            cuda::std::bit_cast<typename Derivative::Elements>(runs[side][round]));
      }
      dot = ptx::sum_over_lanes<S::kAtoms>(dot);
      if (Staging::own_run() == 0) dots_[(row * kChannelWarps) + S::channel_warp()] = dot;
    }
  }

  /// The tile has two of a row's parts, and the first gets it all.
  __device__ __forceinline__ void add_dots() const {
    static_assert(dot_parts(S::kChannels) == 2 && 2 * S::kRows == S::kThreads);
    const int row = ptx::thread_index() / 2;
    const int part = (2 * tile_.channel_tile) + (ptx::thread_index() % 2);
    const int parts = dot_parts(job_.matmul.width);
    if (row >= tile_.rows || part >= parts) return;
    const float4 shares = reinterpret_cast<const float4*>(dots_)[row];
    job_.dots[(std::int64_t{tile_.first_row + row} * parts) + part] =
        part % 2 == 0 ? shares.x + shares.y + shares.z + shares.w : 0;
  }

  const DownBackwardJob& job_;
  gpu::WorkTile tile_;
  Staging transposer_;
  float* dots_;
  int column_;  ///< Of this lane's run of the first side.
};

}  // namespace

bool try_down_backward(const DownBackwardJob& job, const gpu::Queue& queue) {
  const MatmulJob& matmul = job.matmul;
  // The lower tiles add a row's dot in another order.
  if (!gpu::is_swiglu(job.activation) || matmul.update.rank > 0 || matmul.bitwise_invariance ||
      !is_aligned(job.pre_activation, kChunkBytes) || !check(matmul).empty()) {
    return false;
  }
  const Launch launch = plan_launch(matmul, *queue.device, queue.sms);
  if (!launch.config.transposed || launch.config.height != Height::kWide) return false;
  const auto start_as = [&]<DType kType>() {
    start<Shape<kType, Operands::kPlain, true, Height::kWide>, DerivativeEpilogue>(job, launch,
                                                                                   queue);
  };
  matmul.output_dtype == DType::kBFloat16 ? start_as.operator()<DType::kBFloat16>()
                                          : start_as.operator()<DType::kFloat16>();
  return true;
}

}  // namespace evenmoe::detail::sm80
