// From a matmul's sums to its values: bias, terms and activation. The general kernel's epilogue
// and the kernel that adds partial sums share this.
#pragma once

#include "core/jobs/forward.hpp"
#include "cuda/common/activation.cuh"
#include "cuda/common/numeric.cuh"

namespace evenmoe::detail::gpu {

/// What lies behind one output column. Without gating only `gate` counts.
template <class T>
struct GateAndUp {
  T gate;
  T up;
};

/// Among the channels behind `width` columns.
__device__ __forceinline__ GateAndUp<int> channels_of(const Activation& activation, int column,
                                                      int width) {
  if (!activation.gated) return {column, column};
  if (activation.interleaved) return {2 * column, (2 * column) + 1};
  return {column, width + column};
}

__device__ __forceinline__ GateAndUp<float> load_bias(const MatmulJob& job, WeightSource source,
                                                      int weight_index, GateAndUp<int> channels) {
  if (job.bias.data == nullptr) return {};
  const Matrix& bias = job.bias_of(source);
  return {load_float(bias, weight_index, channels.gate),
          load_float(bias, weight_index, channels.up)};
}

/// One row's RowTerms. The defaults cost nothing where the compiler sees them.
struct RowFactors {
  float alpha = 1;
  float beta = 1;
  float gamma = 1;
};

__device__ __forceinline__ RowFactors load_factors(const MatmulJob& job, int row) {
  const RowTerms& terms = job.terms;
  RowFactors factors{.alpha = terms.alpha};
  if (terms.betas.data != nullptr && job.bias.data != nullptr)
    factors.beta = load_float(terms.betas, row);
  if (terms.gammas.data != nullptr) factors.gamma = load_float(terms.gammas, row);
  return factors;
}

/// All that one value is made of.
struct Ingredients {
  GateAndUp<float> sums{};
  GateAndUp<float> bias{};
  RowFactors factors;

  [[nodiscard]] __device__ float gate() const {
    return fmaf(bias.gate, factors.beta, sums.gate) * factors.alpha;
  }
  [[nodiscard]] __device__ float up() const {
    return fmaf(bias.up, factors.beta, sums.up) * factors.alpha;
  }
};

/// MatmulJob's v, several at a time so that they share the activation's branch.
template <int kCount>
__device__ __forceinline__ void evaluate(const Activation& activation,
                                         const Ingredients (&from)[kCount],
                                         float (&values)[kCount]) {
#pragma unroll
  for (int index = 0; index < kCount; ++index) values[index] = from[index].gate();
  activate(activation, values);
  float ups[kCount];
#pragma unroll
  for (int index = 0; index < kCount; ++index) ups[index] = from[index].up();
  if (activation.gated) multiply_by_ups(activation, values, ups);
#pragma unroll
  for (int index = 0; index < kCount; ++index) values[index] *= from[index].factors.gamma;
}

}  // namespace evenmoe::detail::gpu
