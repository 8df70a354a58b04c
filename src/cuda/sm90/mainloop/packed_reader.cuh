// Reads 4-bit weights in the fast layout, for expanding.cuh. A lane loads one piece of a packed
// tile for each atom and line: its 32 weights, already in fragment order.
#pragma once

#include <cstddef>

#include "cuda/operands/decoders.cuh"
#include "cuda/sm90/tile_shape.cuh"

namespace evenmoe::detail::sm90 {

/// Where a lane's weights lie in its warpgroup's atoms, whatever they are multiplied by.
template <Operands kKind, DType kOutputType, DType kInputType, TileConfig kTileConfig>
struct PackedShape : TileShape<kOutputType, kInputType, kTileConfig> {
  static constexpr Operands kOperands = kKind;
  static constexpr bool kPacked = true;
  /// An atom's box has so many columns of packed tiles, with so many in each.
  static constexpr int kWide = kTileConfig.tile.k / packed::kColumns;
  static constexpr int kHigh = kAtomChannels / packed::kRows;
  /// An epilogue that borrows them needs whole periods of the swizzle.
  static constexpr int kAtomBytes =
      round_up(kWide * kHigh * max_tile_bytes(kKind), kTileConfig.borrows() ? kSwizzlePeriod : 1);

  using PackedShape::TileShape::TileShape;

  static __device__ Corner<5> corner_of(int channel, int depth, int half, int expert) {
    return {{0, channel / packed::kRows, half, depth / packed::kColumns, expert}};
  }

  /// From one column of packed tiles to the next.
  static __device__ int pitch(const packed::Layout& layout) {
    return kHigh * tile_bytes_of<kKind>(layout);
  }
  static __device__ int box_bytes(const MatmulJob& job) {
    return kWide * pitch(job.weights.encoding.packed);
  }

  /// A lane's rows of an atom. The forward epilogue's piece_of() agrees with this order.
  struct Piece {
    int tile;  ///< Down the warpgroup's channels.
    int pair;
    int start;  ///< Of the packed tile in the first column.
    int chunk;

    __device__ Piece(const ConsumerLane& own, int atom) {
      const bool alternate = own.arguments.pairing == Pairing::kAlternateRows;
      tile = alternate ? own.warp : (2 * atom) + (own.warp / 2);
      pair = alternate ? (own.lane / 4 * 2) + atom : (own.warp % 2 * 8) + (own.lane / 4);
      start = (tile / 2 * kAtomBytes) +
              (tile % 2 * pitch(own.arguments.job.weights.encoding.packed) / kHigh);
      chunk = start + packed::chunk_offset(pair, own.lane % 4);
    }
  };

  static __device__ int channel_of(const ConsumerLane& own, int atom, int half) {
    const Piece piece(own, atom);
    return (piece.tile * packed::kRows) + (half * packed::kPairs) + piece.pair;
  }
};

template <Operands kKind, DType kOutputType, TileConfig kTileConfig>
class PackedReader : public PackedShape<kKind, kOutputType, kOutputType, kTileConfig> {
  using Base = PackedShape<kKind, kOutputType, kOutputType, kTileConfig>;
  using Format = Decoder<kKind, kOutputType>;
  static_assert(Base::kLineDepth == packed::kColumns);

 public:
  static constexpr int kLoadAhead = 1 + Base::kLines;

  __device__ explicit PackedReader(const ConsumerLane& own)
      : Base(own), layout_(&own.arguments.job.weights.encoding.packed) {
#pragma unroll
    for (int atom = 0; atom < 2; ++atom) {
      const typename Base::Piece piece(own, atom);
      chunks_[atom] = piece.chunk;
      places_[atom] = {*layout_, piece.start, piece.pair};
    }
  }

  __device__ __forceinline__ void load(const std::byte* atoms, int /*step*/) {
#pragma unroll
    for (int line = 0; line < Base::kLines; ++line) {
      const std::byte* tiles = atoms + (line * Base::pitch(*layout_));
#pragma unroll
      for (int atom = 0; atom < Base::kAtoms; ++atom) {
        words_[line][atom] = *reinterpret_cast<const uint4*>(tiles + chunks_[atom]);
        terms_[line][atom] = Format::load(tiles, places_[atom], *layout_);
      }
    }
  }

  __device__ __forceinline__ void expand(Fragments& fragments, int line, int atom,
                                         int block) const {
    Format::expand(fragments, words_[line][atom], terms_[line][atom], block);
  }

 private:
  const packed::Layout* layout_;
  int chunks_[2];
  typename Format::Place places_[2];
  uint4 words_[Base::kLines][Base::kAtoms];
  typename Format::Terms terms_[Base::kLines][Base::kAtoms];
};

}  // namespace evenmoe::detail::sm90
