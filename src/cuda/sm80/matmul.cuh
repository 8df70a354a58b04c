// The tuned grouped matmul for any GPU from sm_80: a persistent kernel round cp.async, ldmatrix and
// mma.sync.
//
// Layout. A ring of stages, each a step of a tile's rows, weights and scales (tiles.hpp,
// lines.cuh). Narrow weights stay narrow until they are in registers (weights/).
//
// Warps. Four across the channels, and in the wide tile two down the rows (shape.cuh). All do the
// same work, but that the first also finds the block's tiles (tile_table.cuh).
//
// Barriers. Those of mainloop.cuh, and one once the first tiles are found.
//
// A sum takes its slices in ascending order and is never split, so a row's bits depend neither on
// the tile nor on the other rows.
#pragma once

#include <cstddef>
#include <type_traits>

#include "core/jobs/backward.hpp"
#include "cuda/sm80/epilogue.cuh"
#include "cuda/sm80/launch.hpp"
#include "cuda/sm80/mainloop.cuh"
#include "cuda/sm80/rows.cuh"
#include "cuda/sm80/tile_table.cuh"
#include "cuda/sm80/weights/bytes.cuh"
#include "cuda/sm80/weights/packed.cuh"

namespace evenmoe::detail::sm80 {

/// The job is the epilogue's: a MatmulJob, or one that has that.
template <class Job>
struct Arguments {
  Job job;
  Divisor divisor;
  int stages;
};

EVENMOE_HOST_DEVICE const MatmulJob& matmul_of(const MatmulJob& job) { return job; }
EVENMOE_HOST_DEVICE const MatmulJob& matmul_of(const DownBackwardJob& job) { return job.matmul; }

template <class S>
__device__ __forceinline__ auto weights_of(const MatmulJob& job) {
  if constexpr (S::kOperands == Operands::kPlain) {
    return PlainWeights<S>{};
  } else if constexpr (S::kOperands == Operands::kFp8) {
    return Fp8Weights<S>(job);
  } else if constexpr (is_packed(S::kOperands)) {
    return std::conditional_t<S::kTransposed, TransposedPackedWeights<S>, PackedWeights<S>>(job);
  } else {
    return std::conditional_t<S::kTransposed, TransposedByteWeights<S>, ByteWeights<S>>(job);
  }
}

/// A block's share of a job, for run_tiles().
template <class S, class Weights, class Epilogue, class Job>
class MatmulWork {
 public:
  static constexpr bool kDepthIsRows = false;

  struct Tile {
    const typename TileTable<S>::Entry* entry = nullptr;
    typename RowCopier<S>::Slots slots;

    /// The vote shows the compiler that all lanes agree.
    [[nodiscard]] __device__ bool exists() const {
      return __any_sync(ptx::kAllLanes, entry->tile().exists()) != 0;
    }
    [[nodiscard]] __device__ int rows() const { return entry->tile().rows; }
  };

  struct Copier {
    typename Weights::Copier weights;
    RowCopier<S> rows;
    int left;

    __device__ __forceinline__ void copy(std::uint32_t stage, int part) {
      if (part < kCopyParts - 1) return weights.copy(stage, left, part);
      rows.copy(stage, left);
      left -= S::kDepth;
    }
  };

  __device__ MatmulWork(const Arguments<Job>& arguments, TileTable<S>& table)
      : whole_(arguments.job),
        job_(matmul_of(whole_)),
        divisor_(arguments.divisor),
        table_(table) {}

  __device__ __forceinline__ Tile next() {
    Tile tile{.entry = table_.next()};
    tile.slots.load(job_, tile.entry->tile());
    return tile;
  }

  [[nodiscard]] __device__ int slices(const Tile& /*tile*/) const {
    return ceil_div(job_.depth, S::kDepth / kSlices);
  }

  [[nodiscard]] __device__ __forceinline__ Copier copier(const Tile& tile) const {
    return {.weights = {job_, tile.entry->tile()},
            .rows = {job_, divisor_, tile.slots},
            .left = job_.depth};
  }

  __device__ __forceinline__ void store(const Tile& tile, typename S::Sums& sums,
                                        std::byte* stage) const {
    Epilogue(whole_, tile.entry->tile(), stage).store(sums);
  }

 private:
  const Job& whole_;
  const MatmulJob& job_;
  const Divisor& divisor_;
  TileTable<S>& table_;
};

template <class S, template <class, class> class EpilogueOf, class Job>
__global__ void __launch_bounds__(S::kThreads, S::kConfig.max_resident())
    matmul_kernel(const __grid_constant__ Arguments<Job> arguments) {
  extern __shared__ __align__(kLineBytes) std::byte memory[];
  const MatmulJob& job = matmul_of(arguments.job);
  if (!job.follows_matmul) ptx::wait_for_predecessor();
  TileTable<S> table(job, memory);
  ptx::wait_for_predecessor();
  ptx::release_successor();
  ptx::sync_block();
  const auto weights = weights_of<S>(job);
  using Weights = std::remove_const_t<decltype(weights)>;
  MatmulWork<S, Weights, EpilogueOf<S, Weights>, Job> work(arguments, table);
  run_tiles(work, weights, Ring<S>(memory + kTileTableBytes, arguments.stages));
}

template <class S, template <class, class> class EpilogueOf, class Job>
void start(const Job& job, const Launch& launch, const gpu::Queue& queue) {
  gpu::launch(
      matmul_kernel<S, EpilogueOf, Job>,
      {.grid = dim3(launch.grid),
       .threads = S::kThreads,
       .shared_bytes = static_cast<std::size_t>(launch.shared_bytes())},
      queue,
      Arguments<Job>{
          .job = job, .divisor = Divisor(matmul_of(job).slots_per_input), .stages = launch.stages});
}

template <DType kType, Operands kOperands, bool kTransposed, Height kHeight>
void start_if_chosen(const MatmulJob& job, const Launch& launch, const gpu::Queue& queue) {
  constexpr TileConfig kConfig{kOperands, kTransposed, kHeight};
  if constexpr (kConfig.exists()) {
    if (launch.config.transposed != kTransposed || launch.config.height != kHeight) return;
    start<Shape<kType, kOperands, kTransposed, kHeight>, Epilogue>(job, launch, queue);
  }
}

template <DType kType, Operands kOperands>
void matmul(const MatmulJob& job, const gpu::Queue& queue) {
  const Launch launch = plan_launch(job, *queue.device, queue.sms);
  [&]<Height... kHeights>() {
    (start_if_chosen<kType, kOperands, false, kHeights>(job, launch, queue), ...);
    (start_if_chosen<kType, kOperands, true, kHeights>(job, launch, queue), ...);
  }.template operator()<Height::kNarrow, Height::kMedium, Height::kWide>();
}

}  // namespace evenmoe::detail::sm80
