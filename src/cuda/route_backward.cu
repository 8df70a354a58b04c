// The router's backward. A warp takes a token: it writes every logit's gradient as if it were not
// picked, then the picks' over that. Warps never meet.
#include <cstdint>

#include "cuda/kernels.hpp"
#include "cuda/scores.cuh"

namespace evenmoe::detail::gpu {
namespace {

constexpr int kWarps = 4;

__global__ void __launch_bounds__(kWarps* ptx::kWarpSize)
    route_backward_kernel(const __grid_constant__ RouteBackwardJob job) {
  ptx::release_successor();
  ptx::wait_for_predecessor();
  const std::int64_t token = (std::int64_t{blockIdx.x} * kWarps) + ptx::warp_index();
  if (token >= job.tokens) return;
  const RouteOptions& options = job.options;
  const RouteJob forward{.logits = job.logits, .experts = job.experts, .options = options};
  const Scores scores(forward, token);
  const auto for_each_pick = [&](auto visit) {
    for (int pick = ptx::lane_index(); pick < job.top_k; pick += ptx::kWarpSize) {
      const std::int64_t id = job.ids.integer_at(job.ids.offset(token, pick));
      if (id < 0 || id >= job.experts) continue;
      visit(static_cast<int>(id), scores.score(static_cast<int>(id)),
            load_float(job.grad_weights, token, pick));
    }
  };
  const auto store = [&](int expert, float value) {
    store_float(job.grad_logits.data, job.grad_logits.dtype, job.grad_logits.offset(token, expert),
                value);
  };

  float sum = 0;
  float dot = 0;
  for_each_pick([&](int /*expert*/, float score, float incoming) {
    sum += score;
    dot += incoming * score;
  });
  const float divisor = options.renormalize ? ptx::sum_over_lanes(sum) + kRenormalizeEpsilon : 1.0F;
  const bool softmax = options.scoring == Scoring::kSoftmax;
  // Either normalisation takes the weighted mean off every incoming gradient.
  const float mean = softmax || options.renormalize ? ptx::sum_over_lanes(dot) / divisor : 0.0F;

  const bool spreads = softmax && !options.renormalize;
  for (int expert = ptx::lane_index(); expert < job.experts; expert += ptx::kWarpSize) {
    store(expert, spreads ? -options.scale * mean * scores.score(expert) : 0.0F);
  }
  __syncwarp();
  for_each_pick([&](int expert, float score, float incoming) {
    store(expert,
          options.scale * (incoming - mean) * (score / divisor) * (softmax ? 1.0F : 1.0F - score));
  });
}

}  // namespace

void route_backward(const RouteBackwardJob& job, const Queue& queue) {
  launch(route_backward_kernel,
         {.grid = dim3(ceil_div<std::int64_t>(job.tokens, kWarps)),
          .threads = kWarps * ptx::kWarpSize},
         queue, job);
}

}  // namespace evenmoe::detail::gpu
