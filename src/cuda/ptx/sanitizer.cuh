// Shows compute-sanitizer two things that it cannot follow. Other builds get no code from here.
#pragma once

#include <cuda/ptx>

#include <cstddef>
#include <cstdint>

#include "cuda/ptx/mbarrier.cuh"

namespace evenmoe::detail::ptx {

#ifdef EVENMOE_COMPUTE_SANITIZER
inline constexpr bool kForSanitizer = true;
#else
inline constexpr bool kForSanitizer = false;
#endif

/// What a barrier must count, on top, for each warp that calls arrive_for_racecheck().
inline constexpr int kRacecheckArrivals = kForSanitizer ? kWarpSize : 0;

/// By a warp of which one lane arrives for all. racecheck orders only that lane's accesses, and
/// not those that a __syncwarp() has put before its arrival.
__device__ __forceinline__ void arrive_for_racecheck(Mbarrier& barrier) {
  if constexpr (kForSanitizer) barrier.arrive();
}

/// By the thread that is about to have TMA store these rows, which initcheck does not
/// see. They are filled with NaN, so one that TMA then misses spoils the result.
__device__ __forceinline__ void announce_store(void* first, std::int64_t row_stride_bytes, int rows,
                                               int row_bytes) {
  if constexpr (kForSanitizer) {
#pragma unroll 1
    for (int row = 0; row < rows; ++row) {
      auto* const pieces =
          reinterpret_cast<uint4*>(static_cast<std::byte*>(first) + (row * row_stride_bytes));
#pragma unroll 1
      for (int piece = 0; piece < row_bytes / int{sizeof(uint4)}; ++piece)
        pieces[piece] = {~0U, ~0U, ~0U, ~0U};
    }
    __threadfence();
    cuda::ptx::fence_proxy_async(cuda::ptx::space_global);
  }
}

}  // namespace evenmoe::detail::ptx
