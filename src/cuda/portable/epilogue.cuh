#pragma once

#include <cstdint>

#include "cuda/activation.cuh"
#include "cuda/portable/config.cuh"
#include "cuda/tile_scheduler.cuh"

namespace evenmoe::detail::portable {

/// Bias, activation and store, from the sums in shared memory. A thread keeps one output column.
template <class C>
__device__ void store_tile(const MatmulJob& job, const Shared<C>& shared,
                           const gpu::WorkTile& tile) {
  using Element = typename C::Element;
  constexpr int kBatch = 4;
  const Activation& activation = job.activation;
  const int tile_width = activation.gated ? C::kTile.n / 2 : C::kTile.n;
  const int in_tile = ptx::thread_index() % tile_width;
  const int column = (tile.channel_tile * tile_width) + in_tile;
  if (column >= job.width) return;

  const int gate = activation.interleaved ? 2 * in_tile : in_tile;
  const int up = gate + (activation.interleaved ? 1 : tile_width);
  const auto bias_of = [&](int at) {
    if (job.bias.data == nullptr) return 0.0F;
    return gpu::load_float(job.bias_of(tile.source), tile.weight_index,
                           Columns<C>(job, tile.channel_tile).channel(at));
  };
  const float gate_bias = bias_of(gate);
  const float up_bias = activation.gated ? bias_of(up) : 0.0F;
  auto* const output = static_cast<Element*>(job.output) + column;

  for (int first = ptx::thread_index() / tile_width * kBatch; first < tile.rows;
       first += C::kThreads / tile_width * kBatch) {
    float values[kBatch];
#pragma unroll
    for (int turn = 0; turn < kBatch; ++turn)
      values[turn] = shared.sums[first + turn][gate] + gate_bias;
    for (int turn = 0; job.pre_activation != nullptr && turn < min(kBatch, tile.rows - first);
         ++turn) {
      const int row = first + turn;
      Element* kept = static_cast<Element*>(job.pre_activation) +
                      (std::int64_t{tile.first_row + row} * job.channels()) + column;
      kept[0] = static_cast<Element>(shared.sums[row][gate] + gate_bias);
      if (activation.gated) kept[job.width] = static_cast<Element>(shared.sums[row][up] + up_bias);
    }
    gpu::activate(activation, values);
#pragma unroll
    for (int turn = 0; turn < kBatch; ++turn) {
      const int row = first + turn;
      if (activation.gated)
        values[turn] *= gpu::up_factor(activation, shared.sums[row][up] + up_bias);
      if (row < tile.rows) {
        output[std::int64_t{tile.first_row + row} * job.width] = static_cast<Element>(values[turn]);
      }
    }
  }
}

}  // namespace evenmoe::detail::portable
