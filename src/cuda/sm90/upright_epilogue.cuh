// The epilogue of an upright tile (fp8_product.cuh), which may quantise for the next matmul.
//
// In each band of 64 rows a warp holds 16 whole rows of the consumer's channels, and stages them in
// its own lines of each slab. Each warp then sends one slab. A gated row's 128 outputs share one
// scale: the two consumers' warps that hold its halves exchange their maxima, and nothing wider
// than fp8 is written.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp8.h>

#include <cstddef>
#include <cstdint>

#include "cuda/common/activation.cuh"
#include "cuda/common/numeric.cuh"
#include "cuda/ptx/fragments.cuh"
#include "cuda/sm90/tile_output.cuh"

namespace evenmoe::detail::sm90 {

template <class C>
class UprightEpilogue {
 public:
  __device__ explicit UprightEpilogue(const TileOutput<C>& out) : out_(out) {}

  __device__ __forceinline__ void store(Sums<C>& sums) const {
    const MatmulJob& job = out_.arguments.job();
    if (job.bias.data != nullptr) add_bias(sums);
    if (out_.saves()) send(sums, true);
    if (out_.gated()) {
      gate(sums);
      if (job.quantized.elements != nullptr) return quantize(sums[0]);
    } else if (out_.activates()) {
#pragma unroll
      for (auto& panel : sums) gpu::activate(job.activation, panel);
    }
    send(sums, false);
  }

 private:
  static constexpr int kBands = C::kTile.n / C::kSlabRows;
  static constexpr int kWarpRows = C::kSlabRows / 4;
  static constexpr int kPieces = kPanelChannels / 8;
  /// Sum 4 * piece + 2 * half + side of a band is that of row 8 * half + lane / 4 of the warp's,
  /// and of channel 8 * piece + 2 * (lane % 4) + side.
  static constexpr int kBandSums = 4 * kPieces;
  static_assert(C::kType == DType::kBFloat16 && C::kConsumers * kPanelChannels == kFp8Block);
  static_assert(kBands == 2 && C::kOwnSlabs >= 2);

  [[nodiscard]] __device__ int first_row(int band) const {
    return (band * C::kSlabRows) + (out_.warp * kWarpRows);
  }
  [[nodiscard]] __device__ std::byte* own_lines(std::byte* slab) const {
    return slab + (out_.warp * kWarpRows * kLineBytes);
  }

  /// Every warp is done with the panels that slabs lie over, and earlier stores with the slabs.
  __device__ __forceinline__ void claim_slabs() const {
    ptx::wait_for_store_reads();
    ptx::sync_warpgroup(1 + out_.consumer);
  }

  /// With no branch between them, the ups' arithmetic hides behind the gates' exponentials.
  __device__ __forceinline__ void gate(Sums<C>& sums) const {
    Activation activation = out_.arguments.job().activation;
    if (activation.kind != ActivationKind::kSilu)
      return gpu::activate_gated(activation, sums[0], sums[1]);
    activation.kind = ActivationKind::kSilu;  // So that no other kind is compiled.
#pragma unroll
    for (int sum = 0; sum < C::kSums; ++sum) {
      float value[] = {sums[0][sum]};
      gpu::activate(activation, value);
      sums[0][sum] = value[0] * gpu::up_factor(activation, sums[1][sum]);
    }
  }

  __device__ __forceinline__ void add_bias(Sums<C>& sums) const {
    const Matrix& biases = out_.arguments.job().bias_of(out_.tile.source);
    const int lane = out_.lane();
    std::uint32_t bits[2 * C::kPanels];
#pragma unroll
    for (int index = 0; index < 2 * C::kPanels; ++index) {
      bits[index] = gpu::load_bits(biases, out_.tile.weight_index,
                                   out_.channel_of(index / 2, (2 * lane) + (index % 2)));
    }
#pragma unroll
    for (int index = 0; index < 2 * C::kPanels; ++index) {
      const float own = gpu::to_float(bits[index], biases.dtype);
#pragma unroll
      for (int piece = 0; piece < kPieces; ++piece) {
        const float bias = __shfl_sync(ptx::kAllLanes, own, (4 * piece) + (lane % 4));
#pragma unroll
        for (int row = 0; row < 2 * kBands; ++row) {
          sums[index / 2][(row / 2 * kBandSums) + (4 * piece) + (row % 2 * 2) + (index % 2)] +=
              bias;
        }
      }
    }
  }

  __device__ __forceinline__ void send(const Sums<C>& sums, bool raw) const {
    const int lane = out_.lane();
    const int slabs = out_.slabs_per_chunk(raw);
    const int place =
        (lane % 16 * kLineBytes) + (((lane / 16) ^ (lane % 8)) * mma::kCoreMatrixBytes);
    const int rows = out_.tile.rows;
    claim_slabs();
#pragma unroll
    for (int box = 0; box < kBands * C::kPanels; ++box) {
      const int band = box / C::kPanels;
      const int panel = box % C::kPanels;
      if (panel >= slabs || first_row(band) >= rows) continue;
      const std::byte* lines = own_lines(out_.slab((band * slabs) + panel));
#pragma unroll
      for (int piece = 0; piece < kPieces; piece += 2) {
        std::uint32_t matrices[4];
#pragma unroll
        for (int matrix = 0; matrix < 4; ++matrix) {
          const int sum = (band * kBandSums) + (4 * piece) + (2 * matrix);
          matrices[matrix] = gpu::pack<C::kType>(sums[panel][sum], sums[panel][sum + 1]);
        }
        ptx::store_matrices<false>(
            ptx::shared_address(lines) + (place ^ (piece * mma::kCoreMatrixBytes)), matrices);
      }
    }
    const int band = out_.warp / C::kPanels;
    const int panel = out_.warp % C::kPanels;
    const std::byte* slab = out_.slab((band * slabs) + panel);
    ptx::fence_shared_for_async();
    ptx::sync_warpgroup(1 + out_.consumer);
    if (panel < slabs && band * C::kSlabRows < rows && ptx::elect_lane()) {
      out_.send(slab, band * C::kSlabRows, panel, raw);
      ptx::commit_stores();
    }
    __syncwarp();
  }

  /// Of each half of two pairs. NaN wins, and the signs mean nothing.
  static __device__ std::uint32_t larger(std::uint32_t a, std::uint32_t b) {
    asm("max.NaN.xorsign.abs.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
    return a;
  }
  static __device__ float half_of(std::uint32_t pair, int half) {
    return __uint_as_float(half == 0 ? pair << 16 : pair & 0xFFFF0000U);
  }

  /// The magnitudes of the lane's two rows of each band, over both consumers.
  __device__ __forceinline__ uint2 row_maxima(const std::uint32_t (&pairs)[C::kSums / 2]) const {
    std::uint32_t maxima[kBands];
#pragma unroll
    for (int band = 0; band < kBands; ++band) {
      std::uint32_t rows[2] = {};
#pragma unroll
      for (int pair = 0; pair < kBandSums / 2; ++pair) {
        rows[pair % 2] = larger(rows[pair % 2], pairs[(band * kBandSums / 2) + pair]);
      }
      std::uint32_t both =
          larger(__byte_perm(rows[0], rows[1], 0x5410), __byte_perm(rows[0], rows[1], 0x7632));
      both = larger(both, __shfl_xor_sync(ptx::kAllLanes, both, 1));
      both = larger(both, __shfl_xor_sync(ptx::kAllLanes, both, 2));
      maxima[band] = out_.first_column() < out_.arguments.job().width ? both : 0;
    }
    const auto mailbox = [&](int consumer) {
      return reinterpret_cast<uint2*>(own_lines(out_.shared.slabs[consumer][1])) + out_.lane();
    };
    const int pair_of_warps = 1 + C::kConsumers + out_.warp;
    *mailbox(out_.consumer) = {maxima[0], maxima[1]};
    ptx::sync_warps(pair_of_warps, 2);
    const uint2 other = *mailbox(1 - out_.consumer);
    ptx::sync_warps(pair_of_warps, 2);
    return {larger(maxima[0], other.x) & 0x7FFF7FFFU, larger(maxima[1], other.y) & 0x7FFF7FFFU};
  }

  __device__ __forceinline__ void quantize(const float (&values)[C::kSums]) const {
    const MatmulJob& job = out_.arguments.job();
    const WorkTile tile = out_.tile;
    const int lane = out_.lane();
    std::uint32_t pairs[C::kSums / 2];
#pragma unroll
    for (int pair = 0; pair < C::kSums / 2; ++pair) {
      pairs[pair] = gpu::pack<C::kType>(values[2 * pair], values[(2 * pair) + 1]);
    }
    if (out_.saves()) claim_slabs();
    const uint2 maxima = row_maxima(pairs);

    // Each lane has two bytes in eight of a row; shared memory turns them into runs of sixteen.
    const auto run_at = [&](int row, int run) {
      return own_lines(out_.slab(0)) + (((8 * row) + (lane / 4)) * kPanelChannels) +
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
        const std::uint32_t pair = pairs[(row / 2 * kBandSums / 2) + (2 * piece) + (row % 2)];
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
      const int down = (row / 2 * C::kSlabRows) + (row % 2 * 8);
      const bool exists = own_row + down < tile.rows && column < job.width;
      if (exists) *reinterpret_cast<uint4*>(elements + (down * job.width)) = codes[row];
      if (exists && column % kFp8Block == 0) block_scales[down * blocks] = scales[row];
    }
    __syncwarp();
  }

  const TileOutput<C>& out_;
};

}  // namespace evenmoe::detail::sm90
