// What the routers share. A warp takes a token; lane n % 32 has its expert n and its pick n.
#pragma once

#include <cstdint>

#include "core/jobs/forward.hpp"
#include "core/ranking.hpp"
#include "cuda/common/numeric.cuh"
#include "cuda/ptx/grid.cuh"

namespace evenmoe::detail::gpu {

/// Up to this many experts, a warp keeps their keys in shared memory.
inline constexpr int kMaxCachedKeys = 2048;

struct Pick {
  std::uint32_t key = ~0U;
  int index = -1;

  /// The default outranks every candidate.
  [[nodiscard]] __device__ bool outranks(std::uint32_t other_key, int other_index) const {
    return key > other_key || (key == other_key && index < other_index);
  }
};

/// The best of the candidates in [begin, end) that `last` outranks.
template <class Key>
__device__ __forceinline__ Pick next_pick(Pick last, int begin, int end, Key key_of) {
  Pick best{.key = 0, .index = end};
#pragma unroll 4
  for (int index = begin + ptx::lane_index(); index < end; index += ptx::kWarpSize) {
    const std::uint32_t key = key_of(index);
    if (key > best.key && last.outranks(key, index)) best = {.key = key, .index = index};
  }
  const std::uint32_t key = __reduce_max_sync(ptx::kAllLanes, best.key);
  return {.key = key,
          .index = __reduce_min_sync(ptx::kAllLanes, best.key == key ? best.index : end)};
}

/// Calls visit(pick, expert) for this lane's share of a token's ids that name an expert.
template <class Visit>
__device__ __forceinline__ void for_each_pick(const RouteJob& job, const Matrix& ids,
                                              std::int64_t token, Visit visit) {
  for (int pick = ptx::lane_index(); pick < job.top_k; pick += ptx::kWarpSize) {
    const std::int64_t id = ids.integer_at(ids.offset(token, pick));
    if (id >= 0 && id < job.experts) visit(pick, static_cast<int>(id));
  }
}

/// What a token's scores are divided by. Each lane brings the sum of those that it has picked.
__device__ __forceinline__ float divisor_of(const RouteOptions& options, float own) {
  return options.renormalize ? ptx::sum_over_lanes(own) + kRenormalizeEpsilon : 1.0F;
}

/// One token's scores, computed on demand. A whole warp makes it.
class Scores {
 public:
  __device__ Scores(const RouteJob& job, std::int64_t token) : job_(job), token_(token) {
    if (job.options.scoring != Scoring::kSoftmax) return;
    normalize([&](auto visit) {
#pragma unroll 4
      for (int expert = ptx::lane_index(); expert < job.experts; expert += ptx::kWarpSize) {
        visit(logit(expert));
      }
    });
  }

  /// A softmax over the token's ids that name an expert.
  __device__ Scores(const RouteJob& job, std::int64_t token, const Matrix& ids)
      : job_(job), token_(token) {
    normalize([&](auto visit) {
      for_each_pick(job, ids, token, [&](int /*pick*/, int expert) { visit(logit(expert)); });
    });
  }

  [[nodiscard]] __device__ float score(int expert) const {
    if (job_.options.scoring == Scoring::kSoftmax) return expf(logit(expert) - largest_) / sum_;
    if (job_.options.scoring == Scoring::kSqrtSoftplus) return sqrt_softplus(logit(expert));
    return 1.0F / (1.0F + expf(-logit(expert)));
  }

  [[nodiscard]] __device__ float weight(int expert) const { return weight_for(score(expert)); }

  [[nodiscard]] __device__ std::uint32_t key(int expert) const {
    if (job_.bias.data != nullptr) return rank_key(score(expert) + load_float(job_.bias, expert));
    return rank_key(job_.options.groups > 1 ? score(expert) : logit(expert));
  }

 private:
  template <class Terms>
  __device__ __forceinline__ void normalize(Terms for_each_term) {
    std::uint32_t largest = 0;
    for_each_term([&](float term) { largest = max(largest, rank_key(term)); });
    largest_ = ranked_score(__reduce_max_sync(ptx::kAllLanes, largest));
    for_each_term([&](float term) { sum_ += expf(term - largest_); });
    sum_ = ptx::sum_over_lanes(sum_);
  }

  [[nodiscard]] __device__ float logit(int expert) const {
    return load_float(job_.logits, token_, expert);
  }

  const RouteJob& job_;
  std::int64_t token_;
  float largest_ = 0;
  float sum_ = 0;
};

}  // namespace evenmoe::detail::gpu
