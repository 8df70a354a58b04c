#pragma once

#include <cstddef>
#include <cstdint>

#include "cuda/ptx/sanitizer.cuh"
#include "ep/cuda/pieces.cuh"

namespace evenmoe::detail::gpu {

/// Copies pieces to several places at once: one bulk load into the warp's stage, then a bulk store
/// from each lane that has a destination. The stage is free once those stores have read it.
class WarpCopier {
 public:
  static constexpr int kPieceBytes = 8192;
  using Stage = WarpStage<16, kPieceBytes>;

  __device__ explicit WarpCopier(bool releases = true) : stage_(releases) {}

  /// By a warp. `to` differs from lane to lane, and may be null.
  __device__ __forceinline__ void copy(const std::byte* from, std::byte* to, int bytes) {
    unsigned lanes = __ballot_sync(ptx::kAllLanes, to != nullptr);
    if (lanes == 0) return;
    if constexpr (kHasTma) {
      if (stage_.takes(from, to, bytes)) {
        ptx::wait_for_store_reads();
        __syncwarp();
        stage_.load(ptx::lane_index() == 0 ? from : nullptr, 0, bytes, 1);
        if (to != nullptr) ptx::announce_store(to, 0, 1, bytes);
        if (to != nullptr) ptx::store_bytes(to, stage_.data(), bytes);
        ptx::commit_stores();
        return;
      }
    }
    while (lanes != 0) copy_plainly(from, pointer_of_lane(to, take_lane(lanes)), bytes);
  }

  /// Before the kernel ends.
  static __device__ void finish() {
    if constexpr (kHasTma) {
      ptx::wait_for_stores();
      ptx::fence_global_for_async();
    }
  }

 private:
  /// Returns the bytes that it copied: whole units, if both ends are aligned to them.
  template <class Unit>
  static __device__ __forceinline__ int copy_units(const std::byte* __restrict__ from,
                                                   std::byte* __restrict__ to, int bytes) {
    if (!is_aligned(from, sizeof(Unit)) || !is_aligned(to, sizeof(Unit))) return 0;
    const int units = bytes / int{sizeof(Unit)};
#pragma unroll 4
    for (int index = ptx::lane_index(); index < units; index += ptx::kWarpSize) {
      reinterpret_cast<Unit*>(to)[index] = __ldcg(reinterpret_cast<const Unit*>(from) + index);
    }
    return units * int{sizeof(Unit)};
  }

  static __device__ void copy_plainly(const std::byte* from, std::byte* to, int bytes) {
    int done = copy_units<uint4>(from, to, bytes);
    done += copy_units<std::uint16_t>(from + done, to + done, bytes - done);
    copy_units<std::uint8_t>(from + done, to + done, bytes - done);
  }

  Stage stage_;
};

}  // namespace evenmoe::detail::gpu
