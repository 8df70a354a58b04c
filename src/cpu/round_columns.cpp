// Rounds the operands of an fp8 weight gradient. A thread takes a tile of one block of rows, and
// passes over it twice.
#include "cpu/kernels.hpp"

#include <algorithm>
#include <array>
#include <cmath>

#include "cpu/elements.hpp"
#include "cpu/threads.hpp"

namespace evenmoe::detail::cpu {
namespace {

constexpr std::int64_t kElementsPerThread = 1 << 14;
constexpr int kTileColumns = 128;
constexpr DType kCode = DType::kFloat8E4M3;

template <class T>
void round_tile(const RoundColumnsJob& job, const Group& block, int first_column) {
  const std::int64_t width = job.from.width;
  const int columns = std::min(kTileColumns, job.from.width - first_column);
  const int end = block.first_row + block.rows;
  const auto source_of = [&](int row) -> const T* {
    static constexpr std::array<T, kTileColumns> kZeros{};
    const int from = job.from.row_of(job.layout, row);
    if (from < 0) return kZeros.data();
    return static_cast<const T*>(job.from.matrix.data) + (from * width) + first_column;
  };

  // Magnitudes order as their bits, with NaN above all.
  std::array<std::uint32_t, kTileColumns> amax{};
  for (int row = block.first_row; row < end; ++row) {
    const T* source = source_of(row);
    for (int n = 0; n < columns; ++n)
      amax[n] = std::max(amax[n], bits_of(std::abs(to_float(source[n]))));
  }
  std::array<float, kTileColumns> scales{};
  std::ranges::transform(amax, scales.begin(), [](std::uint32_t bits) {
    return Fp8Scale(from_bits(bits), fp8_traits(kCode).largest, ScaleFormat::kUe8m0).value();
  });
  for (int row = block.first_row; row < end; ++row) {
    const T* source = source_of(row);
    T* to = static_cast<T*>(job.to) + (row * width) + first_column;
    for (int n = 0; n < columns; ++n) {
      const std::uint8_t code = encode_fp8(to_float(source[n]) / scales[n], kCode);
      to[n] = from_float<T>(decode_fp8(code, kCode) * scales[n]);
    }
  }
}

}  // namespace

void run(const RoundColumnsJob& job, Stream stream) {
  const std::int64_t blocks = job.max_blocks();
  const int threads =
      team_size(stream, std::int64_t{job.max_rows} * job.from.width, kElementsPerThread);
  // Columns come first, so that every thread gets some of the blocks that have rows.
  parallel_for(threads, blocks * ceil_div(job.from.width, kTileColumns), [&](std::int64_t index) {
    const Group block = job.layout.block(static_cast<int>(index % blocks), kFp8Block);
    if (block.rows == 0) return;
    with_float_type(job.from.matrix.dtype, [&]<class T>(T) {
      round_tile<T>(job, block, static_cast<int>(index / blocks) * kTileColumns);
    });
  });
}

}  // namespace evenmoe::detail::cpu
