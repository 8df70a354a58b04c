// The mainloop of a backward pass through quantised weights, whose stored rows are the depth. As in
// expanding.cuh, a warp expands an atom's two slices in registers while the tensor cores multiply
// those before. A warp's own instructions set the pace, so each kind of scales has its own kernel.
//
// Scales change along the depth, so they multiply the elements. At the start of a step each warp
// writes a table of them, and only waits for its own lanes. Mostly they fit 16 bits, and a pair of
// elements takes a single product. Otherwise each is the sum of two 16-bit numbers.
//
// An fp32 scale must not round the elements. Mostly all rows of a step have the same mantissa: then
// the exponents go to the elements, and the accumulators count in units of that mantissa. Otherwise
// a second product adds what the rounding has left over.
#pragma once

#include <cuda/std/utility>

#include <cstddef>
#include <cstdint>

#include "cuda/sm90/mainloop/depth_scales.cuh"
#include "cuda/sm90/ring.cuh"

namespace evenmoe::detail::sm90 {

template <class Reader>
class TransposedMainloop : public Reader {
  static constexpr bool kInt4 = is_int4(Reader::kOperands);
  static constexpr FineScales kFine = DepthScales<Reader>::kFine;
  static constexpr bool kUnits = kFine == FineScales::kByStep || kFine == FineScales::kMostlyByStep;
  static constexpr int kTables = DepthScales<Reader>::kBlocks;
  /// A pair for each two rows of the step. Those of a lane's fragments lie together.
  using Table = std::uint32_t[ptx::kWarpSize];
  struct Tables {
    Table near[kTables];
    Table far[kTables];
    Table zeros;
  };

  using Pairs = gpu::Vector<Pair<Reader::kType>, 4>;

  struct StepScales {
    float unit = 1;
    bool fit = true;             ///< 16 bits hold them.
    bool splits = false;         ///< It takes the second product.
    Pair<Reader::kType> common;  ///< With FineScales::kByStep, in the place of the tables.
  };

 public:
  static constexpr DType kType = Reader::kType;
  static constexpr bool kStartsFromZero = true;
  struct alignas(16) Scratch {
    Tables of_warp[4 * Reader::kConsumers];
  };

  __device__ explicit TransposedMainloop(const ConsumerLane& own)
      : Reader(own),
        scales_(own),
        depth_(own.arguments.job.depth),
        tables_(static_cast<Scratch*>(own.scratch)->of_warp[(4 * own.consumer) + own.warp]) {}

  template <int kRows, class Stages>
  __device__ __forceinline__ void multiply(Accumulators<Reader>& accumulators,
                                           Stages& stages) const {
    Reader reader = *this;
    DepthScales<Reader> scales = scales_;
    float unit = 1;
    // One more round, without products, brings the accumulators back to units of 1. With that
    // after the loop, ptxas would serialise the wgmmas.
#pragma unroll 1
    for (int step = 0; kUnits || step < stages.steps(); ++step) {
      const bool ends = kUnits && __any_sync(ptx::kAllLanes, step == stages.steps());
      StepScales own{};
      if (!ends) {
        stages.acquire();
        reader.fetch(stages.weights(), 0, 0);
        own = prepare(scales, stages.weights(), step);
        scales.fetch(step + 1);
      }
      if (kUnits && __any_sync(ptx::kAllLanes, own.unit != unit))
        rescale<kRows>(accumulators, __fdividef(unit, own.unit));
      unit = own.unit;
      if (ends) return;
      if (own.splits) {
        multiply_step<kRows, 2>(accumulators, stages, reader, own, step == 0);
      } else {
        multiply_step<kRows, 1>(accumulators, stages, reader, own, step == 0);
      }
      __syncwarp();
      stages.advance();
      stages.release(step);
    }
  }

 private:
  __device__ __forceinline__ StepScales prepare(const DepthScales<Reader>& scales,
                                                const std::byte* atoms, int step) const {
    RowScales rows[] = {scales.of(0, atoms), scales.of(1, atoms)};
    StepScales own{.splits = kFine == FineScales::kByRow};
    if constexpr (kFine == FineScales::kByStep) {
      const float power = without_mantissa(rows[0].fine) * Reader::kExcess;
      return {.unit = mantissa_of(rows[0].fine),
              .common = as_pair<kType>(gpu::pack<kType>(power, power))};
    } else if constexpr (kFine == FineScales::kMostlyByStep) {
      const float first = __shfl_sync(ptx::kAllLanes, mantissa_of(rows[0].fine), 0);
      own.splits = __any_sync(
          ptx::kAllLanes, mantissa_of(rows[0].fine) != first || mantissa_of(rows[1].fine) != first);
      if (!own.splits) {
        own.unit = first;
#pragma unroll
        for (RowScales& row : rows) row.fine = without_mantissa(row.fine);
      }
    }
    own.fit = fill_tables(rows, step, own.splits);
    return own;
  }

  /// Returns whether the scales fit.
  __device__ __forceinline__ bool fill_tables(const RowScales (&rows)[2], int step,
                                              bool splits) const {
    const int lane = ptx::lane_index();
    const bool exists = (step * Reader::kTile.k) + (2 * lane) < depth_;
    const auto split = [&](int table, float by) {
      const auto factor = [&](const RowScales& row) {
        return exists ? row.blocks[table] * row.fine * Reader::kExcess * by : 0;
      };
      const std::uint32_t near = gpu::pack<kType>(factor(rows[0]), factor(rows[1]));
      const float2 rounded = as_floats<kType>(near);
      return cuda::std::pair{near,
                             float2{factor(rows[0]) - rounded.x, factor(rows[1]) - rounded.y}};
    };
    const int place = (lane / 16 * 16) + (lane % 4 * 4) + (lane / 4 % 4);
    bool fit = !splits;
#pragma unroll
    for (int table = 0; !splits && table < kTables; ++table) {
      const auto [near, far] = split(table, Reader::kMissing);
      tables_.near[table][place] = near;
      fit = fit && far.x == 0 && far.y == 0;
    }
    if constexpr (kInt4)
      tables_.zeros[place] = Reader::kAnchor | rows[0].zero | (rows[1].zero << 16);
    fit = !splits && __all_sync(ptx::kAllLanes, fit);
#pragma unroll
    for (int table = 0; !fit && table < kTables; ++table) {
      const auto [near, far] = split(table, 1);
      tables_.near[table][place] = near;
      tables_.far[table][place] = gpu::pack<kType>(far.x, far.y);
    }
    __syncwarp();
    return fit;
  }

  static __device__ bool is_normal(float scale) {
    return fabsf(scale) >= power_of_two(-126) && is_finite(scale);
  }
  static __device__ float mantissa_of(float scale) {
    return is_normal(scale) ? from_bits((bits_of(scale) & 0x007FFFFFU) | bits_of(1.0F)) : 1;
  }
  static __device__ float without_mantissa(float scale) {
    return is_normal(scale) ? from_bits(bits_of(scale) & 0xFF800000U) : scale;
  }

  template <int kRows>
  static __device__ __forceinline__ void rescale(Accumulators<Reader>& accumulators, float ratio) {
#pragma unroll
    for (auto& atom : accumulators) {
#pragma unroll
      for (int at = 0; at < kRows / 2; ++at) atom[at] *= ratio;
      pin<kRows / 2>(atom);
    }
  }

  static __device__ __forceinline__ Pairs pairs_of(const Table& table, int block) {
    return reinterpret_cast<const Pairs*>(table)[(4 * block) + (ptx::lane_index() % 4)];
  }

  __device__ __forceinline__ Pairs near_of(const StepScales& own, int block, int atom) const {
    if constexpr (kFine == FineScales::kByStep)
      return {{own.common, own.common, own.common, own.common}};
    return pairs_of(tables_.near[atom % kTables], block);
  }

  /// What an iteration reads of shared memory is loaded in the one before.
  template <int kRows, int kProducts, class Stages>
  __device__ __forceinline__ void multiply_step(Accumulators<Reader>& accumulators, Stages& stages,
                                                Reader& reader, const StepScales& own,
                                                bool first) const {
    constexpr int kAtoms = Reader::kAtoms;
    constexpr int kInFlight = Reader::kPacked && kProducts == 2 ? 1 : 2;  // As registers allow.
    const std::uint64_t rows = stages.rows();
    Pairs next_near = near_of(own, 0, 0);
#pragma unroll
    for (int iteration = 0; iteration < 2 * kAtoms; ++iteration) {
      const int block = iteration / kAtoms;
      const int atom = iteration % kAtoms;
      if (iteration >= kInFlight) ptx::wait_for_wgmma<kInFlight - 1>();
      Fragments fragments[kProducts];
      reader.expand(fragments[0], atom);
      const Pairs near = next_near;
      if (const int next = iteration + 1; next < 2 * kAtoms) {
        reader.fetch(stages.weights(), next / kAtoms, next % kAtoms);
        if (kTables > 1 || next % kAtoms == 0)
          next_near = near_of(own, next / kAtoms, next % kAtoms);
      }
      scale(fragments, block, atom, own.fit, near);
      ptx::begin_wgmma();
#pragma unroll
      for (int index = 0; index < 2 * kProducts; ++index) {
        const int slice = index % 2;
        ptx::wgmma<kRows, kType>(accumulators[atom], fragments[index / 2][slice],
                                 rows + (((2 * block) + slice) * kSliceStride), true);
      }
      ptx::commit_wgmma();
      if (iteration == 0 && first) stages.release_held();
    }
    ptx::wait_for_wgmma<0>();
#pragma unroll
    for (auto& atom : accumulators) pin<kRows / 2>(atom);
  }

  /// The first fragments come with the elements.
  template <int kProducts>
  __device__ __forceinline__ void scale(Fragments (&fragments)[kProducts], int block, int atom,
                                        bool fit, const Pairs& near) const {
    const auto each = [&](int product, auto value) {
#pragma unroll
      for (int index = 0; index < 8; ++index) {
        fragments[product][index / 4][index % 4] =
            bits_of_pair(value(as_pair<kType>(fragments[0][index / 4][index % 4]), index / 2));
      }
    };
    const auto by_near = [&](Pair<kType> elements, int at) {
      return __hmul2_rn(elements, near.at[at]);
    };
    if constexpr (kInt4) {
      const Pairs zeros = pairs_of(tables_.zeros, block);
      each(0, [&](Pair<kType> elements, int at) { return __hsub2(elements, zeros.at[at]); });
    }
    if (kProducts == 1 && fit) {
      each(0, by_near);
    } else {
      const Pairs far = pairs_of(tables_.far[atom % kTables], block);
      if constexpr (Reader::kMissing != 1) {
        const auto missing = as_pair<kType>(gpu::pack<kType>(Reader::kMissing, Reader::kMissing));
        each(0, [&](Pair<kType> elements, int /*at*/) { return __hmul2(elements, missing); });
      }
      if constexpr (kProducts == 2) {
        each(1, [&](Pair<kType> elements, int at) {
          return __hfma2(elements, far.at[at],
                         __hfma2(elements, near.at[at], __hneg2(by_near(elements, at))));
        });
        each(0, by_near);
      } else {
        each(0, [&](Pair<kType> elements, int at) {
          return __hfma2(elements, near.at[at], __hmul2(elements, far.at[at]));
        });
      }
    }
#pragma unroll
    for (int index = 0; index < 8 * kProducts; ++index)
      ptx::pin(fragments[index / 8][index / 4 % 2][index % 4]);
  }

  DepthScales<Reader> scales_;
  int depth_;
  Tables& tables_;  ///< This warp's.
};

}  // namespace evenmoe::detail::sm90
