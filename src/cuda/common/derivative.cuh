// The element-wise half of DownBackwardJob, for kCount neighbouring columns of one row.
#pragma once

#include <cmath>
#include <cstdint>

#include "core/jobs/backward.hpp"
#include "cuda/common/activation.cuh"
#include "cuda/common/numeric.cuh"
#include "cuda/ptx/cache.cuh"

namespace evenmoe::detail::gpu {

/// The weights must be present.
__device__ __forceinline__ float load_weight(const RowWeights& weights, const Layout& layout,
                                             int row) {
  return load_float({.data = weights.matrix.data, .row_stride = 1, .dtype = weights.matrix.dtype},
                    weights.offset_of(layout, row));
}

/// Loading and finishing are apart, so that a caller can have several in flight. With kSwiglu, no
/// other activation is compiled.
template <DType kType, int kCount, bool kSwiglu = false>
class Derivative {
  using T = Element<kType>;

 public:
  using Elements = Words<kType, kCount>;

  struct Outputs {
    float weighted[kCount];
    float of_gate[kCount];
    float of_up[kCount];
    float dot;  ///< These columns' share of the row's.
  };

  Derivative() = default;
  __device__ Derivative(const Elements& gate, const Elements& up) : gate_(gate), up_(up) {}

  __device__ __forceinline__ void load(const DownBackwardJob& job, int row, int column) {
    const T* kept = static_cast<const T*>(job.pre_activation) + row_start(job, row) + column;
    gate_ = *reinterpret_cast<const Elements*>(kept);
    // Without a gate, anything will do that takes no branch.
    up_ = *reinterpret_cast<const Elements*>(kept + (gated(job) ? job.matmul.width : 0));
  }

  static __device__ __forceinline__ void prefetch(const DownBackwardJob& job, int row, int column) {
    const T* kept = static_cast<const T*>(job.pre_activation) + row_start(job, row) + column;
    ptx::prefetch_to_l2(kept);
    if (gated(job)) ptx::prefetch_to_l2(kept + job.matmul.width);
  }

  template <bool kQuantized = false, DType kIncoming>
  __device__ __forceinline__ Outputs evaluate(const DownBackwardJob& job, int row, int column,
                                              float weight,
                                              const Words<kIncoming, kCount> gradient) const {
    const Activation activation = kSwiglu ? Activation{} : job.activation;
    float values[kCount];
    float slopes[kCount];
#pragma unroll
    for (int at = 0; at < kCount; ++at) values[at] = gate_[at];
    differentiate(activation, values, slopes);

    Outputs outputs{};
    const auto multiply = [&]<bool kCapsUp>() {
#pragma unroll
      for (int at = 0; at < kCount; ++at) {
        float up = up_[at];
        float up_slope = values[at];
        if constexpr (kCapsUp) {
          const float share = share_of_cap(activation.up_cap, up);
          up = activation.up_cap * share;
          up_slope *= 1.0F - (share * share);
        }
        const float factor = kSwiglu ? up : activation.gated ? up_factor(activation, up) : 1.0F;
        const float value = kQuantized ? job.quantized_at(row, column + at) : values[at] * factor;
        const bool clamped = fabsf(up) > activation.limit;
        outputs.dot += gradient[at] * value;
        outputs.weighted[at] = weight * value;
        outputs.of_gate[at] = weight * gradient[at] * (slopes[at] * factor);
        outputs.of_up[at] = weight * gradient[at] * (clamped ? 0.0F : up_slope);
      }
    };
    if (caps_up(activation)) {
      multiply.template operator()<true>();
    } else {
      multiply.template operator()<false>();
    }
    return outputs;
  }

  /// Stores both outputs, and returns these columns' share of the row's dot product.
  template <bool kQuantized = false, DType kIncoming>
  __device__ __forceinline__ float finish(const DownBackwardJob& job, int row, int column,
                                          float weight,
                                          const Words<kIncoming, kCount> gradient) const {
    const Outputs outputs = evaluate<kQuantized>(job, row, column, weight, gradient);
    const auto& of_gate = outputs.of_gate;
    const auto& of_up = outputs.of_up;
    const auto store = [](T* to, auto value) {
      *reinterpret_cast<Elements*>(to) = Elements::of(value);
    };
    const int width = job.matmul.width;
    store(static_cast<T*>(job.matmul.output) + (std::int64_t{row} * width) + column,
          [&](int at) { return outputs.weighted[at]; });
    T* const out = static_cast<T*>(job.grad_pre_activation) + row_start(job, row) + column;
    if (!kSwiglu && job.activation.interleaved) {
      const auto pairs = [&](int at) { return at % 2 == 0 ? of_gate[at / 2] : of_up[at / 2]; };
      store(out + column, pairs);
      store(out + column + kCount, [&](int at) { return pairs(kCount + at); });
    } else {
      store(out, [&](int at) { return of_gate[at]; });
      if (gated(job)) store(out + width, [&](int at) { return of_up[at]; });
    }
    return outputs.dot;
  }

 private:
  static __device__ bool gated(const DownBackwardJob& job) {
    return kSwiglu || job.activation.gated;
  }

  /// In the pre-activation and its gradient.
  static __device__ std::int64_t row_start(const DownBackwardJob& job, int row) {
    return std::int64_t{row} * (gated(job) ? 2 * job.matmul.width : job.matmul.width);
  }

  Elements gate_;
  Elements up_;
};

}  // namespace evenmoe::detail::gpu
