// Bias, activation and the store, for one consumer warpgroup of a tile that swaps A and B. The
// tensor cores idle meanwhile, so the two common cases have straight code of their own.
#pragma once

#include <cstddef>
#include <cstdint>

#include "cuda/common/activation.cuh"
#include "cuda/common/numeric.cuh"
#include "cuda/operands/channel_factor.cuh"
#include "cuda/sm90/epilogue/output.cuh"
#include "cuda/sm90/epilogue/transpose.cuh"

namespace evenmoe::detail::sm90 {

template <class M>
class ForwardEpilogue : public OutputEpilogue<M> {
 public:
  __device__ ForwardEpilogue(const Staging<M>& staging, const OutputMaps& maps)
      : OutputEpilogue<M>(staging, maps) {
    const MatmulJob& job = staging.arguments.job;
    const WorkTile& tile = out_.tile;
    const bool biased = job.bias.data != nullptr;
    if (!biased && !Factor::kLoads) return;
    const int lane = out_.lane();
    const int channel = out_.channel_of(lane / 2 % 2, (8 * piece_of(lane % 2)) + (lane / 4));
    if (biased)
      bias_bits_ = gpu::load_bits_early(job.bias_of(tile.source), tile.weight_index, channel);
    if (Factor::kLoads) factor_bits_ = Factor::load(job, tile.source, tile.weight_index, channel);
  }

  __device__ __forceinline__ void apply_factors(Accumulators<M>& accumulators) const {
    if constexpr (Factor::kLoads || M::kPacked) {
      const Affine affine = channel_terms(/*applied=*/false);
#pragma unroll
      for (int atom = 0; atom < M::kAtoms; ++atom) {
#pragma unroll
        for (int at = 0; at < M::kAccumulators; ++at)
          accumulators[atom][at] *= affine.factors[(2 * atom) + (at / 2 % 2)];
        pin<M::kAccumulators>(accumulators[atom]);
      }
    }
  }

  __device__ __forceinline__ void store(const Accumulators<M>& accumulators) const {
    const MatmulJob& job = out_.arguments.job;
    const bool weighs = job.terms.gammas.data != nullptr;
    constexpr bool kTall = M::kConsumers > 1;
    if (kTall && !weighs && (out_.saves() || !out_.activates())) {
      if (M::kOperands == Operands::kPlain && job.bias.data == nullptr && !out_.shuffled()) {
        out_.store_sums(accumulators, out_.saves());
      } else {
        pass<kChunks>(accumulators, M::kAtoms, out_.saves(), [&](Values& values, int /*chunk*/) {
          if (out_.shuffled()) separate_gates(values);
        });
      }
      if (!out_.saves()) return;
    }
    if (kTall && !weighs && out_.gated() && job.activation.kind == ActivationKind::kSilu) {
      Activation silu = job.activation;
      silu.kind = ActivationKind::kSilu;  // So that no other kind is compiled.
      return pass<kChunks>(accumulators, 1, false, [&](Values& values, int /*chunk*/) {
        if (out_.shuffled()) separate_gates(values);
        gpu::activate_gated(silu, values[0], values[1]);
      });
    }
    std::uint32_t gammas = weighs ? load_gammas(0) : 0;
#pragma unroll 1
    for (bool raw = !kTall && out_.saves(); true; raw = false) {
      pass<1>(accumulators, out_.subtiles_per_chunk(raw), raw, [&](Values& values, int chunk) {
        if (out_.shuffled()) separate_gates(values);
        if (raw) return;
        if (out_.gated()) {
          gpu::activate_gated(job.activation, values[0], values[1]);
        } else if (out_.activates()) {
#pragma unroll
          for (auto& atom : values) gpu::activate(job.activation, atom);
        }
        if (!weighs) return;
        weigh(values, gammas);
        gammas = load_gammas(chunk + 1);
      });
      if (!raw) break;
    }
  }

 private:
  using OutputEpilogue<M>::out_;
  using Values = typename Transposer<M>::Values;
  using Affine = typename Transposer<M>::Affine;
  using Factor = ChannelFactor<M::kOperands, M::kType>;
  static constexpr int kRows = Staging<M>::kRows;
  static constexpr int kChunks = Staging<M>::kChunks;
  static constexpr int kChunkValues = Transposer<M>::kChunkValues;

  /// Sends the first `subtiles` atoms of what transform(values, chunk) leaves.
  template <int kUnrolled, class Transform>
  __device__ __forceinline__ void pass(const Accumulators<M>& accumulators, int subtiles, bool raw,
                                       Transform transform) const {
    const Affine affine = channel_terms(out_.stages.update_steps() > 0);
    const int lane = out_.lane();
    const int half = lane / 8 % 2;
    const int place =
        Transposer<M>::place_of(lane, out_.shuffled() ? (4 * half) + out_.warp : piece_of(half));
    out_.template store_chunks<kUnrolled>(subtiles, raw, [&](int chunk) {
      Values values;
      if constexpr (M::kTileTerms) {
        Affine unbiased = affine;
#pragma unroll
        for (float& bias : unbiased.biases) bias = 0;
        Transposer<M>::take_chunk(values, accumulators, chunk, unbiased);
        scale_rows(values, affine, chunk, lane);
      } else {
        Transposer<M>::take_chunk(values, accumulators, chunk, affine);
      }
      transform(values, chunk);
#pragma unroll
      for (int atom = 0; atom < M::kAtoms; ++atom) {
        if (atom < subtiles)
          Transposer<M>::stage(values[atom], out_.subtile((chunk * subtiles) + atom), place);
      }
    });
  }

  /// Which eight of an atom's channels, or of the gated columns, are this warp's lower or upper.
  [[nodiscard]] __device__ int piece_of(int half) const {
    if (M::kPacked && out_.arguments.pairing != Pairing::kAlternateRows)
      return (out_.warp / 2 * 4) + (out_.warp % 2) + (2 * half);
    return (2 * out_.warp) + half;
  }

  [[nodiscard]] __device__ Affine channel_terms(bool applied) const {
    const float factor = applied ? 1 : Factor::value(factor_bits_);
    const float bias = gpu::to_float(bias_bits_, out_.arguments.job.bias.dtype);
    Affine affine;
#pragma unroll
    for (int index = 0; index < 2 * M::kAtoms; ++index) {
      affine.factors[index] =
          Factor::kLoads ? __shfl_sync(ptx::kAllLanes, factor, index, 4) : factor;
      affine.biases[index] = __shfl_sync(ptx::kAllLanes, bias, index, 4);
    }
    return affine;
  }

  /// And adds the biases.
  __device__ __forceinline__ void scale_rows(Values& values, const Affine& affine, int chunk,
                                             int lane) const {
    const auto* own =
        reinterpret_cast<const float2*>(out_.row_scales + (chunk * kRows)) + (lane % 4);
#pragma unroll
    for (int first = 0; first < kChunkValues; first += 4) {
      const float2 scales = own[first];
#pragma unroll
      for (int index = 0; index < 4 * M::kAtoms; ++index) {
        float& value = values[index / 4][first + (index % 4)];
        value = fmaf(value, index % 2 == 0 ? scales.x : scales.y, affine.biases[index / 2]);
      }
    }
  }

  /// Lane l gets that of the chunk's row l.
  [[nodiscard]] __device__ std::uint32_t load_gammas(int chunk) const {
    const int row = (chunk * kRows) + ptx::lane_index();
    if (row >= out_.tile.rows) return 0;
    return gpu::load_bits(out_.arguments.job.terms.gammas, out_.tile.first_row + row, 0);
  }

  __device__ __forceinline__ void weigh(Values& values, std::uint32_t gammas) const {
    const float own = gpu::to_float(gammas, out_.arguments.job.terms.gammas.dtype);
#pragma unroll
    for (int at = 0; at < kChunkValues; ++at) {
      const int row = (at / 4 * 8) + (ptx::lane_index() % 4 * 2) + (at % 2);
      const float gamma = __shfl_sync(ptx::kAllLanes, own, row);
#pragma unroll
      for (auto& atom : values) atom[at] *= gamma;
    }
  }

  /// A warp's 16 channels of an atom are 8 pairs of gate and up, in lanes 4 apart. Afterwards
  /// values[0] holds gates and values[1] ups, and the lanes that held channel c of 8 hold pair c:
  /// that of the first atom in the place of their lower channel, the second's in the upper.
  static __device__ __forceinline__ void separate_gates(Values& values) {
    const int lane = ptx::lane_index();
    const bool holds_ups = (lane & 4) != 0;
    const bool wants_upper = lane >= 16;
    const int gate_lane = (lane / 4 % 4 * 8) + (lane % 4);
    const int first_source = gate_lane + (wants_upper ? 4 : 0);
#pragma unroll
    for (int column = 0; column < kChunkValues / 2; ++column) {
      const int lower = (column / 2 * 4) + (column % 2);
      float first[2];
      float second[2];
#pragma unroll
      for (int atom = 0; atom < 2; ++atom) {
        const float low = values[atom][lower];
        const float high = values[atom][lower + 2];
        first[atom] = __shfl_sync(ptx::kAllLanes, holds_ups ? high : low, first_source);
        second[atom] = __shfl_sync(ptx::kAllLanes, holds_ups ? low : high, first_source ^ 4);
      }
#pragma unroll
      for (int atom = 0; atom < 2; ++atom) {
        values[0][lower + (2 * atom)] = wants_upper ? second[atom] : first[atom];
        values[1][lower + (2 * atom)] = wants_upper ? first[atom] : second[atom];
      }
    }
  }

  // Four lanes share four channels, and each keeps the terms of one while the tile is multiplied.
  std::uint32_t bias_bits_ = 0;
  std::uint32_t factor_bits_ = bits_of(1.0F);
};

}  // namespace evenmoe::detail::sm90
