// The unit of work in the exchange's kernels is a piece: a few KiB of one row or tensor, handled by
// one warp. Each warp owns one stage of shared memory and its barrier, so a block's warps together
// are a deep pipeline, and they never wait for each other.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/math.hpp"
#include "cuda/ptx/tma.cuh"
#include "ep/cuda/jobs.hpp"

namespace evenmoe::detail::gpu {

#if __CUDA_ARCH__ >= 900
inline constexpr bool kHasTma = true;
#else
inline constexpr bool kHasTma = false;
#endif

struct Piece {
  std::int64_t row;
  std::int64_t offset;
  int bytes;
};

/// Hands pieces to some warps in turn, by default the grid's, and goes on where the last call
/// stopped.
class PieceScheduler {
 public:
  __device__ explicit PieceScheduler(int rotation = 0)
      : warps_(ptx::block_count() * static_cast<int>(blockDim.x / ptx::kWarpSize)),
        next_(((ptx::warp_index() * ptx::block_count()) + ptx::block_index() + rotation) % warps_) {
  }
  __device__ PieceScheduler(int warp, int warps) : warps_(warps), next_(warp) {}

  /// Cuts each of `rows` rows into the fewest even pieces of at most kMaxBytes.
  template <int kMaxBytes, class Visit>
  __device__ __forceinline__ void for_each(std::int64_t rows, std::int64_t row_bytes, Visit visit) {
    constexpr std::int64_t kLine = 128;
    const auto pieces = ceil_div<std::int64_t>(row_bytes, kMaxBytes);
    if (pieces == 0) return;
    const std::int64_t size = round_up(ceil_div(row_bytes, pieces), kLine);
    for (; next_ < rows * pieces; next_ += warps_) {
      const std::int64_t row = next_ / pieces;
      const std::int64_t offset = (next_ - (row * pieces)) * size;
      visit(Piece{
          .row = row, .offset = offset, .bytes = static_cast<int>(min(size, row_bytes - offset))});
    }
    next_ -= rows * pieces;
  }

 private:
  int warps_;
  std::int64_t next_;
};

/// Calls visit(index) for the indices below `count` that fall to this thread of the grid.
template <class Visit>
__device__ __forceinline__ void for_each_index(int count, Visit visit) {
  const auto threads = static_cast<int>(gridDim.x * blockDim.x);
  for (auto index = static_cast<int>((blockIdx.x * blockDim.x) + threadIdx.x); index < count;
       index += threads) {
    visit(index);
  }
}

template <class T>
__device__ __forceinline__ T* pointer_of_lane(T* own, int lane) {
  // NOLINTNEXTLINE(performance-no-int-to-ptr)
  return reinterpret_cast<T*>(
      __shfl_sync(ptx::kAllLanes, reinterpret_cast<std::uintptr_t>(own), lane));
}

/// Removes the lowest lane from a mask, and returns it.
__device__ __forceinline__ int take_lane(unsigned& lanes) {
  const int lane = __ffs(static_cast<int>(lanes)) - 1;
  lanes &= lanes - 1;
  return lane;
}

/// By a warp.
__device__ inline void fill_bytes(std::byte* to, int bytes, std::uint8_t value) {
  const unsigned word = 0x01010101U * value;
  const int vectors = is_aligned(to, sizeof(uint4)) ? bytes / int{sizeof(uint4)} : 0;
  for (int index = ptx::lane_index(); index < vectors; index += ptx::kWarpSize) {
    reinterpret_cast<uint4*>(to)[index] = {word, word, word, word};
  }
  for (int index = (vectors * int{sizeof(uint4)}) + ptx::lane_index(); index < bytes;
       index += ptx::kWarpSize) {
    to[index] = std::byte{value};
  }
}

/// By a warp whose lanes each move so many bytes to or from a peer, or none. Where the link is
/// paced, this waits for its turn on it.
__device__ __forceinline__ void pace(const Peers& peers, bool is_remote, int bytes) {
  if (peers.link_ns_per_byte == 0) return;
  const int lanes = __popc(__ballot_sync(ptx::kAllLanes, is_remote));
  if (lanes > 0 && ptx::lane_index() == 0) {
    auto* const free_ns = reinterpret_cast<unsigned long long*>(&peers.control->link_free_ns);
    atomicMax(free_ns, cuda::ptx::get_sreg_globaltimer());
    const std::uint64_t start = atomicAdd(
        free_ns, __float2ull_rn(static_cast<float>(lanes * bytes) * peers.link_ns_per_byte));
    while (cuda::ptx::get_sreg_globaltimer() < start) __nanosleep(100);
  }
  __syncwarp();
}

/// Every float type is NaN if all its bytes are this.
inline constexpr std::uint8_t kNanByte = 0xFF;

/// By the grid.
__device__ inline void poison(PieceScheduler& pieces, std::byte* to, std::int64_t bytes) {
  constexpr int kPieceBytes = 8192;
  pieces.for_each<kPieceBytes>(1, to == nullptr ? 0 : bytes, [&](const Piece& piece) {
    fill_bytes(to + piece.offset, piece.bytes, kNanByte);
  });
}

/// A warp's stage. A kernel that is launched without shared memory, or meets memory that is not
/// aligned to 16 bytes, uses ordinary loads and stores instead.
template <int kWarps, int kBytes>
class WarpStage {
  struct Shared {
    std::byte stages[kWarps][kBytes];
    ptx::Mbarrier landed[kWarps];
  };

 public:
  static constexpr int kThreads = kWarps * ptx::kWarpSize;

  static LaunchShape shape(int blocks, const Queue& queue) {
    return {.grid = dim3(blocks),
            .threads = kThreads,
            .shared_bytes = queue.bulk_copies ? sizeof(Shared) : 0};
  }

  /// For traffic between ranks. Beside a product, the blocks come in pairs as the product's do, so
  /// that they strand no SM.
  static LaunchShape link_shape(bool overlapped, const ExchangeQueue& queue) {
    LaunchShape launch = shape(overlapped ? queue.overlapped_blocks : queue.link_blocks, queue);
    launch.cluster = overlapped && launch.grid.x % 2 == 0 ? 2 : 1;
    return launch;
  }

  /// Also waits for the kernel before. One that will wait for peers `releases` no successor yet.
  __device__ explicit WarpStage(bool releases = true) {
    extern __shared__ __align__(128) std::byte stage_memory[];
    auto* const shared = reinterpret_cast<Shared*>(stage_memory);
    data_ = shared->stages[ptx::warp_index()];
    landed_ = &shared->landed[ptx::warp_index()];
    if (releases) ptx::release_successor();
    if constexpr (kHasTma) {
      present_ = cuda::ptx::get_sreg_dynamic_smem_size() > 0;
      if (present_ && ptx::lane_index() == 0) landed_->init(1);
      ptx::fence_shared_for_async();
      __syncwarp();
    }
    ptx::wait_for_predecessor();
    // What peers wrote before a barrier is about to be read by TMA.
    if constexpr (kHasTma) ptx::fence_global_for_async();
  }

  /// `own` differs from lane to lane, and may be null.
  [[nodiscard]] __device__ bool takes(const void* common, const void* own, int bytes) const {
    return present_ && __all_sync(ptx::kAllLanes,
                                  is_aligned(common, 16) && is_aligned(own, 16) && bytes % 16 == 0);
  }

  [[nodiscard]] __device__ std::byte* data() const { return data_; }

  /// The lanes with a source load `bytes` each, at their offsets. Returns when all have landed.
  __device__ __forceinline__ void load(const std::byte* source, int offset, int bytes,
                                       int sources) {
    if (ptx::lane_index() == 0) landed_->arrive_expecting(sources * bytes);
    if (source != nullptr) ptx::load_bytes(data_ + offset, source, bytes, *landed_);
    landed_->wait(parity_);
    parity_ ^= 1U;
  }

 private:
  std::byte* data_;
  ptx::Mbarrier* landed_;
  std::uint32_t parity_ = 0;
  bool present_ = false;
};

}  // namespace evenmoe::detail::gpu
