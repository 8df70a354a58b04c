// Scores and top-k in one kernel. A warp takes a token, with expert e in lane e % 32, and keeps the
// ranking keys in its own slice of shared memory; with too many experts for that it computes them
// again for each pick. A pick is the best key below the last one, so nothing is struck out. Warps
// never meet. Usual sizes take the shorter way of top_k.cuh.
#include <cstdint>

#include "core/math.hpp"
#include "core/ranking.hpp"
#include "cuda/kernels.hpp"
#include "cuda/routing/top_k.cuh"

namespace evenmoe::detail::gpu {
namespace {

constexpr int kWarps = 4;

/// Rates the groups into `ratings`, a lane for each, and returns the last that is kept.
template <class Key>
__device__ __forceinline__ Pick choose_groups(const RouteJob& job, std::uint32_t* ratings,
                                              Key key_of) {
  const int size = job.experts / job.options.groups;
  const bool by_two = size > 1 && job.options.group_score == GroupScore::kTop2;
  for (int group = ptx::lane_index(); group < job.options.groups; group += ptx::kWarpSize) {
    std::uint32_t best = 0;
    std::uint32_t second = 0;
    // Each lane starts elsewhere in its group, and so in another bank.
    int at = group % size;
#pragma unroll 4
    for (int left = size; left > 0; --left, at = at + 1 == size ? 0 : at + 1) {
      const std::uint32_t key = key_of((group * size) + at);
      second = max(second, min(best, key));
      best = max(best, key);
    }
    const float rating = ranked_score(best);
    ratings[group] = rank_key(by_two ? rating + ranked_score(second) : rating);
  }
  __syncwarp();
  Pick last;
  for (int kept = 0; kept < job.options.top_groups; ++kept) {
    last = next_pick(last, 0, job.options.groups, [&](int group) { return ratings[group]; });
  }
  return last;
}

template <bool kCached, bool kInRegisters = false>
__global__ void __launch_bounds__(kWarps* ptx::kWarpSize)
    route_kernel(const __grid_constant__ RouteJob job) {
  extern __shared__ std::uint32_t memory[];
  ptx::release_successor();
  ptx::wait_for_predecessor();
  const std::int64_t token = (std::int64_t{blockIdx.x} * kWarps) + ptx::warp_index();
  if (token >= job.tokens) return;
  const RouteOptions& options = job.options;
  const int lane = ptx::lane_index();
  std::uint32_t* const ratings =
      &memory[ptx::warp_index() * (options.groups + (kCached ? job.experts : 0))];
  std::uint32_t* const keys = ratings + options.groups;

  const Scores scores(job, token);
  const auto fill_keys = [&](auto key_of) {
    if constexpr (kCached) {
#pragma unroll 4
      for (int expert = lane; expert < job.experts; expert += ptx::kWarpSize)
        keys[expert] = key_of(expert);
      __syncwarp();
    }
  };
  fill_keys([&](int expert) { return scores.key(expert); });
  const auto any_key = [&](int expert) { return kCached ? keys[expert] : scores.key(expert); };

  const bool limited = options.top_groups < options.groups;
  const Pick last_group = limited ? choose_groups(job, ratings, any_key) : Pick{};
  const auto open_key = [&](int expert) {
    const int group = expert / (job.experts / options.groups);
    return limited && last_group.outranks(ratings[group], group) ? 0 : any_key(expert);
  };
  if constexpr (kInRegisters) {
    const int expert = choose_experts(job, open_key, [](std::uint32_t key) { return key; });
    return store_picks(job, token, expert, weigh_experts(job, scores, expert));
  }
  if (limited) fill_keys(open_key);

  // Lane j % 32 keeps pick j: in a register if it is the lane's first, else in the output.
  std::int32_t* const ids = job.ids + (token * job.top_k);
  int first_id = 0;
  Pick last;
  for (int pick = 0; pick < job.top_k; ++pick) {
    last = next_pick(last, 0, job.experts,
                     [&](int expert) { return kCached ? keys[expert] : open_key(expert); });
    if (pick % ptx::kWarpSize == lane) ids[pick] = last.index;
    if (pick == lane) first_id = last.index;
  }
  const float first_score = scores.weight(first_id);
  const auto score_of = [&](int pick) {
    return pick == lane ? first_score : scores.weight(ids[pick]);
  };

  float sum = 0;
  for (int pick = lane; pick < job.top_k; pick += ptx::kWarpSize) sum += score_of(pick);
  const float divisor = divisor_of(options, sum);
  for (int pick = lane; pick < job.top_k; pick += ptx::kWarpSize) {
    job.weights[(token * job.top_k) + pick] = score_of(pick) / divisor * options.scale;
  }
}

__global__ void __launch_bounds__(kWarps* ptx::kWarpSize)
    plain_route_kernel(const __grid_constant__ RouteJob job) {
  ptx::release_successor();
  ptx::wait_for_predecessor();
  const std::int64_t token = (std::int64_t{blockIdx.x} * kWarps) + ptx::warp_index();
  if (token >= job.tokens) return;
  const int expert = choose_experts(job, token);
  store_picks(job, token, expert, weigh_experts(job, Scores(job, token), expert));
}

}  // namespace

void run(const RouteJob& job, const Queue& queue) {
  LaunchShape shape{.grid = dim3(ceil_div<std::int64_t>(job.tokens, kWarps)),
                    .threads = kWarps * ptx::kWarpSize};
  if (is_plain(job)) return launch(plain_route_kernel, shape, queue, job);
  const bool cached = job.experts <= kMaxCachedKeys;
  const int keys = job.options.groups + (cached ? job.experts : 0);
  shape.shared_bytes = sizeof(std::uint32_t) * kWarps * keys;
  if (fits_registers(job)) return launch(route_kernel<true, true>, shape, queue, job);
  launch(cached ? route_kernel<true> : route_kernel<false>, shape, queue, job);
}

}  // namespace evenmoe::detail::gpu
