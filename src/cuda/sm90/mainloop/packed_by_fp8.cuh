// The mainloops for 4-bit weights and fp8 rows. A word of a packed tile becomes one row of a slice,
// in the order that MatmulJob::input_interleaved gives the rows. Each row has one scale, which the
// epilogue applies, so the consumers' time goes to expanding the weights. The rows come sorted, so
// that the consumers also get the registers that a gather would take.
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
  static constexpr int kLoadAhead = 1;  ///< More would take registers.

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
      const auto scales = as_pair<kHalf>(as_fp16_exponents(bytes, offsets_[atom]));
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
    // All slices at once, since a fence between two products into one accumulator parts them.
    std::uint32_t fragments[Base::kAtoms][Base::kSlices][4];
    // An atom's first column of words is expanded while the atom before is in the tensor cores.
    // With both, ptxas would hold that atom's last instructions back.
    uint4 second;
    const auto prepare = [&](const std::byte* atoms, int atom) {
      expand(fragments[atom], 0, words_of(atoms, atom, 0));
      second = words_of(atoms, atom, 1);
    };
    stages.acquire();
    prepare(stages.weights(), 0);
#pragma unroll 1
    for (int step = 0; step < stages.steps(); ++step) {
      const std::byte* const atoms = stages.weights();
      const std::uint64_t rows = stages.rows();
      const bool goes_on = step + 1 < stages.steps();
#pragma unroll
      for (int atom = 0; atom < Base::kAtoms; ++atom) {
        expand(fragments[atom], 1, second);
        ptx::begin_wgmma();
#pragma unroll
        for (int slice = 0; slice < Base::kSlices; ++slice)
          ptx::wgmma<kRows, DType::kFloat8E4M3>(partial, fragments[atom][slice],
                                                rows + (slice * kSliceStride), slice > 0);
        ptx::commit_wgmma();
        const float2 factors = factors_of(atoms, atom);
        if (atom == 0) {
          prepare(atoms, 1);
          stages.advance();
          if (goes_on) stages.acquire();
        } else if (goes_on) {
          prepare(stages.weights(), 0);
        }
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

  /// Of the lane's two rows.
  [[nodiscard]] __device__ __forceinline__ float2 factors_of(const std::byte* atoms,
                                                             int atom) const {
    const std::uint32_t scales = *reinterpret_cast<const std::uint32_t*>(atoms + scales_[atom]);
    const bool halves = job_.weights.encoding.packed.scale_dtype == DType::kFloat16;
    float2 factors =
        halves ? as_floats<DType::kFloat16>(scales) : as_floats<DType::kBFloat16>(scales);
    factors.x *= halves ? 0x1p9F : 0x1p-117F;  // A bfloat16 is stored 2^126 times too large.
    factors.y *= halves ? 0x1p9F : 0x1p-117F;
    ptx::pin(factors.x);
    ptx::pin(factors.y);
    return factors;
  }

  /// A code's distance from 8 is the magnitude, and small integers are e4m3's own first codes. Its
  /// top bit is clear where the element is negative.
  static __device__ __forceinline__ void expand(std::uint32_t (&fragments)[Base::kSlices][4],
                                                int column, uint4 piece) {
    const std::uint32_t words[] = {piece.x, piece.y, piece.z, piece.w};
#pragma unroll
    for (int index = 0; index < 8; ++index) {
      const int part = index % 4;
      const std::uint32_t word = words[(index / 4 * 2) + (part % 2)];
      const std::uint32_t codes = (part < 2 ? word : word >> 4) & 0x0F0F0F0FU;
      std::uint32_t& fragment = fragments[(2 * column) + (index / 4)][part];
      fragment = __vabsdiffu4(codes, kInt4Zero * 0x01010101U) |
                 (~(part < 2 ? word << 4 : word) & 0x80808080U);
      ptx::pin(fragment);
    }
  }

  const MatmulJob& job_;
  int chunks_[2];
  int scales_[2];
};

}  // namespace evenmoe::detail::sm90
