// A warp's sums on their way out. A lane holds two channels of each atom, but a store wants a row's
// neighbours; so they pass through shared memory, a few rows at a time, and each lane gets a run of
// eight channels of one row from both sides. Only the warp itself waits, and the code that follows
// is compiled once, not once for each accumulator.
#pragma once

#include <cstddef>

#include "cuda/sm80/shape.cuh"

namespace evenmoe::detail::sm80 {

inline constexpr int kRun = 8;

using Run = float[kRun];

/// The defaults of a reader whose atoms are 16 neighbouring channels, in order.
template <class S>
struct AtomsInOrder {
  /// An atom has two runs. This is the tile's channel at which one of the warp's starts.
  static __device__ int run_channel(int run) {
    return S::first_channel(run / 2) + (run % 2 * kRun);
  }
  /// Where in its atom's runs each of a lane's two channels lies.
  static __device__ int column(int half) { return (half * kRun) + fragment_row(); }
};

/// The tile's channel behind half of a lane's sums of an atom.
template <class Weights>
__device__ __forceinline__ int channel_of(int atom, int half) {
  const int column = Weights::column(half);
  return Weights::run_channel((2 * atom) + (column / kRun)) + (column % kRun);
}

/// Stages value(sum, atom, half), and calls visit(row, run, first side's, second side's) for this
/// lane's rows that exist. The second side's run is `run + S::kAtoms`.
template <class S, class Weights, class Value, class Visit>
__device__ __forceinline__ void for_each_run(const typename S::Sums& sums, int rows,
                                             std::byte* stage, Value value, Visit visit) {
  constexpr int kRowsAtOnce = S::kConfig.staged_rows();
  constexpr int kPitch = S::kConfig.staged_pitch();
  constexpr int kRounds = S::kGranules * kGranule / kRowsAtOnce;
  float* const staged = reinterpret_cast<float*>(stage) + (S::warp() * kRowsAtOnce * kPitch);
  const int run = static_cast<int>(threadIdx.x % S::kAtoms);
  const int own_row = static_cast<int>(threadIdx.x % ptx::kWarpSize / S::kAtoms);

#pragma unroll 1
  for (int round = 0; round < kRounds; ++round) {
    const int done = round * kRowsAtOnce;
    const int first_row = S::first_row(done / kGranule) + (done % kGranule);
    if (first_row >= rows) break;
    __syncwarp();
    // Registers cannot be indexed, so each round has its own stores.
    with_count<kRounds>(round + 1, [&]<int kCount>() {
#pragma unroll
      for (int at = 0; at < S::kAtoms * kRowsAtOnce / 2; ++at) {
        const int atom = at / 4 % S::kAtoms;
        const int n = at / 4 / S::kAtoms;
        const int half = at / 2 % 2;
        const int row = (8 * n) + (2 * fragment_pair()) + (at % 2);
        staged[(row * kPitch) + (atom * kAtomChannels) + Weights::column(half)] =
            value(sums[atom][((kCount - 1) * kRowsAtOnce / 8) + n][at % 4], atom, half);
      }
    });
    __syncwarp();
    alignas(16) Run sides[2];
#pragma unroll
    for (int at = 0; at < 4; ++at) {
      const int column = ((run + (at / 2 * S::kAtoms)) * kRun) + (at % 2 * 4);
      *reinterpret_cast<float4*>(&sides[at / 2][at % 2 * 4]) =
          *reinterpret_cast<const float4*>(staged + (own_row * kPitch) + column);
    }
    if (first_row + own_row < rows) visit(first_row + own_row, run, sides[0], sides[1]);
  }
}

}  // namespace evenmoe::detail::sm80
