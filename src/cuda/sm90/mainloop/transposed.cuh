// The mainloop of a backward pass through quantised weights, whose stored rows are the depth. As in
// expanding.cuh, a warp expands an atom's two slices in registers while the tensor cores multiply
// those before. There is one kernel for each kind of element; the scales' format is a branch.
//
// Scales change along the depth, so they multiply the elements. At the start of a step each warp
// writes a table of them, each as the sum of two 16-bit numbers, and only waits for its own lanes.
//
// An fp32 scale must not round the elements. Mostly all rows of a step have the same mantissa: then
// the exponents go to the elements, and the accumulators count in units of that mantissa. Otherwise
// the step runs again, on what the rounding has left over.
#pragma once

#include <cstddef>
#include <cstdint>

#include "cuda/sm90/mainloop/depth_scales.cuh"
#include "cuda/sm90/ring.cuh"

namespace evenmoe::detail::sm90 {

template <class Reader>
class TransposedMainloop : public Reader {
  static constexpr bool kInt4 = is_int4(Reader::kOperands);
  /// The second is that of the second atom for e2m1, and has the zero points for int4.
  static constexpr int kTables = Reader::kPacked ? 2 : 1;
  /// For each two rows of the step. Those of a lane's fragments lie together.
  using Table = uint2[ptx::kWarpSize];

 public:
  static constexpr DType kType = Reader::kType;
  static constexpr bool kStartsFromZero = true;
  struct alignas(32) Scratch {
    Table tables[4 * Reader::kConsumers][kTables];
  };

  __device__ explicit TransposedMainloop(const ConsumerLane& own)
      : Reader(own),
        scales_(own),
        depth_(own.arguments.job.depth),
        tables_(static_cast<Scratch*>(own.scratch)->tables[(4 * own.consumer) + own.warp]) {}

  template <int kRows, class Stages>
  __device__ __forceinline__ void multiply(Accumulators<Reader>& accumulators,
                                           Stages& stages) const {
    Reader reader = *this;
    DepthScales<Reader> scales = scales_;
    float unit = 1;
    bool again = false;
    bool splits = false;
    // One more round, without products, brings the accumulators back to units of 1.
#pragma unroll 1
    for (int step = 0;;) {
      float wanted = 1;
      if (step < stages.steps() && !again) {
        stages.acquire();
        splits = !fill_tables(scales, stages.weights(), step, wanted);
        scales.fetch(step + 1);
      }
      if (!kInt4 && wanted != unit) {
        rescale<kRows>(accumulators, __fdividef(unit, wanted));
        unit = wanted;
      }
      if (step == stages.steps()) return;
      multiply_step<kRows>(accumulators, stages, reader, again, step == 0 && !again);
      again = !kInt4 && splits && !again;
      if (again) continue;
      __syncwarp();
      stages.advance();
      stages.release(step++);
    }
  }

 private:
  /// Returns whether the step's fine scales share a mantissa, which is then the `unit`.
  __device__ __forceinline__ bool fill_tables(const DepthScales<Reader>& scales,
                                              const std::byte* atoms, int step, float& unit) const {
    const int lane = ptx::lane_index();
    RowScales rows[] = {scales.of(0, atoms), scales.of(1, atoms)};
    const float first = __shfl_sync(ptx::kAllLanes, mantissa_of(rows[0].fine), 0);
    const bool shared = kInt4 || __all_sync(ptx::kAllLanes, mantissa_of(rows[0].fine) == first &&
                                                                mantissa_of(rows[1].fine) == first);
    if (shared && !kInt4) unit = first;
    const bool exists = (step * Reader::kTile.k) + (2 * lane) < depth_;
    const int place = (lane / 16 * 16) + (lane % 4 * 4) + (lane / 4 % 4);
#pragma unroll
    for (int table = 0; table < kTables; ++table) {
      float factors[2];
#pragma unroll
      for (int row = 0; row < 2; ++row) {
        const float fine = shared ? without_mantissa(rows[row].fine) : rows[row].fine;
        factors[row] = exists ? rows[row].blocks[table] * fine * Reader::kExcess : 0;
      }
      const std::uint32_t near = gpu::pack<kType>(factors[0], factors[1]);
      const float2 rounded = as_floats<kType>(near);
      uint2 entry{near, gpu::pack<kType>(factors[0] - rounded.x, factors[1] - rounded.y)};
      if constexpr (kInt4) {
        if (table == 1) entry = {Reader::kInt4Anchor | rows[0].zero | (rows[1].zero << 16), 0};
      }
      tables_[table][place] = entry;
    }
    __syncwarp();
    return shared;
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
                                                Reader& reader, bool rest, bool first) const {
    const std::uint64_t rows = stages.rows();
#pragma unroll
    for (int iteration = 0; iteration < 2 * Reader::kAtoms; ++iteration) {
      const int block = iteration / Reader::kAtoms;
      const int atom = iteration % Reader::kAtoms;
      if (iteration >= 2) ptx::wait_for_wgmma<1>();
      Fragments fragments;
      reader.read(fragments, stages.weights(), block, atom);
      scale(fragments, block, atom, rest);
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

  /// Leaves the rounded products, or else the `rest` of them.
  __device__ __forceinline__ void scale(Fragments& fragments, int block, int atom,
                                        bool rest) const {
    const int own = (16 * block) + (ptx::lane_index() % 4 * 4);
    const auto entries = [&](int table) {
      return *reinterpret_cast<const gpu::Vector<uint2, 4>*>(&tables_[table][own]);
    };
    const auto factors = entries(kInt4 ? 0 : atom % kTables);
    gpu::Vector<uint2, 4> zeros{};
    if constexpr (kInt4) zeros = entries(1);
    const auto each = [&](bool of_rest) {
#pragma unroll
      for (int index = 0; index < 8; ++index) {
        std::uint32_t& pair = fragments[index / 4][index % 4];
        Pair<kType> elements = as_pair<kType>(pair);
        if (kInt4) elements = __hsub2(elements, as_pair<kType>(zeros.at[index / 2].x));
        const Pair<kType> near = as_pair<kType>(factors.at[index / 2].x);
        const Pair<kType> far = as_pair<kType>(factors.at[index / 2].y);
        Pair<kType> value = __hfma2(elements, near, __hmul2(elements, far));
        if (of_rest) value = __hfma2(elements, far, __hfma2(elements, near, __hneg2(value)));
        pair = bits_of_pair(value);
      }
    };
    if (rest) {
      each(true);
    } else {
      each(false);
    }
#pragma unroll
    for (int index = 0; index < 8; ++index) ptx::pin(fragments[index / 4][index % 4]);
  }

  DepthScales<Reader> scales_;
  int depth_;
  Table* tables_;  ///< This warp's.
};

}  // namespace evenmoe::detail::sm90
