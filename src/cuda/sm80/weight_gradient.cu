// A parameter's gradient on any GPU from sm_80: a matmul whose depth is a group's rows. The
// output's inner axis takes the place of the channels, and its outer axis that of the rows.
//
// Layout. Both operands lie in panels, a row to a line, and ldmatrix transposes them.
//
// Warps and barriers. Those of the wide tile in mainloop.cuh.
#include <cstddef>
#include <cstdint>

#include "cuda/sm80/launch.hpp"
#include "cuda/sm80/mainloop.cuh"
#include "cuda/sm80/weights/plain.cuh"

namespace evenmoe::detail::sm80 {
namespace {

struct GradientArguments {
  Layout layout;
  RowSource inner;
  RowSource outer;
  GradientOutput out;
  bool gathers_inner;
  int stages;
};

/// A block's share of a job, for run_tiles().
template <class S>
class GradientWork {
  using Share = LineShare<kPanelLines, S::kThreads>;

 public:
  static constexpr bool kRowsTransposed = true;

  struct Tile {
    Group group{};
    int first_inner = 0;
    int first_outer = 0;
    int outers = 0;

    [[nodiscard]] __device__ bool exists() const { return group.rows > 0; }
    [[nodiscard]] __device__ int rows() const { return outers; }
  };

  /// Steps come in order. It loads each one's slots during the step before.
  class Copier {
   public:
    __device__ Copier(const GradientArguments& arguments, const Tile& tile)
        : arguments_(arguments), tile_(tile) {
      load_slots(0);
    }

    __device__ __forceinline__ void copy(std::byte* stage, int step) {
      const bool live = step * kPanelLines < tile_.group.rows;
#pragma unroll
      for (int index = 0; index < Share::kCount; ++index) {
        const int sorted = sorted_row(step, index);
        const int slot = slots_[index];
        const int gathered =
            slot < 0 ? -1 : static_cast<int>(static_cast<unsigned>(slot) / max(slots_per_row(), 1));
        const bool inner = arguments_.gathers_inner;
        copy_line<S::kChannels>(live, stage + S::kWeights, index, arguments_.inner,
                                inner ? gathered : sorted, tile_.first_inner);
        copy_line<S::kRows>(live, stage, index, arguments_.outer, inner ? sorted : gathered,
                            tile_.first_outer);
      }
      load_slots(step + 1);
    }

   private:
    [[nodiscard]] __device__ int slots_per_row() const {
      return arguments_.inner.slots_per_row + arguments_.outer.slots_per_row;
    }

    /// -1 past the group.
    [[nodiscard]] __device__ int sorted_row(int step, int index) const {
      const int row = (step * kPanelLines) + Share::line(index);
      return row < tile_.group.rows ? tile_.group.first_row + row : -1;
    }

    __device__ __forceinline__ void load_slots(int step) {
#pragma unroll
      for (int index = 0; index < Share::kCount; ++index) {
        const int row = sorted_row(step, index);
        slots_[index] = row >= 0 && slots_per_row() > 0 ? arguments_.layout.row_slot[row] : row;
      }
    }

    /// A row of -1 becomes zeros.
    template <int kWidth>
    static __device__ __forceinline__ void copy_line(bool live, std::byte* panels, int index,
                                                     const RowSource& source, int row, int first) {
      const int byte = (2 * first) + Share::byte();
      const std::byte* from = line_at(static_cast<const std::byte*>(source.matrix.data) + byte, row,
                                      2 * static_cast<int>(source.matrix.row_stride));
#pragma unroll
      for (int at = 0; at < 2 * kWidth; at += kLineBytes) {
        Share::copy(live && at < (2 * source.width) - byte, panels + (at * kPanelLines), index,
                    from + at, row >= 0);
      }
    }

    const GradientArguments& arguments_;
    Tile tile_;
    int slots_[Share::kCount];
  };

  __device__ explicit GradientWork(const GradientArguments& arguments) : arguments_(arguments) {}

  /// Tiles go by group, and then along the inner axis, so those in flight share their operands in
  /// L2.
  __device__ __forceinline__ Tile next() {
    const int across = ceil_div(arguments_.inner.width, S::kChannels);
    const int tiles = across * ceil_div(arguments_.outer.width, S::kRows);
    while (true) {
      const int unit = unit_ % tiles;
      group_ += unit_ / tiles;
      unit_ = unit + ptx::block_count();
      if (group_ >= arguments_.layout.max_groups) return {};
      const Group group = arguments_.layout.groups[group_];
      if (group.rows > 0 && group.source != arguments_.out.source) continue;
      const int first_outer = unit / across * S::kRows;
      return {.group = group,
              .first_inner = unit % across * S::kChannels,
              .first_outer = first_outer,
              .outers = min(arguments_.outer.width - first_outer, S::kRows)};
    }
  }

  static __device__ int steps(const Tile& tile) { return ceil_div(tile.group.rows, kPanelLines); }

  [[nodiscard]] __device__ Copier copier(const Tile& tile) const { return {arguments_, tile}; }

  __device__ __forceinline__ void store(const Tile& tile, const typename S::Sums& sums,
                                        std::byte* stage) const {
    const int width = arguments_.inner.width;
    const std::int64_t start = (tile.group.weight_index * arguments_.out.expert_elements) +
                               (std::int64_t{tile.first_outer} * width) + tile.first_inner;
    for_each_run<S, PlainWeights<S>>(
        sums, tile.outers, stage, [](float sum, int /*atom*/, int /*half*/) { return sum; },
        [&](int outer, int run, const Run& first, const Run& second) {
          const int inner = PlainWeights<S>::run_channel(run);
          const std::int64_t at = start + (std::int64_t{outer} * width) + inner;
          const int left = width - tile.first_inner - inner;
          if (left > 0) put_run(at, first);
          if (left > S::kSide) put_run(at + S::kSide, second);
        });
  }

 private:
  __device__ __forceinline__ void put_run(std::int64_t at, const Run& sums) const {
    const GradientOutput& out = arguments_.out;
    if (out.dtype != DType::kFloat32) {
      using Words = gpu::Words<S::kType, kRun>;
      *reinterpret_cast<Words*>(static_cast<gpu::Element<S::kType>*>(out.data) + at) =
          Words::of([&](int index) { return sums[index]; });
      return;
    }
    using Words = gpu::Words<DType::kFloat32, kRun / 2>;
    auto* const to = reinterpret_cast<Words*>(static_cast<float*>(out.data) + at);
    Words before[2] = {};
#pragma unroll
    for (int half = 0; out.accumulate && half < 2; ++half) before[half] = to[half];
#pragma unroll
    for (int half = 0; half < 2; ++half)
      to[half] =
          Words::of([&](int index) { return sums[(4 * half) + index] + before[half][index]; });
  }

  const GradientArguments& arguments_;
  int group_ = 0;
  int unit_ = ptx::block_index();  ///< From the start of that group.
};

template <DType kType>
__global__ void __launch_bounds__(kGradientTile.threads(), kGradientTile.max_resident())
    gradient_kernel(const __grid_constant__ GradientArguments arguments) {
  using S = Shape<kType, kGradientTile.operands, kGradientTile.transposed, kGradientTile.height>;
  extern __shared__ __align__(kLineBytes) std::byte memory[];
  ptx::release_successor();
  ptx::wait_for_predecessor();
  GradientWork<S> work(arguments);
  run_tiles(work, PlainWeights<S>{}, Ring<S>(memory, arguments.stages));
}

}  // namespace

void weight_gradient(const WeightGradientJob& job, const gpu::Queue& queue) {
  const Launch launch = plan_launch(job, *queue.device, queue.sms);
  const RowSource sorted{.matrix = job.sorted, .width = job.sorted_width};
  gpu::launch(job.sorted.dtype == DType::kBFloat16 ? gradient_kernel<DType::kBFloat16>
                                                   : gradient_kernel<DType::kFloat16>,
              {.grid = dim3(launch.grid),
               .threads = kGradientTile.threads(),
               .shared_bytes = static_cast<std::size_t>(launch.shared_bytes())},
              queue,
              GradientArguments{.layout = job.layout,
                                .inner = job.sorted_is_inner ? sorted : job.gathered,
                                .outer = job.sorted_is_inner ? job.gathered : sorted,
                                .out = job.out,
                                .gathers_inner = !job.sorted_is_inner,
                                .stages = launch.stages});
}

}  // namespace evenmoe::detail::sm80
