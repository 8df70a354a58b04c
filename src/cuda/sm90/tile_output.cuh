// Where a consumer's share of a tile goes.
//
// It leaves through slabs of rows by 64 channels, which TMA stores. Some slabs are the
// consumer's own. The rest go over its weight panels in the stages that it held back, so a whole
// tile leaves without waiting for memory and without taking shared memory from the pipeline. To
// keep the pre-activation, the sums go out twice: first raw, then activated.
#pragma once

#include <cstddef>
#include <cstdint>

#include "cuda/sm90/stages.cuh"

namespace evenmoe::detail::sm90 {

template <class C>
struct TileOutput {
  const Arguments& arguments;
  const WorkTile& tile;
  Shared<C>& shared;
  const Stages<C>& stages;
  int consumer;
  int warp;  ///< In the warpgroup.

  /// As far as the compiler knows it changes with the tile. Otherwise the addresses that follow
  /// from it are formed once and spilled, and every tile waits for them to come back from L2.
  [[nodiscard]] __device__ int lane() const { return ptx::lane_index() | (tile.rows >> 31); }

  [[nodiscard]] __device__ bool gated() const {
    return !C::kBackward && arguments.pairing != Pairing::kNone;
  }
  [[nodiscard]] __device__ bool shuffled() const {
    return C::kTransposed && !C::kBackward && arguments.pairing == Pairing::kShuffle;
  }
  [[nodiscard]] __device__ bool saves() const {
    return !C::kBackward && arguments.job().pre_activation != nullptr;
  }
  [[nodiscard]] __device__ bool activates() const {
    const Activation& activation = arguments.job().activation;
    return gated() || activation.kind != ActivationKind::kIdentity || !isinf(activation.limit);
  }

  [[nodiscard]] __device__ int first_panel() const {
    return ((tile.channel_tile * C::kConsumers) + consumer) * C::kPanels;
  }
  [[nodiscard]] __device__ int first_column() const {
    return first_panel() * (gated() ? kPanelChannels / 2 : kPanelChannels);
  }
  /// Past the last channel, that one.
  [[nodiscard]] __device__ int channel_of(int panel, int in_panel) const {
    const int channel = gated() && !shuffled()
                            ? arguments.channel_of(first_column() + in_panel, panel)
                            : ((first_panel() + panel) * kPanelChannels) + in_panel;
    return min(channel, arguments.job().channels() - 1);
  }

  /// A chunk is the rows of one slab.
  [[nodiscard]] __device__ int slabs_per_chunk(bool raw) const {
    return gated() && !raw ? 1 : C::kPanels;
  }
  [[nodiscard]] __device__ int stages_needed() const {
    if constexpr (!C::kHoldsStages) return 0;
    const int slabs = ceil_div(tile.rows, C::kSlabRows) * slabs_per_chunk(saves());
    return ceil_div(max(slabs - C::kOwnSlabs, 0), C::kSlabsPerStage);
  }
  [[nodiscard]] __device__ std::byte* slab(int index) const {
    if (!C::kHoldsStages || index < C::kOwnSlabs) return shared.slabs[consumer][index];
    const unsigned held = index - C::kOwnSlabs;
    return stages.held_panels(held / C::kSlabsPerStage) +
           (held % C::kSlabsPerStage * C::kSlabBytes);
  }

  /// By one thread: a box of lines, as the tile's rows from `row` on.
  __device__ __forceinline__ void send(const std::byte* lines, int row, int panel, bool raw) const {
    const RaggedCorner corner(first_column() + (gated() ? 0 : panel * kPanelChannels),
                              tile.first_row + row, min(tile.rows - row, C::kSlabRows));
    if constexpr (ptx::kForSanitizer) announce(corner.at[0], row, panel, raw);
    ptx::store_box(raw ? arguments.pre_activation[gated() ? panel : 0] : arguments.output,
                   corner.at, lines);
  }

  __device__ void announce(int column, int row, int panel, bool raw) const {
    const MatmulJob& job = arguments.job();
    const std::int64_t stride = raw ? job.channels() : job.width;
    auto* const rows = static_cast<std::uint16_t*>(raw ? job.pre_activation : job.output) +
                       (raw && gated() ? panel * job.width : 0);
    ptx::announce_store(rows + ((tile.first_row + row) * stride) + column, 2 * stride,
                        min(tile.rows - row, C::kSlabRows),
                        min(2 * (job.width - column), kLineBytes));
  }
};

}  // namespace evenmoe::detail::sm90
