// A RecomputeJob on the GPU, where a block is the team of core/recompute.hpp. The kernel that adds
// the sums sees for free whether they are finite, so it calls this for the few that are not.
#pragma once

#include <cstdint>
#include <tuple>
#include <type_traits>

#include "core/recompute.hpp"
#include "cuda/common/activation.cuh"
#include "cuda/common/numeric.cuh"
#include "cuda/ptx/grid.cuh"

namespace evenmoe::detail::gpu {

struct RecomputingBlock {
  static __device__ int rank() { return ptx::thread_index(); }
  static __device__ int size() { return static_cast<int>(blockDim.x); }
  static __device__ bool all(bool flag) { return __syncthreads_and(flag) != 0; }
  __device__ std::uint16_t operator()(float value) const {
    return __half_as_ushort(__float2half(value));
  }

  static __device__ float activate(const Activation& activation, float gate, float up) {
    float value[] = {gate};
    gpu::activate(activation, value);
    const float ups[] = {up};
    if (activation.gated) multiply_by_ups(activation, value, ups);
    return value[0];
  }
};

using RecomputeScratch = Recomputation<RecomputingBlock>::Scratch;

/// Whether the kernel that adds the sums can do the job too. Results that replace x must wait until
/// no block reads that any more.
inline bool is_fused(const RecomputeJob* job) { return job != nullptr && job->out.data == nullptr; }

/// That kernel's argument. It has no tokens if it is not that kernel's to do.
template <DType kType>
using FusedRecompute = std::conditional_t<kType == DType::kFloat16, RecomputeJob, std::tuple<>>;

template <DType kType>
FusedRecompute<kType> fused_part(const RecomputeJob* job) {
  if constexpr (kType == DType::kFloat16) {
    if (is_fused(job)) return *job;
  }
  return {};
}

/// By the block that has stored these columns of the token's sums. As a call, it would make the
/// token kernel's main loop spill.
__device__ __forceinline__ void recompute_columns(const RecomputeJob& job, std::int64_t token,
                                                  int begin, int end, RecomputeScratch& scratch) {
  const RecomputingBlock block;
  Recomputation<RecomputingBlock>(job, token, block, scratch).mend(begin, end, block);
}

}  // namespace evenmoe::detail::gpu
