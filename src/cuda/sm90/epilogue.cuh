// Bias, activation and the store, for one consumer warpgroup.
//
// The sums are channels by rows; stmatrix transposes them into slabs of rows by channels, which
// the copy engine stores. Two slabs are the warpgroup's own. The rest go over its weight panels in
// the stages that the main loop held back, so a whole tile leaves without waiting for memory and
// without taking shared memory from the pipeline. To keep the pre-activation, the sums go out
// twice: first raw, then activated. In the backward pass the slabs go on to backward_epilogue.cuh.
#pragma once

#include <cstddef>
#include <cstdint>

#include "cuda/activation.cuh"
#include "cuda/numeric.cuh"
#include "cuda/ptx/fragments.cuh"
#include "cuda/sm90/backward_epilogue.cuh"
#include "cuda/sm90/main_loop.cuh"

namespace evenmoe::detail::sm90 {

template <class C>
class Epilogue {
 public:
  /// Made before the tile is multiplied, which hides the loads of the bias.
  __device__ Epilogue(const Arguments& arguments, const WorkTile& tile, int consumer, int warp)
      : arguments_(arguments), tile_(tile), consumer_(consumer), warp_(warp) {
    const MatmulJob& job = arguments.job;
    if (job.bias.data == nullptr) return;
#pragma unroll
    for (int panel = 0; panel < C::kPanels; ++panel) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const int in_panel = (16 * warp) + (8 * half) + (ptx::lane_index() / 4);
        int channel = ((first_panel() + panel) * kPanelChannels) + in_panel;
        if (arguments.pairing == Pairing::kPanels) {
          const int column = first_column() + in_panel;
          channel =
              job.activation.interleaved ? (2 * column) + panel : column + (panel * job.width);
        }
        if (channel < job.channels()) {
          bias_bits_[panel][half] =
              gpu::load_bits(job.bias_of(tile.source), tile.weight_index, channel);
        }
      }
    }
  }

  [[nodiscard]] __device__ int stages_needed() const {
    const int slabs = ceil_div(tile_.rows, C::kSlabRows) * slabs_per_chunk(saves());
    return ceil_div(max(slabs - C::kOwnSlabs, 0), C::kSlabsPerStage);
  }

  __device__ __forceinline__ void store(const Sums<C>& sums, Shared<C>& shared,
                                        const MainLoop<C>& loop) const {
    const auto slab_at = [&](int slab) {
      if (slab < C::kOwnSlabs) return static_cast<std::byte*>(shared.slabs[consumer_][slab]);
      const unsigned held = slab - C::kOwnSlabs;
      return loop.held_panels(held / C::kSlabsPerStage) +
             (held % C::kSlabsPerStage * C::kSlabBytes);
    };
    Bias bias;
#pragma unroll
    for (int index = 0; index < 2 * C::kPanels; ++index) {
      bias[index] = gpu::to_float(bias_bits_[index / 2][index % 2], arguments_.job.bias.dtype);
    }
    const bool backward = arguments_.differentiates();
    const BackwardEpilogue<C> derivative(arguments_.backward, tile_, first_column());
    if (backward) derivative.prefetch();

#pragma unroll 1
    for (bool raw = saves(); true; raw = false) {
      // Every warp is done with the panels, and earlier stores with the slabs.
      ptx::wait_for_store_reads();
      ptx::sync_warpgroup(1 + consumer_);
#pragma unroll 1
      for (int chunk = 0; chunk * C::kSlabRows < tile_.rows; ++chunk) {
        Values values;
        take_chunk(values, sums, bias, chunk);
        if (shuffled()) separate_gates(values);
        if (!raw) activate(values);
        const int slabs = slabs_per_chunk(raw);
#pragma unroll
        for (int panel = 0; panel < C::kPanels; ++panel) {
          if (panel < slabs) stage(values[panel], slab_at((chunk * slabs) + panel));
        }
        ptx::fence_shared_for_async();
        ptx::sync_warpgroup(1 + consumer_);
        if (!backward && warp_ == 0 && ptx::elect_lane()) {
          for (int panel = 0; panel < slabs; ++panel)
            send(slab_at((chunk * slabs) + panel), chunk, panel, raw);
          ptx::commit_stores();
        }
        __syncwarp();
      }
      if (!raw) break;
    }
    if (backward) derivative.run(slab_at);
  }

 private:
  /// A chunk is the rows of one slab.
  static constexpr int kChunkSums = C::kSlabRows / 2;
  using Values = float[C::kPanels][kChunkSums];
  using Bias = float[2 * C::kPanels];  ///< A lane has two channels of each panel.

  [[nodiscard]] __device__ bool gated() const { return arguments_.pairing != Pairing::kNone; }
  [[nodiscard]] __device__ bool shuffled() const {
    return C::kTransposed && arguments_.pairing == Pairing::kShuffle;
  }
  [[nodiscard]] __device__ bool saves() const { return arguments_.job.pre_activation != nullptr; }
  [[nodiscard]] __device__ int slabs_per_chunk(bool raw) const {
    return gated() && !raw ? 1 : C::kPanels;
  }
  [[nodiscard]] __device__ int first_panel() const {
    return ((tile_.channel_tile * C::kConsumers) + consumer_) * C::kPanels;
  }
  [[nodiscard]] __device__ int first_column() const {
    return first_panel() * (gated() ? kPanelChannels / 2 : kPanelChannels);
  }

  /// By one thread.
  __device__ __forceinline__ void send(const std::byte* slab, int chunk, int panel,
                                       bool raw) const {
    const int row = chunk * C::kSlabRows;
    const RaggedCorner corner(first_column() + (gated() ? 0 : panel * kPanelChannels),
                              tile_.first_row + row, min(tile_.rows - row, C::kSlabRows));
    ptx::store_box(raw ? arguments_.pre_activation[gated() ? panel : 0] : arguments_.output,
                   corner.at, slab);
  }

  /// Registers cannot be indexed, so this branches to the right ones. The rest of the chunk's code
  /// then exists once.
  template <int kChunk = 0>
  static __device__ __forceinline__ void take_chunk(Values& values, const Sums<C>& sums,
                                                    const Bias& bias, int chunk) {
    if constexpr ((kChunk + 1) * kChunkSums < C::kSums) {
      if (chunk != kChunk) return take_chunk<kChunk + 1>(values, sums, bias, chunk);
    }
#pragma unroll
    for (int panel = 0; panel < C::kPanels; ++panel) {
#pragma unroll
      for (int sum = 0; sum < kChunkSums; ++sum) {
        // Volatile, or every chunk's additions are hoisted out of the loop and spill.
        asm volatile("add.f32 %0, %1, %2;"
                     : "=f"(values[panel][sum])
                     : "f"(sums[panel][(kChunk * kChunkSums) + sum]),
                       "f"(bias[(2 * panel) + (sum / 2 % 2)]));
      }
    }
  }

  /// With a gate, the result is in values[0].
  __device__ __forceinline__ void activate(Values& values) const {
    const Activation& activation = arguments_.job.activation;
    if (gated()) {
      gpu::activate(activation, values[0]);
#pragma unroll
      for (int sum = 0; sum < kChunkSums; ++sum) {
        values[0][sum] *= gpu::up_factor(activation, values[1][sum]);
      }
    } else if (activation.kind != ActivationKind::kIdentity || !isinf(activation.limit)) {
#pragma unroll
      for (auto& panel : values) gpu::activate(activation, panel);
    }
  }

  /// A warp's 16 channels of a panel are 8 pairs of gate and up, in lanes 4 apart. Afterwards
  /// values[0] holds gates and values[1] ups, and the lanes that held channel c of 8 hold pair c:
  /// that of the first panel in the place of their lower channel, the second's in the upper.
  static __device__ __forceinline__ void separate_gates(Values& values) {
    const int lane = ptx::lane_index();
    const bool holds_ups = (lane & 4) != 0;
    const bool wants_upper = lane >= 16;
    const int gate_lane = (lane / 4 % 4 * 8) + (lane % 4);
    const int first_source = gate_lane + (wants_upper ? 4 : 0);
#pragma unroll
    for (int column = 0; column < kChunkSums / 2; ++column) {
      const int lower = (column / 2 * 4) + (column % 2);
      float first[2];
      float second[2];
#pragma unroll
      for (int panel = 0; panel < 2; ++panel) {
        const float low = values[panel][lower];
        const float high = values[panel][lower + 2];
        first[panel] = __shfl_sync(ptx::kAllLanes, holds_ups ? high : low, first_source);
        second[panel] = __shfl_sync(ptx::kAllLanes, holds_ups ? low : high, first_source ^ 4);
      }
#pragma unroll
      for (int panel = 0; panel < 2; ++panel) {
        values[0][lower + (2 * panel)] = wants_upper ? second[panel] : first[panel];
        values[1][lower + (2 * panel)] = wants_upper ? first[panel] : second[panel];
      }
    }
  }

  /// One stmatrix takes the warp's two pieces of 8 channels, for 16 rows.
  __device__ __forceinline__ void stage(const float (&values)[kChunkSums], std::byte* slab) const {
    const int lane = ptx::lane_index();
    const int half = lane / 8 % 2;
    const int line = (lane / 16 * 8) + (lane % 8);
    const int piece = shuffled() ? (4 * half) + warp_ : (2 * warp_) + half;
    const std::uint32_t address = ptx::shared_address(slab) + (line * kLineBytes) +
                                  ((piece ^ (line % 8)) * mma::kCoreMatrixBytes);
#pragma unroll
    for (int row = 0; row < C::kSlabRows; row += 16) {
      std::uint32_t matrices[4];
#pragma unroll
      for (int matrix = 0; matrix < 4; ++matrix) {
        const int sum = (row / 2) + (2 * matrix);
        matrices[matrix] = gpu::pack<C::kType>(values[sum], values[sum + 1]);
      }
      ptx::store_matrices<true>(address + (row * kLineBytes), matrices);
    }
  }

  const Arguments& arguments_;
  WorkTile tile_;
  int consumer_;
  int warp_;  ///< In the warpgroup.
  std::uint32_t bias_bits_[C::kPanels][2] = {};
};

}  // namespace evenmoe::detail::sm90
