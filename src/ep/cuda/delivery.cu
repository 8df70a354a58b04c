// The staged dispatch of ep/symmetric/delivery.hpp.
//
// Layout. A unit of work is a few tokens in one stage, with a lane for each pick, or a share of the
// replicas. Warps claim them from a counter for each stage, so whichever blocks get an SM do all
// the work.
//
// Warps. The first of block 0 watch, with a thread for each rank, and all others send. Beside a
// product, all but a few blocks leave after the first stage, and the product takes their SMs.
//
// Barriers. Senders wait for nothing.
//   sent_units    A sender adds its units of a stage, once their stores are complete. The watchers
//                 wait for all, and then pass the ranks' barrier, which has the deadline.
//   arrived_rows  The watchers release it to the product, whether or not that barrier passed.
#include <algorithm>
#include <cstdint>

#include "cuda/common/numeric.cuh"
#include "ep/cuda/barrier.cuh"
#include "ep/cuda/slots.cuh"

namespace evenmoe::detail::gpu {
namespace {

constexpr int kThreads = WarpCopier::Stage::kThreads;
static_assert(kThreads > comm::kMaxRanks, "block 0 must have a sender");

struct DeliverArguments {
  DeliverJob job;
  int unit_tokens;
  int token_units;  ///< In each stage.
  int replica_units;
  int staying_blocks;

  [[nodiscard]] __device__ int units_in(const Stages& stages, int stage) const {
    return (stage < stages.of_rows() ? token_units : 0) +
           (stage + 1 == stages.count() ? replica_units : 0);
  }
};

__device__ void watch(const DeliverArguments& arguments, int threads) {
  const DeliverJob& job = arguments.job;
  const Stages stages = job.stages();
  const int first_replica_row = job.first_replica_row();
  const DeviceAtomic<std::int32_t> arrived(job.counters().arrived_rows);
  const bool leads = ptx::thread_index() == 0;
  bool passed = !job.peers.failed();
  for (int stage = 0; passed && stage < stages.count(); ++stage) {
    const DeviceAtomic<std::uint32_t> sent(job.counters().sent_units[stage]);
    const auto units = static_cast<std::uint32_t>(arguments.units_in(stages, stage));
    while (leads && sent.load(cuda::memory_order_acquire) < units) __nanosleep(100);
    passed = arrive_and_wait(job.peers, threads);
    if (leads)
      arrived.store(stages.arrived_after(stage, first_replica_row), cuda::memory_order_release);
  }
  if (leads) arrived.store(Overlap::kAllRows, cuda::memory_order_release);
}

__device__ __forceinline__ void send_tokens(const DeliverArguments& arguments, const Stages& stages,
                                            int stage, int unit, WarpCopier& copier) {
  const DeliverJob& job = arguments.job;
  const Peers& peers = job.peers;
  const DispatchRequest& request = job.request;
  const int top_k = peers.geometry.top_k;
  const int first = unit * arguments.unit_tokens;
  const int token = ptx::lane_index() / top_k;
  Destination to;
  if (token < min(arguments.unit_tokens, request.tokens - first))
    to = Destination::decode(request.plan.dst[(first * top_k) + ptx::lane_index()], peers.geometry);
  if (stage == 0 && request.with_weights && to.rank >= 0) {
    peers.on(to.rank, job.row_weights)[to.row] =
        load_float(request.weights, first + token, ptx::lane_index() % top_k);
  }

  int first_row = to.row;
  for (int pick = 0; stages.of_rows() > 1 && pick < top_k; ++pick) {
    const int rank = __shfl_sync(ptx::kAllLanes, to.rank, (token * top_k) + pick);
    const int row = __shfl_sync(ptx::kAllLanes, to.row, (token * top_k) + pick);
    if (rank == to.rank) first_row = min(first_row, row);
  }
  const bool is_due = to.primary && stages.has(stage, first_row);
  for (unsigned lanes = __ballot_sync(ptx::kAllLanes, is_due); lanes != 0;) {
    const int next = take_lane(lanes) / top_k;
    const bool sends = is_due && token == next;
    lanes &= ~__ballot_sync(ptx::kAllLanes, sends);
    for (int plane = 0; plane < kPlanes && job.rows[plane].data != nullptr; ++plane) {
      const Plane& rows = job.rows[plane];
      PieceScheduler(0, 1).for_each<WarpCopier::kPieceBytes>(
          1, rows.stride, [&](const Piece& piece) {
            pace(peers, sends && to.rank != peers.geometry.rank, piece.bytes);
            copier.copy(request.sources[plane].row(first + next) + piece.offset,
                        sends ? job.target(rows, to) + piece.offset : nullptr, piece.bytes);
          });
    }
  }
}

__device__ __forceinline__ void report(const DeliverJob& job, int stage, int units) {
  WarpCopier::finish();
  __syncwarp();
  if (ptx::lane_index() != 0) return;
  cuda::atomic_thread_fence(cuda::memory_order_release, cuda::thread_scope_system);
  DeviceAtomic<std::uint32_t>(job.counters().sent_units[stage])
      .fetch_add(units, cuda::memory_order_relaxed);
}

__device__ __forceinline__ void send(const DeliverArguments& arguments, WarpCopier& copier) {
  const DeliverJob& job = arguments.job;
  const Stages stages = job.stages();
  const int own_stages = ptx::block_index() < arguments.staying_blocks ? stages.count() : 1;
  for (int stage = 0; stage < own_stages; ++stage) {
    const int token_units = stage < stages.of_rows() ? arguments.token_units : 0;
    int sent = 0;
    for (;; ++sent) {
      int unit = 0;
      if (ptx::lane_index() == 0)
        unit = static_cast<int>(atomicAdd(&job.counters().claimed_units[stage], 1));
      unit = __shfl_sync(ptx::kAllLanes, unit, 0);
      if (unit >= arguments.units_in(stages, stage)) break;
      if (unit < token_units) {
        send_tokens(arguments, stages, stage, unit, copier);
      } else {
        fill_slots(job.replicas, copier,
                   PieceScheduler(unit - token_units, arguments.replica_units));
      }
    }
    if (sent > 0) report(job, stage, sent);
  }
}

__global__ void __launch_bounds__(kThreads, 1)
    deliver_kernel(const __grid_constant__ DeliverArguments arguments) {
  const DeliverJob& job = arguments.job;
  WarpCopier copier(/*releases=*/false);
  if (job.overlapped) ptx::release_successor();
  const int watchers = round_up(job.peers.geometry.ranks, ptx::kWarpSize);
  if (ptx::block_index() == 0 && ptx::thread_index() < watchers) return watch(arguments, watchers);
  if (!job.peers.failed()) send(arguments, copier);
}

}  // namespace

void run(const DeliverJob& job, const ExchangeQueue& queue) {
  LaunchShape shape = WarpCopier::Stage::link_shape(job.overlapped, queue);
  const auto staying_blocks = static_cast<int>(shape.grid.x);
  const int blocks = std::max(queue.link_blocks / shape.cluster * shape.cluster, staying_blocks);
  shape.grid.x = blocks;
  const int warps = blocks * kThreads / ptx::kWarpSize;
  const int tokens = job.request.tokens;
  const int unit_tokens = std::clamp(tokens / warps, 1, ptx::kWarpSize / job.peers.geometry.top_k);
  launch(deliver_kernel, shape, queue,
         DeliverArguments{.job = job,
                          .unit_tokens = unit_tokens,
                          .token_units = ceil_div(tokens, unit_tokens),
                          .replica_units = job.replicas.count > 0 ? warps : 0,
                          .staying_blocks = staying_blocks});
}

}  // namespace evenmoe::detail::gpu
