// 8-bit weights in the standard layout, widened in registers unless the rows are fp8 too. See
// mainloop.cuh.
#pragma once

#include <cstddef>
#include <cstdint>

#include "cuda/operands/pairs.cuh"
#include "cuda/sm80/weights/plain.cuh"
#include "cuda/sm80/weights/scales.cuh"

namespace evenmoe::detail::sm80 {

/// What the three readers below share.
template <class S>
class ScaledWeights {
 public:
  struct Copier {
    ElementCopier<S> elements;
    ScaleTable<S> scales;

    __device__ Copier(const MatmulJob& job, const gpu::WorkTile& tile)
        : elements(job, tile), scales(job, tile) {}

    __device__ __forceinline__ void copy(std::uint32_t stage, int left, int part) {
      elements.copy(stage, left, part);
      if (part == 1) scales.copy(stage, left);
    }
  };

  __device__ explicit ScaledWeights(const MatmulJob& job) : job_(job) {}

  [[nodiscard]] __device__ float block_scale(const std::byte* stage, int atom) const {
    return scale(stage, S::first_channel(atom) / kAtomChannels, 0);
  }

 protected:
  /// Whether scales multiply the elements, which are then rounded.
  static constexpr bool kScalesElements = S::kOperands == Operands::kScaledFp8;

  [[nodiscard]] __device__ float scale(const std::byte* stage, int row, int block) const {
    return ScaleTable<S>::at(job_, stage, row, block);
  }

  /// From the two lowest bytes.
  static __device__ __forceinline__ std::uint32_t pair_of(std::uint32_t codes, float low,
                                                          float high) {
    if constexpr (kScalesElements)
      return scale_pair<S::kType, DType::kFloat16>(widen<DType::kFloat16>(codes), low, high);
    return S::kOperands == Operands::kInt8Channel ? widen_int8<S::kProductType>(codes, 0)
                                                  : widen<S::kProductType>(codes);
  }

 private:
  const MatmulJob& job_;
};

/// Beside fp8 rows a line has 128 codes, and ldmatrix gives what mma.sync takes.
template <class S>
struct Fp8Weights : PlainWeights<S>, ScaledWeights<S> {
  using Copier = typename ScaledWeights<S>::Copier;
  using ScaledWeights<S>::ScaledWeights;
};

/// A lane's two neighbours are not what ldmatrix would give it, so it loads them itself.
template <class S>
class ByteWeights : public AtomsInOrder<S>, public ScaledWeights<S> {
  using Base = ScaledWeights<S>;

 public:
  using Base::Base;
  static constexpr int kRawSlices = 1;
  static constexpr bool kScalesDepth = false;

  struct Raw {
    std::uint16_t codes[S::kAtoms][4];
    float scales[S::kAtoms][2];
  };

  __device__ __forceinline__ Raw load(const std::byte* stage, int slice) const {
    Raw raw{};
    const std::byte* own =
        stage + S::kWeights + chunk_place<S::kDepth>(fragment_row(), slice) + (2 * fragment_pair());
#pragma unroll
    for (int atom = 0; atom < S::kAtoms; ++atom) {
#pragma unroll
      for (int part = 0; part < 4; ++part) {
        const int line = S::first_channel(atom) + (part % 2 * 8);
        raw.codes[atom][part] =
            *reinterpret_cast<const std::uint16_t*>(own + (line * S::kDepth) + (part / 2 * 8));
        if (Base::kScalesElements && part < 2)
          raw.scales[atom][part] = this->scale(stage, line + fragment_row(), slice / 2);
      }
    }
    return raw;
  }

  static __device__ __forceinline__ void expand(std::uint32_t (&a)[4], const Raw& raw, int atom,
                                                int /*slice*/) {
#pragma unroll
    for (int part = 0; part < 4; ++part) {
      const float scale = raw.scales[atom][part % 2];
      a[part] = Base::pair_of(raw.codes[atom][part], scale, scale);
    }
  }
};

/// For a backward pass. ldmatrix transposes pairs of bytes, so a lane gets two neighbouring
/// channels at two depths, and those channels become its two rows of the atom.
template <class S>
class TransposedByteWeights : public AtomsInOrder<S>, public ScaledWeights<S> {
  using Base = ScaledWeights<S>;
  static constexpr int kPairs = S::kAtoms / 2;
  static_assert(S::kPromotes || kPairs == 2,
                "a pair of atoms shares its scales, so lies on one side");

 public:
  using Base::Base;
  static constexpr int kRawSlices = 1;
  static constexpr bool kScalesDepth = S::kSplits;

  struct Raw {
    std::uint32_t codes[kPairs][4];  ///< By atom, then by 8 of depth.
    float scales[kPairs][4];         ///< Of the lane's four depths.
  };

  static __device__ int column(int half) { return (2 * fragment_row()) + half; }

  __device__ __forceinline__ Raw load(const std::byte* stage, int slice) const {
    Raw raw{};
    const int lane = static_cast<int>(threadIdx.x % ptx::kWarpSize);
#pragma unroll
    for (int pair = 0; pair < kPairs; ++pair) {
      const unsigned channel = S::first_channel((2 * pair) + (lane / 16));
      const int place =
          static_cast<int>(channel / kLineBytes * kPanelBytes) +
          (slice * kSliceDepth * kLineBytes) +
          chunk_place(lane % 16, static_cast<int>(channel % kLineBytes / kChunkBytes));
      ptx::load_matrices<true>(raw.codes[pair], ptx::shared_address(stage + S::kWeights) + place);
      const int block =
          S::kOperands == Operands::kScaledFp8 ? S::first_channel(2 * pair) / kMxBlock : 0;
#pragma unroll
      for (int at = 0; !S::kPromotes && at < 4; ++at) {
        const int depth = (slice * kSliceDepth) + (at / 2 * 8) + (2 * fragment_pair()) + (at % 2);
        raw.scales[pair][at] = this->scale(stage, depth, block);
      }
    }
    return raw;
  }

  static __device__ __forceinline__ void expand(std::uint32_t (&a)[4], const Raw& raw, int atom,
                                                int /*slice*/) {
#pragma unroll
    for (int part = 0; part < 4; ++part) {
      const std::uint32_t codes = raw.codes[atom / 2][(atom % 2 * 2) + (part / 2)];
      const float* scales = &raw.scales[atom / 2][part / 2 * 2];
      a[part] =
          Base::pair_of(__byte_perm(codes, 0, part % 2 == 0 ? 0x20 : 0x31), scales[0], scales[1]);
    }
  }

  static __device__ float4 depth_scales(const Raw& raw, int /*slice*/) {
    return {raw.scales[0][0], raw.scales[0][1], raw.scales[0][2], raw.scales[0][3]};
  }
};

}  // namespace evenmoe::detail::sm80
