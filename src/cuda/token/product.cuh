// One warp's copy and product of a chunk of a tile (tiles.hpp).
//
// The weights take mma.sync's 16 rows, and the one input row is repeated in its 8 columns. The
// tensor cores mostly idle, but they save converting every weight to fp32.
#pragma once

#include <cstddef>
#include <cstdint>

#include "cuda/operands/channel_factor.cuh"
#include "cuda/operands/decoders.cuh"
#include "cuda/ptx/async_copy.cuh"
#include "cuda/ptx/cache.cuh"
#include "cuda/ptx/fragments.cuh"
#include "cuda/ptx/grid.cuh"
#include "cuda/token/tiles.hpp"

namespace evenmoe::detail::token {

inline constexpr int kPieceBytes = mma::kCoreMatrixBytes;

/// Where a tile's weights start. That of a skipped pick has no channels.
struct TileSource {
  const std::byte* weights;
  const void* scales;
  /// In one register, or the main loop would spill.
  struct {
    int channels : 8;
    int input_start : 24;
  } extent;
};

/// 16-bit and 8-bit weights: a swizzled line of each channel, then the scales of its blocks: one in
/// fp32 for all channels, or four of MXFP8 for each. Those may start anywhere in a word, so each
/// channel gets two words, and last a byte that says where they start.
template <DType kType, Operands kOperands>
struct LineProduct {
  static constexpr TokenTile kTile = token_tile(kOperands);
  static constexpr bool kMx = kOperands == Operands::kScaledFp8;
  static constexpr bool kScaled =
      kMx || kOperands == Operands::kFp8 || kOperands == Operands::kFp8Weights;
  static constexpr int kElementBytes = kOperands == Operands::kPlain ? 2 : 1;
  static constexpr int kScaleOffset = kTile.channels * kLineBytes;
  static constexpr int kStartsOffset = kScaleOffset + (8 * kTile.channels);
  /// Quantised inputs are staged as their codes' values, in the type that fp8 widens to fastest.
  static constexpr DType kInputType = kOperands == Operands::kFp8 ? DType::kFloat16 : kType;

  static __device__ std::int64_t offset_of(const MatmulJob& job, int channel) {
    return channel * job.weights.channel_stride * kElementBytes;
  }

  static __device__ __forceinline__ void copy(const MatmulJob& job, const TileSource& source,
                                              int chunk, std::byte* stage) {
    const int lane = ptx::lane_index();
    const int along = (chunk * kLineBytes) + (lane % 8 * kPieceBytes);
    const int bytes = max(0, min((job.depth * kElementBytes) - along, kPieceBytes));
#pragma unroll
    for (int first = 0; first < kTile.channels; first += 4) {
      const int line = first + (lane / 8);
      ptx::copy_async(ptx::shared_address(stage) + place(line, lane % 8),
                      source.weights + offset_of(job, line) + along,
                      line < source.extent.channels ? bytes : 0);
    }
    const Matrix& scales = job.weights.encoding.scales;
    if constexpr (kMx) {
      const int line = lane / 2;
      const auto* first =
          static_cast<const std::byte*>(source.scales) + (line * scales.row_stride) + (4 * chunk);
      const auto start = static_cast<int>(reinterpret_cast<std::uintptr_t>(first) % 4);
      const int word = (lane % 2 * 4) - start;
      const int left =
          line < source.extent.channels ? ceil_div(job.depth, kMxBlock) - (4 * chunk) : 0;
      ptx::copy_word_async(ptx::shared_address(stage) + kScaleOffset + (4 * lane), first + word,
                           left > 0 ? max(0, min(left - word, 4)) : 0);
      if (lane % 2 == 0) stage[kStartsOffset + line] = static_cast<std::byte>((8 * line) + start);
    } else if (kScaled && lane == 0 && source.extent.channels > 0) {
      ptx::copy_word_async(
          ptx::shared_address(stage) + kScaleOffset,
          static_cast<const float*>(source.scales) + (chunk * scales.column_stride));
    }
  }

  /// To L2, without the scales.
  static __device__ __forceinline__ void prefetch(const MatmulJob& job, const TileSource& source,
                                                  int chunk) {
    const int line = ptx::lane_index() / 2;
    const int along = (chunk * kLineBytes) + (ptx::lane_index() % 2 * kLineBytes / 2);
    if (line < source.extent.channels && along < job.depth * kElementBytes)
      ptx::prefetch_to_l2(source.weights + offset_of(job, line) + along);
  }

  /// Adds to the sums of channels lane / 4 and 8 further.
  static __device__ __forceinline__ void multiply(const MatmulJob& /*job*/, float (&sums)[2],
                                                  const std::byte* stage,
                                                  const std::uint16_t* input, float input_scale) {
    const int lane = ptx::lane_index();
    float partial[2][4] = {};
#pragma unroll
    for (int piece = 0; piece < kLineBytes / kPieceBytes; piece += 2) {
      std::uint32_t stored[4];
      ptx::load_matrices<false>(stored,
                                ptx::shared_address(stage) + place(lane % 16, piece + (lane / 16)));
      if constexpr (kElementBytes == 1) {
        // A lane gets four neighbours, not two and two: any order of depth serves if both agree.
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          const std::uint32_t upper = stored[2 * half];
          const std::uint32_t lower = stored[(2 * half) + 1];
          const std::uint32_t weights[] = {pair_at(upper, 0), pair_at(lower, 0), pair_at(upper, 2),
                                           pair_at(lower, 2)};
          const uint2 row =
              reinterpret_cast<const uint2*>(input)[(4 * (piece + half)) + (lane % 4)];
          ptx::mma_sync<kInputType>(partial[kMx ? 0 : half], weights, row.x, row.y);
        }
#pragma unroll
        for (int half = 0; kMx && half < 2; ++half) {
          const auto scale =
              stage[static_cast<int>(stage[kStartsOffset + (8 * half) + (lane / 4)]) +
                    kScaleOffset + (piece / 2)];
          sums[half] = fmaf(partial[0][2 * half],
                            decode_mx_scale(static_cast<std::uint32_t>(scale)), sums[half]);
          partial[0][2 * half] = partial[0][(2 * half) + 1] = 0;
        }
      } else {
        const auto* row = reinterpret_cast<const std::uint32_t*>(input) + (4 * piece) + (lane % 4);
        ptx::mma_sync<kType>(partial[piece / 2 % 2], stored, row[0], row[4]);
      }
    }
    if (kMx) return;
    const float factor =
        kScaled ? *reinterpret_cast<const float*>(stage + kScaleOffset) * input_scale : 1;
    sums[0] = fmaf(partial[0][0] + partial[1][0], factor, sums[0]);
    sums[1] = fmaf(partial[0][2] + partial[1][2], factor, sums[1]);
  }

 private:
  static __device__ __forceinline__ std::uint32_t pair_at(std::uint32_t codes, int byte) {
    if (kOperands == Operands::kInt8Channel) return widen_int8<kInputType>(codes, byte);
    return widen<kInputType>(half_of(codes, byte / 2));
  }

  static __device__ int place(int line, int piece) {
    return (line * kLineBytes) + ((piece ^ (line % 8)) * kPieceBytes);
  }
};

/// 4-bit weights: two packed tiles as they are stored.
template <DType kType, Operands kOperands>
struct PackedProduct {
  using Format = Decoder<kOperands, kType>;
  static constexpr TokenTile kTile = token_tile(kOperands);
  static constexpr int kTileBytes = max_tile_bytes(kOperands);
  static constexpr bool kScaled = false;
  static constexpr DType kInputType = kType;

  static __device__ std::int64_t offset_of(const MatmulJob& job, int channel) {
    return job.weights.encoding.packed.tile(channel, 0);
  }

  static __device__ __forceinline__ void copy(const MatmulJob& job, const TileSource& source,
                                              int chunk, std::byte* stage) {
    const packed::Layout& layout = job.weights.encoding.packed;
    const int own = ptx::lane_index() * kPieceBytes;
#pragma unroll
    for (int part = 0; part < 2; ++part) {
      const int column = (2 * chunk) + part;
      const std::byte* from = source.weights + layout.tile(0, column * packed::kColumns) + own;
#pragma unroll
      for (int first = 0; first < kTileBytes; first += ptx::kWarpSize * kPieceBytes) {
        if (first + own >= tile_bytes_of<kOperands>(layout)) break;
        ptx::copy_or_zero_async(ptx::shared_address(stage) + (part * kTileBytes) + first + own,
                                from + first, source.extent.channels > 0 && column < layout.wide);
      }
    }
  }

  /// Adds to the sums of channels lane / 4, and 8, 16 and 24 further.
  static __device__ __forceinline__ void multiply(const MatmulJob& job, float (&sums)[4],
                                                  const std::byte* stage,
                                                  const std::uint16_t* input,
                                                  float /*input_scale*/) {
    const int lane = ptx::lane_index();
    float partial[2][4] = {};
#pragma unroll
    for (int part = 0; part < 2; ++part, stage += kTileBytes) {
      std::uint32_t rows[2][4];
#pragma unroll
      for (auto& row : rows) {
        ptx::load_matrices<false>(row, ptx::shared_address(input) + (lane / 8 * kPieceBytes));
        input += kMxBlock;
      }
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const int pair = (8 * half) + (lane / 4);
        const auto piece =
            *reinterpret_cast<const uint4*>(stage + packed::chunk_offset(pair, lane % 4));
        const packed::Layout& layout = job.weights.encoding.packed;
        const auto terms = Format::load(stage, {layout, 0, pair}, layout);
#pragma unroll
        for (int block = 0; block < 2; ++block) {
          Fragments weights;
          Format::expand(weights, piece, terms, block);
          ptx::mma_sync<kInputType>(partial[half], weights[0], rows[block][0], rows[block][1]);
          ptx::mma_sync<kInputType>(partial[half], weights[1], rows[block][2], rows[block][3]);
        }
      }
    }
#pragma unroll
    for (int index = 0; index < 4; ++index) sums[index] += partial[index % 2][index / 2 * 2];
  }
};

}  // namespace evenmoe::detail::token
