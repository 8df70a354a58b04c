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
      : job_(job),
        matrix_(static_cast<const std::byte*>(job.matrix_of(tile.source, tile.weight_index))) {
    const Sides<S> sides(job, tile.channel_tile);
    const int channel = strip() * (S::kChannels / kStrips);
    const int first = sides.index(channel);
    const int left =
        S::kTransposed ? job.width - first : (strip() == 0 ? sides.left[0] : sides.left[1]);
    const int tiles =
        S::kTransposed && left > 0 ? kTiles : min(ceil_div(left, packed::kRows), kTiles);
    strip_ =
        matrix_ + (S::kTransposed ? layout().tile(0, first) : layout().tile(first, 0)) + byte();
    bytes_ = (tiles * tile_bytes()) - byte();
  }

  __device__ __forceinline__ void copy(std::byte* stage, int step) const {
    const int depth = step * S::kDepth;
    const bool live = depth < job_.depth;
    const std::byte* from =
        line_at(strip_, step, (S::kTransposed ? kTiles : layout().high) * tile_bytes());
    const std::uint32_t to =
        ptx::shared_address(stage + S::kWeights) + (strip() * kTiles * tile_bytes()) + byte();
    // The layout pads the depth to whole tiles, but transposed a step has two.
    const bool whole = !S::kTransposed || depth + packed::kRows < job_.depth;
#pragma unroll
    for (int at = 0; at < kTiles * max_tile_bytes(S::kOperands); at += kThreads * kChunkBytes) {
      ptx::copy_async_if(live && at < bytes_, to + at, from + at,
                         whole || at + byte() < tile_bytes());
    }
    if constexpr (S::kTransposed && ChannelFactor<S::kOperands, S::kType>::kLoads) {
      const int at = ptx::thread_index() * kChunkBytes;
      const int tile_entries = packed::kRows * layout().row_bytes;
      ptx::copy_async_if(live && at < kTiles * tile_entries,
                         ptx::shared_address(stage + S::kScales) + at,
                         matrix_ + layout().row_entry(depth) + at, whole || at < tile_entries);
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
  const std::byte* matrix_;
  const std::byte* strip_;
  int bytes_;  ///< Of the strip, from this thread's first on.
};

/// A lane's piece of a packed tile.
template <class S>
struct Piece {
  using Format = Decoder<S::kOperands, S::kType>;
  uint4 words;
  typename Format::Terms terms;

  /// `half` picks the tile's first or second eight pairs of rows.
  __device__ __forceinline__ void load(const packed::Layout& layout, const std::byte* stage,
                                       int tile, int half) {
    const int start = S::kWeights + (tile * tile_bytes_of<S::kOperands>(layout));
    const int pair = (8 * half) + fragment_row();
    words = *reinterpret_cast<const uint4*>(stage + start +
                                            packed::chunk_offset(pair, fragment_pair()));
    terms = Format::load(stage, {layout, start, pair}, layout);
  }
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

  __device__ explicit PackedWeights(const MatmulJob& job) : layout_(job.weights.encoding.packed) {}

  static __device__ int run_channel(int run) {
    const int first = S::first_channel(run / 2);
    return (first / packed::kRows * packed::kRows) + (first % packed::kRows / 2) +
           (run % 2 * packed::kPairs);
  }

  __device__ __forceinline__ Raw load(const std::byte* stage, int /*slice*/) const {
    Raw raw;
#pragma unroll
    for (int atom = 0; atom < S::kAtoms; ++atom) {
      const int first = S::first_channel(atom);
      raw.pieces[atom].load(layout_, stage, first / packed::kRows, first / kAtomChannels % 2);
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
  const packed::Layout& layout_;
};

/// For a backward pass. A warp takes one column of packed tiles, decodes them as ever, and
/// transposes the fragments. A stored row's factor now changes along the depth, so it multiplies
/// the elements.
template <class S>
class TransposedPackedWeights : public AtomsInOrder<S> {
  using Factor = ChannelFactor<S::kOperands, S::kType>;
  using Entries = std::conditional_t<S::kOperands == Operands::kNvfp4, uint2, uchar2>;
  static_assert(S::kAtoms * kAtomChannels == packed::kColumns);

 public:
  using Copier = PackedCopier<S>;
  static constexpr int kRawSlices = packed::kRows / kSliceDepth;
  static constexpr bool kScalesDepth = Factor::kLoads;

  struct Raw {
    Piece<S> pieces[2];
    Entries entries[4];  ///< Of the lane's two depths in each 8 of the tile's rows.
  };

  __device__ explicit TransposedPackedWeights(const MatmulJob& job)
      : layout_(job.weights.encoding.packed) {}

  static __device__ int run_channel(int run) {
    return (S::channel_warp() * packed::kColumns) + (run * kRun);
  }

  __device__ __forceinline__ Raw load(const std::byte* stage, int slice) const {
    const int tile = slice / kRawSlices;
    const auto* entries =
        reinterpret_cast<const Entries*>(stage + S::kScales) + (tile * packed::kPairs);
    Raw raw{};
#pragma unroll
    for (int at = 0; at < 4; ++at) {
      if (at < 2) raw.pieces[at].load(layout_, stage, (2 * S::channel_warp()) + tile, at);
      if (kScalesDepth) raw.entries[at] = entries[(4 * at) + fragment_pair()];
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
    const Entries low = raw.entries[2 * slice];
    const Entries high = raw.entries[(2 * slice) + 1];
    return {Factor::value(low.x), Factor::value(low.y), Factor::value(high.x),
            Factor::value(high.y)};
  }

 private:
  const packed::Layout& layout_;
};

}  // namespace evenmoe::detail::sm80
