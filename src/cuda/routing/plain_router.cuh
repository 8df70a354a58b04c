// The usual router, whose logits alone rank the experts. A warp takes a token and holds its keys in
// registers, expert e in lane e % 32, so all loads are in flight at once and a pick takes two
// reductions.
#pragma once

#include <climits>
#include <cstdint>

#include "cuda/routing/scores.cuh"

namespace evenmoe::detail::gpu {

inline constexpr int kMaxKeysInLane = 16;

inline bool is_plain(const RouteJob& job) {
  return job.bias.data == nullptr && job.options.groups == 1 && job.top_k <= ptx::kWarpSize &&
         job.experts <= kMaxKeysInLane * ptx::kWarpSize;
}

template <int kKeys>
__device__ __forceinline__ int choose_among(const RouteJob& job, std::int64_t token) {
  const auto expert_at = [](int index) { return (index * ptx::kWarpSize) + ptx::lane_index(); };
  std::uint32_t keys[kKeys];
#pragma unroll
  for (int index = 0; index < kKeys; ++index)
    keys[index] = load_bits(job.logits, token, min(expert_at(index), job.experts - 1));
#pragma unroll
  for (int index = 0; index < kKeys; ++index) {
    const std::uint32_t key = rank_key(to_float(keys[index], job.logits.dtype));
    keys[index] = expert_at(index) < job.experts ? key : 0;
  }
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
__device__ __forceinline__ int choose_experts(const RouteJob& job, std::int64_t token) {
  if (job.experts <= 4 * ptx::kWarpSize) return choose_among<4>(job, token);
  if (job.experts <= 8 * ptx::kWarpSize) return choose_among<8>(job, token);
  return choose_among<kMaxKeysInLane>(job, token);
}

/// Of those experts.
__device__ __forceinline__ float weigh_experts(const RouteJob& job, std::int64_t token,
                                               int expert) {
  const float score = Scores(job, token).weight(expert);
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
