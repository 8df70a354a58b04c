// The mainloops for fp8 weights with fp32 scales.
//
// An atom's product over one step is formed apart, then scaled and added to the accumulators in
// fp32. That applies the scales exactly, and keeps the tensor cores' short fp8 accumulator from
// losing bits. While one warpgroup adds, the other multiplies.
//
// With the weights as wgmma's A, a lane holds a quarter of the tile's rows, and reads a scale for
// each. In a tall tile those reads, on top of wgmma's own, saturate shared memory. So that one does
// not swap A and B: it takes 64 rows by the consumer's 128 channels, of which a lane holds two
// rows.
#pragma once

#include <cstdint>

#include "cuda/sm90/mainloop/byte_reader.cuh"
#include "cuda/sm90/ring.cuh"

namespace evenmoe::detail::sm90 {

/// The rows are e4m3 with scales, or of the output's type; for those the weights are widened in
/// registers.
template <DType kOutputType, DType kInputType, TileConfig kTileConfig>
class Fp8Mainloop : public TileShape<kOutputType, kInputType, kTileConfig> {
  using Base = TileShape<kOutputType, kInputType, kTileConfig>;
  static_assert(Base::kLines == 1, "an atom is one box of lines");

 public:
  using Base::Base;
  static constexpr Operands kOperands = is_fp8(kInputType) ? Operands::kFp8 : Operands::kFp8Weights;
  static constexpr int kAtomBytes = kAtomChannels * Base::kTile.k;
  static constexpr bool kWeightScales = true;
  static constexpr bool kRowScales = is_fp8(kInputType);
  static constexpr bool kStartsFromZero = true;
  static constexpr bool kMayUpdate = true;

  /// The four scales that a lane needs at one time lie together.
  static __device__ int scale_index(int row) {
    return (row / 16 * 16) + (row % 8 / 2 * 4) + (row / 8 % 2 * 2) + (row % 2);
  }

  template <int kRows, class Stages>
  __device__ __forceinline__ void multiply(Accumulators<Base>& accumulators, Stages& stages) const {
    float partial[kRows / 2];
#pragma unroll 1
    for (int step = 0; step < stages.steps(); ++step) {
      stages.acquire();
#pragma unroll
      for (int atom = 0; atom < Base::kAtoms; ++atom) {
        start_atom<kRows>(partial, stages.weights() + (atom * kAtomBytes), stages.rows());
        if (atom == 0 && step == 0) stages.release_held();
        add_atom<kRows>(accumulators[atom], partial, stages.scales(),
                        (stages.consumer() * Base::kAtoms) + atom);
      }
      __syncwarp();
      stages.advance();
      stages.release(step);
    }
  }

 private:
  /// Starts an atom's product for one step.
  template <int kRows>
  static __device__ __forceinline__ void start_atom(float (&partial)[kRows / 2],
                                                    const std::byte* atom, std::uint64_t rows) {
    if constexpr (kRowScales) {
      constexpr mma::Shape kMma{mma::Arch::kHopper, Base::kShape.m(), kRows, Base::kShape.k()};
      const std::uint64_t weights = describe(atom);
      ptx::begin_wgmma();
#pragma unroll
      for (int slice = 0; slice < Base::kSlices; ++slice) {
        ptx::wgmma<kMma.code(), Base::kRowType, mma::Layout::kTN>(
            partial, weights + (slice * kSliceStride), rows + (slice * kSliceStride), slice > 0);
      }
    } else {
      const int lane = ptx::lane_index();
      const int warp = ptx::thread_index() / ptx::kWarpSize % 4;
      std::uint32_t fragments[Base::kSlices][4];
#pragma unroll
      for (int index = 0; index < 4 * Base::kSlices; ++index) {
        std::uint32_t& bits = fragments[index / 4][index % 4];
        bits = widen<Base::kType>(*reinterpret_cast<const std::uint16_t*>(
            atom + byte_pair_offset(warp, lane, index / 4, 0) +
            byte_pair_offset(0, 0, 0, index % 4)));
      }
#pragma unroll
      for (int index = 0; index < 4 * Base::kSlices; ++index)
        ptx::pin(fragments[index / 4][index % 4]);
      ptx::begin_wgmma();
#pragma unroll
      for (int slice = 0; slice < Base::kSlices; ++slice)
        ptx::wgmma<kRows, Base::kType>(partial, fragments[slice], rows + (slice * kSliceStride),
                                       slice > 0);
    }
    ptx::commit_wgmma();
  }

  /// Waits for an atom's product, and adds it.
  template <int kRows>
  static __device__ __forceinline__ void add_atom(float (&accumulators)[Base::kAccumulators],
                                                  float (&partial)[kRows / 2],
                                                  const StageScales<Fp8Mainloop>& scales,
                                                  int atom) {
    const float weight = scales.atoms[atom];
    ptx::wait_for_wgmma<0>();
    pin<kRows / 2>(partial);
#pragma unroll
    for (int first = 0; first < kRows; first += 16) {
      float factors[4] = {weight, weight, weight, weight};
      if constexpr (kRowScales) {
        const float4 rows =
            *reinterpret_cast<const float4*>(&scales.rows[first + (ptx::lane_index() % 4 * 4)]);
        factors[0] *= rows.x;
        factors[1] *= rows.y;
        factors[2] *= rows.z;
        factors[3] *= rows.w;
      }
#pragma unroll
      for (int index = 0; index < 8 && first + (2 * index) < kRows; ++index) {
        const int at = (first / 2) + index;
        accumulators[at] =
            fmaf(partial[at], factors[(index / 4 * 2) + (index % 2)], accumulators[at]);
      }
    }
    pin<kRows / 2>(accumulators);
  }
};

/// An atom's accumulators are those of the first 64 rows, and then those of the rest. It has no
/// register to spare, so an update takes a kernel of its own.
template <DType kOutputType, TileConfig kTileConfig, bool kUpdates>
class UnswappedFp8Mainloop : public TileShape<kOutputType, DType::kFloat8E4M3, kTileConfig> {
  using Base = TileShape<kOutputType, DType::kFloat8E4M3, kTileConfig>;

 public:
  using Base::Base;
  static constexpr Operands kOperands = Operands::kFp8;
  static constexpr int kAtomBytes = kAtomChannels * kLineBytes;
  static constexpr bool kWeightScales = true;
  static constexpr bool kRowScales = true;
  static constexpr bool kMayUpdate = kUpdates;
  using RowOffset = std::uint32_t;  ///< Shared memory has no room for 64 bits.

  static __device__ int scale_index(int row) {
    return (row % 64 / 16 * 32) + (row % 8 * 4) + (row / 64 * 2) + (row / 8 % 2);
  }

  template <int kRows, class Stages>
  __device__ __forceinline__ void multiply(Accumulators<Base>& accumulators, Stages& stages) const {
    constexpr mma::Shape kMma{mma::Arch::kHopper, Base::kGranule, kConsumerChannels,
                              Base::kShape.k()};
    constexpr int kAtomValues = kMma.output_per_thread() / Base::kAtoms;
    constexpr int kBandStride = kMma.m() * kLineBytes / mma::kCoreMatrixBytes;
    const int own_rows = ptx::thread_index() % ptx::kWarpgroupSize / 4 * 4;
    float partial[kMma.output_per_thread()];
    // All that a step needs is fetched while the one before is in the tensor cores.
    std::uint64_t weights = 0;
    std::uint64_t rows = 0;
    float2 of_atoms;
    float4 of_rows;
    const auto fetch = [&] {
      stages.acquire();
      weights = describe(stages.weights());
      rows = stages.rows();
      of_atoms = reinterpret_cast<const float2*>(stages.scales().atoms)[stages.consumer()];
      of_rows = *reinterpret_cast<const float4*>(&stages.scales().rows[own_rows]);
    };
    // The first step has code of its own, which saves zeroing the accumulators.
    const auto run_step = [&]<bool kFirst>(int step) {
#pragma unroll
      for (int band = 0; band < kRows / kMma.m(); ++band) {
        ptx::begin_wgmma();
#pragma unroll
        for (int slice = 0; slice < Base::kSlices; ++slice) {
          ptx::wgmma<kMma.code(), Base::kRowType, mma::Layout::kTN>(
              partial, rows + ((band * kBandStride) + (slice * kSliceStride)),
              weights + (slice * kSliceStride), slice > 0);
        }
        ptx::commit_wgmma();
        if (kFirst && band == 0) stages.release_held();
        const float upper = band == 0 ? of_rows.x : of_rows.z;
        const float lower = band == 0 ? of_rows.y : of_rows.w;
        float factors[Base::kAtoms][2] = {{upper * of_atoms.x, lower * of_atoms.x},
                                          {upper * of_atoms.y, lower * of_atoms.y}};
        pin<2>(factors[0]);
        pin<2>(factors[1]);
        const bool last = band + 1 == kRows / kMma.m();
        if (last) stages.advance();
        if (last && step + 1 < stages.steps()) fetch();
        ptx::wait_for_wgmma<0>();
        pin<kMma.output_per_thread()>(partial);
        if (last) __syncwarp();
        if (last) stages.release(step);
#pragma unroll
        for (int index = 0; index < kMma.output_per_thread(); ++index) {
          float& sum =
              accumulators[index / kAtomValues][(band * kAtomValues) + (index % kAtomValues)];
          sum = fmaf(partial[index], factors[index / kAtomValues][index / 2 % 2], kFirst ? 0 : sum);
          ptx::pin(sum);
        }
      }
    };
    fetch();
    run_step.template operator()<true>(0);
#pragma unroll 1
    for (int step = 1; step < stages.steps(); ++step) run_step.template operator()<false>(step);
#pragma unroll
    for (auto& atom : accumulators) {
#pragma unroll
      for (int at = kRows / 2; at < Base::kAccumulators; ++at) atom[at] = 0;
    }
  }
};

}  // namespace evenmoe::detail::sm90
