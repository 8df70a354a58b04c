// From a warp's sums to a matmul's outputs: channel factors, an adapter's update and the bias, the
// pre-activation, the activation and the row's weight. Lanes store 16 bytes each.
#pragma once

#include <cuda/std/utility>

#include <cstddef>
#include <cstdint>
#include <limits>

#include "cuda/common/activation.cuh"
#include "cuda/common/numeric.cuh"
#include "cuda/common/tile_scheduler.cuh"
#include "cuda/operands/channel_factor.cuh"
#include "cuda/sm80/staging.cuh"
#include "cuda/sm80/update.cuh"

namespace evenmoe::detail::sm80 {

template <class S, class Weights>
class Epilogue {
  using Factor = ChannelFactor<S::kOperands, S::kType>;
  using T = gpu::Element<S::kType>;
  static constexpr float kNoLimit = std::numeric_limits<float>::infinity();

 public:
  __device__ Epilogue(const MatmulJob& job, const gpu::WorkTile& tile, std::byte* stage)
      : job_(job), tile_(tile), sides_(job, tile.channel_tile), transposer_(stage, interleaved()) {
#pragma unroll
    for (int side = 0; side < 2; ++side) {
      const int channel = Weights::run_channel(transposer_.own_run() + (side * S::kAtoms));
      columns_[side] = kept(sides_.index(channel) >> (interleaved() ? 1 : 0));
      rows_[side] = kept(sides_.exists(channel) ? tile.rows : 0);
    }
  }

  __device__ __forceinline__ void store(typename S::Sums& sums) const {
    if constexpr (S::kOperands == Operands::kPlain && S::kRowWarps > 1) {
      if (job_.bias.data == nullptr && job_.update.rank == 0 && job_.terms.gammas.data == nullptr &&
          store_common(sums))
        return;
    }
    const bool updates = S::kOperands != Operands::kFp8 && job_.update.rank > 0;
    if (updates) {
      apply_factors(sums);
      add_update<S>(sums, job_.update, tile_,
                    [&](int atom, int half) { return index(atom, half); });
    }
    // Only now, since the update has no registers to spare for them.
    float factors[S::kAtoms][2];
    float biases[S::kAtoms][2];
    load_terms(factors, biases, /*with_factors=*/!updates);
    for_each_granule<S>(
        sums, tile_.rows,
        [&](float sum, int atom, int half) {
          return fmaf(sum, factors[atom][half], biases[atom][half]);
        },
        [&](int row, Side<S>& first, Side<S>& second) { store_granule(row, first, second); });
  }

 private:
  /// Straight code for the bare product and for SwiGLU. Returns whether the job is either.
  __device__ __forceinline__ bool store_common(const typename S::Sums& sums) const {
    const auto put_side = [&](void* matrix, int width, int row, const Side<S>& values, int side) {
      transposer_.store(
          values,
          static_cast<T*>(matrix) + (std::int64_t{tile_.first_row + row} * width) + columns_[side],
          width, rows_[side] - row);
    };
    const bool swiglu = !S::kTransposed && gpu::is_swiglu(job_.activation);
    const bool saves = job_.pre_activation != nullptr;
    if (!swiglu && (saves || activates())) return false;
    if (!swiglu || saves) {
      // The columns of the second side are those of the ups.
      void* const matrix = swiglu ? job_.pre_activation : job_.output;
      for_each_granule<S, true>(sums, tile_.rows, AsIs{},
                                [&](int row, Side<S>& first, Side<S>& second) {
                                  put_side(matrix, job_.channels(), row, first, 0);
                                  put_side(matrix, job_.channels(), row, second, 1);
                                });
    }
    if (swiglu) {
      for_each_granule<S, true>(sums, tile_.rows, AsIs{},
                                [&](int row, Side<S>& gates, Side<S>& ups) {
                                  if (row >= tile_.rows) return;
                                  gpu::activate_gated(Activation{}, gates, ups);
                                  put_side(job_.output, job_.width, row, gates, 0);
                                });
    }
    return true;
  }

  [[nodiscard]] __device__ bool activates() const {
    const Activation& activation = job_.activation;
    return activation.gated || activation.kind != ActivationKind::kIdentity ||
           activation.limit != kNoLimit;
  }

  /// The matrix's channel behind half of the lane's sums of an atom, or else 0.
  [[nodiscard]] __device__ __forceinline__ int index(int atom, int half) const {
    const int channel = channel_of<Weights>(atom, half);
    return sides_.exists(channel) ? sides_.index(channel) : 0;
  }

  [[nodiscard]] __device__ __forceinline__ std::uint32_t load_factor(int at) const {
    if constexpr (!Factor::kLoads || Weights::kScalesDepth) return 0;
    return Factor::load(job_, tile_.source, tile_.weight_index, index(at / 2, at % 2));
  }
  static __device__ __forceinline__ float factor_of(std::uint32_t bits) {
    return Weights::kScalesDepth ? 1 : Factor::value(bits);
  }

  __device__ __forceinline__ void apply_factors(typename S::Sums& sums) const {
#pragma unroll
    for (int at = 0; at < 2 * S::kAtoms; ++at) {
      const float factor = factor_of(load_factor(at));
#pragma unroll
      for (auto& fragment : sums[at / 2]) {
        fragment[at % 2 * 2] *= factor;
        fragment[(at % 2 * 2) + 1] *= factor;
      }
    }
  }

  /// All loads start before any is waited for.
  __device__ __forceinline__ void load_terms(float (&factors)[S::kAtoms][2],
                                             float (&biases)[S::kAtoms][2],
                                             bool with_factors) const {
    std::uint32_t factor_bits[2 * S::kAtoms] = {};
    std::uint32_t bias_bits[2 * S::kAtoms] = {};
#pragma unroll
    for (int at = 0; at < 2 * S::kAtoms; ++at) factor_bits[at] = load_factor(at);
    if (job_.bias.data != nullptr) {
#pragma unroll
      for (int at = 0; at < 2 * S::kAtoms; ++at)
        bias_bits[at] =
            gpu::load_bits(job_.bias_of(tile_.source), tile_.weight_index, index(at / 2, at % 2));
    }
#pragma unroll
    for (int at = 0; at < 2 * S::kAtoms; ++at) {
      factors[at / 2][at % 2] = with_factors ? factor_of(factor_bits[at]) : 1;
      biases[at / 2][at % 2] = gpu::to_float(bias_bits[at], job_.bias.dtype);
    }
  }

  [[nodiscard]] __device__ bool interleaved() const {
    return job_.activation.gated && job_.activation.interleaved;
  }

  __device__ __forceinline__ void store_granule(int row, Side<S>& first, Side<S>& second) const {
    const Activation& activation = job_.activation;
    if (interleaved()) separate(first, second);
    if (job_.pre_activation != nullptr) {
      T* const saved = static_cast<T*>(job_.pre_activation);
      put(saved, job_.channels(), row, first, 0);
      if (activation.gated) put(saved + job_.width, job_.channels(), row, second, 0);
      if (!activation.gated) put(saved, job_.width, row, second, 1);
    }
    if (activates()) {
      // Without a gate, the second side is more of the same.
#pragma unroll 1
      for (int left = activation.gated ? 1 : 2; left > 0; --left) {
        gpu::activate(activation, first);
        if (!activation.gated) cuda::std::swap(first, second);
      }
      if (activation.gated) gpu::multiply_by_ups(activation, first, second);
    }
    if (job_.terms.gammas.data != nullptr) weigh(row, first, second);
    put(static_cast<T*>(job_.output), job_.width, row, first, 0);
    if (!activation.gated) put(static_cast<T*>(job_.output), job_.width, row, second, 1);
  }

  /// Gates lie in the lanes of even channels, and their ups in the next. The even lanes then take
  /// the first side's gates and ups, and the odd ones the second's.
  static __device__ __forceinline__ void separate(Side<S>& first, Side<S>& second) {
    const bool even = fragment_row() % 2 == 0;
#pragma unroll
    for (int at = 0; at < S::kAtoms * kLaneRows; ++at) {
      const float other = __shfl_xor_sync(ptx::kAllLanes, even ? second[at] : first[at], 4);
      first[at] = even ? first[at] : other;
      second[at] = even ? other : second[at];
    }
  }

  __device__ __forceinline__ void weigh(int row, Side<S>& first, Side<S>& second) const {
    std::uint32_t bits[kLaneRows];
#pragma unroll
    for (int at = 0; at < kLaneRows; ++at) {
      bits[at] = gpu::load_bits(job_.terms.gammas,
                                tile_.first_row + min(row + lane_row(at), tile_.rows - 1), 0);
    }
#pragma unroll
    for (int at = 0; at < S::kAtoms * kLaneRows; ++at) {
      const float gamma = gpu::to_float(bits[at % kLaneRows], job_.terms.gammas.dtype);
      first[at] *= gamma;
      second[at] *= gamma;
    }
  }

  /// Interleaved, a run has four columns from each side.
  __device__ __forceinline__ void put(T* matrix, int width, int row, const Side<S>& values,
                                      int side) const {
    T* const to = matrix + (std::int64_t{tile_.first_row + row} * width);
    if (side == 0 && interleaved()) {
      transposer_.store_halves(values, {to + columns_[0], to + columns_[1]}, width,
                               {rows_[0] - row, rows_[1] - row});
    } else {
      transposer_.store(values, to + columns_[side], width, rows_[side] - row);
    }
  }

  const MatmulJob& job_;
  gpu::WorkTile tile_;
  Sides<S> sides_;
  Transposer<S, Weights> transposer_;
  // Of this lane's run of each side. One that lies past the last channel has no rows.
  int columns_[2];
  int rows_[2];
};

}  // namespace evenmoe::detail::sm80
