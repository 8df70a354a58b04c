// Combine. A warp sums a piece of a row (see pieces.cuh and warp_reducer.cuh), and lane j brings
// member j of a duplicate group, or pick j of a token.
//
// Before the last slab, each block of the gather looks for itself how far the ranks have got, with
// a thread for each. The first to say decides for all, so no block waits for another.
#include <cstdint>

#include "ep/cuda/barrier.cuh"
#include "ep/cuda/warp_reducer.cuh"

namespace evenmoe::detail::gpu {
namespace {

template <DType kType>
__global__ void __launch_bounds__(SumStage::kThreads, 1)
    local_reduce_kernel(const __grid_constant__ LocalReduceJob job) {
  WarpReducer<kType> reducer;
  if (job.peers.failed()) return;
  const PlanArrays& plan = job.request.plan;
  PieceScheduler().for_each<kSummedBytes>(plan.dup_counts[0], job.slab.bytes(), [&](Piece piece) {
    piece.offset += job.slab.begin;
    const Duplicates group = plan.duplicates(piece.row);
    const std::byte* from = nullptr;
    float weight = 1;
    if (ptx::lane_index() <= group.count) {
      const int row = plan.member(group, ptx::lane_index());
      from = job.rows.row(row) + piece.offset;
      if (job.request.apply_weights) weight = job.row_weights[row];
    }
    reducer.sum(job.rows.row(group.primary) + piece.offset, from, weight, piece.bytes, 0);
  });
}

/// By the block: the bytes of each row that all ranks have finished. See GatherJob.
__device__ int finished_by_all(const GatherJob& job, int gathered) {
  __shared__ int least;
  const Peers& peers = job.peers;
  const int rank = ptx::thread_index();
  const bool is_peer = rank < peers.geometry.ranks && rank != peers.geometry.rank;
  const FinishedColumns own{.barriers = peers.control->barriers, .bytes = job.finished_bytes};
  if (is_peer && ptx::block_index() == 0)
    SystemAtomic<FinishedColumns>(*job.notice_on(rank)).store(own, cuda::memory_order_release);
  if (rank == 0) least = own.bytes;
  __syncthreads();
  if (is_peer) {
    const SystemAtomic<FinishedColumns> notice(peers.control->finished[rank]);
    const std::uint64_t deadline = cuda::ptx::get_sreg_globaltimer() + job.patience_ns;
    while (notice.load(cuda::memory_order_relaxed).bytes_after(own.barriers) <= gathered &&
           cuda::ptx::get_sreg_globaltimer() < deadline) {
    }
    atomicMin(&least, notice.load(cuda::memory_order_acquire).bytes_after(own.barriers));
  }
  __syncthreads();
  if (rank == 0) {
    std::int32_t decided = 0;
    if (!DeviceAtomic<std::int32_t>(job.progress->gathered[job.slab])
             .compare_exchange_strong(decided, least + 1, cuda::memory_order_acq_rel)) {
      least = decided - 1;
    }
  }
  __syncthreads();
  if constexpr (kHasTma) ptx::fence_global_for_async();
  return least;
}

template <DType kType, bool kByPick>
__global__ void __launch_bounds__(SumStage::kThreads, 1)
    gather_kernel(const __grid_constant__ GatherJob job) {
  WarpReducer<kType, kByPick> reducer(/*releases=*/false);
  ptx::release_successor();  // After the wait, for a product beside it.
  const Peers& peers = job.peers;
  const CombineRequest& request = job.request;
  const int top_k = peers.geometry.top_k;
  const bool failed = peers.failed();
  const auto source = [&](std::int64_t slot) {
    return Destination::decode(request.plan.dst[slot], peers.geometry);
  };

  if (failed && !job.is_last()) return;
  Slab slab{.begin = failed ? 0 : job.gathered_before(), .end = job.finished_bytes};
  if (!job.is_last()) slab.end = finished_by_all(job, slab.begin);

  PieceScheduler().for_each<kSummedBytes>(request.tokens, slab.bytes(), [&](Piece piece) {
    piece.offset += slab.begin;
    std::byte* const to = job.out_row(piece.row) + piece.offset;
    if (failed) return fill_bytes(to, piece.bytes, kNanByte);
    const int pick = ptx::lane_index();
    const Destination from = pick < top_k ? source((piece.row * top_k) + pick) : Destination{};
    // A locally reduced row has its weights in it.
    const bool alone = kByPick || __popc(__match_any_sync(ptx::kAllLanes, from.rank)) == 1;
    const bool adds = kByPick ? from.rank >= 0 : from.primary;
    float weight = 1;
    if (request.apply_weights && adds && alone)
      weight = peers.on(from.rank, job.row_weights)[from.row];
    pace(peers, adds && from.rank != peers.geometry.rank, piece.bytes);
    reducer.sum(to, adds ? peers.on(from.rank, job.rows.row(from.row)) + piece.offset : nullptr,
                weight, piece.bytes, 0);
  });
  for_each_index(
      request.weights_out != nullptr && job.is_last() ? request.tokens * top_k : 0, [&](int slot) {
        const Destination from = source(slot);
        const float weight = from.rank < 0 ? 0.0F : peers.on(from.rank, job.row_weights)[from.row];
        request.weights_out[slot] = failed ? __uint_as_float(~0U) : weight;
      });
}

}  // namespace

void run(const LocalReduceJob& job, const ExchangeQueue& queue) {
  with_float_type(job.request.out.dtype, [&]<DType kType>() {
    launch(local_reduce_kernel<kType>, SumStage::shape(queue.local_blocks, queue), queue, job);
  });
}

void run(const GatherJob& job, const ExchangeQueue& queue) {
  with_float_type(job.request.out.dtype, [&]<DType kType>() {
    launch(job.request.by_pick ? gather_kernel<kType, true> : gather_kernel<kType, false>,
           SumStage::link_shape(job.overlapped, queue), queue, job);
  });
}

}  // namespace evenmoe::detail::gpu
