// Copies of experts, and the sums of their gradients. See slots.cuh and pieces.cuh for the layout.
#include <cstddef>

#include "ep/cuda/slots.cuh"
#include "ep/cuda/warp_reducer.cuh"

namespace evenmoe::detail::gpu {
namespace {

__global__ void __launch_bounds__(WarpCopier::Stage::kThreads, 1)
    fill_slots_kernel(const __grid_constant__ FillSlotsJob job) {
  WarpCopier copier;
  fill_slots(job, copier);
  WarpCopier::finish();
}

__global__ void __launch_bounds__(SumStage::kThreads, 1)
    add_slots_kernel(const __grid_constant__ AddSlotsJob job) {
  WarpReducer<DType::kFloat32> reducer(/*releases=*/false);
  ptx::release_successor();  // After the wait, for a product beside it.
  for_each_expert(job, [&](int expert, int entry) {
    // If the expert comes again, each piece falls to the warp that wrote it, after this fence.
    PieceScheduler pieces(expert);
    if constexpr (kHasTma) ptx::fence_global_for_async();
    __syncwarp();
    for_each_piece<kSummedBytes>(
        job, pieces, expert, entry, [&](std::byte* gradient, const std::byte* slot, int bytes) {
          pace(job.peers, slot != nullptr, bytes);
          // Lane 0 brings the gradient so far, which adding to -0 leaves as it is, bit for bit.
          reducer.sum(gradient, ptx::lane_index() == 0 ? gradient : slot, 1, bytes, -0.0F);
        });
  });
}

constexpr int kClearThreads = 1024;

__global__ void __launch_bounds__(kClearThreads)
    clear_slots_kernel(const __grid_constant__ ClearSlotsJob job) {
  ptx::release_successor();
  ptx::wait_for_predecessor();
  PieceScheduler pieces;
  for_each_expert(job, [&](int expert, int entry) {
    for_each_piece<WarpCopier::kPieceBytes>(
        job, pieces, expert, entry, [&](const std::byte* /*expert*/, std::byte* slot, int bytes) {
          for (unsigned lanes = __ballot_sync(ptx::kAllLanes, slot != nullptr); lanes != 0;) {
            fill_bytes(pointer_of_lane(slot, take_lane(lanes)), bytes, 0);
          }
        });
  });
}

}  // namespace

void run(const FillSlotsJob& job, const ExchangeQueue& queue) {
  launch(fill_slots_kernel, WarpCopier::Stage::shape(queue.link_blocks, queue), queue, job);
}

void run(const AddSlotsJob& job, const ExchangeQueue& queue) {
  launch(add_slots_kernel, SumStage::link_shape(job.overlapped, queue), queue, job);
}

void run(const ClearSlotsJob& job, const ExchangeQueue& queue) {
  launch(clear_slots_kernel, {.grid = dim3(queue.local_blocks), .threads = kClearThreads}, queue,
         job);
}

}  // namespace evenmoe::detail::gpu
