// Top-k of up to 512 experts. A warp takes a token and holds its keys in registers, expert e in
// lane e % 32, so all loads are in flight at once and a pick takes two reductions.
#pragma once

#include <climits>
#include <cstdint>

#include "cuda/routing/scores.cuh"
#include "cuda/routing/top_k.hpp"

namespace evenmoe::detail::gpu {

/// key_of(fetch(expert)) ranks an expert. Only the second waits for memory.
template <int kKeys, class Fetch, class Key>
__device__ __forceinline__ int choose_among(const RouteJob& job, Fetch fetch, Key key_of) {
  const auto expert_at = [](int index) { return (index * ptx::kWarpSize) + ptx::lane_index(); };
  std::uint32_t keys[kKeys];
#pragma unroll
  for (int index = 0; index < kKeys; ++index)
    keys[index] = fetch(min(expert_at(index), job.experts - 1));
#pragma unroll
  for (int index = 0; index < kKeys; ++index)
    keys[index] = expert_at(index) < job.experts ? key_of(keys[index]) : 0;
  int own = 0;
#pragma unroll 1
  for (int pick = 0; pick < job.top_k; ++pick) {
    std::uint32_t best = 0;
#pragma unroll
    for (const std::uint32_t key : keys) best = max(best, key);
    best = __reduce_max_sync(ptx::kAllLanes, best);
    int expert = INT_MAX;
#pragma unroll
    for (int index = 0; index < kKeys; ++index)
      expert = min(expert, keys[index] == best ? expert_at(index) : INT_MAX);
    expert = __reduce_min_sync(ptx::kAllLanes, expert);
#pragma unroll
    for (int index = 0; index < kKeys; ++index)
      keys[index] = expert_at(index) == expert ? 0 : keys[index];
    if (pick == ptx::lane_index()) own = expert;
  }
  return own;
}

/// Gives lane j the token's pick j. Lanes past the picks get expert 0.
template <class Fetch, class Key>
__device__ __forceinline__ int choose_experts(const RouteJob& job, Fetch fetch, Key key_of) {
  if (job.experts <= 4 * ptx::kWarpSize) return choose_among<4>(job, fetch, key_of);
  if (job.experts <= 8 * ptx::kWarpSize) return choose_among<8>(job, fetch, key_of);
  return choose_among<kMaxKeysInLane>(job, fetch, key_of);
}

/// The same for a plain router.
__device__ __forceinline__ int choose_experts(const RouteJob& job, std::int64_t token) {
  return choose_experts(
      job, [&](int expert) { return load_bits(job.logits, token, expert); },
      [&](std::uint32_t bits) { return rank_key(to_float(bits, job.logits.dtype)); });
}

/// Of those experts.
__device__ __forceinline__ float weigh_experts(const RouteJob& job, const Scores& scores,
                                               int expert) {
  const float score = scores.weight(expert);
  return score / divisor_of(job.options, ptx::lane_index() < job.top_k ? score : 0) *
         job.options.scale;
}

__device__ __forceinline__ void store_picks(const RouteJob& job, std::int64_t token, int expert,
                                            float weight) {
  if (ptx::lane_index() >= job.top_k) return;
  const std::int64_t slot = (token * job.top_k) + ptx::lane_index();
  job.ids[slot] = expert;
  job.weights[slot] = weight;
}

}  // namespace evenmoe::detail::gpu
