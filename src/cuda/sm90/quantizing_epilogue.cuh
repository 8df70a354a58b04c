// Quantises a gated tile for the next matmul. Once both consumers have staged their 64 columns in
// slabs, eight threads take a row's 128, which share a scale, and write them as one line.
#pragma once

#include <cstddef>
#include <cstdint>

#include "cuda/row_quantizer.cuh"
#include "cuda/sm90/pipeline.cuh"

namespace evenmoe::detail::sm90 {

/// slab_of(consumer, chunk) holds the rows of that chunk.
template <class C, class SlabOf>
__device__ __forceinline__ void store_quantized(const MatmulJob& job, const WorkTile& tile,
                                                SlabOf slab_of) {
  static_assert(C::kType == DType::kBFloat16 && C::kConsumers * kPanelChannels == kFp8Block);
  const int thread = ptx::thread_index() - ptx::kWarpgroupSize;
  const int line = thread / gpu::kLanesPerBlock;
  const int part = thread % gpu::kLanesPerBlock;
  const int column = (tile.channel_tile * kFp8Block) + (part * gpu::kQuantizedPerLane);
  constexpr int kRowsAtOnce = C::kConsumers * ptx::kWarpgroupSize / gpu::kLanesPerBlock;
#pragma unroll 2
  for (int first = 0; first < tile.rows; first += kRowsAtOnce) {
    const auto* pieces = reinterpret_cast<const uint4*>(
        slab_of(part / 4, first / C::kSlabRows) + (((first % C::kSlabRows) + line) * kLineBytes));
    float values[gpu::kQuantizedPerLane];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const uint4 piece =
          column < job.width ? pieces[((part % 4 * 2) + half) ^ (line % 8)] : uint4{};
      const std::uint32_t words[] = {piece.x, piece.y, piece.z, piece.w};
#pragma unroll
      for (int word = 0; word < 4; ++word) {
        values[(8 * half) + (2 * word)] = __uint_as_float(words[word] << 16);
        values[(8 * half) + (2 * word) + 1] = __uint_as_float(words[word] & 0xFFFF0000U);
      }
    }
    const gpu::QuantizedPiece piece = gpu::quantize_piece(values);
    const bool exists = first + line < tile.rows && column < job.width;
    const std::int64_t row = tile.first_row + first + line;
    if (exists)
      *reinterpret_cast<uint4*>(job.quantized.elements + (row * job.width) + column) = piece.codes;
    if (exists && part == 0) {
      job.quantized.scales[(row * ceil_div(job.width, kFp8Block)) + tile.channel_tile] =
          piece.scale;
    }
    __syncwarp();
  }
}

}  // namespace evenmoe::detail::sm90
