// The scales of a step of transposed.cuh, where they change along the depth. Each lane works out
// those of two stored rows, for its warp's columns.
//
// A format has up to two. The block's multiplies the elements, whose product is either exact or
// defined as rounded. The fine one, in fp32, must reach the sums unrounded.
#pragma once

#include <cstddef>
#include <cstdint>

#include "cuda/sm90/mainloop/transposed_readers.cuh"

namespace evenmoe::detail::sm90 {

struct RowScales {
  float fine = 1;
  float blocks[2] = {1, 1};  ///< The second is that of the second atom, in NVFP4.
  std::uint32_t zero = 0;
};

/// Which of a step's rows have the same fine scale.
enum class FineScales : std::uint8_t { kNone, kByStep, kMostlyByStep, kByRow };

/// Whatever does not come with the stage is read from L2, a step ahead.
template <class Reader>
class DepthScales {
  static constexpr Operands kOperands = Reader::kOperands;

 public:
  static constexpr FineScales kFine = kOperands == Operands::kNvfp4 ? FineScales::kMostlyByStep
                                      : kOperands == Operands::kFp8Weights ? FineScales::kByStep
                                      : Reader::kPacked || kOperands == Operands::kScaledFp8
                                          ? FineScales::kNone
                                          : FineScales::kByRow;
  static constexpr int kBlocks = kOperands == Operands::kNvfp4 ? 2 : 1;

  __device__ explicit DepthScales(const ConsumerLane& own) : job_(&own.arguments.job) {
    const StoredMatrix matrix = job_->stored_weights(own.tile.source, own.tile.weight_index);
    const int in_tile = (own.consumer * kConsumerChannels) + (own.warp * kWarpChannels);
    if constexpr (Reader::kPacked) {
      const packed::Layout& layout = encoding().packed;
      const int atom = own.warp / 2 * Reader::kAtomBytes;
      first_ = matrix.bytes() + layout.row_entry(0);
      scale_ = atom + static_cast<int>(layout.scale(2 * own.lane, in_tile % packed::kColumns));
      zero_ = atom + static_cast<int>(layout.zero(2 * own.lane, in_tile % packed::kColumns));
    } else {
      first_ = matrix.scale_at(
          0, min((own.tile.channel_tile * Reader::kTile.m) + in_tile, job_->width - 1));
    }
    fetch(0);
  }

  /// Of the lane's row 0 or 1, in the step that was fetched last.
  [[nodiscard]] __device__ __forceinline__ RowScales of(int row, const std::byte* atoms) const {
    const std::uint32_t word = fetched_[row];
    RowScales scales;
    if constexpr (kOperands == Operands::kScaledFp8) {
      scales.blocks[0] = encoding().traits.mx ? decode_mx_scale(word) : from_bits(word);
    } else if constexpr (!Reader::kPacked) {
      scales.fine = from_bits(word);
    } else if constexpr (is_int4(kOperands)) {
      const packed::Layout& layout = encoding().packed;
      const int further = 2 * row * layout.blocks;
      const auto stored = reinterpret_cast<const std::uint16_t*>(atoms + scale_)[further];
      const int offset = layout.offsets_scales() ? packed::scale_offset(static_cast<int>(word)) : 0;
      scales.blocks[0] = gpu::to_float(packed::with_offset(stored, -offset), layout.scale_dtype);
      scales.zero =
          layout.zero_bytes > 0 ? static_cast<std::uint32_t>(atoms[zero_ + further]) : kInt4Zero;
    } else if constexpr (kOperands == Operands::kNvfp4) {
      const auto* codes = reinterpret_cast<const std::uint8_t*>(atoms + scale_) + (8 * row);
      const float2 both =
          as_floats<DType::kFloat16>(widen<DType::kFloat16>(codes[0] | (codes[2] << 8)));
      scales = {.fine = from_bits(word), .blocks = {both.x, both.y}};
    } else {
      const auto stored = static_cast<std::uint32_t>(atoms[scale_ + (4 * row)]);
      scales.blocks[0] = decode_mx_scale(stored - packed::scale_offset(static_cast<int>(word)));
    }
    return scales;
  }

  /// Past the depth, the last row's.
  __device__ __forceinline__ void fetch(int step) {
    const Encoding& encoding = this->encoding();
    const bool words = kFine != FineScales::kNone || (!Reader::kPacked && !encoding.traits.mx);
    if (is_int4(kOperands) && encoding.packed.row_bytes == 0) return;
#pragma unroll
    for (int row = 0; row < (kFine == FineScales::kByStep ? 1 : 2); ++row) {
      unsigned at = min((step * Reader::kTile.k) + (2 * ptx::lane_index()) + row, job_->depth - 1);
      if constexpr (!Reader::kPacked)
        at = (at >> encoding.traits.row_shift) * static_cast<unsigned>(encoding.scales.row_stride);
      fetched_[row] =
          words ? __ldcg(reinterpret_cast<const std::uint32_t*>(first_) + at) : __ldcg(first_ + at);
    }
  }

 private:
  [[nodiscard]] __device__ const Encoding& encoding() const { return job_->weights.encoding; }

  const MatmulJob* job_;
  const std::uint8_t* first_ = nullptr;
  // In the stage, of the lane's first row.
  int scale_ = 0;
  int zero_ = 0;
  std::uint32_t fetched_[2] = {};
};

}  // namespace evenmoe::detail::sm90
