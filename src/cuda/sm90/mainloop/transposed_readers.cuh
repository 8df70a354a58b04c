// Reads the elements of quantised weights across their stored rows, for transposed.cuh. An atom's
// box is 64 stored rows, which are the depth, by 64 columns; a warp takes 32 of those columns.
//
// A reader has
//
//   kAtomBytes, corner_of(), channel_of()   As in tile_shape.cuh.
//   fetch(atoms, block, atom)               Loads two slices of 32 rows. Atoms come in order.
//   expand(elements, atom)                  Those fetched last.
//   kExcess                                 What a scale must be multiplied by for those.
//   kMissing                                A further factor, for them or else for the scale.
//   kAnchor                                 What int4 elements have besides their zero points.
#pragma once

#include <cstddef>
#include <cstdint>

#include "cuda/operands/decoders.cuh"
#include "cuda/ptx/fragments.cuh"
#include "cuda/sm90/tile_shape.cuh"

namespace evenmoe::detail::sm90 {

inline constexpr int kWarpChannels = kConsumerChannels / 4;

/// 4-bit weights in the fast layout. A lane takes the same half of the words of two neighbouring
/// rows. Together those are an ordinary word, whose pairs run down the rows.
template <Operands kKind, DType kType>
class TransposedPackedReader : public TileShape<kType, kType, transposed_tile(kKind)> {
  static constexpr int kHigh = 64 / packed::kRows;

 public:
  static constexpr Operands kOperands = kKind;
  static constexpr bool kPacked = true;
  static constexpr int kAtomBytes =
      round_up(kHigh * max_tile_bytes(Operands::kInt4), kSwizzlePeriod);
  static constexpr float kExcess = 1;
  static constexpr float kMissing = is_int4(kKind)             ? 1
                                    : kType == DType::kFloat16 ? 0x1p14F
                                                               : 0x1p126F;
  /// Two numbers whose last place is 1.
  static constexpr std::uint32_t kAnchor = kType == DType::kFloat16 ? 0x64006400U : 0x43004300U;

  static __device__ Corner<5> corner_of(int channel, int depth, int /*half*/, int expert) {
    return {{0, depth / packed::kRows, 0, channel / packed::kColumns, expert}};
  }
  static __device__ int box_bytes(const MatmulJob& job) {
    return kHigh * job.weights.encoding.packed.tile_size;
  }
  static __device__ int channel_of(const ConsumerLane& own, int atom, int half) {
    return (own.warp * kWarpChannels) + (atom * 16) + (half * 8) + (own.lane / 4);
  }

  __device__ explicit TransposedPackedReader(const ConsumerLane& own)
      : TransposedPackedReader::TileShape(own),
        layout_(&own.arguments.job.weights.encoding.packed),
        halves_(own.lane / 4 % 2 == 0 ? 0x5410 : 0x7632) {
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      chunks_[row] = (own.warp / 2 * kAtomBytes) + (own.warp % 2 * 8) +
                     packed::chunk_offset((own.lane % 4 * 2) + row, own.lane / 8);
    }
  }

  __device__ __forceinline__ void fetch(const std::byte* atoms, int block, int atom) {
#pragma unroll
    for (int at = 0; atom == 0 && at < 4; ++at) {
      stored_[at / 2][at % 2] =
          *reinterpret_cast<const uint2*>(atoms + (block * layout_->tile_size) +
                                          packed::chunk_offset(at / 2 * 8, 0) + chunks_[at % 2]);
    }
  }

  __device__ __forceinline__ void expand(Fragments& elements, int atom) {
    if (atom == 0) join_words();
#pragma unroll
    for (int index = 0; index < 8; ++index) {
      const std::uint32_t word = words_[index / 2];
      const int part = (2 * atom) + (index % 2);
      std::uint32_t& pair = elements[index / 4][index % 4];
      if constexpr (is_int4(kKind)) {
        pair = mask_and_set(word >> (4 * part), 0x000F000FU, kAnchor);
      } else {
        pair = bits_of_pair(e2m1_pair<kType>(word, part));
      }
    }
  }

 private:
  __device__ __forceinline__ void join_words() {
    // The signs of two of an e2m1 word's parts lie in its other half.
    constexpr std::uint32_t kCrossedSigns = 0x00240024U;
    const auto join = [&](std::uint32_t upper, std::uint32_t lower) {
      const std::uint32_t own = __byte_perm(upper, lower, halves_);
      if (is_int4(kKind)) return own;
      return lop3<(kA & ~kC) | (kB & kC)>(own, __byte_perm(upper, lower, halves_ ^ 0x6666U),
                                          kCrossedSigns);
    };
#pragma unroll
    for (int run = 0; run < 2; ++run) {
      const auto& [upper, lower] = stored_[run];
      words_[run] = join(upper.x, lower.x);
      words_[2 + run] = join(upper.y, lower.y);
    }
  }

  const packed::Layout* layout_;
  std::uint32_t halves_;
  int chunks_[2];
  uint2 stored_[2][2] = {};
  std::uint32_t words_[4] = {};  ///< For each eight rows of a block.
};

/// 8-bit weights in the standard layout. ldmatrix transposes them two columns at a time, so a
/// lane's two channels of an atom are neighbours.
template <Operands kKind, DType kType>
class TransposedByteReader : public TileShape<kType, kType, transposed_tile(kKind)> {
  static constexpr int kLine = kAtomChannels;

 public:
  static constexpr Operands kOperands = kKind;
  static constexpr int kAtomBytes = 64 * kLine;
  /// In float16 a scale must be of the weights' own size, or it would lose bits.
  static constexpr float kExcess = kType == DType::kFloat16 ? 256 : 1;
  static constexpr float kMissing = 1;

  static __device__ Corner<4> corner_of(int channel, int depth, int half, int expert) {
    return {{channel, depth, half, expert}};
  }
  static __device__ int channel_of(const ConsumerLane& own, int atom, int half) {
    return (own.warp * kWarpChannels) + (atom * 16) + (own.lane / 4 * 2) + half;
  }

  __device__ explicit TransposedByteReader(const ConsumerLane& own)
      : TransposedByteReader::TileShape(own),
        line_((own.warp / 2 * kAtomBytes) + (own.lane * kLine) +
              (((own.warp % 2 * 2) ^ (own.lane / 2 % 4)) * mma::kCoreMatrixBytes)) {}

  __device__ __forceinline__ void fetch(const std::byte* atoms, int block, int atom) {
    ptx::load_matrices<true>(stored_, ptx::shared_address(atoms) + (block * kMxBlock * kLine) +
                                          (line_ ^ (atom * mma::kCoreMatrixBytes)));
  }

  __device__ __forceinline__ void expand(Fragments& elements, int /*atom*/) const {
#pragma unroll
    for (int index = 0; index < 8; ++index) {
      const std::uint32_t codes = __byte_perm(stored_[index / 2], 0, 0x3120);
      std::uint32_t& pair = elements[index / 4][index % 4];
      pair = kKind == Operands::kInt8Channel ? widen_int8<kType>(codes, index % 2 * 2)
                                             : widen<kType>(half_of(codes, index % 2));
      if constexpr (kType == DType::kFloat16)
        pair = bits_of_pair(__hmul2(as_pair<kType>(pair), __float2half2_rn(1 / kExcess)));
    }
  }

 private:
  int line_;
  std::uint32_t stored_[4] = {};
};

}  // namespace evenmoe::detail::sm90
