// routing()'s picks and their weights. As in route.cu, a warp takes a token and keeps the ranking
// keys in its own slice of shared memory, if they fit. It finds the worst pick, and then one sweep
// lists the experts that rank no lower, which leaves them ascending. Warps never meet.
#include <cstdint>

#include "core/math.hpp"
#include "cuda/kernels.hpp"
#include "cuda/routing/scores.cuh"

namespace evenmoe::detail::gpu {
namespace {

constexpr int kWarps = 4;

__device__ float rounded(float value, DType dtype) {
  if (dtype == DType::kFloat16) return __half2float(__float2half(value));
  return dtype == DType::kBFloat16 ? __bfloat162float(__float2bfloat16(value)) : value;
}

/// Writes the ids of the lanes that have one, in the lanes' order. Returns where they end.
__device__ __forceinline__ std::int32_t* append(std::int32_t* ids, bool has_id, int id) {
  const unsigned lanes = __ballot_sync(ptx::kAllLanes, has_id);
  if (has_id) ids[__popc(lanes & ((1U << ptx::lane_index()) - 1))] = id;
  return ids + __popc(lanes);
}

__device__ void copy_given(const SelectJob& job, std::int64_t token, std::int32_t* ids) {
  const int top_k = job.route.top_k;
  for (int pass = 0; pass < 2; ++pass) {
    for (int first = 0; first < top_k; first += ptx::kWarpSize) {
      const int pick = first + ptx::lane_index();
      const int id = pick < top_k ? job.given_id(token, pick) : -1;
      ids = append(ids, pick < top_k && job.moves_back(id) == (pass == 1), id);
    }
  }
}

/// A lane reads only the keys that it wrote, so they need no barrier.
template <bool kCached, class Key>
__device__ __forceinline__ void list_best(const RouteJob& job, std::int32_t* ids, Key key_of) {
  extern __shared__ std::uint32_t memory[];
  std::uint32_t* const keys = &memory[kCached ? ptx::warp_index() * job.experts : 0];
  if constexpr (kCached) {
    for (int expert = ptx::lane_index(); expert < job.experts; expert += ptx::kWarpSize) {
      keys[expert] = key_of(expert);
    }
  }
  const auto key = [&](int expert) { return kCached ? keys[expert] : key_of(expert); };
  Pick worst;
  for (int pick = 0; pick < job.top_k; ++pick) worst = next_pick(worst, 0, job.experts, key);
  for (int first = 0; first < job.experts; first += ptx::kWarpSize) {
    const int expert = first + ptx::lane_index();
    ids = append(ids, expert < job.experts && !worst.outranks(key(expert), expert), expert);
  }
}

template <bool kCached>
__global__ void __launch_bounds__(kWarps* ptx::kWarpSize)
    select_kernel(const __grid_constant__ SelectJob job) {
  ptx::wait_for_predecessor();
  ptx::release_successor();
  const RouteJob& route = job.route;
  const std::int64_t token = (std::int64_t{blockIdx.x} * kWarps) + ptx::warp_index();
  if (token >= route.tokens) return;
  std::int32_t* const ids = route.ids + (token * route.top_k);
  const auto choose = [&](auto score_of) {
    if (job.given.data != nullptr) {
      copy_given(job, token, ids);
    } else {
      list_best<kCached>(route, ids, [&](int expert) { return rank_key(score_of(expert)); });
    }
    __syncwarp();  // Lanes go on to read each other's ids.
  };
  const auto weigh = [&](const Scores& scores) {
    for_each_pick(route, job.ids(), token, [&](int pick, int expert) {
      route.weights[(token * route.top_k) + pick] = scores.weight(expert);
    });
  };

  if (job.is_dead(token)) {
    for (int pick = ptx::lane_index(); pick < route.top_k; pick += ptx::kWarpSize) ids[pick] = -1;
  } else if (job.softmax_first) {
    const Scores scores(route, token);
    choose([&](int expert) { return rounded(scores.score(expert), route.logits.dtype); });
    weigh(scores);
  } else {
    choose([&](int expert) { return load_float(route.logits, token, expert); });
    weigh(Scores(route, token, job.ids()));
  }
}

}  // namespace

void run(const SelectJob& job, const Queue& queue) {
  const RouteJob& route = job.route;
  const bool cached = route.experts <= kMaxCachedKeys;
  launch(cached ? select_kernel<true> : select_kernel<false>,
         {.grid = dim3(ceil_div<std::int64_t>(route.tokens, kWarps)),
          .threads = kWarps * ptx::kWarpSize,
          .shared_bytes = cached ? sizeof(std::uint32_t) * kWarps * route.experts : 0},
         queue, job);
}

}  // namespace evenmoe::detail::gpu
