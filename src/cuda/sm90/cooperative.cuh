// The cooperative schedule: all consumers take every tile, each its own atoms of the weights, and
// each runs the epilogue straight after the mainloop.
#pragma once

#include <type_traits>

#include "cuda/sm90/epilogue/staging.cuh"
#include "cuda/sm90/ring.cuh"
#include "cuda/sm90/tile_queue.cuh"
#include "cuda/sm90/update.cuh"

namespace evenmoe::detail::sm90 {

struct Cooperative {
  /// The consumer warps that read each stage, and each queued tile.
  template <class M>
  static constexpr int kReaders = 4 * M::kConsumers;

  template <class M, class Epilogue, class Shared>
  static __device__ __forceinline__ void consume(const Arguments& arguments,
                                                 const typename Epilogue::Arguments& of_epilogue,
                                                 Shared& shared, int warp) {
    const int consumer = warp / 4;
    std::conditional_t<kHasOwnWarps<Epilogue>, ReportingStages<M>, Stages<M>> stages(
        arguments, shared.ring, consumer);
    Accumulators<M> accumulators = {};
    // As a function of its own, it would have its wgmmas serialised.
    for_each_tile(shared.queue, [&](const WorkTile& tile) __attribute__((always_inline)) {
      const float* row_scales = nullptr;
      const std::uint8_t* max_scales = nullptr;
      if constexpr (M::kTileTerms) {
        const auto& terms = shared.ring.terms[shared.queue.place_of(tile)];
        row_scales = terms.row_scales;
        max_scales = terms.max_scales + (consumer * kConsumerChannels);
      }
      const Staging<M> staging{arguments, tile,     shared.epilogue, stages,
                               consumer,  warp % 4, row_scales};
      const Epilogue epilogue(staging, of_epilogue);
      if constexpr (M::kStartsFromZero) {
#pragma unroll
        for (auto& atom : accumulators) {
#pragma unroll
          for (float& accumulator : atom) accumulator = 0;
          pin<M::kAccumulators>(atom);
        }
      }
      stages.begin(tile, epilogue.stages_needed());
      const auto own = [&]() -> ConsumerLane {
        return {arguments,           tile, consumer, warp % 4, staging.lane(), max_scales,
                &shared.ring.scratch};
      };
      const M mainloop(own());
      // With the narrowest instruction that covers its rows.
      with_height<M>(tile.rows, [&]<int kRows>() __attribute__((always_inline)) {
        mainloop.template multiply<kRows>(accumulators, stages);
      });
      if constexpr (M::kMayUpdate) {
        if (stages.update_steps() > 0) {
          epilogue.apply_factors(accumulators);
          add_update<M>(accumulators, stages, own());
        }
      }
      epilogue.store(accumulators);
    });
    ptx::wait_for_stores();
    if constexpr (kHasOwnWarps<Epilogue>) stages.report();
  }
};

}  // namespace evenmoe::detail::sm90
