// The element-wise half of DownBackwardJob, for kCount neighbouring columns of one row.
#pragma once

#include <cstdint>

#include "core/jobs/backward.hpp"
#include "cuda/common/activation.cuh"
#include "cuda/common/numeric.cuh"

namespace evenmoe::detail::gpu {

/// Unconverted, like load_bits(); the weights must be present.
__device__ __forceinline__ std::uint32_t load_weight_bits(const RowWeights& weights,
                                                          const Layout& layout, int row) {
  return load_bits({.data = weights.matrix.data, .row_stride = 1, .dtype = weights.matrix.dtype},
                   weights.offset_of(layout, row), 0);
}

/// Loading and finishing are apart, so that a caller can have several in flight.
template <DType kType, int kCount>
class Derivative {
  using T = Element<kType>;

 public:
  using Elements = Vector<T, kCount>;

  __device__ __forceinline__ void load(const DownBackwardJob& job, int row, int column) {
    const T* kept = static_cast<const T*>(job.pre_activation) + row_start(job, row) + column;
    gate_ = *reinterpret_cast<const Elements*>(kept);
    if (job.activation.gated) up_ = *reinterpret_cast<const Elements*>(kept + job.matmul.width);
    weight_bits_ = load_weight_bits(job.weights, job.matmul.layout, row);
  }

  /// Stores both outputs, and returns these columns' share of the row's dot product.
  template <bool kQuantized = false, class Incoming>
  __device__ __forceinline__ float finish(const DownBackwardJob& job, int row, int column,
                                          const Vector<Incoming, kCount> gradient) const {
    if (caps_up(job.activation)) return finish_as<kQuantized, true>(job, row, column, gradient);
    return finish_as<kQuantized, false>(job, row, column, gradient);
  }

  /// In the pre-activation and its gradient.
  static __device__ std::int64_t row_start(const DownBackwardJob& job, int row) {
    return std::int64_t{row} * job.matmul.width * (job.activation.gated ? 2 : 1);
  }

 private:
  template <bool kQuantized, bool kCapsUp, class Incoming>
  __device__ __forceinline__ float finish_as(const DownBackwardJob& job, int row, int column,
                                             const Vector<Incoming, kCount> gradient) const {
    const Activation& activation = job.activation;
    const float weight = to_float(weight_bits_, job.weights.matrix.dtype);
    float values[kCount];
    float slopes[kCount];
#pragma unroll
    for (int at = 0; at < kCount; ++at) values[at] = static_cast<float>(gate_.at[at]);
    differentiate(activation, values, slopes);

    Elements weighted;
    Elements of_gate;
    Elements of_up;
    float dot = 0;
#pragma unroll
    for (int at = 0; at < kCount; ++at) {
      auto up = static_cast<float>(up_.at[at]);
      float up_slope = values[at];
      if constexpr (kCapsUp) {
        const float share = share_of_cap(activation.up_cap, up);
        up = activation.up_cap * share;
        up_slope *= 1.0F - (share * share);
      }
      const auto incoming = static_cast<float>(gradient.at[at]);
      const float factor = activation.gated ? up_factor(activation, up) : 1.0F;
      const float value = kQuantized ? job.quantized_at(row, column + at) : values[at] * factor;
      dot += incoming * value;
      weighted.at[at] = static_cast<T>(weight * value);
      of_gate.at[at] = static_cast<T>(weight * incoming * (slopes[at] * factor));
      of_up.at[at] =
          static_cast<T>(weight * incoming * (fabsf(up) > activation.limit ? 0.0F : up_slope));
    }

    const int width = job.matmul.width;
    *reinterpret_cast<Elements*>(static_cast<T*>(job.matmul.output) + (std::int64_t{row} * width) +
                                 column) = weighted;
    T* const out = static_cast<T*>(job.grad_pre_activation) + row_start(job, row);
    if (activation.interleaved) {
      Elements pairs[2];
#pragma unroll
      for (int at = 0; at < 2 * kCount; ++at) {
        pairs[at / kCount].at[at % kCount] = at % 2 == 0 ? of_gate.at[at / 2] : of_up.at[at / 2];
      }
      auto* const to = reinterpret_cast<Elements*>(out + (2 * std::int64_t{column}));
      to[0] = pairs[0];
      to[1] = pairs[1];
    } else {
      *reinterpret_cast<Elements*>(out + column) = of_gate;
      if (activation.gated) *reinterpret_cast<Elements*>(out + width + column) = of_up;
    }
    return dot;
  }

  Elements gate_;
  Elements up_{};
  std::uint32_t weight_bits_;
};

}  // namespace evenmoe::detail::gpu
