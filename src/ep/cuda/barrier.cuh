// The barrier among ranks, by one block. Thread r writes this rank's Arrival into rank r's
// Control with release semantics, then watches this rank's Control for rank r's with acquire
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

/// Whether all ranks arrived, in the same call. The block has a thread for each, and all its
/// threads call this.
__device__ inline bool meet(const Peers& peers) {
  __shared__ int lowest_fault;
  if (peers.failed()) return false;
  Control& control = *peers.control;
  const Arrival own{.barrier = control.barriers + 1, .call = peers.call};
  const int rank = ptx::thread_index();
  if (rank == 0) lowest_fault = INT_MAX;
  __syncthreads();

  Arrival seen = own;
  if (rank < peers.geometry.ranks) {
    SystemAtomic<Arrival>(*peers.on(rank, &control.arrived[peers.geometry.rank]))
        .store(own, cuda::memory_order_release);
    const std::uint64_t deadline = cuda::ptx::get_sreg_globaltimer() + peers.timeout_ns;
    // The clock is read first, so a block that was switched out looks once more before it gives up.
    for (bool late = false; true; late = cuda::ptx::get_sreg_globaltimer() > deadline) {
      seen = SystemAtomic<Arrival>(control.arrived[rank]).load(cuda::memory_order_acquire);
      if (seen.has_reached(own) || late) break;
    }
  }
  const bool absent = !seen.has_reached(own);
  const int fault = absent ? rank : comm::kMaxRanks + rank;  // The missing come first.
  if (absent || seen.contradicts(own)) atomicMin(&lowest_fault, fault);
  const int missing = __syncthreads_count(absent ? 1 : 0);
  if (rank == 0) control.barriers = own.barrier;
  if (fault == lowest_fault) {
    control.failed = 1;
    peers.failure->missing = missing;
    peers.failure->rank = rank;
    peers.failure->seen = seen;
    peers.failure->own = own;
    SystemAtomic<std::int32_t>(peers.failure->happened).store(1, cuda::memory_order_release);
  }
  return lowest_fault == INT_MAX;
}

}  // namespace evenmoe::detail::gpu
