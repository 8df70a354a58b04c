// With A and B swapped, the accumulators are channels by rows. stmatrix transposes them into
// subtiles, a chunk of rows at a time.
#pragma once

#include <cstddef>
#include <cstdint>

#include "cuda/common/numeric.cuh"
#include "cuda/ptx/fragments.cuh"
#include "cuda/sm90/epilogue/staging.cuh"

namespace evenmoe::detail::sm90 {

template <class M>
struct Transposer {
  static constexpr int kChunkValues = Staging<M>::kRows / 2;
  using Values = float[M::kAtoms][kChunkValues];
  /// accumulator * factor + bias, for the two channels that a lane has of each atom.
  struct Affine {
    float factors[2 * M::kAtoms];
    float biases[2 * M::kAtoms];

    /// Volatile, or every chunk's additions are hoisted out of the loop and spill.
    __device__ __forceinline__ float operator()(float sum, int channel) const {
      float value = 0;
      asm volatile("fma.rn.f32 %0, %1, %2, %3;"
                   : "=f"(value)
                   : "f"(sum), "f"(factors[channel]), "f"(biases[channel]));
      return value;
    }
  };

  /// Passes a chunk through term(accumulator, channel). Registers cannot be indexed, so this
  /// branches to the right ones. In a rolled loop, the rest of the chunk's code then exists once.
  template <int kChunk = 0, class Term>
  static __device__ __forceinline__ void take_chunk(Values& values,
                                                    const Accumulators<M>& accumulators, int chunk,
                                                    const Term& term) {
    if constexpr ((kChunk + 1) * kChunkValues < M::kAccumulators) {
      if (chunk != kChunk) return take_chunk<kChunk + 1>(values, accumulators, chunk, term);
    }
#pragma unroll
    for (int atom = 0; atom < M::kAtoms; ++atom) {
#pragma unroll
      for (int at = 0; at < kChunkValues; ++at) {
        values[atom][at] =
            term(accumulators[atom][(kChunk * kChunkValues) + at], (2 * atom) + (at / 2 % 2));
      }
    }
  }

  /// One stmatrix takes the warp's two pieces of 8 channels, for 16 rows. This lane gives the
  /// address of `piece`, which is the upper of the two if bit 3 of the lane is set.
  static __device__ int place_of(int lane, int piece) {
    const int line = (lane / 16 * 8) + (lane % 8);
    return (line * kLineBytes) + ((piece ^ (lane % 8)) * mma::kCoreMatrixBytes);
  }

  /// A chunk's values, into a subtile.
  static __device__ __forceinline__ void stage(const float (&values)[kChunkValues],
                                               std::byte* subtile, int place) {
    const std::uint32_t address = ptx::shared_address(subtile) + place;
#pragma unroll
    for (int row = 0; row < Staging<M>::kRows; row += 16) {
      std::uint32_t matrices[4];
#pragma unroll
      for (int matrix = 0; matrix < 4; ++matrix) {
        const int at = (row / 2) + (2 * matrix);
        matrices[matrix] = gpu::pack<M::kType>(values[at], values[at + 1]);
      }
      ptx::store_matrices<true>(address + (row * kLineBytes), matrices);
    }
  }
};

}  // namespace evenmoe::detail::sm90
