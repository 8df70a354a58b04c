// A parameter's gradient on any GPU from sm_80: a matmul whose depth is a group's rows. The
// output's inner axis takes the place of the channels, and its outer axis that of the rows.
//
// Layout. Both operands lie in panels, a row to a line, and ldmatrix transposes them.
//
// Warps and barriers. Those of the wide tile in mainloop.cuh. A tile may have only a few steps, so
// each warp finds its tiles and its rows well ahead, one in each lane.
#include <cstddef>
#include <cstdint>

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
  Divisor divisor;
  // A matrix's tiles along the inner axis, and in all.
  int across;
  int tiles;
  Divisor by_across;
  Divisor by_tiles;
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
template <class S, bool kFloats>
class GradientWork {
  using Share = LineShare<kPanelLines, S::kThreads>;
  /// A warp copies so many neighbouring lines at once, and its lanes know those of a batch.
  static constexpr int kWarpLines = ptx::kWarpSize / Share::kChunks;
  static constexpr int kBatchRows = Share::kChunks * Share::kPitch;

 public:
  static constexpr bool kDepthIsRows = true;

  struct Tile {
    Group group{};
    int first_inner = 0;
    int first_outer = 0;
    int outers = 0;
    int slots[2]{};  ///< Of its first two batches.

    [[nodiscard]] __device__ bool exists() const { return group.rows > 0; }
    [[nodiscard]] __device__ int rows() const { return outers; }
  };

  /// Steps come in order.
  class Copier {
   public:
    __device__ Copier(const GradientArguments& arguments, const Tile& tile)
        : arguments_(arguments),
          inner_(arguments.inner, tile.first_inner),
          outer_(arguments.outer, tile.first_outer),
          row_(tile.group.first_row),
          left_(tile.group.rows),
          gathered_(arguments.divisor.quotient(tile.slots[0])),
          slot_(tile.slots[1]) {}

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
      lane_ += kWarpLines * Share::kCount;
      if (lane_ < ptx::kWarpSize) return;
      lane_ -= ptx::kWarpSize;
      gathered_ = arguments_.divisor.quotient(slot_);
      slot_ = load_slot(arguments_, row_ + kBatchRows, left_ - kBatchRows);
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

    /// A row past the group, or a slot of -1, becomes zeros.
    template <int kWidth>
    __device__ __forceinline__ void copy_line(std::uint32_t panels, int index,
                                              const RowSource& source,
                                              const Columns& columns) const {
      const int sorted = Share::line(index) < left_ ? row_ + Share::line(index) : -1;
      const int gathered = __shfl_sync(ptx::kAllLanes, gathered_, lane_ + (index * kWarpLines));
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
    // The group's rows from this step on.
    int row_;
    int left_;
    int gathered_;  ///< The source of this lane's line of the batch.
    int slot_;      ///< Of its line of the next.
    int lane_ = ptx::lane_index() / Share::kChunks;  ///< That knows this thread's next line.
  };

  __device__ explicit GradientWork(const GradientArguments& arguments) : arguments_(arguments) {}

  __device__ __forceinline__ Tile next() {
    while (waiting_ == 0) find_tiles();
    const int lane = __ffs(static_cast<int>(waiting_)) - 1;
    waiting_ &= waiting_ - 1;
    const auto from = [&](int value) { return __shfl_sync(ptx::kAllLanes, value, lane); };
    const int unit = from(found_unit_);
    const int outer = arguments_.by_across.quotient(unit);
    Tile tile{.group = {.first_row = from(found_.first_row),
                        .rows = from(found_.rows),
                        .weight_index = from(found_.weight_index)},
              .first_inner = (unit - (outer * arguments_.across)) * S::kChannels,
              .first_outer = outer * S::kRows};
    tile.outers = min(arguments_.outer.width - tile.first_outer, S::kRows);
#pragma unroll
    for (int batch = 0; batch < 2; ++batch) {
      tile.slots[batch] = load_slot(arguments_, tile.group.first_row + (batch * kBatchRows),
                                    tile.group.rows - (batch * kBatchRows));
    }
    return tile;
  }

  static __device__ int slices(const Tile& tile) { return ceil_div(tile.group.rows, kSliceDepth); }

  [[nodiscard]] __device__ Copier copier(const Tile& tile) const { return {arguments_, tile}; }

  __device__ __forceinline__ void store(const Tile& tile, const typename S::Sums& sums,
                                        std::byte* stage) const {
    const GradientOutput& out = arguments_.out;
    const int width = arguments_.inner.width;
    const std::int64_t start = (tile.group.weight_index * out.expert_elements) +
                               (std::int64_t{tile.first_outer} * width) + tile.first_inner;
    const Transposer<S, PlainWeights<S>> transposer(stage, false);
    const int inners = width - tile.first_inner;
    if constexpr (kFloats) {
      for_each_granule<S, true>(
          sums, tile.outers, AsIs{}, [&](int outer, const Side<S>& first, const Side<S>& second) {
            float* const corner =
                static_cast<float*>(out.data) + start + (std::int64_t{outer} * width);
            put_floats(corner, first, tile.outers - outer, inners);
            put_floats(corner + S::kSide, second, tile.outers - outer, inners - S::kSide);
          });
      return;
    }
    const int inner = PlainWeights<S>::run_channel(transposer.own_run());
    auto* const run = static_cast<gpu::Element<S::kType>*>(out.data) + start + inner;
    for_each_granule<S, true>(
        sums, tile.outers, AsIs{}, [&](int outer, const Side<S>& first, const Side<S>& second) {
          auto* const to = run + (std::int64_t{outer} * width);
          transposer.store(first, to, width, inner < inners ? tile.outers - outer : 0);
          transposer.store(second, to + S::kSide, width,
                           inner + S::kSide < inners ? tile.outers - outer : 0);
        });
  }

 private:
  /// This lane's of the batch that starts at `row`, from where the group has so many left; or -1.
  static __device__ __forceinline__ int load_slot(const GradientArguments& arguments, int row,
                                                  int left) {
    const int lane = ptx::lane_index();
    const int line =
        (lane / kWarpLines * Share::kPitch) + (S::warp() * kWarpLines) + (lane % kWarpLines);
    const bool gathers = arguments.inner.slots_per_row + arguments.outer.slots_per_row > 0;
    return gathers && line < left ? arguments.layout.row_slot[row + line] : -1;
  }

  /// The block's next 32, of which those of another source are left out. Tiles go by group, and
  /// then along the inner axis, so those in flight share their operands in L2.
  __device__ __forceinline__ void find_tiles() {
    const int own = unit_ + (ptx::lane_index() * ptx::block_count());
    const int group = arguments_.by_tiles.quotient(own);
    found_ = gpu::read_group(arguments_.layout, group_ + group);
    found_unit_ = own - (group * arguments_.tiles);
    waiting_ =
        __ballot_sync(ptx::kAllLanes, found_.rows == 0 || found_.source == arguments_.out.source);
    unit_ += ptx::kWarpSize * ptx::block_count();
    const int passed = arguments_.by_tiles.quotient(unit_);
    group_ += passed;
    unit_ -= passed * arguments_.tiles;
  }

  /// Eight lanes fill a sector, so these need no transposing.
  __device__ __forceinline__ void put_floats(float* corner, const Side<S>& values, int outers,
                                             int inners) const {
    // From the lane's first element, so that all further offsets are the same in every lane.
    const int first_outer = lane_row(0);
    const int first_inner = channel_of<PlainWeights<S>>(0, 0);
    const int width = arguments_.inner.width;
    float* const own = corner + (std::int64_t{first_outer} * width) + first_inner;
    const auto for_each = [&](auto visit) {
#pragma unroll
      for (int at = 0; at < S::kAtoms * kLaneRows; ++at) {
        const int outer = lane_row(at % kLaneRows, /*pair=*/0);
        const int inner = at / kLaneRows * kRun;
        if (outer < outers - first_outer && inner < inners - first_inner)
          visit(at, own[(std::int64_t{outer} * width) + inner]);
      }
    };
    Side<S> before = {};
    if (arguments_.out.accumulate) for_each([&](int at, float element) { before[at] = element; });
    for_each([&](int at, float& element) { element = values[at] + before[at]; });
  }

  const GradientArguments& arguments_;
  // This lane's tile.
  Group found_{};
  int found_unit_ = 0;
  unsigned waiting_ = 0;  ///< The lanes whose tiles have not been taken.
  // Of the next tile to find.
  int group_ = 0;
  int unit_ = ptx::block_index();  ///< From the start of that group.
};

template <DType kType, bool kFloats>
__global__ void __launch_bounds__(kGradientTile.threads(), kGradientTile.max_resident())
    gradient_kernel(const __grid_constant__ GradientArguments arguments) {
  using S = GradientShape<kType>;
  extern __shared__ __align__(kLineBytes) std::byte memory[];
  ptx::release_successor();
  ptx::wait_for_predecessor();
  GradientWork<S, kFloats> work(arguments);
  run_tiles(work, PlainWeights<S>{}, Ring<S>(memory, arguments.stages));
}

}  // namespace

void weight_gradient(const WeightGradientJob& job, const gpu::Queue& queue) {
  const Launch launch = plan_launch(job, *queue.device, queue.sms);
  const RowSource sorted{.matrix = job.sorted, .width = job.sorted_width};
  const RowSource& inner = job.sorted_is_inner ? sorted : job.gathered;
  const RowSource& outer = job.sorted_is_inner ? job.gathered : sorted;
  const int across = ceil_div(inner.width, kGradientTile.channels());
  const int tiles = across * ceil_div(outer.width, kGradientTile.rows());
  const auto kernel_for = [&]<DType kType>() {
    return job.out.dtype == DType::kFloat32 ? gradient_kernel<kType, true>
                                            : gradient_kernel<kType, false>;
  };
  gpu::launch(job.sorted.dtype == DType::kBFloat16 ? kernel_for.operator()<DType::kBFloat16>()
                                                   : kernel_for.operator()<DType::kFloat16>(),
              {.grid = dim3(launch.grid),
               .threads = kGradientTile.threads(),
               .shared_bytes = static_cast<std::size_t>(launch.shared_bytes())},
              queue,
              GradientArguments{.layout = job.layout,
                                .inner = inner,
                                .outer = outer,
                                .out = job.out,
                                .divisor = Divisor(job.gathered.slots_per_row),
                                .across = across,
                                .tiles = tiles,
                                .by_across = Divisor(across),
                                .by_tiles = Divisor(tiles),
                                .stages = launch.stages});
}

}  // namespace evenmoe::detail::sm80
