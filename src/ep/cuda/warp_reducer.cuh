#pragma once

#include <cstddef>

#include "cuda/common/numeric.cuh"
#include "ep/cuda/pieces.cuh"

namespace evenmoe::detail::gpu {

inline constexpr int kSummedBytes = 2048;
inline constexpr int kTermsAtOnce = 4;
using SumStage = WarpStage<24, kTermsAtOnce * kSummedBytes>;

/// Weighted sums of pieces, in fp32. Each lane may bring one term, and they add in order of lane.
/// A few at a time are bulk-loaded into the warp's stage. Its readers then run the proxy fence and
/// __syncwarp(), and only that frees it for the next load.
/// kFused sums as a CombineJob does.
template <DType kType, bool kFused = false>
class WarpReducer {
 public:
  __device__ explicit WarpReducer(bool releases = true) : stage_(releases) {}

  /// By a warp. `from` may be null, and `to` may be one of the terms.
  __device__ __forceinline__ void sum(std::byte* to, const std::byte* from, float weight, int bytes,
                                      float start) {
    float accumulators[kAccumulators];
#pragma unroll
    for (float& value : accumulators) value = start;
    if constexpr (kHasTma) {
      if (stage_.takes(to, from, bytes)) return sum_staged(accumulators, to, from, weight, bytes);
    }
    const auto for_each_element = [&](auto visit) {
#pragma unroll
      for (int index = 0; index < kAccumulators; ++index) {
        const int element = (index * ptx::kWarpSize) + ptx::lane_index();
        if (element * size_of(kType) < bytes) visit(accumulators[index], element);
      }
    };
    for (unsigned lanes = __ballot_sync(ptx::kAllLanes, from != nullptr); lanes != 0;) {
      const int lane = take_lane(lanes);
      const auto* term = reinterpret_cast<const T*>(pointer_of_lane(from, lane));
      const float factor = __shfl_sync(ptx::kAllLanes, weight, lane);
      for_each_element([&](float& value, int element) { add(value, factor, term[element]); });
    }
    for_each_element([&](float value, int element) {
      reinterpret_cast<T*>(to)[element] = static_cast<T>(value);
    });
  }

 private:
  using T = Element<kType>;
  static constexpr int kAccumulators = kSummedBytes / size_of(kType) / ptx::kWarpSize;
  static constexpr int kPerVector = 16 / size_of(kType);
  using Elements = Vector<T, kPerVector>;

  /// Unless it is fused, the product is rounded, as on the CPU.
  static __device__ __forceinline__ void add(float& value, float factor, T term) {
    if constexpr (kFused) {
      value = fmaf(factor, static_cast<float>(term), value);
    } else {
      value += __fmul_rn(factor, static_cast<float>(term));
    }
  }

  __device__ __forceinline__ void sum_staged(float (&accumulators)[kAccumulators], std::byte* to,
                                             const std::byte* from, float weight, int bytes) {
    const int lane = ptx::lane_index();
    const auto for_each_vector = [&](auto visit) {
#pragma unroll
      for (int index = 0; index < kAccumulators / kPerVector; ++index) {
        const int vector = (index * ptx::kWarpSize) + lane;
        if (vector * int{sizeof(Elements)} < bytes)
          visit(&accumulators[index * kPerVector], vector);
      }
    };
    for (unsigned lanes = __ballot_sync(ptx::kAllLanes, from != nullptr); lanes != 0;) {
      const int terms = min(__popc(lanes), kTermsAtOnce);
      const int place = __popc(lanes & ((1U << lane) - 1));
      const bool loads = (lanes >> lane & 1U) != 0 && place < terms;
      stage_.load(loads ? from : nullptr, place * kSummedBytes, bytes, terms);
      for (int term = 0; term < terms; ++term) {
        const float factor = __shfl_sync(ptx::kAllLanes, weight, take_lane(lanes));
        const auto* staged = reinterpret_cast<const Elements*>(stage_.data()) +
                             (term * kSummedBytes / int{sizeof(Elements)});
        for_each_vector([&](float* values, int vector) {
          const Elements elements = staged[vector];
#pragma unroll
          for (int at = 0; at < kPerVector; ++at) add(values[at], factor, elements.at[at]);
        });
      }
      ptx::fence_shared_for_async();
      __syncwarp();
    }
    for_each_vector([&](const float* values, int vector) {
      Elements elements;
#pragma unroll
      for (int at = 0; at < kPerVector; ++at) elements.at[at] = static_cast<T>(values[at]);
      reinterpret_cast<Elements*>(to)[vector] = elements;
    });
  }

  SumStage stage_;
};

}  // namespace evenmoe::detail::gpu
