#pragma once

#include <cuda/ptx>

#include <cstdint>

#include "cuda/ptx/grid.cuh"

namespace evenmoe::detail::ptx {

/// A barrier in shared memory that counts arrivals and bytes, phase after phase.
class Mbarrier {
 public:
  __device__ void init(int arrivals) { cuda::ptx::mbarrier_init(&state_, arrivals); }

  /// Until the phase of this parity is complete. A new barrier has just completed parity 1.
  __device__ void wait(std::uint32_t parity) {
    while (!cuda::ptx::mbarrier_try_wait_parity(&state_, parity)) {
    }
  }

  __device__ void arrive() { cuda::ptx::mbarrier_arrive(&state_); }

  /// Arrives, and holds the phase open until copies have delivered this many more bytes.
  __device__ void arrive_expecting(std::uint32_t bytes) {
    cuda::ptx::mbarrier_arrive_expect_tx(cuda::ptx::sem_release, cuda::ptx::scope_cta,
                                         cuda::ptx::space_shared, &state_, bytes);
  }

  /// Arrives once all of this thread's cp.async so far have landed.
  __device__ void arrive_after_copies() {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(shared_address(&state_))
                 : "memory");
  }

  /// Arrives on this barrier's twin in block `rank` of the cluster. It publishes no data, so it
  /// does without the cluster-wide fence that cuda::ptx's form would bring.
  __device__ void arrive_on(int rank) {
    asm volatile(
        "{\n"
        ".reg .b32 remote;\n"
        "mapa.shared::cluster.u32 remote, %0, %1;\n"
        "mbarrier.arrive.shared::cluster.b64 _, [remote];\n"
        "}" ::"r"(shared_address(&state_)),
        "r"(rank)
        : "memory");
  }

  /// Stores a word in block `rank`, counting its bytes on this barrier's twin there.
  __device__ void send(int rank, int& word, int value) {
    asm volatile(
        "{\n"
        ".reg .b32 word, barrier;\n"
        "mapa.shared::cluster.u32 word, %0, %2;\n"
        "mapa.shared::cluster.u32 barrier, %1, %2;\n"
        "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.b32 [word], %3, [barrier];\n"
        "}" ::"r"(shared_address(&word)),
        "r"(shared_address(&state_)), "r"(rank), "r"(value)
        : "memory");
  }

  __device__ std::uint64_t* handle() { return &state_; }

 private:
  std::uint64_t state_;
};

/// Shows newly initialised barriers to TMA and the cluster; a barrier must follow.
__device__ __forceinline__ void publish_mbarriers() {
  cuda::ptx::fence_mbarrier_init(cuda::ptx::sem_release, cuda::ptx::scope_cluster);
}

/// A place in a ring of buffers, and the parity of its barriers' phase.
template <int kSize>
struct RingCursor {
  int index = 0;
  std::uint32_t phase = 0;

  __device__ void advance() {
    if (++index == kSize) {
      index = 0;
      phase ^= 1U;
    }
  }

  /// The index that was current `steps` ago.
  [[nodiscard]] __device__ int behind(int steps) const {
    return index >= steps ? index - steps : index - steps + kSize;
  }
};

}  // namespace evenmoe::detail::ptx
