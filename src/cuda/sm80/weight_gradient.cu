// A parameter's gradient on any GPU from sm_80: a matmul whose depth is a group's rows. The
// output's inner axis takes the place of the channels, and its outer axis that of the rows.
//
// Layout. Both operands lie in panels, a row to a line, and ldmatrix transposes them.
//
// Warps and barriers. Those of the wide tile in mainloop.cuh.
#include <cstddef>
#include <cstdint>

#include "cuda/ptx/cache.cuh"
#include "cuda/sm80/divisor.hpp"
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
  SlotDivisor divisor;
  int stages;
};

/// A matrix's width seldom needs a loop for half a granule, and with those ptxas spills in the
/// others.
template <DType kType>
struct GradientShape
    : Shape<kType, kGradientTile.operands, kGradientTile.transposed, kGradientTile.height> {
  static __device__ constexpr bool has_loop(int fragments) { return fragments % 2 == 0; }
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
        : arguments_(arguments),
          inner_(arguments.inner, tile.first_inner),
          outer_(arguments.outer, tile.first_outer),
          row_(tile.group.first_row + Share::line(0)),
          left_(tile.group.rows) {
      load_slots();
    }

    __device__ __forceinline__ void copy(std::uint32_t stage, int part) {
      static_assert(Share::kCount == kCopyParts - 1);
      if (part < Share::kCount) {
        copy_line<S::kChannels>(stage + S::kWeights, part, arguments_.inner, inner_);
        return;
      }
#pragma unroll
      for (int index = 0; index < Share::kCount; ++index)
        copy_line<S::kRows>(stage, index, arguments_.outer, outer_);
      row_ += kPanelLines;
      left_ -= kPanelLines;
      load_slots();
    }

   private:
    /// This thread's first chunk of an operand's row 0, and the bytes from there to that row's end.
    struct Columns {
      const std::byte* first;
      int bytes;

      __device__ Columns(const RowSource& source, int column)
          : first(kept(static_cast<const std::byte*>(source.matrix.data) + (2 * column) +
                       Share::byte())),
            bytes(kept((2 * (source.width - column)) - Share::byte())) {}
    };

    __device__ __forceinline__ void load_slots() {
      const bool gathers = arguments_.inner.slots_per_row + arguments_.outer.slots_per_row > 0;
#pragma unroll
      for (int index = 0; index < Share::kCount; ++index) {
        slots_[index] = -1;
        if (gathers && Share::line(index) < left_)
          slots_[index] = arguments_.layout.row_slot[row_ + (index * Share::kPitch)];
      }
    }

    /// A row past the group, or a slot of -1, becomes zeros.
    template <int kWidth>
    __device__ __forceinline__ void copy_line(std::uint32_t panels, int index,
                                              const RowSource& source,
                                              const Columns& columns) const {
      const int sorted = Share::line(index) < left_ ? row_ + (index * Share::kPitch) : -1;
      const int gathered = arguments_.divisor.row_of(slots_[index]);
      const int row = source.slots_per_row > 0 ? gathered : sorted;
      const std::byte* from =
          line_at(columns.first, row, 2 * static_cast<int>(source.matrix.row_stride));
#pragma unroll
      for (int at = 0; at < 2 * kWidth; at += kLineBytes) {
        share_.copy(left_ > 0 && at < columns.bytes, panels + (at * kPanelLines), index, from + at,
                    row >= 0);
      }
    }

    const GradientArguments& arguments_;
    Share share_;
    Columns inner_;
    Columns outer_;
    int row_;   ///< Of this thread's first line.
    int left_;  ///< The group's rows from this step on.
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
      // Or the first steps' copies would wait for L2 one after another.
      if (ptx::thread_index() < group.rows && arguments_.layout.row_slot != nullptr)
        ptx::prefetch_to_l1(arguments_.layout.row_slot + group.first_row + ptx::thread_index());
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
    const GradientOutput& out = arguments_.out;
    const int width = arguments_.inner.width;
    const std::int64_t start = (tile.group.weight_index * out.expert_elements) +
                               (std::int64_t{tile.first_outer} * width) + tile.first_inner;
    const Transposer<S, PlainWeights<S>> transposer(stage, false);
    const auto put = [&](int first_outer, const Side<S>& values, int first_inner) {
      const std::int64_t corner = start + (std::int64_t{first_outer} * width) + first_inner;
      const int outers = tile.outers - first_outer;
      const int inners = width - tile.first_inner - first_inner;
      if (out.dtype == DType::kFloat32)
        return put_floats(static_cast<float*>(out.data) + corner, values, outers, inners);
      auto* const to = static_cast<gpu::Element<S::kType>*>(out.data) + corner;
      const int inner = PlainWeights<S>::run_channel(transposer.own_run());
      transposer.store(values, to + inner, width, inner < inners ? outers : 0);
    };
    for_each_granule<S>(
        sums, tile.outers, [](float sum, int /*atom*/, int /*half*/) { return sum; },
        [&](int outer, const Side<S>& first, const Side<S>& second) {
          put(outer, first, 0);
          put(outer, second, S::kSide);
        });
  }

 private:
  /// Eight lanes fill a sector, so these need no transposing.
  __device__ __forceinline__ void put_floats(float* corner, const Side<S>& values, int outers,
                                             int inners) const {
    const auto for_each = [&](auto visit) {
#pragma unroll
      for (int at = 0; at < S::kAtoms * kLaneRows; ++at) {
        const int outer = lane_row(at % kLaneRows);
        const int inner = channel_of<PlainWeights<S>>(at / kLaneRows / 2, at / kLaneRows % 2);
        if (outer < outers && inner < inners)
          visit(at, corner[(std::int64_t{outer} * arguments_.inner.width) + inner]);
      }
    };
    Side<S> before = {};
    if (arguments_.out.accumulate) for_each([&](int at, float element) { before[at] = element; });
    for_each([&](int at, float& element) { element = values[at] + before[at]; });
  }

  const GradientArguments& arguments_;
  int group_ = 0;
  int unit_ = ptx::block_index();  ///< From the start of that group.
};

template <DType kType>
__global__ void __launch_bounds__(kGradientTile.threads(), kGradientTile.max_resident())
    gradient_kernel(const __grid_constant__ GradientArguments arguments) {
  using S = GradientShape<kType>;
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
                                .divisor = SlotDivisor(job.gathered.slots_per_row),
                                .stages = launch.stages});
}

}  // namespace evenmoe::detail::sm80
