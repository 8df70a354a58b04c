// The barrier by itself, and what follows one that fails.
//
// barrier_kernel, restart_kernel  One block, with a thread for each rank. See barrier.cuh.
// envelope_kernel                 Likewise. Thread r reads rank r's envelope.
// header_kernel                   One warp.
// poison_kernel                   Returns at once unless the call has failed.
#include "ep/cuda/barrier.cuh"
#include "ep/cuda/pieces.cuh"

namespace evenmoe::detail::gpu {
namespace {

constexpr int kPoisonThreads = 256;

__global__ void barrier_kernel(const __grid_constant__ BarrierJob job) {
  ptx::wait_for_predecessor();
  arrive_and_wait(job.peers);
  ptx::release_successor();
}

__global__ void restart_kernel(const __grid_constant__ RestartJob job) {
  __shared__ Arrival own;
  ptx::wait_for_predecessor();
  const int rank = ptx::thread_index();
  if (__syncthreads_or(job.peers.control->failed == Control::kLost ? 1 : 0) != 0) return;
  if (rank == 0) own = job.end_epoch();
  __syncthreads();
  if (rank < job.peers.geometry.ranks) arrive_on(rank, job.peers, own);
}

__global__ void envelope_kernel(const __grid_constant__ EnvelopeJob job) {
  ptx::wait_for_predecessor();
  const int rank = ptx::thread_index();
  const bool faulty = rank < job.peers.geometry.ranks && job.is_faulty(rank);
  const bool any_faulty = __syncthreads_or(faulty ? 1 : 0) != 0;
  if (rank == 0) job.finish<SystemAtomic<std::uint32_t>>(any_faulty);
}

__global__ void header_kernel(const __grid_constant__ HeaderJob job) {
  ptx::wait_for_predecessor();
  const std::uint32_t subject = hash_of(job.peers.subject);
  if (ptx::thread_index() == 0) job.write(subject);
}

__global__ void __launch_bounds__(kPoisonThreads)
    poison_kernel(const __grid_constant__ PoisonJob job) {
  ptx::release_successor();
  ptx::wait_for_predecessor();
  if (!job.peers.failed()) return;
  PieceScheduler pieces;
  for (int index = 0; index < job.count; ++index)
    poison(pieces, job.outputs[index].data, job.outputs[index].bytes);
}

LaunchShape thread_for_each_rank(const Peers& peers) {
  return {.threads = round_up(peers.geometry.ranks, ptx::kWarpSize)};
}

}  // namespace

void run(const BarrierJob& job, const ExchangeQueue& queue) {
  launch(barrier_kernel, thread_for_each_rank(job.peers), queue, job);
}

void run(const RestartJob& job, const ExchangeQueue& queue) {
  launch(restart_kernel, thread_for_each_rank(job.peers), queue, job);
}

void run(const EnvelopeJob& job, const ExchangeQueue& queue) {
  launch(envelope_kernel, thread_for_each_rank(job.peers), queue, job);
}

void run(const HeaderJob& job, const ExchangeQueue& queue) {
  launch(header_kernel, {.threads = ptx::kWarpSize}, queue, job);
}

void run(const PoisonJob& job, const ExchangeQueue& queue) {
  launch(poison_kernel, {.grid = dim3(queue.local_blocks), .threads = kPoisonThreads}, queue, job);
}

}  // namespace evenmoe::detail::gpu
