// Combine. A warp sums a piece of a row (see pieces.cuh and warp_reducer.cuh), and lane j brings
// member j of a duplicate group, or pick j of a token.
#include <cstdint>

#include "ep/cuda/warp_reducer.cuh"

namespace evenmoe::detail::gpu {
namespace {

template <DType kType>
__global__ void __launch_bounds__(SumStage::kThreads, 1)
    local_reduce_kernel(const __grid_constant__ LocalReduceJob job) {
  WarpReducer<kType> reducer;
  if (job.peers.failed()) return;
  const PlanArrays& plan = job.request.plan;
  PieceScheduler().for_each<kSummedBytes>(
      plan.dup_counts[0], job.rows.stride, [&](const Piece& piece) {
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

template <DType kType, bool kByPick>
__global__ void __launch_bounds__(SumStage::kThreads, 1)
    gather_kernel(const __grid_constant__ GatherJob job) {
  WarpReducer<kType, kByPick> reducer;
  const Peers& peers = job.peers;
  const CombineRequest& request = job.request;
  const int top_k = peers.geometry.top_k;
  const bool failed = peers.failed();
  const auto source = [&](std::int64_t slot) {
    return Destination::decode(request.plan.dst[slot], peers.geometry);
  };

  PieceScheduler().for_each<kSummedBytes>(request.tokens, job.rows.stride, [&](const Piece& piece) {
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
    reducer.sum(to, adds ? peers.on(from.rank, job.rows.row(from.row)) + piece.offset : nullptr,
                weight, piece.bytes, 0);
  });
  for_each_index(request.weights_out != nullptr ? request.tokens * top_k : 0, [&](int slot) {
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
           SumStage::shape(queue.link_blocks, queue), queue, job);
  });
}

}  // namespace evenmoe::detail::gpu
