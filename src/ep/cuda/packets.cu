// The packet exchange's own kernels. See ep/collective/packets.hpp.
//
// step_kernel, pack_metadata_kernel  A thread takes an index. There is no barrier.
// reply_kernel, sum_replies_kernel   As in combine.cu: a warp sums a piece of a row, and lane j
//                                    brings pick j.
#include <algorithm>
#include <cstdint>

#include "ep/cuda/warp_reducer.cuh"

namespace evenmoe::detail::gpu {
namespace {

constexpr int kThreads = 256;

template <class Job>
__global__ void __launch_bounds__(kThreads) step_kernel(const __grid_constant__ Job job) {
  ptx::wait_for_predecessor();
  if (job.peers.failed()) return;
  for_each_index(job.count(), [&](int index) { job.step(index); });
}

struct FloatLoader {
  __device__ float operator()(const Matrix& matrix, int row, int column) const {
    return load_float(matrix, row, column);
  }
};

__global__ void __launch_bounds__(kThreads)
    pack_metadata_kernel(const __grid_constant__ PackMetadataJob job) {
  ptx::wait_for_predecessor();
  for_each_index(job.count(), [&](int slot) { job.step(slot, FloatLoader()); });
}

template <DType kType>
__global__ void __launch_bounds__(SumStage::kThreads, 1)
    reply_kernel(const __grid_constant__ ReplyJob job) {
  WarpReducer<kType> reducer;
  if (job.peers.failed()) return;
  const int top_k = job.peers.geometry.top_k;
  const auto source = [&](std::int64_t index) {
    return Destination::decode(job.labels[index], job.peers.geometry);
  };

  PieceScheduler().for_each<kSummedBytes>(job.packets, job.rows.stride, [&](const Piece& piece) {
    const int pick = ptx::lane_index();
    const Destination from = pick < top_k ? source((piece.row * top_k) + pick) : Destination{};
    const bool present = from.rank >= 0;
    const bool alone = __popc(__ballot_sync(ptx::kAllLanes, present)) == 1;
    const bool weighted = job.request.apply_weights && present && !alone;
    reducer.sum(job.replies.elements.row(piece.row) + piece.offset,
                present ? job.row(from) + piece.offset : nullptr,
                weighted ? job.weight(from) : 1.0F, piece.bytes, 0);
  });
  for_each_index(job.packets * top_k, [&](int index) {
    const Destination from = source(index);
    if (from.rank >= 0) job.replies.weight(index / top_k, index % top_k) = job.weight(from);
  });
}

template <DType kType, bool kByPick>
__global__ void __launch_bounds__(SumStage::kThreads, 1)
    sum_replies_kernel(const __grid_constant__ SumRepliesJob job) {
  WarpReducer<kType, kByPick> reducer;
  const CombineRequest& request = job.request;
  const int top_k = job.peers.geometry.top_k;
  const bool failed = job.peers.failed();
  const auto source = [&](std::int64_t slot) {
    return Destination::decode(job.places[slot], job.peers.geometry);
  };

  PieceScheduler().for_each<kSummedBytes>(request.tokens, job.rows.stride, [&](const Piece& piece) {
    std::byte* const to = job.out_row(piece.row) + piece.offset;
    if (failed) return fill_bytes(to, piece.bytes, kNanByte);
    const int pick = ptx::lane_index();
    const Destination from = pick < top_k ? source((piece.row * top_k) + pick) : Destination{};
    const bool alone = __popc(__match_any_sync(ptx::kAllLanes, from.rank < 0 ? -1 : from.row)) == 1;
    const bool weighted = request.apply_weights && from.primary && alone;
    reducer.sum(to, from.primary ? job.replies.elements.row(from.row) + piece.offset : nullptr,
                weighted ? job.weight(from, pick) : 1.0F, piece.bytes, 0);
  });
  for_each_index(request.weights_out != nullptr ? request.tokens * top_k : 0, [&](int slot) {
    request.weights_out[slot] =
        failed ? __uint_as_float(~0U) : job.weight(source(slot), slot % top_k);
  });
}

template <class Job>
void launch_indices(void (*kernel)(Job), const Job& job, const ExchangeQueue& queue) {
  const int blocks = std::clamp(ceil_div(job.count(), kThreads), 1, 8 * queue.sms);
  launch(kernel, {.grid = dim3(blocks), .threads = kThreads}, queue, job);
}

}  // namespace

void run(const KeyJob& job, const ExchangeQueue& queue) {
  launch_indices(step_kernel<KeyJob>, job, queue);
}

void run(const LabelJob& job, const ExchangeQueue& queue) {
  launch_indices(step_kernel<LabelJob>, job, queue);
}

void run(const LinkJob& job, const ExchangeQueue& queue) {
  launch_indices(step_kernel<LinkJob>, job, queue);
}

void run(const PackMetadataJob& job, const ExchangeQueue& queue) {
  launch_indices(pack_metadata_kernel, job, queue);
}

void run(const UnpackLabelsJob& job, const ExchangeQueue& queue) {
  launch_indices(step_kernel<UnpackLabelsJob>, job, queue);
}

void run(const ReplyJob& job, const ExchangeQueue& queue) {
  with_float_type(job.request.out.dtype, [&]<DType kType>() {
    launch(reply_kernel<kType>, SumStage::shape(queue.local_blocks, queue), queue, job);
  });
}

void run(const SumRepliesJob& job, const ExchangeQueue& queue) {
  with_float_type(job.request.out.dtype, [&]<DType kType>() {
    launch(job.request.by_pick ? sum_replies_kernel<kType, true> : sum_replies_kernel<kType, false>,
           SumStage::shape(queue.local_blocks, queue), queue, job);
  });
}

}  // namespace evenmoe::detail::gpu
