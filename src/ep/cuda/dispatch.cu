// Dispatch. A warp moves a piece of a row (see pieces.cuh and warp_copier.cuh), and lane j names
// where pick j, or duplicate j, wants it. So a row is read once, however many copies it makes.
#include <cstdint>

#include "cuda/common/numeric.cuh"
#include "ep/cuda/slots.cuh"

namespace evenmoe::detail::gpu {
namespace {

constexpr int kThreads = WarpCopier::Stage::kThreads;
constexpr int kPieceBytes = WarpCopier::kPieceBytes;

__device__ __forceinline__ void send_rows(const SendJob& job, WarpCopier& copier) {
  const Peers& peers = job.peers;
  const DispatchRequest& request = job.request;
  const int top_k = peers.geometry.top_k;
  const auto destination = [&](std::int64_t slot) {
    return Destination::decode(request.plan.dst[slot], peers.geometry);
  };

  PieceScheduler pieces;
  for (int plane = 0; plane < kPlanes && job.rows[plane].data != nullptr; ++plane) {
    const Plane& rows = job.rows[plane];
    pieces.for_each<kPieceBytes>(request.tokens, rows.stride, [&](const Piece& piece) {
      const int pick = ptx::lane_index();
      const Destination to = pick < top_k ? destination((piece.row * top_k) + pick) : Destination{};
      pace(peers, to.primary && to.rank != peers.geometry.rank, piece.bytes);
      copier.copy(request.sources[plane].row(piece.row) + piece.offset,
                  to.primary ? job.target(rows, to) + piece.offset : nullptr, piece.bytes);
    });
  }
  for_each_index(request.with_weights ? request.tokens * top_k : 0, [&](int slot) {
    const float weight = load_float(request.weights, slot / top_k, slot % top_k);
    const Destination to = destination(slot);
    if (to.rank >= 0) peers.on(to.rank, job.row_weights)[to.row] = weight;
  });
}

__global__ void __launch_bounds__(kThreads, 1) send_kernel(const __grid_constant__ SendJob job) {
  WarpCopier copier;
  if (job.peers.failed()) return;
  // Half the warps start with the replicas, so both kinds of traffic are on the links at once.
#pragma unroll 1
  for (int pass = 0; pass < 2; ++pass) {
    if (pass == ptx::warp_index() % 2) {
      send_rows(job, copier);
    } else {
      fill_slots(job.replicas, copier);
    }
  }
  WarpCopier::finish();
}

/// Every warp finds the groups that have padding for itself, 32 at a time.
__device__ void zero_padding(const DuplicateJob& job, PieceScheduler& pieces) {
  const int groups = job.peers.geometry.listed_groups();
  const Plane weights{
      .data = job.request.with_weights ? reinterpret_cast<std::byte*>(job.row_weights) : nullptr,
      .stride = sizeof(float)};
  for (int first = 0; first < groups; first += ptx::kWarpSize) {
    const int group = first + ptx::lane_index();
    const RowRange own = group < groups ? job.request.plan.padding(group) : RowRange{};
    for (unsigned lanes = __ballot_sync(ptx::kAllLanes, own.count > 0); lanes != 0;) {
      const int lane = take_lane(lanes);
      const int row = __shfl_sync(ptx::kAllLanes, own.first, lane);
      const int count = __shfl_sync(ptx::kAllLanes, own.count, lane);
      const auto zero = [&](const Plane& rows) {
        if (rows.data == nullptr) return;
        pieces.for_each<kPieceBytes>(1, count * rows.stride, [&](const Piece& piece) {
          fill_bytes(rows.row(row) + piece.offset, piece.bytes, 0);
        });
      };
      for (const Plane& rows : job.rows) zero(rows);
      zero(weights);
    }
  }
}

__global__ void __launch_bounds__(kThreads, 1)
    duplicate_kernel(const __grid_constant__ DuplicateJob job) {
  WarpCopier copier;
  const PlanArrays& plan = job.request.plan;
  PieceScheduler pieces;
  if (job.peers.failed()) {
    const std::int64_t rows = job.request.zero_padding ? job.peers.geometry.capacity : 0;
    for (const Plane& plane : job.rows) poison(pieces, plane.data, rows * plane.stride);
    return poison(pieces, reinterpret_cast<std::byte*>(job.row_weights), rows * int{sizeof(float)});
  }
  for (int plane = 0; plane < kPlanes && job.rows[plane].data != nullptr; ++plane) {
    const Plane& rows = job.rows[plane];
    pieces.for_each<kPieceBytes>(plan.dup_counts[0], rows.stride, [&](const Piece& piece) {
      const Duplicates group = plan.duplicates(piece.row);
      const int lane = ptx::lane_index();
      copier.copy(rows.row(group.primary) + piece.offset,
                  lane < group.count ? rows.row(plan.dup_loffs[group.start + lane]) + piece.offset
                                     : nullptr,
                  piece.bytes);
    });
  }
  if (job.request.zero_padding) zero_padding(job, pieces);
  WarpCopier::finish();
}

__global__ void __launch_bounds__(kThreads, 1)
    copy_rows_kernel(const __grid_constant__ CopyRowsJob job) {
  WarpCopier copier;
  const std::int64_t used = job.from.stride * max(0, min(*job.used_rows, job.capacity));
  PieceScheduler pieces;
  if (job.control->failed != 0) return poison(pieces, job.to, job.from.stride * job.capacity);
  pieces.for_each<kPieceBytes>(1, used, [&](const Piece& piece) {
    copier.copy(job.from.data + piece.offset,
                ptx::lane_index() == 0 ? job.to + piece.offset : nullptr, piece.bytes);
  });
  const std::int64_t rest = job.zero_rest ? (job.from.stride * job.capacity) - used : 0;
  pieces.for_each<kPieceBytes>(1, rest, [&](const Piece& piece) {
    fill_bytes(job.to + used + piece.offset, piece.bytes, 0);
  });
  WarpCopier::finish();
}

}  // namespace

void run(const SendJob& job, const ExchangeQueue& queue) {
  launch(send_kernel, WarpCopier::Stage::shape(queue.link_blocks, queue), queue, job);
}

void run(const DuplicateJob& job, const ExchangeQueue& queue) {
  launch(duplicate_kernel, WarpCopier::Stage::shape(queue.local_blocks, queue), queue, job);
}

void run(const CopyRowsJob& job, const ExchangeQueue& queue) {
  launch(copy_rows_kernel, WarpCopier::Stage::shape(queue.sms, queue), queue, job);
}

}  // namespace evenmoe::detail::gpu
