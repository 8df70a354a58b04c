// The routers' backward. A warp takes a token: it writes every logit's gradient as if it were not
// picked, then the picks' over that. Warps never meet.
#include <cstdint>

#include "cuda/kernels.hpp"
#include "cuda/routing/scores.cuh"

namespace evenmoe::detail::gpu {
namespace {

constexpr int kWarps = 4;

__device__ float incoming_gradient(const RouteBackwardJob& job, std::int64_t token, int pick) {
  if (job.slot_row == nullptr) return load_float(job.grad_weights, token, pick);
  const int row = job.row_of(token, pick);
  return row < 0 ? 0.0F : load_float(job.grad_weights, row);
}

/// By a warp.
__device__ bool has_gradient(const RouteBackwardJob& job, std::int64_t token) {
  if (job.slot_row == nullptr) return true;
  bool found = false;
  for (int pick = ptx::lane_index(); pick < job.top_k; pick += ptx::kWarpSize) {
    found |= job.row_of(token, pick) >= 0;
  }
  return __any_sync(ptx::kAllLanes, found);
}

__global__ void __launch_bounds__(kWarps* ptx::kWarpSize)
    route_backward_kernel(const __grid_constant__ RouteBackwardJob job) {
  ptx::wait_for_predecessor();
  ptx::release_successor();
  const std::int64_t token = (std::int64_t{blockIdx.x} * kWarps) + ptx::warp_index();
  if (token >= job.tokens) return;
  const RouteOptions& options = job.options;
  const auto store = [&](int expert, float value) {
    store_float(job.grad_logits.data, job.grad_logits.dtype, job.grad_logits.offset(token, expert),
                value);
  };
  if (!has_gradient(job, token)) {
    for (int expert = ptx::lane_index(); expert < job.experts; expert += ptx::kWarpSize) {
      store(expert, 0.0F);
    }
    return;
  }
  const RouteJob forward = job.forward();
  const Scores scores =
      job.softmax_over_picks ? Scores(forward, token, job.ids) : Scores(forward, token);
  const auto for_each_gradient = [&](auto visit) {
    for_each_pick(forward, job.ids, token, [&](int pick, int expert) {
      const float incoming = incoming_gradient(job, token, pick);
      const float score = scores.weight(expert);
      visit(expert, score, score == 0 ? 0.0F : incoming);
    });
  };

  float sum = 0;
  float dot = 0;
  for_each_gradient([&](int /*expert*/, float score, float incoming) {
    sum += score;
    dot += incoming * score;
  });
  const float divisor = options.renormalize ? ptx::sum_over_lanes(sum) + kRenormalizeEpsilon : 1.0F;
  const bool softmax = options.scoring == Scoring::kSoftmax;
  // Either normalisation takes the weighted mean off every incoming gradient.
  const float mean = softmax || options.renormalize ? ptx::sum_over_lanes(dot) / divisor : 0.0F;

  const bool spreads = softmax && !options.renormalize;
  for (int expert = ptx::lane_index(); expert < job.experts; expert += ptx::kWarpSize) {
    store(expert, spreads ? -options.scale * mean * scores.weight(expert) : 0.0F);
  }
  __syncwarp();
  for_each_gradient([&](int expert, float score, float incoming) {
    float growth = softmax ? 1.0F : 1.0F - score;
    if (options.scoring == Scoring::kSqrtSoftplus) growth = sqrt_softplus_growth(score);
    store(expert, options.scale * (incoming - mean) * (score / divisor) * growth);
  });
}

}  // namespace

void run(const RouteBackwardJob& job, const Queue& queue) {
  launch(route_backward_kernel,
         {.grid = dim3(ceil_div<std::int64_t>(job.tokens, kWarps)),
          .threads = kWarps * ptx::kWarpSize},
         queue, job);
}

}  // namespace evenmoe::detail::gpu
