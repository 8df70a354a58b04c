#pragma once

#include <omp.h>

#include <algorithm>
#include <cstdint>

#include "evenmoe/tensor.hpp"

namespace evenmoe::detail::cpu {

/// OpenMP ends the process if it cannot start a thread, so a wild request must not reach it.
inline constexpr int kMaxThreads = 512;

/// The threads worth waking for `work`, when one should have at least `grain` of it.
inline int team_size(Stream stream, std::int64_t work, std::int64_t grain) {
  const int allowed = stream.threads > 0 ? stream.threads : omp_get_max_threads();
  return static_cast<int>(
      std::clamp<std::int64_t>(work / grain, 1, std::min(allowed, kMaxThreads)));
}

/// Runs body(thread, threads) on each thread of a team, which may be smaller than was asked for.
/// A team of one never enters the OpenMP runtime.
template <class Body>
void run_team(int threads, const Body& body) {
  if (threads == 1) return body(0, 1);
#pragma omp parallel num_threads(threads)
  body(omp_get_thread_num(), omp_get_num_threads());
}

/// Runs body(index) for each index below `count`; every thread takes one contiguous share.
template <class Body>
void parallel_for(int threads, std::int64_t count, const Body& body) {
  run_team(static_cast<int>(std::clamp<std::int64_t>(count, 1, threads)),
           [&](int thread, int team) {
             const std::int64_t end = count * (thread + 1) / team;
             for (std::int64_t index = count * thread / team; index < end; ++index) body(index);
           });
}

}  // namespace evenmoe::detail::cpu
