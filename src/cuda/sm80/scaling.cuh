// The scales that cannot wait for the epilogue, because they change along the depth.
#pragma once

#include <cstddef>
#include <cstdint>

#include "cuda/operands/pairs.cuh"
#include "cuda/sm80/shape.cuh"

namespace evenmoe::detail::sm80 {

/// The fp32 scales of one step's sums.
template <class S, int kFragments>
class Promotion {
  static constexpr bool kScalesRows = S::kOperands == Operands::kFp8;

 public:
  template <class Weights>
  __device__ __forceinline__ void load(const Weights& weights, const std::byte* stage) {
#pragma unroll
    for (int atom = 0; atom < S::kAtoms; ++atom) atoms_[atom] = weights.block_scale(stage, atom);
    const auto* rows =
        reinterpret_cast<const float2*>(stage + S::kScales + (4 * S::kChannels / kAtomChannels));
#pragma unroll
    for (int n = 0; kScalesRows && n < kFragments; ++n)
      rows_[n] = rows[(S::first_row(n / 2) / 2) + (n % 2 * 4) + fragment_pair()];
  }

  __device__ __forceinline__ void add(typename S::Sums& sums, const typename S::Sums& step) const {
#pragma unroll
    for (int atom = 0; atom < S::kAtoms; ++atom) {
#pragma unroll
      for (int at = 0; at < 4 * kFragments; ++at) {
        float part = step[atom][at / 4][at % 4];
        if (kScalesRows) part *= at % 2 == 0 ? rows_[at / 4].x : rows_[at / 4].y;
        float& sum = sums[atom][at / 4][at % 4];
        sum = fmaf(part, atoms_[atom], sum);
      }
    }
  }

 private:
  float atoms_[S::kAtoms];
  float2 rows_[kFragments];
};

/// Two values, each as the sum of two bfloat16.
struct Split {
  std::uint32_t near;
  std::uint32_t rest;
};

__device__ __forceinline__ Split split(float low, float high) {
  constexpr DType kType = DType::kBFloat16;
  const std::uint32_t near = gpu::pack<kType>(low, high);
  const float2 rounded = as_floats<kType>(near);
  return {.near = near, .rest = gpu::pack<kType>(low - rounded.x, high - rounded.y)};
}

/// A pair of float16, times a factor each.
__device__ __forceinline__ Split split_scaled(std::uint32_t pair, float low, float high) {
  const float2 values = as_floats<DType::kFloat16>(pair);
  return split(values.x * low, values.y * high);
}

/// In a backward pass, the factors of the stored rows at a lane's four depths of one slice. Unless
/// the tile splits, they are powers of two.
template <class S>
class DepthScales {
  static constexpr DType kType = S::kType;

 public:
  __device__ explicit DepthScales(float4 all)
      : exact_{{all.x, all.y}, {all.z, all.w}}, split_{split(all.x, all.y), split(all.z, all.w)} {}

  /// Calls add() with the scaled elements; if the tile splits, again with what that rounding lost.
  template <class Add>
  __device__ __forceinline__ void apply(const std::uint32_t (&elements)[4], Add add) const {
    std::uint32_t near[4];
    std::uint32_t rest[4];
#pragma unroll
    for (int part = 0; part < 4; ++part) {
      if constexpr (kType == DType::kFloat16) {  // It may lack the range for a factor.
        near[part] = scale_pair<kType>(elements[part], exact_[part / 2].x, exact_[part / 2].y);
      } else {
        const auto pair = as_pair<kType>(elements[part]);
        const auto scale = as_pair<kType>(split_[part / 2].near);
        const auto product = __hmul2_rn(pair, scale);
        near[part] = bits_of_pair(product);
        rest[part] = bits_of_pair(__hfma2(pair, as_pair<kType>(split_[part / 2].rest),
                                          __hfma2(pair, scale, __hneg2(product))));
      }
    }
    add(near);
    if constexpr (S::kSplits) add(rest);
  }

 private:
  float2 exact_[2];
  Split split_[2];
};

}  // namespace evenmoe::detail::sm80
