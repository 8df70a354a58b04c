// The bare product of mainloop/transposed.cuh, in which a warp has half the channels of one
// subtile.
#pragma once

#include <cstddef>
#include <cstdint>

#include "cuda/sm90/epilogue/output.cuh"

namespace evenmoe::detail::sm90 {

template <class M>
class TransposedEpilogue : public OutputEpilogue<M> {
 public:
  using OutputEpilogue<M>::OutputEpilogue;

  __device__ __forceinline__ void store(const Accumulators<M>& accumulators) const {
    const int lane = out_.lane();
    out_.template store_chunks<Staging<M>::kChunks>(M::kAtoms, false, [&](int chunk) {
      std::byte* const subtile = out_.subtile((chunk * M::kAtoms) + (out_.warp / 2));
      typename Transposer<M>::Values values;
      Transposer<M>::take_chunk(values, accumulators, chunk, [](float sum, int /*channel*/) {
        ptx::pin(sum);
        return sum;
      });
#pragma unroll
      for (int atom = 0; atom < M::kAtoms; ++atom) {
        const int piece = (out_.warp % 2 * 4) + (2 * atom);
        if constexpr (M::kPacked) {
          Transposer<M>::stage(values[atom], subtile,
                               Transposer<M>::place_of(lane, piece + (lane / 8 % 2)));
        } else {
          stage_neighbours(values[atom], subtile, piece, lane);
        }
      }
    });
  }

 private:
  using OutputEpilogue<M>::out_;
  static constexpr int kValues = Transposer<M>::kChunkValues;

  /// Where a lane's two channels are neighbours, it stores them as one word of each row.
  static __device__ __forceinline__ void stage_neighbours(const float (&values)[kValues],
                                                          std::byte* subtile, int piece, int lane) {
#pragma unroll
    for (int index = 0; index < kValues / 2; ++index) {
      const int line = (lane % 4 * 2) + (index % 2);
      const int at = (index / 2 * 4) + (index % 2);
      *reinterpret_cast<std::uint32_t*>(
          subtile + (index / 2 * kSwizzlePeriod) + (line * kLineBytes) +
          (((piece + (lane / 16)) ^ line) * mma::kCoreMatrixBytes) + (lane / 4 % 4 * 4)) =
          gpu::pack<M::kType>(values[at], values[at + 2]);
    }
  }
};

}  // namespace evenmoe::detail::sm90
