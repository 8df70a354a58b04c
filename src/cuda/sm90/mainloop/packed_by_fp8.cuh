// The mainloops for 4-bit weights and fp8 rows. A word of a packed tile becomes one row of a slice,
// in the order that MatmulJob::input_interleaved gives the rows. Each row has one scale, which the
// epilogue applies, so the consumers' time goes to expanding the weights.
#pragma once

#include <cstddef>
#include <cstdint>

#include "cuda/sm90/mainloop/packed_reader.cuh"
#include "cuda/sm90/ring.cuh"

namespace evenmoe::detail::sm90 {

/// For expanding.cuh. An element times its scale is exact in e5m2, which is the upper byte of a
/// float16, so the tensor cores sum the whole depth. Scales are taken relative to their row's
/// largest; one that is under 2^-16 of that loses bits, and then vanishes.
template <DType kOutputType, TileConfig kTileConfig>
class Mxfp4ByFp8Reader
    : public PackedShape<Operands::kMxfp4ByFp8, kOutputType, DType::kFloat8E4M3, kTileConfig> {
  using Base = PackedShape<Operands::kMxfp4ByFp8, kOutputType, DType::kFloat8E4M3, kTileConfig>;
  static constexpr int kPitch = Base::kHigh * max_tile_bytes(Operands::kMxfp4);

 public:
  static constexpr bool kTileTerms = true;
  static constexpr DType kFragmentType = DType::kFloat8E5M2;

  __device__ explicit Mxfp4ByFp8Reader(const ConsumerLane& own) : Base(own) {
#pragma unroll
    for (int atom = 0; atom < 2; ++atom) {
      const typename Base::Piece piece(own, atom);
      chunks_[atom] = piece.chunk;
      scales_[atom] = piece.start + packed::kElementBytes + (4 * piece.pair);
      max_scales_[atom] = own.max_scales + (piece.tile * packed::kRows) + piece.pair;
    }
  }

  /// Once the tile's terms have come.
  __device__ __forceinline__ void begin() {
#pragma unroll
    for (int atom = 0; atom < 2; ++atom) {
      // From a stored scale to a float16's exponent, which is 30 for the largest.
      const auto offset = [&](int row) {
        const int largest = max_scales_[atom][row];
        return (30 - largest - packed::scale_offset(largest)) & 0xFFFF;
      };
      offsets_[atom] = offset(0) | (offset(packed::kPairs) << 16);
    }
  }

  __device__ __forceinline__ void load(const std::byte* atoms, int /*step*/) {
    atoms_ = atoms;
    fetch(0, 0);
    fetch(1, 0);
  }

  __device__ __forceinline__ void expand(Fragments& fragments, int /*line*/, int atom, int column) {
    constexpr DType kHalf = DType::kFloat16;
    const uint4 piece = words_[atom];
    const std::uint32_t terms = terms_[atom];
    const std::uint32_t words[] = {piece.x, piece.y, piece.z, piece.w};
    if (column == 0) fetch(atom, 1);
#pragma unroll
    for (int slice = 0; slice < 2; ++slice) {
      const std::uint32_t bytes = __byte_perm(terms, 0, slice == 0 ? 0x4140 : 0x4342);
      const auto scales = as_pair<kHalf>(__viaddmax_s16x2(bytes, offsets_[atom], 0) << 10);
#pragma unroll
      for (int part = 0; part < 4; ++part) {
        const auto pair = [&](int of_word) {
          return bits_of_pair(__hmul2(e2m1_pair<kHalf>(words[(2 * slice) + (part % 2)], of_word),
                                      repeat(scales, part % 2)));
        };
        fragments[slice][part] = __byte_perm(pair(part / 2), pair((part / 2) + 2), 0x7351);
      }
    }
  }

 private:
  __device__ __forceinline__ void fetch(int atom, int column) {
    const std::byte* tiles = atoms_ + (column * kPitch);
    words_[atom] = *reinterpret_cast<const uint4*>(tiles + chunks_[atom]);
    terms_[atom] = *reinterpret_cast<const std::uint32_t*>(tiles + scales_[atom]);
  }

  int chunks_[2];
  int scales_[2];
  const std::uint8_t* max_scales_[2];
  std::uint32_t offsets_[2];
  const std::byte* atoms_;
  uint4 words_[2];
  std::uint32_t terms_[2];
};

/// A step is a group. Its elements are exact as e4m3, 2^9 times too small; an atom's product is
/// formed apart, and then scaled and added in fp32, as in fp8.cuh.
template <DType kOutputType, TileConfig kTileConfig>
class Int4ByFp8Mainloop
    : public PackedShape<Operands::kInt4ByFp8, kOutputType, DType::kFloat8E4M3, kTileConfig> {
  using Base = PackedShape<Operands::kInt4ByFp8, kOutputType, DType::kFloat8E4M3, kTileConfig>;
  static constexpr int kPitch = Base::kHigh * max_tile_bytes(Operands::kInt4ByFp8);

 public:
  static constexpr bool kTileTerms = true;
  static constexpr bool kStartsFromZero = true;

  __device__ explicit Int4ByFp8Mainloop(const ConsumerLane& own)
      : Base(own), job_(own.arguments.job) {
#pragma unroll
    for (int atom = 0; atom < 2; ++atom) {
      const typename Base::Piece piece(own, atom);
      chunks_[atom] = piece.chunk;
      scales_[atom] = piece.start + packed::kElementBytes + (4 * piece.pair);
    }
  }

  template <int kRows, class Stages>
  __device__ __forceinline__ void multiply(Accumulators<Base>& accumulators, Stages& stages) const {
    float partial[kRows / 2];
    // An atom's first column of words is read while the atom before is in the tensor cores.
    stages.acquire();
    uint4 piece = words_of(stages.weights(), 0, 0);
#pragma unroll 1
    for (int step = 0; step < stages.steps(); ++step) {
      const std::byte* const atoms = stages.weights();
      const std::uint64_t rows = stages.rows();
#pragma unroll
      for (int atom = 0; atom < Base::kAtoms; ++atom) {
        // All slices first, since a fence between two products into one accumulator parts them.
        std::uint32_t fragments[Base::kSlices][4];
#pragma unroll
        for (int slice = 0; slice < Base::kSlices; ++slice) {
          expand(fragments[slice],
                 slice % 2 == 0 ? uint2{piece.x, piece.y} : uint2{piece.z, piece.w});
          if (slice == 1) piece = words_of(atoms, atom, 1);
        }
        ptx::begin_wgmma();
#pragma unroll
        for (int slice = 0; slice < Base::kSlices; ++slice)
          ptx::wgmma<kRows, DType::kFloat8E4M3>(partial, fragments[slice],
                                                rows + (slice * kSliceStride), slice > 0);
        ptx::commit_wgmma();
        const std::uint32_t scales = *reinterpret_cast<const std::uint32_t*>(atoms + scales_[atom]);
        if (atom == 0) {
          piece = words_of(atoms, 1, 0);
        } else {
          stages.advance();
          if (step + 1 < stages.steps()) {
            stages.acquire();
            piece = words_of(stages.weights(), 0, 0);
          }
        }
        const bool halves = job_.weights.encoding.packed.scale_dtype == DType::kFloat16;
        float2 factors =
            halves ? as_floats<DType::kFloat16>(scales) : as_floats<DType::kBFloat16>(scales);
        factors.x *= halves ? 0x1p9F : 0x1p-117F;  // A bfloat16 is stored 2^126 times too large.
        factors.y *= halves ? 0x1p9F : 0x1p-117F;
        ptx::wait_for_wgmma<0>();
        pin<kRows / 2>(partial);
        if (atom == 1) __syncwarp();
        if (atom == 1) stages.release(step);
#pragma unroll
        for (int at = 0; at < kRows / 2; ++at) {
          float& sum = accumulators[atom][at];
          sum = fmaf(partial[at], at / 2 % 2 == 0 ? factors.x : factors.y, sum);
        }
        pin<kRows / 2>(accumulators[atom]);
      }
    }
  }

 private:
  [[nodiscard]] __device__ uint4 words_of(const std::byte* atoms, int atom, int column) const {
    return *reinterpret_cast<const uint4*>(atoms + (column * kPitch) + chunks_[atom]);
  }

  /// A code's top bit says whether it is 8 or more. If so its other bits are the magnitude, and if
  /// not they are what that lacks of 8. Small integers are e4m3's own first codes.
  static __device__ __forceinline__ void expand(std::uint32_t (&fragment)[4], uint2 words) {
#pragma unroll
    for (int part = 0; part < 4; ++part) {
      const std::uint32_t word = part % 2 == 0 ? words.x : words.y;
      const std::uint32_t rest = (part < 2 ? word : word >> 4) & 0x07070707U;
      std::uint32_t positive = 0;  // The selector repeats each byte's top bit.
      asm("prmt.b32 %0, %1, 0, 0xBA98;" : "=r"(positive) : "r"(part < 2 ? word << 4 : word));
      fragment[part] = (rest & positive) | ((0x88888888U - rest) & ~positive);
      ptx::pin(fragment[part]);
    }
  }

  const MatmulJob& job_;
  int chunks_[2];
  int scales_[2];
};

}  // namespace evenmoe::detail::sm90
