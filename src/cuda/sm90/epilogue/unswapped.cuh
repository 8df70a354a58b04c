// The epilogue of the fp8 tile that does not swap A and B (mainloop/fp8.cuh), which may quantise
// for the next matmul.
//
// In each band of 64 rows a warp holds 16 whole rows of the consumer's channels, and stages them in
// its own lines of each subtile. Each warp then sends one subtile. A gated row's 128 outputs share
// one scale: the two consumers' warps that hold its halves exchange their maxima, and nothing wider
// than fp8 is written.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp8.h>

#include <cstddef>
#include <cstdint>

#include "cuda/common/activation.cuh"
#include "cuda/common/numeric.cuh"
#include "cuda/operands/channel_factor.cuh"
#include "cuda/operands/pairs.cuh"
#include "cuda/ptx/fragments.cuh"
#include "cuda/sm90/epilogue/output.cuh"

namespace evenmoe::detail::sm90 {

template <class M>
class UnswappedEpilogue : public OutputEpilogue<M> {
 public:
  __device__ UnswappedEpilogue(const Staging<M>& staging, const OutputMaps& maps)
      : OutputEpilogue<M>(staging, maps) {
    const MatmulJob& job = staging.arguments.job;
    if (!has_channel_scales(job)) return;
    const Matrix scales =
        job.stored_weights(out_.tile.source, out_.tile.weight_index).encoding.scales;
    const auto stride = static_cast<unsigned>(scales.row_stride);
#pragma unroll
    for (int index = 0; index < kLaneChannels; ++index)
      scales_[index] =
          __ldcg(static_cast<const float*>(scales.data) + (own_channel(index) * stride));
  }

  __device__ __forceinline__ void apply_factors(Accumulators<M>& accumulators) const {
    if (!has_channel_scales(out_.arguments.job)) return;
    by_channel(accumulators, [&](auto term_of) {
      return [scale = term_of(scales_)](float sum) { return __fmul_rn(sum, scale); };
    });
  }

  /// A kernel that may update always does, and so has applied the factors.
  __device__ __forceinline__ void store(Accumulators<M>& accumulators) const {
    const MatmulJob& job = out_.arguments.job;
    if (job.bias.data != nullptr) {
      scale_and_add_bias(accumulators);
    } else if (!M::kMayUpdate) {
      apply_factors(accumulators);
    }
    if (out_.saves()) send(accumulators, true);
    if (out_.gated()) {
      gate(accumulators);
      if (job.quantized.elements != nullptr) return quantize(accumulators[0]);
    } else if (out_.activates()) {
#pragma unroll
      for (auto& atom : accumulators) gpu::activate(job.activation, atom);
    }
    if (job.terms.gammas.data != nullptr) weigh(accumulators);
    send(accumulators, false);
  }

 private:
  using OutputEpilogue<M>::out_;
  static constexpr int kBandRows = Staging<M>::kRows;
  static constexpr int kBands = Staging<M>::kChunks;
  static constexpr int kWarpRows = kBandRows / 4;
  static constexpr int kPieces = kAtomChannels / 8;
  /// Accumulator 4 * piece + 2 * half + side of a band is that of row 8 * half + lane / 4 of the
  /// warp's, and of channel 8 * piece + 2 * (lane % 4) + side.
  static constexpr int kBandValues = 4 * kPieces;
  /// A lane loads the terms of two channels of each atom, and the warp shares them.
  static constexpr int kLaneChannels = 2 * M::kAtoms;
  static_assert(M::kConsumers * kAtomChannels == kFp8Block);
  static_assert(kBands == 2 && Staging<M>::kOwn >= 2);

  [[nodiscard]] __device__ int first_row(int band) const {
    return (band * kBandRows) + (out_.warp * kWarpRows);
  }
  [[nodiscard]] __device__ std::byte* own_lines(std::byte* subtile) const {
    return subtile + (out_.warp * kWarpRows * kLineBytes);
  }

  /// With no branch between them, the ups' arithmetic hides behind the gates' exponentials.
  __device__ __forceinline__ void gate(Accumulators<M>& accumulators) const {
    Activation activation = out_.arguments.job.activation;
    if (activation.kind != ActivationKind::kSilu)
      return gpu::activate_gated(activation, accumulators[0], accumulators[1]);
    activation.kind = ActivationKind::kSilu;  // So that no other kind is compiled.
#pragma unroll
    for (int at = 0; at < M::kAccumulators; ++at) {
      float value[] = {accumulators[0][at]};
      gpu::activate(activation, value);
      accumulators[0][at] = value[0] * gpu::up_factor(activation, accumulators[1][at]);
    }
  }

  [[nodiscard]] __device__ int own_channel(int index) const {
    return out_.channel_of(index / 2, (2 * out_.lane()) + (index % 2));
  }

  /// Passes each accumulator through its channel's function. make(term_of) gives that, where
  /// term_of(terms) fetches the channel's term from the lane that loaded it.
  template <class Make>
  __device__ __forceinline__ void by_channel(Accumulators<M>& accumulators, Make make) const {
    const int lane = out_.lane();
#pragma unroll
    for (int index = 0; index < kLaneChannels; ++index) {
#pragma unroll
      for (int piece = 0; piece < kPieces; ++piece) {
        const auto function = make([&](const float (&terms)[kLaneChannels]) {
          return __shfl_sync(ptx::kAllLanes, terms[index], (4 * piece) + (lane % 4));
        });
#pragma unroll
        for (int row = 0; row < 2 * kBands; ++row) {
          float& sum = accumulators[index / 2][(row / 2 * kBandValues) + (4 * piece) +
                                               (row % 2 * 2) + (index % 2)];
          sum = function(sum);
        }
      }
    }
  }

  /// With one rounding, as in the other tiles.
  __device__ __forceinline__ void scale_and_add_bias(Accumulators<M>& accumulators) const {
    const Matrix& biases = out_.arguments.job.bias_of(out_.tile.source);
    std::uint32_t bits[kLaneChannels];
    float terms[kLaneChannels];
#pragma unroll
    for (int index = 0; index < kLaneChannels; ++index)
      bits[index] = gpu::load_bits(biases, out_.tile.weight_index, own_channel(index));
#pragma unroll
    for (int index = 0; index < kLaneChannels; ++index)
      terms[index] = gpu::to_float(bits[index], biases.dtype);
    by_channel(accumulators, [&](auto term_of) {
      return [scale = M::kMayUpdate ? 1 : term_of(scales_), bias = term_of(terms)](float sum) {
        return fmaf(sum, scale, bias);
      };
    });
  }

  __device__ __forceinline__ void weigh(Accumulators<M>& accumulators) const {
    const WorkTile& tile = out_.tile;
#pragma unroll
    for (int row = 0; row < 2 * kBands; ++row) {
      const int own = first_row(row / 2) + (row % 2 * 8) + (out_.lane() / 4);
      if (own >= tile.rows) continue;
      const float gamma = gpu::load_float(out_.arguments.job.terms.gammas, tile.first_row + own);
#pragma unroll
      for (int index = 0; index < M::kAtoms * 2 * kPieces; ++index) {
        const int piece = index / 2 % kPieces;
        accumulators[index / (2 * kPieces)]
                    [(row / 2 * kBandValues) + (4 * piece) + (row % 2 * 2) + (index % 2)] *= gamma;
      }
    }
  }

  __device__ __forceinline__ void send(const Accumulators<M>& accumulators, bool raw) const {
    const int lane = out_.lane();
    const int subtiles = out_.subtiles_per_chunk(raw);
    const int place =
        (lane % 16 * kLineBytes) + (((lane / 16) ^ (lane % 8)) * mma::kCoreMatrixBytes);
    const int rows = out_.tile.rows;
    out_.acquire();
#pragma unroll
    for (int box = 0; box < kBands * M::kAtoms; ++box) {
      const int band = box / M::kAtoms;
      const int atom = box % M::kAtoms;
      if (atom >= subtiles || first_row(band) >= rows) continue;
      const std::byte* lines = own_lines(out_.subtile((band * subtiles) + atom));
#pragma unroll
      for (int piece = 0; piece < kPieces; piece += 2) {
        std::uint32_t matrices[4];
#pragma unroll
        for (int matrix = 0; matrix < 4; ++matrix) {
          const int at = (band * kBandValues) + (4 * piece) + (2 * matrix);
          matrices[matrix] =
              gpu::pack<M::kType>(accumulators[atom][at], accumulators[atom][at + 1]);
        }
        ptx::store_matrices<false>(
            ptx::shared_address(lines) + (place ^ (piece * mma::kCoreMatrixBytes)), matrices);
      }
    }
    const int band = out_.warp / M::kAtoms;
    const int atom = out_.warp % M::kAtoms;
    const std::byte* subtile = out_.subtile((band * subtiles) + atom);
    ptx::fence_shared_for_async();
    ptx::sync_warpgroup(1 + out_.consumer);
    if (atom < subtiles && band * kBandRows < rows && ptx::elect_lane()) {
      out_.send(subtile, band * kBandRows, atom, raw);
      ptx::commit_stores();
    }
    __syncwarp();
  }

  /// Of each half of two pairs. NaN wins, and the signs mean nothing.
  static __device__ std::uint32_t larger(std::uint32_t a, std::uint32_t b) {
    if constexpr (M::kType == DType::kBFloat16) {
      asm("max.NaN.xorsign.abs.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
    } else {
      asm("max.NaN.xorsign.abs.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
    }
    return a;
  }
  static __device__ float half_of(std::uint32_t pair, int half) {
    const float2 both = as_floats<M::kType>(pair);
    return half == 0 ? both.x : both.y;
  }

  /// The magnitudes of the lane's two rows of each band, over both consumers.
  __device__ __forceinline__ uint2
  row_maxima(const std::uint32_t (&pairs)[M::kAccumulators / 2]) const {
    std::uint32_t maxima[kBands];
#pragma unroll
    for (int band = 0; band < kBands; ++band) {
      std::uint32_t rows[2] = {};
#pragma unroll
      for (int pair = 0; pair < kBandValues / 2; ++pair) {
        rows[pair % 2] = larger(rows[pair % 2], pairs[(band * kBandValues / 2) + pair]);
      }
      std::uint32_t both =
          larger(__byte_perm(rows[0], rows[1], 0x5410), __byte_perm(rows[0], rows[1], 0x7632));
      both = larger(both, __shfl_xor_sync(ptx::kAllLanes, both, 1));
      both = larger(both, __shfl_xor_sync(ptx::kAllLanes, both, 2));
      maxima[band] = out_.first_column() < out_.arguments.job.width ? both : 0;
    }
    const auto mailbox = [&](int consumer) {
      return reinterpret_cast<uint2*>(own_lines(out_.storage.subtiles[consumer][1])) + out_.lane();
    };
    const int pair_of_warps = 1 + M::kConsumers + out_.warp;
    *mailbox(out_.consumer) = {maxima[0], maxima[1]};
    ptx::sync_warps(pair_of_warps, 2);
    const uint2 other = *mailbox(1 - out_.consumer);
    ptx::sync_warps(pair_of_warps, 2);
    return {larger(maxima[0], other.x) & 0x7FFF7FFFU, larger(maxima[1], other.y) & 0x7FFF7FFFU};
  }

  __device__ __forceinline__ void quantize(const float (&values)[M::kAccumulators]) const {
    const MatmulJob& job = out_.arguments.job;
    const WorkTile tile = out_.tile;
    const int lane = out_.lane();
    std::uint32_t pairs[M::kAccumulators / 2];
#pragma unroll
    for (int pair = 0; pair < M::kAccumulators / 2; ++pair) {
      pairs[pair] = gpu::pack<M::kType>(values[2 * pair], values[(2 * pair) + 1]);
    }
    if (out_.saves()) out_.acquire();
    const uint2 maxima = row_maxima(pairs);

    // Each lane has two bytes in eight of a row; shared memory turns them into runs of sixteen.
    const auto run_at = [&](int row, int run) {
      return own_lines(out_.subtile(0)) + (((8 * row) + (lane / 4)) * kAtomChannels) +
             ((run ^ (lane / 8)) * mma::kCoreMatrixBytes);
    };
    float scales[2 * kBands];
#pragma unroll
    for (int row = 0; row < 2 * kBands; ++row) {
      const Fp8Scale scale(half_of(row < 2 ? maxima.x : maxima.y, row % 2),
                           fp8_traits(DType::kFloat8E4M3).largest, job.scale_format);
      scales[row] = scale.value();
#pragma unroll
      for (int piece = 0; piece < kPieces; ++piece) {
        const std::uint32_t pair = pairs[(row / 2 * kBandValues / 2) + (2 * piece) + (row % 2)];
        reinterpret_cast<std::uint16_t*>(run_at(row, piece / 2))[(piece % 2 * 4) + (lane % 4)] =
            __nv_cvt_float2_to_fp8x2(
                {scale.divide(half_of(pair, 0)), scale.divide(half_of(pair, 1))}, __NV_SATFINITE,
                __NV_E4M3);
      }
    }
    __syncwarp();
    const int column = out_.first_column() + (lane % 4 * mma::kCoreMatrixBytes);
    const int own_row = first_row(0) + (lane / 4);
    const std::int64_t at = tile.first_row + own_row;
    const int blocks = ceil_div(job.width, kFp8Block);
    std::uint8_t* const elements = job.quantized.elements + (at * job.width) + column;
    float* const block_scales = job.quantized.scales + (at * blocks) + tile.channel_tile;
    uint4 codes[2 * kBands];
#pragma unroll
    for (int row = 0; row < 2 * kBands; ++row)
      codes[row] = *reinterpret_cast<const uint4*>(run_at(row, lane % 4));
#pragma unroll
    for (int row = 0; row < 2 * kBands; ++row) {
      const int down = (row / 2 * kBandRows) + (row % 2 * 8);
      const bool exists = own_row + down < tile.rows && column < job.width;
      if (exists) *reinterpret_cast<uint4*>(elements + (down * job.width)) = codes[row];
      if (exists && column % kFp8Block == 0) block_scales[down * blocks] = scales[row];
    }
    __syncwarp();
  }

  float scales_[kLaneChannels] = {1, 1, 1, 1};  ///< Loaded while the tile is multiplied.
};

}  // namespace evenmoe::detail::sm90
