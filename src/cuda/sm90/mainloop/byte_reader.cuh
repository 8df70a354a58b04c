// Reads 8-bit weights in the standard layout, for expanding.cuh.
//
// A scale that holds for the whole depth is left to the epilogue. Those of small blocks multiply
// the elements. They lie too far apart for TMA, and at any alignment, so the consumers read them
// from L2, two steps ahead: the four lanes that share four channels take a block of 32 each.
#pragma once

#include <cstddef>
#include <cstdint>

#include "cuda/operands/decoders.cuh"
#include "cuda/ptx/cache.cuh"
#include "cuda/sm90/tile_shape.cuh"

namespace evenmoe::detail::sm90 {

/// Where a lane's two elements of a fragment's register lie in an atom of 64-byte lines, two of
/// which share a place in the swizzle. A slice is one piece of a line.
__device__ __forceinline__ int byte_pair_offset(int warp, int lane, int slice, int part) {
  constexpr int kLine = kLineBytes / 2;
  return (((warp * 16) + (lane / 4) + (part % 2 * 8)) * kLine) +
         ((slice ^ (lane / 8)) * mma::kCoreMatrixBytes) + (lane % 4 * 2) + (part / 2 * 8);
}

/// With kMx the scales are powers of two, and so multiply pairs in the fragments' own type.
template <Operands kKind, DType kOutputType, TileConfig kTileConfig, bool kMx = false>
class ByteReader : public TileShape<kOutputType, kOutputType, kTileConfig> {
  using Base = TileShape<kOutputType, kOutputType, kTileConfig>;
  static constexpr bool kScaled = kKind == Operands::kScaledFp8;
  static_assert(Base::kLines == 1, "an atom is one box of lines");

 public:
  static constexpr Operands kOperands = kKind;
  static constexpr int kAtomBytes = kAtomChannels * Base::kTile.k;
  static constexpr int kLoadAhead = 0;  ///< expand() reads the elements.

  __device__ explicit ByteReader(const ConsumerLane& own)
      : Base(own), job_(own.arguments.job), first_(byte_pair_offset(own.warp, own.lane, 0, 0)) {
    if constexpr (kScaled) {
      const StoredMatrix matrix = job_.stored_weights(own.tile.source, own.tile.weight_index);
      scales_ = matrix.scale_at(0, 0);
#pragma unroll
      for (int index = 0; index < 4; ++index) {
        const int channel =
            own.arguments.channel_in<Base>(own.tile, (own.consumer * Base::kAtoms) + (index / 2),
                                           (own.warp * 16) + (index % 2 * 8) + (own.lane / 4));
        rows_[index] = static_cast<unsigned>(matrix.scale_at(channel, 0) - scales_);
      }
      fetch(0);
    }
  }

  /// By the warp that loads the weights, which is some steps ahead of the first fetch().
  static __device__ void prefetch(const Arguments& arguments, const WorkTile& tile) {
    if (!kScaled) return;
    const StoredMatrix matrix = arguments.job.stored_weights(tile.source, tile.weight_index);
#pragma unroll 1
    for (int at = ptx::lane_index(); at < Base::kTile.m; at += ptx::kWarpSize) {
      const int channel = arguments.channel_in<Base>(tile, at / kAtomChannels, at % kAtomChannels);
      ptx::prefetch_to_l2(matrix.scale_at(channel, 0));
    }
  }

  __device__ __forceinline__ void load(const std::byte* atoms, int step) {
    atoms_ = atoms;
    if constexpr (kScaled) {
      first_block_ = step % 2 * 2;
      if (step % 2 != 0) return;
#pragma unroll
      for (int index = 0; index < 4; ++index) {
        current_[index] = is_mx() ? bits_of(decode_mx_scale(fetched_[index])) : fetched_[index];
        if (kMx && index % 2 != 0) pair_up(current_[index - 1], current_[index]);
      }
      fetch(step + 2);
    }
  }

  __device__ __forceinline__ void expand(Fragments& fragments, int /*line*/, int atom,
                                         int block) const {
    std::uint32_t scales[2] = {};
#pragma unroll
    for (int half = 0; kScaled && half < (kMx ? kFactors : 2); ++half)
      scales[half] =
          __shfl_sync(ptx::kAllLanes, current_[(2 * atom) + half], first_block_ + block, 4);
#pragma unroll
    for (int index = 0; index < 8; ++index) {
      const int slice = (2 * block) + (index / 4);
      const int part = index % 4;
      const std::uint16_t codes = *reinterpret_cast<const std::uint16_t*>(
          atoms_ + (first_ ^ (slice * mma::kCoreMatrixBytes)) + (atom * kAtomBytes) +
          byte_pair_offset(0, 0, 0, part));
      std::uint32_t& fragment = fragments[index / 4][part];
      if constexpr (kMx) {
        auto pair = as_pair<kOutputType>(widen<kOutputType>(codes));
#pragma unroll
        for (int factor = 0; factor < kFactors; ++factor)
          pair = __hmul2(pair, repeat(as_pair<kOutputType>(scales[factor]), part % 2));
        fragment = bits_of_pair(pair);
      } else if constexpr (kScaled) {
        const float scale = from_bits(scales[part % 2]);
        fragment =
            scale_pair<kOutputType, DType::kFloat16>(widen<DType::kFloat16>(codes), scale, scale);
      } else {
        fragment = kKind == Operands::kInt8Channel ? widen_int8<kOutputType>(codes, 0)
                                                   : widen<kOutputType>(codes);
      }
    }
  }

 private:
  /// An MX scale is a bfloat16, but the product of two float16.
  static constexpr int kFactors = kOutputType == DType::kFloat16 ? 2 : 1;

  /// From two channels' scales to the pairs of their first and second factors. No element rounds in
  /// its product with the first, and beyond the second's range all are 0 or infinite anyway.
  static __device__ __forceinline__ void pair_up(std::uint32_t& first, std::uint32_t& second) {
    if constexpr (kFactors == 1) {
      first = __byte_perm(first, second, 0x7632);
    } else {
      constexpr float kMost = 0x1p15F;
      const auto split = [&](float scale) {
        const float near = fminf(fmaxf(scale, 1 / kMost), kMost);
        const float rest = scale * from_bits((2 * bits_of(1.0F)) - bits_of(near));
        return float2{near, rest > kMost ? kMost : rest};
      };
      const float2 low = split(from_bits(first));
      const float2 high = split(from_bits(second));
      first = gpu::pack<kOutputType>(low.x, high.x);
      second = gpu::pack<kOutputType>(low.y, high.y);
    }
  }

  [[nodiscard]] __device__ bool is_mx() const { return kMx || job_.weights.encoding.traits.mx; }

  /// For this step and the next. Past the depth, the last block's.
  __device__ __forceinline__ void fetch(int step) {
    const Encoding& encoding = job_.weights.encoding;
    const int column =
        min((step * Base::kTile.k) + (ptx::lane_index() % 4 * kMxBlock), job_.depth - 1);
    const unsigned along = (column >> encoding.traits.column_shift) *
                           static_cast<unsigned>(encoding.scales.column_stride);
#pragma unroll
    for (int index = 0; index < 4; ++index) {
      const std::uint8_t* row = scales_ + rows_[index];
      fetched_[index] = is_mx() ? __ldcg(row + along)
                                : __ldcg(reinterpret_cast<const std::uint32_t*>(row) + along);
    }
  }

  const MatmulJob& job_;
  int first_;
  const std::byte* atoms_ = nullptr;
  // The scales of the lane's two channels of each atom.
  const std::uint8_t* scales_ = nullptr;
  unsigned rows_[4] = {};
  std::uint32_t fetched_[4] = {};
  std::uint32_t current_[4] = {};
  int first_block_ = 0;
};

}  // namespace evenmoe::detail::sm90
