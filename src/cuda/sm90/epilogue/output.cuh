// Where an epilogue's subtiles go, by TMA. To keep the pre-activation, the accumulators go
// out twice: first raw, then activated.
#pragma once

#include <cuda.h>

#include <cstddef>
#include <cstdint>

#include "cuda/sm90/epilogue/staging.cuh"
#include "cuda/sm90/epilogue/transpose.cuh"

namespace evenmoe::detail::sm90 {

struct OutputMaps {
  CUtensorMap output;
  CUtensorMap pre_activation[2];  ///< Its gates and its ups, if it is kept.

  OutputMaps(const MatmulJob& job, int box_rows) : pre_activation{} {
    const auto map = [&](void* data, int stride) {
      return ragged_map({.data = data, .row_stride = stride, .dtype = job.output_dtype},
                        job.max_rows, job.width, box_rows);
    };
    output = map(job.output, job.width);
    for (int half = 0; job.pre_activation != nullptr && half < job.channels() / job.width; ++half) {
      pre_activation[half] =
          map(static_cast<std::uint16_t*>(job.pre_activation) + (half * job.width), job.channels());
    }
  }

  __device__ void prefetch() const { ptx::prefetch_tensor_map(output); }
};

template <class M>
struct Output : Staging<M> {
  using Staging<M>::arguments;
  using Staging<M>::tile;
  using Staging<M>::kRows;
  using Staging<M>::kChunks;

  const OutputMaps& maps;

  [[nodiscard]] __device__ bool gated() const { return arguments.pairing != Pairing::kNone; }
  [[nodiscard]] __device__ bool shuffled() const {
    return M::kTransposed && arguments.pairing == Pairing::kShuffle;
  }
  [[nodiscard]] __device__ bool saves() const { return arguments.job.pre_activation != nullptr; }
  [[nodiscard]] __device__ bool activates() const {
    const Activation& activation = arguments.job.activation;
    return gated() || activation.kind != ActivationKind::kIdentity || !isinf(activation.limit);
  }

  [[nodiscard]] __device__ int first_column() const {
    return this->first_atom() * (gated() ? kAtomChannels / 2 : kAtomChannels);
  }
  /// Past the last channel, that one.
  [[nodiscard]] __device__ int channel_of(int atom, int in_atom) const {
    const int channel = gated() && !shuffled()
                            ? arguments.channel_of(first_column() + in_atom, atom)
                            : ((this->first_atom() + atom) * kAtomChannels) + in_atom;
    return min(channel, arguments.job.channels() - 1);
  }

  [[nodiscard]] __device__ int subtiles_per_chunk(bool raw) const {
    return gated() && !raw ? 1 : M::kAtoms;
  }

  /// By one thread: a box of lines, as the tile's rows from `row` on.
  __device__ __forceinline__ void send(const std::byte* lines, int row, int atom, bool raw) const {
    const RaggedCorner corner(first_column() + (gated() ? 0 : atom * kAtomChannels),
                              tile.first_row + row, min(tile.rows - row, kRows));
    if constexpr (ptx::kForSanitizer) announce(corner.at[0], row, atom, raw);
    ptx::store_box(raw ? maps.pre_activation[gated() ? atom : 0] : maps.output, corner.at, lines);
  }

  /// By the warpgroup. Calls stage(chunk), which fills so many subtiles, for each of the tile's
  /// chunks, and sends them. Borrowed stages are wanted back, so with those the first chunks go
  /// ahead.
  template <int kUnrolled, class Stage>
  __device__ __forceinline__ void store_chunks(int subtiles, bool raw, Stage stage) const {
    constexpr int kAhead = Staging<M>::kBorrows && kChunks > 2 ? 2 : 0;
    const int chunks = ceil_div(tile.rows, kRows);
    this->acquire();
#pragma unroll kUnrolled
    for (int chunk = 0; chunk < kChunks; ++chunk) {
      if (chunk >= chunks) continue;
      if (chunk == kAhead && kAhead > 0) send_subtiles(0, kAhead * subtiles, subtiles, raw);
      stage(chunk);
    }
    send_subtiles(chunks > kAhead ? kAhead * subtiles : 0, chunks * subtiles, subtiles, raw);
  }

  /// The accumulators as they are, in the order of the standard layout.
  __device__ __forceinline__ void store_sums(const Accumulators<M>& accumulators, bool raw) const {
    const int lane = this->lane();
    const int place = Transposer<M>::place_of(lane, (2 * this->warp) + (lane / 8 % 2));
    store_chunks<kChunks>(M::kAtoms, raw, [&](int chunk) {
      typename Transposer<M>::Values values;
      Transposer<M>::take_chunk(values, accumulators, chunk, [](float sum, int /*channel*/) {
        ptx::pin(sum);
        return sum;
      });
#pragma unroll
      for (int atom = 0; atom < M::kAtoms; ++atom)
        Transposer<M>::stage(values[atom], this->subtile((chunk * M::kAtoms) + atom), place);
    });
  }

  /// The warps share the work.
  __device__ __forceinline__ void send_subtiles(int first, int end, int subtiles, bool raw) const {
    static_assert(M::kAtoms == 2);
    ptx::fence_shared_for_async();
    ptx::sync_warpgroup(1 + this->consumer);
    if (ptx::elect_lane()) {
#pragma unroll 1
      for (int index = first + this->warp; index < end; index += 4)
        send(this->subtile(index), (index >> (subtiles - 1)) * kRows, index & (subtiles - 1), raw);
      ptx::commit_stores();
    }
    __syncwarp();
  }

  __device__ void announce(int column, int row, int atom, bool raw) const {
    const MatmulJob& job = arguments.job;
    const std::int64_t stride = raw ? job.channels() : job.width;
    auto* const rows = static_cast<std::uint16_t*>(raw ? job.pre_activation : job.output) +
                       (raw && gated() ? atom * job.width : 0);
    ptx::announce_store(rows + ((tile.first_row + row) * stride) + column, 2 * stride,
                        min(tile.rows - row, kRows), min(2 * (job.width - column), kLineBytes));
  }
};

/// What the forward epilogues have in common.
template <class M>
class OutputEpilogue {
 public:
  using Arguments = OutputMaps;
  using Storage = typename Staging<M>::Storage;
  using OwnWarps = void;
  static constexpr bool kForward = true;

  static OutputMaps prepare(const MatmulJob& job) { return {job, Staging<M>::kRows}; }

  __device__ OutputEpilogue(const Staging<M>& staging, const OutputMaps& maps)
      : out_{staging, maps} {}

  [[nodiscard]] __device__ int stages_needed() const {
    return out_.stages_needed(out_.subtiles_per_chunk(out_.saves()));
  }

  __device__ void apply_factors(Accumulators<M>& /*accumulators*/) const {}

 protected:
  Output<M> out_;
};

}  // namespace evenmoe::detail::sm90
