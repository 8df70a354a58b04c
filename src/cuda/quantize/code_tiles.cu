// Writes the CodeTiles of fp8 weight gradients. A thread block takes up to 128 rows that share
// scales, by 128 columns, which cp.async brings into ValueTiles. In a pass, 16 lanes cover a row.
//
// columns_kernel     Gathers one tile, of values or of codes, and rounds it after a barrier.
// activation_kernel  Brings the activation's gradient, the gate and the up projection. A barrier
//                    follows, for the table of the rows' weights. Each thread turns its own chunks
//                    into the activation's three outputs, in place, and stores their codes by rows.
//                    After a second barrier they are rounded by columns. Two blocks fit an SM, so
//                    one loads while the other computes.
#include <cstdint>

#include "cuda/common/derivative.cuh"
#include "cuda/common/row_blocks.cuh"
#include "cuda/kernels.hpp"
#include "cuda/ptx/async_copy.cuh"
#include "cuda/quantize/code_tile.cuh"

namespace evenmoe::detail::gpu {
namespace {

using Chunk = ValueTile::Chunk;
using Value = Element<DType::kBFloat16>;
constexpr int kCount = ValueTile::kChunkColumns;

/// Where a thread works. The grid passes over all rows for one band of so many tiles' columns, and
/// then for the next.
struct Place {
  __device__ Place(const Layout& layout, int width, int band) : tiles(ceil_div(width, kFp8Block)) {
    const int blocks = ptx::block_count() / tiles;
    const int first = ptx::block_index() / (band * blocks) * band;
    const int in_band = ptx::block_index() - (first * blocks);
    const int across = min(band, tiles - first);
    block_index = in_band / across;
    tile = first + (in_band % across);
    block = find_block(layout, block_index, kFp8Block);
  }

  [[nodiscard]] static __device__ int first_row() {
    return ptx::thread_index() / ValueTile::kRowChunks;
  }
  [[nodiscard]] static __device__ int chunk() {
    return ptx::thread_index() % ValueTile::kRowChunks;
  }
  [[nodiscard]] __device__ int column() const { return (tile * kFp8Block) + (chunk() * kCount); }

  int tiles;
  int block_index;
  int tile;
  Group block;
};

constexpr int kPasses = kFp8Block / ValueTile::kPassRows;

/// The row that a thread reads in each pass, or -1 for zeros.
using Sources = Vector<int, kPasses>;

/// source_of(row) is that of a row of the Layout. Neighbouring lanes look up one each.
template <class SourceOf>
__device__ __forceinline__ Sources sources_of(const Place& place, int width, SourceOf source_of) {
  const int row = Place::first_row() + (Place::chunk() % kPasses * ValueTile::kPassRows);
  const int own = row < place.block.rows ? source_of(place.block.first_row + row) : -1;
  Sources sources;
#pragma unroll
  for (int pass = 0; pass < kPasses; ++pass) {
    const int source = __shfl_sync(ptx::kAllLanes, own, pass, kPasses);
    sources.at[pass] = place.column() < width ? source : -1;
  }
  return sources;
}

/// Starts to copy the thread's chunks.
__device__ __forceinline__ void fetch(ValueTile& to, const Place& place, const Sources& sources,
                                      const void* first, std::int64_t stride) {
#pragma unroll
  for (int pass = 0; pass < kPasses; ++pass) {
    const bool exists = sources.at[pass] >= 0;
    const int row = Place::first_row() + (pass * ValueTile::kPassRows);
    ptx::copy_or_zero_async(ptx::shared_address(&to.at(row, Place::chunk())),
                            static_cast<const Value*>(first) +
                                (exists ? (sources.at[pass] * stride) + place.column() : 0),
                            exists);
  }
}

/// The same from codes.
__device__ __forceinline__ void widen(ValueTile& to, const Place& place, const Sources& sources,
                                      const QuantizedRows& from, std::int64_t width) {
  QuantizedChunk<kCount> chunks[kPasses] = {};
#pragma unroll
  for (int pass = 0; pass < kPasses; ++pass) {
    const std::int64_t source = sources.at[pass];
    if (source < 0) continue;
    chunks[pass] = {.pairs = *reinterpret_cast<const Vector<std::uint16_t, kCount / 2>*>(
                        from.elements + (source * width) + place.column()),
                    .scale = from.scales[(source * place.tiles) + place.tile]};
  }
#pragma unroll
  for (int pass = 0; pass < kPasses; ++pass) {
    to.at(Place::first_row() + (pass * ValueTile::kPassRows), Place::chunk()) =
        Chunk::of([&](int at) { return chunks[pass].value(at); });
  }
}

__device__ __forceinline__ void wait_for_tiles() {
  ptx::commit_copies();
  ptx::wait_for_copies<0>();
  __syncthreads();
}

__global__ void __launch_bounds__(ValueTile::kThreads)
    columns_kernel(const __grid_constant__ RoundColumnsJob job) {
  // A token is gathered for each of its picks, and this much of all tokens stays in L2.
  constexpr int kBand = 2;
  __shared__ ValueTile values;
  // In this order, since a kernel that follows may count on all before this one being over.
  ptx::wait_for_predecessor();
  ptx::release_successor();
  const Place place(job.layout, job.from.width, kBand);
  if (place.block.rows == 0) return;
  const Sources sources =
      sources_of(place, job.from.width, [&](int row) { return job.from.row_of(job.layout, row); });
  if (job.from_codes.elements != nullptr) {
    widen(values, place, sources, job.from_codes, job.from.width);
  } else {
    fetch(values, place, sources, job.from.matrix.data, job.from.width);
  }
  wait_for_tiles();
  values.store_codes(
      static_cast<CodeTile*>(job.to)[(std::int64_t{place.block_index} * place.tiles) + place.tile],
      job.is_sorted_operand);
}

/// Each tile starts as the input in its comment.
struct ActivationTiles {
  ValueTile weighted;  ///< The activation's gradient.
  ValueTile of_gate;   ///< The gate.
  ValueTile of_up;     ///< The up projection.
  float weights[kFp8Block];
  bool alive[kFp8Block];
};

/// Of the pre-activation's gradient, by all lanes of a warp.
__device__ __forceinline__ void store_row_codes(const QuantizedRows& to, const Chunk& chunk,
                                                std::int64_t offset, bool exists) {
  float values[kCount];
#pragma unroll
  for (int at = 0; at < kCount; ++at) values[at] = chunk[at];
  const auto codes = quantize_chunk(values, ScaleFormat::kUe8m0);
  if (!exists) return;
  *reinterpret_cast<Vector<std::uint16_t, kCount / 2>*>(to.elements + offset) = codes.pairs;
  if (Place::chunk() == 0) to.scales[offset / kFp8Block] = codes.scale;
}

template <bool kSwiglu>
__device__ __forceinline__ void differentiate_chunk(const ActivationBackwardJob& job,
                                                    ActivationTiles& tiles, const Place& place,
                                                    int in_tile) {
  const DownBackwardJob& down = job.down;
  const std::int64_t width = down.matmul.width;
  const int row = place.block.first_row + in_tile;
  const bool exists = in_tile < place.block.rows;
  const auto chunk_of = [&](ValueTile& tile) -> Chunk& { return tile.at(in_tile, Place::chunk()); };
  const auto outputs =
      Derivative<DType::kBFloat16, kCount, kSwiglu>(chunk_of(tiles.of_gate), chunk_of(tiles.of_up))
          .evaluate(down, row, place.column(), tiles.weights[in_tile], chunk_of(tiles.weighted));
  const bool alive = tiles.alive[in_tile];
  const auto rounded = [&](const auto& values) {
    return alive ? Chunk::of([&](int at) { return values[at]; }) : Chunk{};
  };
  const Chunk weighted = chunk_of(tiles.weighted) = rounded(outputs.weighted);
  const Chunk of_gate = chunk_of(tiles.of_gate) = rounded(outputs.of_gate);
  const Chunk of_up = chunk_of(tiles.of_up) = rounded(outputs.of_up);

  const float dot = ptx::sum_over_lanes<ValueTile::kRowChunks>(outputs.dot);
  if (exists && Place::chunk() == 0)
    down.dots[(std::int64_t{row} * place.tiles) + place.tile] = dot;
  const std::int64_t offset = (2 * width * row) + place.column();
  if (const QuantizedRows& codes = job.codes.grad_pre_activation_rows; codes.elements != nullptr) {
    store_row_codes(codes, of_gate, offset, exists);
    store_row_codes(codes, of_up, offset + width, exists);
  }
  if (!exists || !job.codes.with_values) return;
  const auto store = [](void* to, std::int64_t at, const Chunk& chunk) {
    *reinterpret_cast<Chunk*>(static_cast<Value*>(to) + at) = chunk;
  };
  store(down.matmul.output, (width * row) + place.column(), weighted);
  store(down.grad_pre_activation, offset, of_gate);
  store(down.grad_pre_activation, offset + width, of_up);
}

template <bool kSwiglu>
__global__ void __launch_bounds__(ValueTile::kThreads, 2)
    activation_kernel(const __grid_constant__ ActivationBackwardJob job) {
  extern __shared__ uint4 shared[];
  auto& tiles = *reinterpret_cast<ActivationTiles*>(shared);
  // In this order, since a matmul that follows counts on all before this kernel being over.
  ptx::wait_for_predecessor();
  ptx::release_successor();
  const DownBackwardJob& down = job.down;
  const std::int64_t width = down.matmul.width;
  const Place place(down.matmul.layout, down.matmul.width, ceil_div(down.matmul.width, kFp8Block));
  if (place.block.rows == 0) return;
  const Sources sources = sources_of(place, down.matmul.width, [](int row) { return row; });
  fetch(tiles.weighted, place, sources, down.matmul.output, width);
  fetch(tiles.of_gate, place, sources, down.pre_activation, 2 * width);
  fetch(tiles.of_up, place, sources, static_cast<const Value*>(down.pre_activation) + width,
        2 * width);
  if (const int own = ptx::thread_index(); own < kFp8Block) {
    const int row = place.block.first_row + own;
    const float weight =
        own < place.block.rows ? load_weight(down.weights, down.matmul.layout, row) : 0;
    tiles.weights[own] = weight;
    tiles.alive[own] = weight != 0 && !down.has_scales_of_zeros(row);
  }
  wait_for_tiles();

#pragma unroll 2
  for (int first = 0; first < kFp8Block; first += ValueTile::kPassRows)
    differentiate_chunk<kSwiglu>(job, tiles, place, first + Place::first_row());
  __syncthreads();

  if (job.codes.weighted_activation != nullptr)
    tiles.weighted.store_codes(job.codes.weighted_activation[blockIdx.x], true);
  if (job.codes.grad_pre_activation == nullptr) return;
  CodeTile* const of_gate = job.codes.grad_pre_activation +
                            (std::int64_t{place.block_index} * 2 * place.tiles) + place.tile;
  tiles.of_gate.store_codes(*of_gate, true);
  tiles.of_up.store_codes(of_gate[place.tiles], true);
}

}  // namespace

void write_code_tiles(const RoundColumnsJob& job, const Queue& queue) {
  launch(columns_kernel,
         {.grid = dim3(CodeTile::count(job.layout, job.max_rows, job.from.width)),
          .threads = ValueTile::kThreads},
         queue, job);
}

void write_code_tiles(const ActivationBackwardJob& job, const Queue& queue) {
  const MatmulJob& matmul = job.down.matmul;
  launch(is_swiglu(job.down.activation) ? activation_kernel<true> : activation_kernel<false>,
         {.grid = dim3(CodeTile::count(matmul.layout, matmul.max_rows, matmul.width)),
          .threads = ValueTile::kThreads,
          .shared_bytes = sizeof(ActivationTiles)},
         queue, job);
}

}  // namespace evenmoe::detail::gpu
