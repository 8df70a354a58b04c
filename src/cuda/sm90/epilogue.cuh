// Bias, activation and the store, for one consumer warpgroup.
//
// The sums are channels by rows; stmatrix transposes them into slabs, a chunk of rows at a time.
// The tensor cores idle meanwhile, so the two common cases have straight code of their own. In the
// backward pass the slabs go on to backward_epilogue.cuh.
#pragma once

#include <cstddef>
#include <cstdint>

#include "cuda/common/activation.cuh"
#include "cuda/common/numeric.cuh"
#include "cuda/ptx/fragments.cuh"
#include "cuda/sm90/backward_epilogue.cuh"
#include "cuda/sm90/tile_output.cuh"

namespace evenmoe::detail::sm90 {

template <class C>
class Epilogue {
 public:
  /// Made before the tile is multiplied, which hides its loads.
  __device__ explicit Epilogue(const TileOutput<C>& out) : out_(out) {
    const MatmulJob& job = out.arguments.job();
    const WorkTile& tile = out.tile;
    const bool biased = !C::kBackward && job.bias.data != nullptr;
    if (!biased && !C::kPacked) return;
    const int lane = out.lane();
    const int channel = out.channel_of(lane / 2 % 2, (8 * piece_of(lane % 2)) + (lane / 4));
    if (biased)
      bias_bits_ = gpu::load_bits_early(job.bias_of(tile.source), tile.weight_index, channel);
    if constexpr (C::kPacked) {
      const void* weights = job.matrix_of(tile.source, tile.weight_index);
      top_ = __ldcg(static_cast<const std::uint8_t*>(weights) +
                    job.weights.encoding.packed.top(channel));
    }
  }

  __device__ __forceinline__ void store(const Sums<C>& sums) const {
    if constexpr (C::kBackward) {
      const BackwardEpilogue<C> derivative(out_.arguments.backward, out_.tile, out_.first_column());
      derivative.prefetch();
      pass<kChunks>(sums, C::kPanels, false, [](Values& /*values*/, int /*chunk*/) {});
      ptx::sync_warpgroup(1 + out_.consumer);
      derivative.run([&](int slab) { return out_.slab(slab); });
    } else {
      store_forward(sums);
    }
  }

 private:
  static constexpr int kChunks = C::kTile.n / C::kSlabRows;
  static constexpr int kChunkSums = C::kSlabRows / 2;
  using Values = float[C::kPanels][kChunkSums];
  /// sum * factor + bias, for the two channels that a lane has of each panel.
  struct Affine {
    float factors[2 * C::kPanels];
    float biases[2 * C::kPanels];
  };

  __device__ __forceinline__ void store_forward(const Sums<C>& sums) const {
    const MatmulJob& job = out_.arguments.job();
    const bool weighs = job.terms.gammas.data != nullptr;
    constexpr bool kTall = C::kConsumers > 1;
    if (kTall && !weighs && (out_.saves() || !out_.activates())) {
      pass<kChunks>(sums, C::kPanels, out_.saves(), [&](Values& values, int /*chunk*/) {
        if (out_.shuffled()) separate_gates(values);
      });
      if (!out_.saves()) return;
    }
    if (kTall && !weighs && out_.gated() && job.activation.kind == ActivationKind::kSilu) {
      Activation silu = job.activation;
      silu.kind = ActivationKind::kSilu;  // So that no other kind is compiled.
      return pass<kChunks>(sums, 1, false, [&](Values& values, int /*chunk*/) {
        if (out_.shuffled()) separate_gates(values);
        gpu::activate_gated(silu, values[0], values[1]);
      });
    }
    std::uint32_t gammas = weighs ? load_gammas(0) : 0;
#pragma unroll 1
    for (bool raw = !kTall && out_.saves(); true; raw = false) {
      pass<1>(sums, out_.slabs_per_chunk(raw), raw, [&](Values& values, int chunk) {
        if (out_.shuffled()) separate_gates(values);
        if (raw) return;
        if (out_.gated()) {
          gpu::activate_gated(job.activation, values[0], values[1]);
        } else if (out_.activates()) {
#pragma unroll
          for (auto& panel : values) gpu::activate(job.activation, panel);
        }
        if (!weighs) return;
        weigh(values, gammas);
        gammas = load_gammas(chunk + 1);
      });
      if (!raw) break;
    }
  }

  /// Sends the first `slabs` panels of what transform(values, chunk) leaves.
  template <int kUnrolled, class Transform>
  __device__ __forceinline__ void pass(const Sums<C>& sums, int slabs, bool raw,
                                       Transform transform) const {
    const Affine affine = channel_terms();
    const int rows = out_.tile.rows;
    // Every warp is done with the panels, and earlier stores with the slabs.
    ptx::wait_for_store_reads();
    ptx::sync_warpgroup(1 + out_.consumer);
#pragma unroll kUnrolled
    for (int chunk = 0; chunk < kChunks; ++chunk) {
      if (chunk * C::kSlabRows >= rows) break;
      Values values;
      take_chunk(values, sums, affine, chunk);
      transform(values, chunk);
#pragma unroll
      for (int panel = 0; panel < C::kPanels; ++panel) {
        if (panel < slabs) stage(values[panel], out_.slab((chunk * slabs) + panel));
      }
      if (!C::kBackward) send(chunk, slabs, raw);
    }
  }

  /// The warps take turns to send, and the others go on.
  __device__ __forceinline__ void send(int chunk, int slabs, bool raw) const {
    ptx::fence_shared_for_async();
    const int staged = 1 + ((1 + chunk) * C::kConsumers) + out_.consumer;
    if (out_.warp != chunk % 4) return ptx::arrive_for_warpgroup(staged);
    ptx::sync_warpgroup(staged);
    if (ptx::elect_lane()) {
      for (int panel = 0; panel < slabs; ++panel) {
        out_.send(out_.slab((chunk * slabs) + panel), chunk * C::kSlabRows, panel, raw);
      }
      ptx::commit_stores();
    }
    __syncwarp();
  }

  /// Which eight of a panel's channels, or of the gated columns, are this warp's lower or upper.
  [[nodiscard]] __device__ int piece_of(int half) const {
    if (C::kPacked && out_.arguments.pairing != Pairing::kAlternateRows)
      return (out_.warp / 2 * 4) + (out_.warp % 2) + (2 * half);
    return (2 * out_.warp) + half;
  }

  [[nodiscard]] __device__ Affine channel_terms() const {
    const float factor = packed::row_factor(top_);
    const float bias = gpu::to_float(bias_bits_, out_.arguments.job().bias.dtype);
    Affine affine;
#pragma unroll
    for (int index = 0; index < 2 * C::kPanels; ++index) {
      affine.factors[index] = C::kPacked ? __shfl_sync(ptx::kAllLanes, factor, index, 4) : 1;
      affine.biases[index] = C::kBackward ? 0 : __shfl_sync(ptx::kAllLanes, bias, index, 4);
    }
    return affine;
  }

  /// Lane l gets that of the chunk's row l.
  [[nodiscard]] __device__ std::uint32_t load_gammas(int chunk) const {
    const int row = (chunk * C::kSlabRows) + ptx::lane_index();
    if (row >= out_.tile.rows) return 0;
    return gpu::load_bits(out_.arguments.job().terms.gammas, out_.tile.first_row + row, 0);
  }

  __device__ __forceinline__ void weigh(Values& values, std::uint32_t gammas) const {
    const float own = gpu::to_float(gammas, out_.arguments.job().terms.gammas.dtype);
#pragma unroll
    for (int sum = 0; sum < kChunkSums; ++sum) {
      const int row = (sum / 4 * 8) + (ptx::lane_index() % 4 * 2) + (sum % 2);
      const float gamma = __shfl_sync(ptx::kAllLanes, own, row);
#pragma unroll
      for (auto& panel : values) panel[sum] *= gamma;
    }
  }

  /// Registers cannot be indexed, so this branches to the right ones. In a rolled loop, the
  /// rest of the chunk's code then exists once.
  template <int kChunk = 0>
  static __device__ __forceinline__ void take_chunk(Values& values, const Sums<C>& sums,
                                                    const Affine& affine, int chunk) {
    if constexpr ((kChunk + 1) * kChunkSums < C::kSums) {
      if (chunk != kChunk) return take_chunk<kChunk + 1>(values, sums, affine, chunk);
    }
#pragma unroll
    for (int panel = 0; panel < C::kPanels; ++panel) {
#pragma unroll
      for (int sum = 0; sum < kChunkSums; ++sum) {
        const int channel = (2 * panel) + (sum / 2 % 2);
        // Volatile, or every chunk's additions are hoisted out of the loop and spill.
        asm volatile("fma.rn.f32 %0, %1, %2, %3;"
                     : "=f"(values[panel][sum])
                     : "f"(sums[panel][(kChunk * kChunkSums) + sum]), "f"(affine.factors[channel]),
                       "f"(affine.biases[channel]));
      }
    }
  }

  /// A warp's 16 channels of a panel are 8 pairs of gate and up, in lanes 4 apart. Afterwards
  /// values[0] holds gates and values[1] ups, and the lanes that held channel c of 8 hold pair c:
  /// that of the first panel in the place of their lower channel, the second's in the upper.
  static __device__ __forceinline__ void separate_gates(Values& values) {
    const int lane = ptx::lane_index();
    const bool holds_ups = (lane & 4) != 0;
    const bool wants_upper = lane >= 16;
    const int gate_lane = (lane / 4 % 4 * 8) + (lane % 4);
    const int first_source = gate_lane + (wants_upper ? 4 : 0);
#pragma unroll
    for (int column = 0; column < kChunkSums / 2; ++column) {
      const int lower = (column / 2 * 4) + (column % 2);
      float first[2];
      float second[2];
#pragma unroll
      for (int panel = 0; panel < 2; ++panel) {
        const float low = values[panel][lower];
        const float high = values[panel][lower + 2];
        first[panel] = __shfl_sync(ptx::kAllLanes, holds_ups ? high : low, first_source);
        second[panel] = __shfl_sync(ptx::kAllLanes, holds_ups ? low : high, first_source ^ 4);
      }
#pragma unroll
      for (int panel = 0; panel < 2; ++panel) {
        values[0][lower + (2 * panel)] = wants_upper ? second[panel] : first[panel];
        values[1][lower + (2 * panel)] = wants_upper ? first[panel] : second[panel];
      }
    }
  }

  /// One stmatrix takes the warp's two pieces of 8 channels, for 16 rows.
  __device__ __forceinline__ void stage(const float (&values)[kChunkSums], std::byte* slab) const {
    const int lane = out_.lane();
    const int half = lane / 8 % 2;
    const int line = (lane / 16 * 8) + (lane % 8);
    const int piece = out_.shuffled() ? (4 * half) + out_.warp : piece_of(half);
    const std::uint32_t address = ptx::shared_address(slab) + (line * kLineBytes) +
                                  ((piece ^ (line % 8)) * mma::kCoreMatrixBytes);
#pragma unroll
    for (int row = 0; row < C::kSlabRows; row += 16) {
      std::uint32_t matrices[4];
#pragma unroll
      for (int matrix = 0; matrix < 4; ++matrix) {
        const int sum = (row / 2) + (2 * matrix);
        matrices[matrix] = gpu::pack<C::kType>(values[sum], values[sum + 1]);
      }
      ptx::store_matrices<true>(address + (row * kLineBytes), matrices);
    }
  }

  const TileOutput<C>& out_;
  // Four lanes share four channels, and each keeps the terms of one while the tile is multiplied.
  std::uint32_t bias_bits_ = 0;
  int top_ = 0;
};

}  // namespace evenmoe::detail::sm90
