// Reads 4-bit weights in the fast layout, for expanding.cuh. A lane loads one piece of a packed tile
// for each atom and line: its 32 weights, already in fragment order.
#pragma once

#include <cstddef>

#include "cuda/sm90/decoders.cuh"
#include "cuda/sm90/tile_shape.cuh"

namespace evenmoe::detail::sm90 {

template <Operands kKind, DType kOutputType, TileConfig kTileConfig>
class PackedReader : public TileShape<kOutputType, kOutputType, kTileConfig> {
  using Base = TileShape<kOutputType, kOutputType, kTileConfig>;
  using Format = Decoder<kKind, kOutputType>;
  static constexpr int kLineTiles = kAtomChannels / packed::kRows;
  static_assert(Base::kLineDepth == packed::kColumns);

 public:
  static constexpr Operands kOperands = kKind;
  static constexpr int kAtomBytes = Base::kLines * kLineTiles * max_tile_bytes(kKind);
  static constexpr bool kPacked = true;

  /// The forward epilogue's piece_of() agrees with this order of channels.
  __device__ explicit PackedReader(const ConsumerLane& own)
      : Base(own), layout_(own.arguments.job.weights.encoding.packed) {
    const bool alternate = own.arguments.pairing == Pairing::kAlternateRows;
#pragma unroll
    for (int atom = 0; atom < 2; ++atom) {
      const int tile = alternate ? own.warp : (2 * atom) + (own.warp / 2);
      const int pair = alternate ? (own.lane / 4 * 2) + atom : (own.warp % 2 * 8) + (own.lane / 4);
      const int start = (tile / 2 * kAtomBytes) + (tile % 2 * tile_bytes_of<kKind>(layout_));
      chunks_[atom] = start + packed::chunk_offset(pair, own.lane % 4);
      places_[atom] = {layout_, start, pair};
    }
  }

  static __device__ Corner<5> corner_of(int channel, int depth, int half, int expert) {
    return {{0, channel / packed::kRows, half, depth / packed::kColumns, expert}};
  }

  static __device__ int box_bytes(const MatmulJob& job) {
    return Base::kLines * kLineTiles * tile_bytes_of<kKind>(job.weights.encoding.packed);
  }

  __device__ __forceinline__ void load(const std::byte* atoms, int /*step*/) {
#pragma unroll
    for (int line = 0; line < Base::kLines; ++line) {
      const std::byte* tiles = atoms + (line * kLineTiles * tile_bytes_of<kKind>(layout_));
#pragma unroll
      for (int atom = 0; atom < Base::kAtoms; ++atom) {
        words_[line][atom] = *reinterpret_cast<const uint4*>(tiles + chunks_[atom]);
        terms_[line][atom] = Format::load(tiles, places_[atom], layout_);
      }
    }
  }

  __device__ __forceinline__ void expand(Fragments& fragments, int line, int atom,
                                         int block) const {
    Format::expand(fragments, words_[line][atom], terms_[line][atom], block);
  }

 private:
  const packed::Layout& layout_;
  // Where this lane's weights lie in its warpgroup's atoms.
  int chunks_[2];
  typename Format::Place places_[2];
  uint4 words_[Base::kLines][Base::kAtoms];
  typename Format::Terms terms_[Base::kLines][Base::kAtoms];
};

}  // namespace evenmoe::detail::sm90
