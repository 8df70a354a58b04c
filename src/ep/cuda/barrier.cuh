// The barrier among ranks, by one block. Thread r writes the barrier's number into rank r's
// Control with release semantics, then watches this rank's for rank r's number with acquire
// semantics, both at system scope. Earlier kernels on the stream have ended, so their writes are
// published too, the copy engine's among them. Later ones are released only afterwards, so none
// sits on a multiprocessor that a peer on the same GPU needs.
//
// Each rank maps a chunk at an address of its own. As between NCCL's peers there is no alias fence,
// which would repeat the release's memory barrier and the acquire's emptying of L1.
#pragma once

#include <climits>
#include <cstdint>
#include <cuda/atomic>
#include <cuda/ptx>

#include "cuda/ptx/grid.cuh"
#include "ep/jobs.hpp"

namespace evenmoe::detail::gpu {

template <class T>
using SystemAtomic = cuda::atomic_ref<T, cuda::thread_scope_system>;

/// Whether all ranks arrived. The block has a thread for each, and all its threads call this.
__device__ inline bool meet(const Peers& peers) {
  __shared__ int lowest_missing;
  if (peers.failed()) return false;
  Control& control = *peers.control;
  const std::uint32_t barrier = control.barriers + 1;
  const int rank = ptx::thread_index();
  if (rank == 0) lowest_missing = INT_MAX;
  __syncthreads();

  std::uint32_t seen = barrier;
  if (rank < peers.geometry.ranks) {
    SystemAtomic<std::uint32_t>(*peers.on(rank, &control.arrived[peers.geometry.rank]))
        .store(barrier, cuda::memory_order_release);
    const std::uint64_t deadline = cuda::ptx::get_sreg_globaltimer() + peers.timeout_ns;
    // The clock is read first, so a block that was switched out looks once more before it gives up.
    for (bool late = false; true; late = cuda::ptx::get_sreg_globaltimer() > deadline) {
      seen = SystemAtomic<std::uint32_t>(control.arrived[rank]).load(cuda::memory_order_acquire);
      if (has_reached(seen, barrier) || late) break;
    }
    if (!has_reached(seen, barrier)) atomicMin(&lowest_missing, rank);
  }
  const int missing = __syncthreads_count(has_reached(seen, barrier) ? 0 : 1);
  if (rank == 0) control.barriers = barrier;
  if (rank == lowest_missing) {
    control.failed = 1;
    peers.failure->rank = rank;
    peers.failure->seen = seen;
    peers.failure->expected = barrier;
    SystemAtomic<std::int32_t>(peers.failure->missing).store(missing, cuda::memory_order_release);
  }
  return missing == 0;
}

}  // namespace evenmoe::detail::gpu
