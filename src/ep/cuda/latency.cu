// The latency path. A warp moves or sums a piece of a row (pieces.cuh), and lane j speaks for pick
// j.
//
// Over symmetric memory, the first two kernels end in a wait for the peers (barrier.cuh), by
// whichever of their blocks finishes last. The others have left by then, so none needs another to
// be resident. Each releases its writes on a counter, at system scope, which the last block
// acquires before it arrives.
#include <algorithm>
#include <cstdint>

#include "ep/cuda/barrier.cuh"
#include "ep/cuda/warp_copier.cuh"
#include "ep/cuda/warp_reducer.cuh"

namespace evenmoe::detail::gpu {
namespace {

static_assert(WarpCopier::Stage::kThreads >= comm::kMaxRanks &&
              SumStage::kThreads >= comm::kMaxRanks);

/// By the block, after its last write.
__device__ __forceinline__ bool finishes_last(std::uint32_t* finished_blocks) {
  __syncthreads();
  bool last = false;
  if (ptx::thread_index() == 0) {
    const SystemAtomic<std::uint32_t> count(*finished_blocks);
    last = count.fetch_add(1, cuda::memory_order_acq_rel) + 1 == gridDim.x;
    if (last) count.store(0, cuda::memory_order_relaxed);
  }
  return __syncthreads_or(last ? 1 : 0) != 0;
}

/// The lanes whose picks go to this one's rank, if it is the first of them. Otherwise none.
__device__ __forceinline__ unsigned lanes_led(int rank) {
  const unsigned lanes = __match_any_sync(ptx::kAllLanes, rank);
  return rank >= 0 && __ffs(static_cast<int>(lanes)) - 1 == ptx::lane_index() ? lanes : 0;
}

__global__ void __launch_bounds__(WarpCopier::Stage::kThreads, 1)
    send_tokens_kernel(const __grid_constant__ SendTokensJob job) {
  WarpCopier copier(/*releases=*/false);
  const LatencyRequest& request = job.request;
  const int picks = job.places() * job.peers.geometry.top_k;
  if (!job.peers.failed()) {
    for_each_index(picks, [&](int index) { job.tell(index); });
    PieceScheduler().for_each<WarpCopier::kPieceBytes>(
        request.tokens, job.inbox.rows.stride, [&](const Piece& piece) {
          const int rank = job.rank_of(piece.row, ptx::lane_index());
          copier.copy(request.x.row(piece.row) + piece.offset,
                      lanes_led(rank) != 0 ? job.target(rank, piece.row) + piece.offset : nullptr,
                      piece.bytes);
        });
    WarpCopier::finish();
  }
  if (job.by_messages() || !finishes_last(job.inbox.finished_blocks)) return;
  const bool arrived = arrive_and_wait(job.peers);
  ptx::release_successor();
#pragma unroll 4
  for (int index = ptx::thread_index(); index < picks; index += WarpCopier::Stage::kThreads)
    job.inbox.own_ids[index] = arrived ? __ldcg(job.inbox.ids + index) : -1;
}

template <DType kType>
__global__ void __launch_bounds__(SumStage::kThreads, 1)
    return_rows_kernel(const __grid_constant__ ReturnRowsJob job) {
  WarpReducer<kType> reducer(/*releases=*/false);
  const LatencyRequest& request = job.request;
  const int top_k = job.peers.geometry.top_k;
  // After a failure no pick has a row.
  PieceScheduler().for_each<kSummedBytes>(
      job.places(), request.results.stride, [&](const Piece& piece) {
        const std::int64_t slot = (piece.row * top_k) + min(ptx::lane_index(), top_k - 1);
        const int row = ptx::lane_index() < top_k ? request.slot_row[slot] : -1;
        const float weight = job.inbox.weights[slot];
        const int terms = __popc(__ballot_sync(ptx::kAllLanes, row >= 0));
        if (terms == 0) return;
        reducer.sum(job.target(piece.row) + piece.offset,
                    row >= 0 ? request.results.row(row) + piece.offset : nullptr,
                    request.apply_weights && terms > 1 ? weight : 1, piece.bytes, 0);
      });
  if (job.by_messages() || !finishes_last(job.inbox.finished_blocks)) return;
  arrive_and_wait(job.peers);
  ptx::release_successor();
}

template <DType kType>
__global__ void __launch_bounds__(SumStage::kThreads, 1)
    sum_returned_kernel(const __grid_constant__ SumReturnedJob job) {
  WarpReducer<kType> reducer;
  const LatencyRequest& request = job.request;
  const Plane& returned = job.inbox.returned;
  const bool failed = job.peers.failed();
  PieceScheduler().for_each<kSummedBytes>(request.tokens, returned.stride, [&](const Piece& piece) {
    std::byte* const to = request.out.row(piece.row) + piece.offset;
    if (failed) return fill_bytes(to, piece.bytes, kNanByte);
    const int rank = job.rank_of(piece.row, ptx::lane_index());
    const int picks = __popc(lanes_led(rank));
    const bool weighs = request.apply_weights && picks == 1;
    reducer.sum(to,
                picks > 0 ? returned.row(job.place_of(rank, piece.row)) + piece.offset : nullptr,
                weighs ? job.weight_of(piece.row, ptx::lane_index()) : 1, piece.bytes, 0);
  });
}

/// A few pieces to a block, since each block that joins makes the last one later.
int blocks_for(std::int64_t rows, const LatencyJob& job, int piece_bytes, int most) {
  constexpr int kPiecesPerBlock = 4;
  const std::int64_t pieces = rows * ceil_div<std::int64_t>(job.inbox.rows.stride, piece_bytes);
  return static_cast<int>(std::clamp<std::int64_t>(pieces / kPiecesPerBlock, 1, most));
}

}  // namespace

void run(const SendTokensJob& job, const ExchangeQueue& queue) {
  const int blocks = blocks_for(job.inbox.tokens, job, WarpCopier::kPieceBytes, queue.link_blocks);
  launch(send_tokens_kernel, WarpCopier::Stage::shape(blocks, queue), queue, job);
}

void run(const ReturnRowsJob& job, const ExchangeQueue& queue) {
  const int blocks = blocks_for(job.places(), job, kSummedBytes, queue.link_blocks);
  with_float_type(job.inbox.dtype, [&]<DType kType>() {
    launch(return_rows_kernel<kType>, SumStage::shape(blocks, queue), queue, job);
  });
}

void run(const SumReturnedJob& job, const ExchangeQueue& queue) {
  const int blocks = blocks_for(job.request.tokens, job, kSummedBytes, queue.local_blocks);
  with_float_type(job.inbox.dtype, [&]<DType kType>() {
    launch(sum_returned_kernel<kType>, SumStage::shape(blocks, queue), queue, job);
  });
}

}  // namespace evenmoe::detail::gpu
