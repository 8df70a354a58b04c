// A warp's sums on their way out, a granule at a time. All arithmetic is done where mma.sync leaves
// them, with two channels of each atom in a lane. But a store wants a row's neighbours; so the
// rounded values pass through shared memory, and ldmatrix gives each lane a run of eight channels
// of one row. Only the warp itself waits.
#pragma once

#include <cstddef>
#include <cstdint>

#include "cuda/common/numeric.cuh"
#include "cuda/sm80/shape.cuh"

namespace evenmoe::detail::sm80 {

inline constexpr int kRun = 8;
/// Of a granule, for each of a lane's channels.
inline constexpr int kLaneRows = 4;

/// A lane's values of one side of the tile, for one granule: by atom, by half, and then by row.
template <class S>
using Side = float[S::kAtoms * kLaneRows];

/// Within the granule.
__device__ __forceinline__ int lane_row(int index, int pair = fragment_pair()) {
  return (index / 2 * kFragmentRows) + (2 * pair) + (index % 2);
}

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

struct AsIs {
  __device__ float operator()(float sum, int /*atom*/, int /*half*/) const { return sum; }
};

/// Calls visit(first row, first side, second side) with value(sum, atom, half), for each of the
/// warp's granules that has rows. What visit() does is compiled once, and so a granule's
/// instructions mostly wait for each other. With kUnrolled it takes all granules, in straight code.
template <class S, bool kUnrolled = false, class Value, class Visit>
__device__ __forceinline__ void for_each_granule(const typename S::Sums& sums, int rows,
                                                 Value value, Visit visit) {
  int row = kept(S::first_row(0));
#pragma unroll(kUnrolled ? S::kGranules : 1)
  for (int granule = 0; granule < S::kGranules; ++granule) {
    if (!kUnrolled && row >= rows) break;
    Side<S> sides[2];
    // Registers cannot be indexed.
    with_count<S::kGranules>(granule + 1, [&]<int kCount>() {
      constexpr int kEach = S::kAtoms * kLaneRows;
#pragma unroll
      for (int at = 0; at < 2 * kEach; ++at) {
        const int atom = at / (2 * kLaneRows);
        const int half = at / kLaneRows % 2;
        const int fragment = (2 * (kCount - 1)) + (at / 2 % 2);
        sides[at / kEach][at % kEach] =
            value(sums[atom][fragment][(2 * half) + (at % 2)], atom, half);
      }
    });
    visit(row, sides[0], sides[1]);
    row += S::kRowWarps * kGranule;
  }
}

/// In shared memory a channel has its granule's 16 values side by side, in the lanes' order.
template <class S, class Weights>
class Transposer {
  static constexpr int kRuns = S::kAtoms;  ///< Of a side.
  static constexpr int kChannelBytes = 2 * kGranule;
  static constexpr int kRunBytes = (kRun + 2) * kChannelBytes;
  static constexpr int kRoundRows = 4;  ///< From a lane's row to that of its next round.
  using T = gpu::Element<S::kType>;

 public:
  /// A piece is one run of 8 of the rows, and each lane of four gets a piece in each round.
  static constexpr int kRounds = kRuns / 2;
  static constexpr int kBytes = S::kThreads / ptx::kWarpSize * kRuns * kRunBytes;

  /// With `evens_first`, a run has its even channels and then its odd ones.
  __device__ Transposer(std::byte* stage, bool evens_first) {
    static_assert(kBytes <= S::kStageBytes);
    const int start = S::warp() * kRuns * kRunBytes;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const unsigned column = Weights::column(half);
      const unsigned in_run = column % kRun;
      const unsigned channel = evens_first ? (in_run / 2) + (in_run % 2 * 4) : in_run;
      to_[half] =
          stage + kept(start + place(column / kRun, channel) + (2 * kLaneRows * fragment_pair()));
    }
    const unsigned lane = threadIdx.x % ptx::kWarpSize;
    const unsigned piece = lane % 8 / 2;
    from_ = kept(ptx::shared_address(stage) + start + (piece / kRuns * kChunkBytes) +
                 place(piece % kRuns, (lane / 8 * 2) + (lane % 2)));
    const int position = static_cast<int>((lane % 4 / kRuns * 8) + (lane / 4));
    row_ = kept(lane_row(position % kLaneRows, position / kLaneRows));
  }

  /// The one of a side's runs that this lane stores.
  static __device__ int own_run() { return static_cast<int>(threadIdx.x % kRuns); }

  /// Rounds a side, of which so many rows exist. `to` is own_run() in the first.
  __device__ __forceinline__ void store(const Side<S>& values, T* to, int width, int rows) const {
    uint4 runs[kRounds];
    transpose(values, runs);
#pragma unroll
    for (int round = 0; round < kRounds; ++round) put(to, width, rows, round, runs[round]);
  }

  /// The same where each half of a run has a place of its own.
  __device__ __forceinline__ void store_halves(const Side<S>& values, T* const (&to)[2], int width,
                                               const int (&rows)[2]) const {
    uint4 runs[kRounds];
    transpose(values, runs);
#pragma unroll
    for (int round = 0; round < kRounds; ++round) {
      put(to[0], width, rows[0], round, uint2{runs[round].x, runs[round].y});
      put(to[1], width, rows[1], round, uint2{runs[round].z, runs[round].w});
    }
  }

  /// Of the granule's, the one of this lane's run.
  [[nodiscard]] __device__ int row(int round) const { return row_ + (round * kRoundRows); }

  __device__ __forceinline__ void transpose(const Side<S>& values, uint4 (&runs)[kRounds]) const {
    __syncwarp();
#pragma unroll
    for (int channel = 0; channel < S::kAtoms; ++channel) {
      const float* own = &values[channel * kLaneRows];
      *reinterpret_cast<uint2*>(to_[channel % 2] + place(channel / 2 * 2, 0)) = {
          gpu::pack<S::kType>(own[0], own[1]), gpu::pack<S::kType>(own[2], own[3])};
    }
    __syncwarp();
#pragma unroll
    for (int round = 0; round < kRounds; ++round) {
      std::uint32_t words[4];
      ptx::load_matrices<true>(words, from_ + (round * kChunkBytes));
      runs[round] = {words[0], words[1], words[2], words[3]};
    }
  }

 private:
  template <class Words>
  __device__ __forceinline__ void put(T* to, int width, int rows, int round, Words words) const {
    if (row(round) < rows) *reinterpret_cast<Words*>(to + (row(round) * width)) = words;
  }

  /// The gaps put the eight lines of each matrix into different banks.
  static __device__ int place(unsigned run, unsigned channel) {
    return static_cast<int>((run * kRunBytes) + (run / 2 * kChunkBytes) +
                            (channel * kChannelBytes));
  }

  std::byte* to_[2];  ///< For each of the lane's channels of the first atom.
  std::uint32_t from_;
  int row_;
};

}  // namespace evenmoe::detail::sm80
