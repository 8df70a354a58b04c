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
// the step runs again, on what the rounding has left over.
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
  static constexpr bool kFine = DepthScales<Reader>::kFine;
  static constexpr int kTables = DepthScales<Reader>::kBlocks;
  /// A pair for each two rows of the step. Those of a lane's fragments lie together.
  using Table = std::uint32_t[ptx::kWarpSize];
  struct Tables {
    Table near[kTables];
    Table far[kTables];
    Table zeros;
  };

  /// What the tensor cores get of the elements' products with their scales.
  enum class Product : std::uint8_t { kSingle, kRounded, kRoundedOfSplit, kRest };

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
    Product product = Product::kSingle;
    // With fine scales one more round, without products, brings the accumulators back to units
    // of 1. As nested loops, ptxas would serialise the wgmmas.
#pragma unroll 1
    for (int step = 0; kFine || step < stages.steps();) {
      float wanted = 1;
      const bool ends = kFine && __any_sync(ptx::kAllLanes, step == stages.steps());
      if (kFine && product == Product::kRoundedOfSplit) {
        product = Product::kRest;
      } else if (!ends) {
        stages.acquire();
        product = fill_tables(scales, stages.weights(), step, wanted);
        scales.fetch(step + 1);
      }
      if (kFine && __any_sync(ptx::kAllLanes, wanted != unit))
        rescale<kRows>(accumulators, __fdividef(unit, wanted));
      unit = wanted;
      if (ends) return;
      multiply_step<kRows>(accumulators, stages, reader, product,
                           step == 0 && product != Product::kRest);
      if (kFine && product == Product::kRoundedOfSplit) continue;
      __syncwarp();
      stages.advance();
      stages.release(step++);
    }
  }

 private:
  /// If the step's fine scales share a mantissa, that becomes the `unit`.
  __device__ __forceinline__ Product fill_tables(const DepthScales<Reader>& scales,
                                                 const std::byte* atoms, int step,
                                                 float& unit) const {
    const int lane = ptx::lane_index();
    RowScales rows[] = {scales.of(0, atoms), scales.of(1, atoms)};
    bool splits = false;
    if constexpr (kFine) {
      const float first = __shfl_sync(ptx::kAllLanes, mantissa_of(rows[0].fine), 0);
      splits = __any_sync(ptx::kAllLanes,
                          mantissa_of(rows[0].fine) != first || mantissa_of(rows[1].fine) != first);
      if (!splits) {
        unit = first;
#pragma unroll
        for (RowScales& row : rows) row.fine = without_mantissa(row.fine);
      }
    }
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
    for (int table = 0; table < kTables; ++table) {
      const auto [near, far] = split(table, Reader::kMissing);
      tables_.near[table][place] = near;
      fit = fit && far.x == 0 && far.y == 0;
    }
    if constexpr (kInt4)
      tables_.zeros[place] = Reader::kAnchor | rows[0].zero | (rows[1].zero << 16);
    fit = __all_sync(ptx::kAllLanes, fit);
#pragma unroll
    for (int table = 0; !fit && table < kTables; ++table) {
      const auto [near, far] = split(table, 1);
      tables_.near[table][place] = near;
      tables_.far[table][place] = gpu::pack<kType>(far.x, far.y);
    }
    __syncwarp();
    return fit ? Product::kSingle : splits ? Product::kRoundedOfSplit : Product::kRounded;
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

  template <int kRows, class Stages>
  __device__ __forceinline__ void multiply_step(Accumulators<Reader>& accumulators, Stages& stages,
                                                Reader& reader, Product product, bool first) const {
    const std::uint64_t rows = stages.rows();
#pragma unroll
    for (int iteration = 0; iteration < 2 * Reader::kAtoms; ++iteration) {
      const int block = iteration / Reader::kAtoms;
      const int atom = iteration % Reader::kAtoms;
      if (iteration >= 2) ptx::wait_for_wgmma<1>();
      Fragments fragments;
      reader.read(fragments, stages.weights(), block, atom);
      scale(fragments, block, atom, product);
      ptx::begin_wgmma();
#pragma unroll
      for (int slice = 0; slice < 2; ++slice) {
        ptx::wgmma<kRows, kType>(accumulators[atom], fragments[slice],
                                 rows + (((2 * block) + slice) * kSliceStride), true);
      }
      ptx::commit_wgmma();
      if (iteration == 0 && first) stages.release_held();
    }
    ptx::wait_for_wgmma<0>();
#pragma unroll
    for (auto& atom : accumulators) pin<kRows / 2>(atom);
  }

  __device__ __forceinline__ void scale(Fragments& fragments, int block, int atom,
                                        Product product) const {
    using Pairs = gpu::Vector<Pair<kType>, 4>;
    const auto own = [&](const Table& table) {
      return reinterpret_cast<const Pairs*>(table)[(4 * block) + (ptx::lane_index() % 4)];
    };
    const auto each = [&](auto value) {
#pragma unroll
      for (int index = 0; index < 8; ++index) {
        std::uint32_t& pair = fragments[index / 4][index % 4];
        pair = bits_of_pair(value(as_pair<kType>(pair), index / 2));
      }
    };
    if constexpr (kInt4) {
      const Pairs zeros = own(tables_.zeros);
      each([&](Pair<kType> elements, int at) { return __hsub2(elements, zeros.at[at]); });
    }
    const Pairs near = own(tables_.near[atom % kTables]);
    if (product == Product::kSingle) {
      each([&](Pair<kType> elements, int at) { return __hmul2(elements, near.at[at]); });
    } else {
      const Pairs far = own(tables_.far[atom % kTables]);
      if constexpr (Reader::kMissing != 1) {
        const auto missing = as_pair<kType>(gpu::pack<kType>(Reader::kMissing, Reader::kMissing));
        each([&](Pair<kType> elements, int /*at*/) { return __hmul2(elements, missing); });
      }
      const auto rounded = [&](Pair<kType> elements, int at) {
        return __hfma2(elements, near.at[at], __hmul2(elements, far.at[at]));
      };
      if (kFine && product == Product::kRest) {
        each([&](Pair<kType> elements, int at) {
          return __hfma2(elements, far.at[at],
                         __hfma2(elements, near.at[at], __hneg2(rounded(elements, at))));
        });
      } else {
        each(rounded);
      }
    }
#pragma unroll
    for (int index = 0; index < 8; ++index) ptx::pin(fragments[index / 4][index % 4]);
  }

  DepthScales<Reader> scales_;
  int depth_;
  Tables& tables_;  ///< This warp's.
};

}  // namespace evenmoe::detail::sm90
