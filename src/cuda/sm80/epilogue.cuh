// From a warp's sums to a matmul's outputs: channel factors and bias, the pre-activation, the
// activation and the row's weight. Lanes store 16 bytes each.
#pragma once

#include <cstddef>
#include <cstdint>

#include "cuda/common/activation.cuh"
#include "cuda/common/numeric.cuh"
#include "cuda/common/tile_scheduler.cuh"
#include "cuda/operands/channel_factor.cuh"
#include "cuda/sm80/staging.cuh"

namespace evenmoe::detail::sm80 {

template <class S, class Weights>
class Epilogue {
  using Factor = ChannelFactor<S::kOperands, S::kType>;
  using T = gpu::Element<S::kType>;

 public:
  __device__ Epilogue(const MatmulJob& job, const gpu::WorkTile& tile)
      : job_(job), tile_(tile), sides_(job, tile.channel_tile) {}

  __device__ __forceinline__ void store(const typename S::Sums& sums, std::byte* stage) const {
    float factors[S::kAtoms][2];
    float biases[S::kAtoms][2];
    load_terms(factors, biases);
    for_each_run<S, Weights>(
        sums, tile_.rows, stage,
        [&](float sum, int atom, int half) {
          return fmaf(sum, factors[atom][half], biases[atom][half]);
        },
        [&](int row, int run, Run& first, Run& second) {
          store_row(tile_.first_row + row, Weights::run_channel(run),
                    Weights::run_channel(run + S::kAtoms), first, second);
        });
  }

 private:
  /// All loads start before any is waited for.
  __device__ __forceinline__ void load_terms(float (&factors)[S::kAtoms][2],
                                             float (&biases)[S::kAtoms][2]) const {
    constexpr bool kLoadsFactors = Factor::kLoads && !Weights::kScalesDepth;
    std::uint32_t factor_bits[2 * S::kAtoms] = {};
    std::uint32_t bias_bits[2 * S::kAtoms] = {};
    const auto index = [&](int at) {
      const int channel = channel_of<Weights>(at / 2, at % 2);
      return sides_.exists(channel) ? sides_.index(channel) : 0;
    };
#pragma unroll
    for (int at = 0; kLoadsFactors && at < 2 * S::kAtoms; ++at)
      factor_bits[at] = Factor::load(job_, tile_.source, tile_.weight_index, index(at));
    if (job_.bias.data != nullptr) {
#pragma unroll
      for (int at = 0; at < 2 * S::kAtoms; ++at)
        bias_bits[at] = gpu::load_bits(job_.bias_of(tile_.source), tile_.weight_index, index(at));
    }
#pragma unroll
    for (int at = 0; at < 2 * S::kAtoms; ++at) {
      factors[at / 2][at % 2] = Weights::kScalesDepth ? 1 : Factor::value(factor_bits[at]);
      biases[at / 2][at % 2] = gpu::to_float(bias_bits[at], job_.bias.dtype);
    }
  }

  /// The two runs start at these of the tile's channels.
  __device__ __forceinline__ void store_row(std::int64_t row, int low, int high, Run& first,
                                            Run& second) const {
    const Activation& activation = job_.activation;
    const bool interleaved = activation.gated && activation.interleaved;
    if (interleaved) separate(first, second);
    const float gamma =
        job_.terms.gammas.data != nullptr ? gpu::load_float(job_.terms.gammas, row) : 1;
    // Interleaved, each run has given four gates. Otherwise `first` is the low run's eight columns.
    const auto put = [&](T* to, const Run& values) {
      if (!interleaved) {
        if (sides_.exists(low)) put_run<kRun>(to + sides_.index(low), values);
        return;
      }
      if (sides_.exists(low)) put_run<kRun / 2>(to + (sides_.index(low) / 2), values);
      if (sides_.exists(high))
        put_run<kRun / 2>(to + (sides_.index(high) / 2), values + (kRun / 2));
    };
    // Without a gate, the second run is more of the same.
#pragma unroll 1
    for (int left = activation.gated ? 1 : 2; left > 0; --left) {
      if (job_.pre_activation != nullptr) {
        T* const kept = static_cast<T*>(job_.pre_activation) + (row * job_.channels());
        put(kept, first);
        if (activation.gated) put(kept + job_.width, second);
      }
      gpu::activate(activation, first);
      if (activation.gated) gpu::multiply_by_ups(activation, first, second);
#pragma unroll
      for (float& value : first) value *= gamma;
      put(static_cast<T*>(job_.output) + (row * job_.width), first);
      low = high;
#pragma unroll
      for (int at = 0; at < kRun; ++at) first[at] = second[at];
    }
  }

  /// From two runs of alternating gates and ups to the gates and the ups.
  static __device__ __forceinline__ void separate(Run& first, Run& second) {
    float both[2 * kRun];
#pragma unroll
    for (int at = 0; at < 2 * kRun; ++at) both[at] = at < kRun ? first[at] : second[at - kRun];
#pragma unroll
    for (int at = 0; at < kRun; ++at) {
      first[at] = both[2 * at];
      second[at] = both[(2 * at) + 1];
    }
  }

  template <int kCount>
  static __device__ __forceinline__ void put_run(T* to, const float* values) {
    using Words = gpu::Words<S::kType, kCount>;
    *reinterpret_cast<Words*>(to) = Words::of([&](int at) { return values[at]; });
  }

  const MatmulJob& job_;
  const gpu::WorkTile& tile_;
  Sides<S> sides_;
};

}  // namespace evenmoe::detail::sm80
