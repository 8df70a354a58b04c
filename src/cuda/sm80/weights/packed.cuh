// 4-bit weights in the fast layout. Packed tiles are copied as they lie, and a lane's piece of one
// goes through the decoder that the Hopper kernels use. See mainloop.cuh.
#pragma once

#include <cstddef>
#include <cstdint>
#include <type_traits>

#include "cuda/common/tile_scheduler.cuh"
#include "cuda/operands/channel_factor.cuh"
#include "cuda/operands/decoders.cuh"
#include "cuda/sm80/staging.cuh"

namespace evenmoe::detail::sm80 {

/// A step is a few strips of packed tiles, each contiguous: a side's, or, transposed, the two tiles
/// of each 64 channels. An equal share of the threads copies each strip.
template <class S>
class PackedCopier {
  static constexpr int kStrips = S::kTransposed ? S::kChannels / packed::kColumns : 2;
  static constexpr int kTiles = S::kChannels / packed::kRows / kStrips;  ///< In a strip.
  static constexpr unsigned kThreads = S::kThreads / kStrips;

 public:
  __device__ PackedCopier(const MatmulJob& job, const gpu::WorkTile& tile)
      : job_(job), place_(kept((strip() * kTiles * tile_bytes()) + byte())) {
    const auto* matrix =
        static_cast<const std::byte*>(job.matrix_of(tile.source, tile.weight_index));
    const Sides<S> sides(job, tile.channel_tile);
    const int channel = strip() * (S::kChannels / kStrips);
    const int first = sides.index(channel);
    const int left =
        S::kTransposed ? job.width - first : (strip() == 0 ? sides.left[0] : sides.left[1]);
    const int tiles =
        S::kTransposed && left > 0 ? kTiles : min(ceil_div(left, packed::kRows), kTiles);
    from_ = matrix + (S::kTransposed ? layout().tile(0, first) : layout().tile(first, 0)) + byte();
    bytes_ = kept((tiles * tile_bytes()) - byte());
    entries_ = matrix + layout().row_entry(0) + (ptx::thread_index() * kChunkBytes);
  }

  /// `left` is the depth from this step on. These are few enough for one part.
  __device__ __forceinline__ void copy(std::uint32_t stage, int left, int part) {
    if (part > 0) return;
    // The layout pads the depth to whole tiles, but transposed a step has two.
    const bool whole = !S::kTransposed || left > packed::kRows;
#pragma unroll
    for (int at = 0; at < kTiles * max_tile_bytes(S::kOperands); at += kThreads * kChunkBytes) {
      ptx::copy_async_if(left > 0 && at < bytes_, stage + S::kWeights + place_ + at, from_ + at,
                         whole || at + byte() < tile_bytes());
    }
    from_ = kept(line_at(from_, S::kTransposed ? kTiles : layout().high, tile_bytes()));
    if constexpr (S::kTransposed && ChannelFactor<S::kOperands, S::kType>::kLoads) {
      const int at = ptx::thread_index() * kChunkBytes;
      const int tile_entries = packed::kRows * layout().row_bytes;
      ptx::copy_async_if(left > 0 && at < kTiles * tile_entries, stage + S::kScales + at, entries_,
                         whole || at < tile_entries);
      entries_ += kTiles * tile_entries;
    }
  }

 private:
  static __device__ int strip() { return static_cast<int>(threadIdx.x / kThreads); }
  static __device__ int byte() { return static_cast<int>(threadIdx.x % kThreads) * kChunkBytes; }
  [[nodiscard]] __device__ const packed::Layout& layout() const {
    return job_.weights.encoding.packed;
  }
  [[nodiscard]] __device__ int tile_bytes() const { return tile_bytes_of<S::kOperands>(layout()); }

  const MatmulJob& job_;
  int place_;
  const std::byte* from_;
  const std::byte* entries_;
  int bytes_;  ///< Of the strip, from this thread's first on.
};

/// A lane's piece of a packed tile.
template <class S>
struct Piece {
  using Format = Decoder<S::kOperands, S::kProductType>;
  uint4 words;
  typename Format::Terms terms;
};

/// Loads a lane's pieces of the packed tiles from one on, in which it takes `pair` and the one
/// eight further.
template <class S>
class PieceLoader {
  using Format = typename Piece<S>::Format;
  static constexpr int kHalfPairs = packed::kPairs / 2;

 public:
  __device__ PieceLoader(const packed::Layout& layout, int tile, int pair)
      : layout_(layout),
        start_(kept(S::kWeights + (tile * tile_bytes_of<S::kOperands>(layout)))),
        pair_(kept(pair)),
        chunk_(kept(start_ + packed::chunk_offset(pair, fragment_pair()))) {}

  __device__ __forceinline__ Piece<S> load(const std::byte* stage, int tile, int half) const {
    const std::byte* tiles = stage + (tile * tile_bytes_of<S::kOperands>(layout_));
    return {.words = *reinterpret_cast<const uint4*>(tiles + chunk_ +
                                                     (half * packed::chunk_offset(kHalfPairs, 0))),
            .terms = Format::load(tiles, {layout_, start_, pair_ + (half * kHalfPairs)}, layout_)};
  }

 private:
  const packed::Layout& layout_;
  int start_;
  int pair_;
  int chunk_;
};

/// An atom is half of a packed tile's pairs of rows. The compiler drops the slice that expand()
/// does not want.
template <class S>
class PackedWeights : public AtomsInOrder<S> {
 public:
  using Copier = PackedCopier<S>;
  static constexpr int kRawSlices = kSlices;
  static constexpr bool kScalesDepth = false;

  struct Raw {
    Piece<S> pieces[S::kAtoms];
  };

  __device__ explicit PackedWeights(const MatmulJob& job)
      : loader_(job.weights.encoding.packed, S::first_channel(0) / packed::kRows,
                (S::first_channel(0) % packed::kRows / 2) + fragment_row()) {}

  static __device__ int run_channel(int run) {
    const int first = S::first_channel(run / 2);
    return (first / packed::kRows * packed::kRows) + (first % packed::kRows / 2) +
           (run % 2 * packed::kPairs);
  }

  __device__ __forceinline__ Raw load(const std::byte* stage, int /*slice*/) const {
    Raw raw;
#pragma unroll
    for (int atom = 0; atom < S::kAtoms; ++atom) {
      constexpr int kEach = S::kAtoms / 2;
      raw.pieces[atom] = loader_.load(stage, atom / kEach * S::kSide / packed::kRows, atom % kEach);
    }
    return raw;
  }

  static __device__ __forceinline__ void expand(std::uint32_t (&a)[4], const Raw& raw, int atom,
                                                int slice) {
    Fragments fragments;
    Piece<S>::Format::expand(fragments, raw.pieces[atom].words, raw.pieces[atom].terms, slice / 2);
#pragma unroll
    for (int part = 0; part < 4; ++part) a[part] = fragments[slice % 2][part];
  }

 private:
  PieceLoader<S> loader_;
};

/// For a backward pass. A warp takes one column of packed tiles, decodes them as ever, and
/// transposes the fragments. A stored row's factor now changes along the depth, so it multiplies
/// the elements.
template <class S>
class TransposedPackedWeights : public AtomsInOrder<S> {
  using Factor = ChannelFactor<S::kOperands, S::kType>;
  using Entry = std::conditional_t<S::kOperands == Operands::kNvfp4, std::uint32_t, std::uint8_t>;
  static_assert(S::kAtoms * kAtomChannels == packed::kColumns);

 public:
  using Copier = PackedCopier<S>;
  static constexpr int kRawSlices = packed::kRows / kSliceDepth;
  static constexpr bool kScalesDepth = Factor::kLoads;

  struct Raw {
    Piece<S> pieces[2];
    float factor;  ///< Each lane works out that of one of the tile's rows.
  };

  __device__ explicit TransposedPackedWeights(const MatmulJob& job)
      : loader_(job.weights.encoding.packed, 2 * S::channel_warp(), fragment_row()) {}

  static __device__ int run_channel(int run) {
    return (S::channel_warp() * packed::kColumns) + (run * kRun);
  }

  __device__ __forceinline__ Raw load(const std::byte* stage, int slice) const {
    const int tile = slice / kRawSlices;
    Raw raw{.pieces = {loader_.load(stage, tile, 0), loader_.load(stage, tile, 1)}};
    if constexpr (kScalesDepth) {
      const auto* entries = reinterpret_cast<const Entry*>(stage + S::kScales);
      raw.factor = Factor::value(entries[(tile * packed::kRows) + ptx::lane_index()]);
    }
    return raw;
  }

  static __device__ __forceinline__ void expand(std::uint32_t (&a)[4], const Raw& raw, int atom,
                                                int slice) {
#pragma unroll
    for (int part = 0; part < 4; ++part) {
      const Piece<S>& piece = raw.pieces[part / 2];
      Fragments fragments;
      Piece<S>::Format::expand(fragments, piece.words, piece.terms, atom / 2);
      a[part] = ptx::transpose_matrix(fragments[atom % 2][(part % 2 * 2) + slice]);
    }
  }

  static __device__ __forceinline__ float4 depth_scales(const Raw& raw, int slice) {
    const auto at = [&](int depth) {
      return __shfl_sync(ptx::kAllLanes, raw.factor,
                         (slice * kSliceDepth) + (2 * fragment_pair()) + depth);
    };
    return {at(0), at(1), at(8), at(9)};
  }

 private:
  PieceLoader<S> loader_;
};

}  // namespace evenmoe::detail::sm80
