// From a tile's accumulators, in shared memory, to the job's outputs.
#pragma once

#include <cstdint>

#include "cuda/common/terms.cuh"
#include "cuda/common/tile_scheduler.cuh"
#include "cuda/quantize/encoder.cuh"
#include "cuda/sm80/general/config.cuh"

namespace evenmoe::detail::portable {

/// One of a tile's equal ranges of output columns. Its accumulators lie like a narrower tile's.
struct Subtile {
  float* accumulators;
  int channels;
  int index;

  [[nodiscard]] __device__ float& at(int row, int place) const {
    return accumulators[(row * (channels + kAccumulatorPadding)) + place];
  }

  /// Where a column of the tile lies in this subtile, or -1.
  [[nodiscard]] __device__ int place_of(int column, bool halves) const {
    const int range = halves ? channels / 2 : channels;
    const bool is_up = halves && column >= Span::kHalf;
    const int in_range = column - (is_up ? Span::kHalf : 0) - (index * range);
    return in_range < 0 || in_range >= range ? -1 : in_range + (is_up ? range : 0);
  }
};

/// A thread keeps one output column, and is given its accumulators kBatch rows at a time.
template <class C>
class SubtileColumn {
  static constexpr int kBatch = 4;

 public:
  __device__ SubtileColumn(const MatmulJob& job, const gpu::WorkTile& tile, const Subtile& subtile)
      : job_(job),
        tile_(tile),
        subtile_(subtile),
        width_(job.activation.gated ? subtile.channels / 2 : subtile.channels),
        column_((tile.channel_tile * (job.activation.gated ? Span::kHalf : kTileChannels)) +
                (subtile.index * width_) + (ptx::thread_index() % width_)),
        places_(gpu::channels_of(job.activation, ptx::thread_index() % width_, width_)),
        channels_(gpu::channels_of(job.activation, column_, job.width)) {}

  [[nodiscard]] __device__ bool exists() const { return column_ < job_.width; }

  __device__ __forceinline__ void store_partials(int split) const {
    if (!exists()) return;
    for (int row = ptx::thread_index() / width_; row < tile_.rows; row += C::kThreads / width_) {
      const std::int64_t line = (std::int64_t{split} * job_.max_rows) + tile_.first_row + row;
      float* const partials = job_.partials + (line * job_.channels());
      partials[channels_.gate] = subtile_.at(row, places_.gate);
      if (job_.activation.gated) partials[channels_.up] = subtile_.at(row, places_.up);
    }
  }

  /// Calls store(row of the Layout, column, value, whether that row is the tile's). In a subtile at
  /// least a warp wide, all lanes do so together, whether their columns exist or not.
  template <class Store>
  __device__ __forceinline__ void store_values(Store store) const {
    gpu::GateAndUp<float> bias{};
    if (exists()) bias = gpu::load_bias(job_, tile_.source, tile_.weight_index, channels_);
    for (int first = ptx::thread_index() / width_ * kBatch; first < tile_.rows;
         first += C::kThreads / width_ * kBatch) {
      gpu::Ingredients from[kBatch];
#pragma unroll
      for (int index = 0; index < kBatch; ++index) {
        const int row = first + index;
        from[index].sums.gate = subtile_.at(row, places_.gate);
        if (job_.activation.gated) from[index].sums.up = subtile_.at(row, places_.up);
        from[index].bias = bias;
        if (C::kGeneral && row < tile_.rows)
          from[index].factors = gpu::load_factors(job_, tile_.first_row + row);
      }
      if (job_.pre_activation != nullptr && exists()) keep_pre_activation(first, bias);
      float values[kBatch];
      gpu::evaluate(job_.activation, from, values);
#pragma unroll
      for (int index = 0; index < kBatch; ++index) {
        store(tile_.first_row + first + index, column_, values[index], first + index < tile_.rows);
      }
    }
  }

 private:
  __device__ __forceinline__ void keep_pre_activation(int first, gpu::GateAndUp<float> bias) const {
    const auto keep = [&](std::int64_t at, float value) {
      gpu::store_element(job_.pre_activation, C::kGeneral ? job_.output_dtype : C::kType, at,
                         value);
    };
    for (int row = first; row < min(first + kBatch, tile_.rows); ++row) {
      const std::int64_t at = (std::int64_t{tile_.first_row + row} * job_.channels()) + column_;
      keep(at, subtile_.at(row, places_.gate) + bias.gate);
      if (job_.activation.gated) keep(at + job_.width, subtile_.at(row, places_.up) + bias.up);
    }
  }

  const MatmulJob& job_;
  const gpu::WorkTile& tile_;
  Subtile subtile_;
  int width_;
  int column_;
  gpu::GateAndUp<int> places_;
  gpu::GateAndUp<int> channels_;
};

}  // namespace evenmoe::detail::portable
