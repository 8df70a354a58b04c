// The cooperative schedule: all consumers take every tile, each its own atoms of the weights, and
// each runs the epilogue straight after the mainloop.
#pragma once

#include "cuda/sm90/epilogue/staging.cuh"
#include "cuda/sm90/ring.cuh"
#include "cuda/sm90/tile_queue.cuh"

namespace evenmoe::detail::sm90 {

/// Multiplies one tile with the narrowest instruction that covers its rows.
template <class M, int kRows = M::kTile.n, class Stages>
__device__ __forceinline__ void multiply(const M& mainloop, Accumulators<M>& accumulators,
                                         Stages& stages, int rows) {
  if constexpr (kRows > M::kGranule) {
    if (rows <= kRows - M::kGranule)
      return multiply<M, kRows - M::kGranule>(mainloop, accumulators, stages, rows);
  }
  mainloop.template multiply<kRows>(accumulators, stages);
}

struct Cooperative {
  /// The consumer warps that read each stage, and each queued tile.
  template <class M>
  static constexpr int kReaders = 4 * M::kConsumers;

  template <class M, class Epilogue, class Shared>
  static __device__ __forceinline__ void consume(const Arguments& arguments,
                                                 const typename Epilogue::Arguments& of_epilogue,
                                                 Shared& shared, int warp) {
    const int consumer = warp / 4;
    Stages<M, Epilogue::kBorrowsStages> stages(arguments, shared.ring, consumer);
    Accumulators<M> accumulators = {};
    // As a function of its own, it would have its wgmmas serialised.
    for_each_tile(shared.queue, [&](const WorkTile& tile) __attribute__((always_inline)) {
      const Staging<M> staging{arguments, tile, shared.epilogue, stages, consumer, warp % 4};
      const Epilogue epilogue(staging, of_epilogue);
      // The backward epilogue needs their registers, so there too they must not be carried over.
      if constexpr (M::kStartsFromZero || !Epilogue::kForward) {
#pragma unroll
        for (auto& atom : accumulators) {
#pragma unroll
          for (float& accumulator : atom) accumulator = 0;
          pin<M::kAccumulators>(atom);
        }
      }
      stages.begin(epilogue.stages_needed());
      multiply(M({arguments, tile, consumer, warp % 4, staging.lane()}), accumulators, stages,
               tile.rows);
      epilogue.store(accumulators);
    });
    ptx::wait_for_stores();
  }
};

}  // namespace evenmoe::detail::sm90
