#pragma once

#include <cstdint>

#include "core/jobs.hpp"
#include "core/ranking.hpp"
#include "cuda/numeric.cuh"
#include "cuda/ptx/grid.cuh"

namespace evenmoe::detail::gpu {

/// One token's scores, computed on demand. A whole warp makes it.
class Scores {
 public:
  __device__ Scores(const RouteJob& job, std::int64_t token) : job_(job), token_(token) {
    if (job.options.scoring != Scoring::kSoftmax) return;
    std::uint32_t largest = 0;
    for (int expert = ptx::lane_index(); expert < job.experts; expert += ptx::kWarpSize) {
      largest = max(largest, rank_key(logit(expert)));
    }
    largest_ = ranked_score(__reduce_max_sync(ptx::kAllLanes, largest));
    for (int expert = ptx::lane_index(); expert < job.experts; expert += ptx::kWarpSize) {
      sum_ += expf(logit(expert) - largest_);
    }
    sum_ = ptx::sum_over_lanes(sum_);
  }

  [[nodiscard]] __device__ float score(int expert) const {
    if (job_.options.scoring == Scoring::kSoftmax) return expf(logit(expert) - largest_) / sum_;
    return 1.0F / (1.0F + expf(-logit(expert)));
  }

  [[nodiscard]] __device__ std::uint32_t key(int expert) const {
    if (job_.bias.data != nullptr) return rank_key(score(expert) + load_float(job_.bias, expert));
    return rank_key(job_.options.groups > 1 ? score(expert) : logit(expert));
  }

 private:
  [[nodiscard]] __device__ float logit(int expert) const {
    return load_float(job_.logits, token_, expert);
  }

  const RouteJob& job_;
  std::int64_t token_;
  float largest_ = 0;
  float sum_ = 0;
};

}  // namespace evenmoe::detail::gpu
