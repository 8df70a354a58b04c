// The barrier of ep/barrier.hpp, by one block. Thread r writes this rank's Arrival into rank r's
// Control with release semantics, then watches this rank's Control for rank r's with acquire
// semantics, both at system scope. Earlier kernels on the stream have ended, so their writes are
// published too, TMA's among them. Later ones are released only afterwards, so none
// sits on an SM that a peer on the same GPU needs. Only a wait that has stalled touches
// the host's memory.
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
using DeviceAtomic = cuda::atomic_ref<T, cuda::thread_scope_device>;
template <class T>
using SystemAtomic = cuda::atomic_ref<T, cuda::thread_scope_system>;

/// By a warp.
__device__ inline std::uint32_t hash_of(const detail::Words& words) {
  if (words.count == 0) return 0;
  return __reduce_add_sync(ptx::kAllLanes, words.hash(ptx::lane_index(), ptx::kWarpSize));
}

__device__ inline void arrive_on(int rank, const Peers& peers, Arrival own) {
  SystemAtomic<Arrival>(*peers.on(rank, &peers.control->arrived[peers.geometry.rank]))
      .store(own, cuda::memory_order_release);
}

/// Whether all ranks arrived, in the same call. The block's first `threads` call this, or all of
/// them. They are whole warps, and at least as many as the ranks.
__device__ inline bool arrive_and_wait(const Peers& peers,
                                       int threads = static_cast<int>(blockDim.x)) {
  constexpr std::uint64_t kStallNs = 10'000'000;
  __shared__ int lowest_fault;
  const auto count = [&](bool holds) { return ptx::count_among(1, threads, holds); };
  // This meeting also shows all of them what the last wait has written.
  count(true);
  if (peers.failed()) return false;
  Control& control = *peers.control;
  Signature call = peers.call;
  call.subject = hash_of(peers.subject);
  const Arrival own = control.next_arrival(call.word());
  const std::uint32_t wait = control.wait();
  const int rank = ptx::thread_index();
  if (rank == 0) {
    lowest_fault = INT_MAX;
    peers.record_on(peers.geometry.rank).call = call;
  }
  count(true);

  Presence presence = rank < peers.geometry.ranks ? Presence::kAbsent : Presence::kPresent;
  if (presence == Presence::kAbsent) arrive_on(rank, peers, own);
  const std::uint64_t start = cuda::ptx::get_sreg_globaltimer();
  std::uint64_t next_check = kStallNs;
  Arrival seen = own;
  bool stalled = false;
  bool late = false;
  // The threads keep in step, so that one which finds a fault ends the others' wait.
  while (true) {
    if (presence == Presence::kAbsent) {
      seen = SystemAtomic<Arrival>(control.arrived[rank]).load(cuda::memory_order_acquire);
      presence = seen.presence_at(own);
    }
    if (stalled && presence != Presence::kAbsent) {
      SystemAtomic<std::uint32_t>(peers.signals->stalled[rank])
          .store(0, cuda::memory_order_relaxed);
      stalled = false;
    }
    if (count(presence == Presence::kPresent) == threads) {
      if (rank == 0) ++control.barriers;
      return true;
    }
    const bool absent = presence == Presence::kAbsent;
    if (count(presence == Presence::kOutOfStep || (absent && late)) > 0) break;
    // Being late counts only after one more look: the block may have been switched out, or the
    // peer have come just before it left.
    const std::uint64_t waited = cuda::ptx::get_sreg_globaltimer() - start;
    if (!absent || waited < next_check) continue;
    next_check = waited + kStallNs;
    stalled = true;
    SystemAtomic<std::uint32_t>(peers.signals->stalled[rank])
        .store(wait, cuda::memory_order_relaxed);
    const std::uint32_t give_up =
        SystemAtomic<std::uint32_t>(peers.signals->give_up[rank]).load(cuda::memory_order_acquire);
    late = waited > peers.timeout_ns || give_up == wait;
  }

  if (stalled)
    SystemAtomic<std::uint32_t>(peers.signals->stalled[rank]).store(0, cuda::memory_order_relaxed);
  const bool absent = presence == Presence::kAbsent;
  const int fault = absent ? comm::kMaxRanks + rank : rank;  // Those out of step come first.
  if (presence != Presence::kPresent) atomicMin(&lowest_fault, fault);
  const int missing = count(absent);
  if (presence != Presence::kPresent && fault == lowest_fault) {
    SystemAtomic<std::uint32_t>(peers.signals->failed)
        .store(peers.fail(absent ? missing : 0, rank, seen, own), cuda::memory_order_release);
  }
  return false;
}

}  // namespace evenmoe::detail::gpu
