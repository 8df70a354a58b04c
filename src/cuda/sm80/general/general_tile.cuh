// One tile of the general kernel, over one split of the depth. See matmul.cuh.
#pragma once

#include <cstddef>
#include <cstdint>

#include "cuda/sm80/general/epilogue.cuh"
#include "cuda/sm80/general/operand_loader.cuh"
#include "cuda/sm80/general/warp_mma.cuh"

namespace evenmoe::detail::portable {

/// The whole block makes it and calls run().
template <class C>
class GeneralTile {
  using Element = typename C::Element;

 public:
  __device__ GeneralTile(const Arguments& arguments, std::byte* memory, const gpu::WorkTile& tile)
      : job_(arguments.job),
        launch_(arguments.launch),
        tile_(tile),
        memory_(memory),
        channels_(Span::of_channels(job_, tile.channel_tile)),
        weights_(job_.stored_weights(tile.source, tile.weight_index)) {}

  __device__ __forceinline__ void run(int split, int splits, gpu::Encoder& encoder) const {
    static_assert(C::kThreads >= kTileChannels + C::kTile.m, "a thread fills an entry of a table");
    if (const int row = ptx::thread_index(); row < C::kTile.m)
      tables().input_rows[row] = input_row(job_, tile_, row);

    // Splits differ by a step at most.
    const int steps = ceil_div(job_.depth, launch_.tile.k);
    const int each = steps / splits;
    const int longer = steps % splits;
    const WarpMma<C> product =
        multiply((split * each) + min(split, longer), each + (split < longer ? 1 : 0));
#pragma unroll 1
    for (int index = 0; index < launch_.subtiles; ++index) {
      if (index > 0) __syncthreads();
      store_subtile(product, index, split, encoder);
    }
  }

 private:
  [[nodiscard]] __device__ TileTables& tables() const {
    return *reinterpret_cast<TileTables*>(memory_);
  }

  [[nodiscard]] __device__ bool scales_rows() const {
    return launch_.input.scaling == Scaling::kAccumulators;
  }
  [[nodiscard]] __device__ bool scales_columns() const {
    const Scaling scaling = launch_.weights.scaling;
    return scaling == Scaling::kAccumulators || scaling == Scaling::kBoth;
  }

  /// This thread's entry of TileTables::scales, for the block that holds `depth`.
  [[nodiscard]] __device__ float scale_entry(int depth) const {
    const int row = ptx::thread_index() - kTileChannels;
    if (row >= 0) {
      if (!scales_rows() || row >= tile_.rows) return 1;
      return *job_.stored_input().fp32_scale(tables().input_rows[row], depth);
    }
    if (!scales_columns() || channels_.remaining(ptx::thread_index()) <= 0) return 1;
    const int channel = channels_.index(ptx::thread_index());
    if (launch_.weights.scaling == Scaling::kBoth) return *weights_.global_scale(channel);
    return job_.weights.rows_are_depth ? *weights_.fp32_scale(depth, channel)
                                       : *weights_.fp32_scale(channel, depth);
  }

  [[nodiscard]] __device__ Window input_window(int depth) const {
    return {.lines = {0, tile_.rows},
            .along = {depth, job_.depth},
            .gathered = tables().input_rows.data()};
  }
  [[nodiscard]] __device__ Window weights_window(int depth) const {
    const Span depths(depth, job_.depth);
    return {.lines = launch_.transposed ? depths : channels_,
            .along = launch_.transposed ? channels_ : depths};
  }

  [[nodiscard]] __device__ __forceinline__ WarpMma<C> multiply(int first_step, int steps) const {
    const OperandLoader<C, false> input(launch_.input, job_.stored_input(), memory_, false);
    const OperandLoader<C, true> weights(launch_.weights, weights_, memory_,
                                         launch_.transposed != job_.weights.rows_are_depth);
    const bool widens =
        launch_.input.path != Path::kDirect || launch_.weights.path != Path::kDirect;
    const bool scaled = scales_rows() || scales_columns();
    const int step_depth = launch_.tile.k;
    // With fp32 scales, `block` accumulates one block of depth, and `total` the scaled blocks.
    WarpMma<C> block(ptx::warp_index());
    WarpMma<C> total = block;

    const auto load = [&](int stage, int step) {
      const int depth = (first_step + step) * step_depth;
      weights.fetch(stage, weights_window(depth));
      input.fetch(stage, input_window(depth));
    };
    const auto add = [&](int stage, int step) {
      const int depth = (first_step + step) * step_depth;
      const bool ends_block =
          scaled && ((depth + step_depth) % kFp8Block == 0 || step == steps - 1);
      const float scale = ends_block ? scale_entry(depth) : 1.0F;
      const Element* const rows = input.lines(stage, input_window(depth));
      const Element* const columns = weights.lines(stage, weights_window(depth));
      float* const scales = tables().scales.data();
      if (ends_block) scales[ptx::thread_index()] = scale;
      // An operand with scales is a narrow one, so this covers them too.
      if (widens) __syncthreads();
      if (launch_.transposed) {
        block.add(StageView<C, true>{rows, columns, step_depth}, tile_.rows, launch_.tf32);
      } else {
        block.add(StageView<C, false>{rows, columns, step_depth}, tile_.rows, launch_.tf32);
      }
      if (ends_block) total.promote(block, scales + kTileChannels, scales);
    };
    run_steps(launch_.stages, steps, load, add);
    if (!scaled) total = block;
    return total;
  }

  __device__ __forceinline__ void store_subtile(const WarpMma<C>& product, int index, int split,
                                                gpu::Encoder& encoder) const {
    const Subtile subtile{.accumulators = reinterpret_cast<float*>(memory_ + sizeof(TileTables)),
                          .channels = kTileChannels / launch_.subtiles,
                          .index = index};
    product.for_each_accumulator([&](int row, int column, float2 accumulators) {
      const int place = subtile.place_of(column, job_.in_halves());
      if (place >= 0) *reinterpret_cast<float2*>(&subtile.at(row, place)) = accumulators;
    });
    __syncthreads();
    const SubtileColumn<C> own(job_, tile_, subtile);
    if (job_.partials != nullptr) return own.store_partials(split);
    own.store_values([&](int row, int column, float value, bool live) {
      encoder.store(live && job_.output_by_slot ? job_.layout.row_slot[row] : row, column, value,
                    live);
    });
  }

  const MatmulJob& job_;
  const Launch& launch_;
  const gpu::WorkTile& tile_;
  std::byte* memory_;
  Span channels_;
  StoredMatrix weights_;
};

}  // namespace evenmoe::detail::portable
