// Bias, activation and the store, for one consumer warpgroup.
//
// The sums are channels by rows; stmatrix transposes them into slabs of rows by channels, which
// the copy engine stores. Some slabs are the warpgroup's own. The rest go over its weight panels in
// the stages that the main loop held back, so a whole tile leaves without waiting for memory and
// without taking shared memory from the pipeline. To keep the pre-activation, the sums go out
// twice: first raw, then activated. Slabs that are not final go on to backward_epilogue.cuh or
// quantizing_epilogue.cuh.
#pragma once

#include <cstddef>
#include <cstdint>

#include "cuda/activation.cuh"
#include "cuda/numeric.cuh"
#include "cuda/ptx/fragments.cuh"
#include "cuda/sm90/backward_epilogue.cuh"
#include "cuda/sm90/quantizing_epilogue.cuh"
#include "cuda/sm90/stages.cuh"

namespace evenmoe::detail::sm90 {

template <class C>
class Epilogue {
 public:
  /// Made before the tile is multiplied, which hides the loads of the bias.
  __device__ Epilogue(const Arguments& arguments, const WorkTile& tile, int consumer, int warp)
      : arguments_(arguments), tile_(tile), consumer_(consumer), warp_(warp) {
    const MatmulJob& job = arguments.job;
    const bool biased = !C::kBackward && !C::kUpright && job.bias.data != nullptr;
    if (!biased && !C::kBricks) return;
    const int lane = ptx::lane_index();
    const int channel = channel_of(lane / 2 % 2, (8 * piece_of(lane % 2)) + (lane / 4));
    if (biased) bias_bits_ = gpu::load_bits(job.bias_of(tile.source), tile.weight_index, channel);
    if constexpr (C::kBricks) {
      const void* weights = job.matrix_of(tile.source, tile.weight_index);
      top_ = static_cast<const std::uint8_t*>(weights)[job.weights.encoding.wall.top(channel)];
    }
  }

  [[nodiscard]] __device__ int stages_needed() const {
    if constexpr (!C::kHoldsStages) return 0;
    const int slabs = ceil_div(tile_.rows, C::kSlabRows) * slabs_per_chunk(saves());
    return ceil_div(max(slabs - C::kOwnSlabs, 0), C::kSlabsPerStage);
  }

  __device__ __forceinline__ void store(const Sums<C>& sums, Shared<C>& shared,
                                        const Stages<C>& stages) const {
    const auto slab_of = [&](int consumer, int slab) {
      if (!C::kHoldsStages || slab < C::kOwnSlabs)
        return static_cast<std::byte*>(shared.slabs[consumer][slab]);
      const unsigned held = slab - C::kOwnSlabs;
      return stages.held_panels(consumer, held / C::kSlabsPerStage) +
             (held % C::kSlabsPerStage * C::kSlabBytes);
    };
    const auto slab_at = [&](int slab) { return slab_of(consumer_, slab); };
    const Affine affine = channel_terms();
    const BackwardEpilogue<C> derivative(arguments_.backward, tile_, first_column());
    if (C::kBackward) derivative.prefetch();
    std::uint32_t gammas = load_gammas(0);

#pragma unroll 1
    for (bool raw = saves(); true; raw = false) {
      const bool sends = !C::kBackward && (raw || !quantizes());
      // Every warp is done with the panels, and earlier stores with the slabs.
      ptx::wait_for_store_reads();
      sync_sharers();
#pragma unroll 1
      for (int chunk = 0; chunk * C::kSlabRows < tile_.rows; ++chunk) {
        Values values;
        take_chunk(values, sums, affine, chunk);
        if (C::kUpright && arguments_.job.bias.data != nullptr) add_bias(values, affine);
        if (shuffled()) separate_gates(values);
        if (!raw && !C::kBackward) activate(values);
        if (weighs()) {
          weigh(values, gammas);
          gammas = load_gammas(chunk + 1);
        }
        const int slabs = slabs_per_chunk(raw);
#pragma unroll
        for (int panel = 0; panel < C::kPanels; ++panel) {
          if (panel < slabs) stage(values[panel], slab_at((chunk * slabs) + panel));
        }
        if (!sends) continue;
        ptx::fence_shared_for_async();
        // The warps take turns to send, and the others go on.
        const int staged = 2 + C::kConsumers + (chunk * C::kConsumers) + consumer_;
        if (warp_ != chunk % 4) {
          ptx::arrive_for_warpgroup(staged);
          continue;
        }
        ptx::sync_warpgroup(staged);
        if (ptx::elect_lane()) {
          for (int panel = 0; panel < slabs; ++panel)
            send(slab_at((chunk * slabs) + panel), chunk, panel, raw);
          ptx::commit_stores();
        }
        __syncwarp();
      }
      if (!sends) sync_sharers();
      if (!raw) break;
    }
    if constexpr (C::kBackward) derivative.run(slab_at);
    if constexpr (C::kQuantizes) {
      static_assert(C::kMostSlabs / 2 <= C::kOwnSlabs, "a gated tile holds no stage");
      if (quantizes()) store_quantized<C>(arguments_.job, tile_, slab_of);
    }
  }

 private:
  /// A chunk is the rows of one slab.
  static constexpr int kChunkSums = C::kSlabRows / 2;
  using Values = float[C::kPanels][kChunkSums];
  /// sum * factor + bias, for the two channels that a lane has of each panel.
  struct Affine {
    float factors[2 * C::kPanels];
    float biases[2 * C::kPanels];
  };

  [[nodiscard]] __device__ bool gated() const {
    return !C::kBackward && arguments_.pairing != Pairing::kNone;
  }
  [[nodiscard]] __device__ bool shuffled() const {
    return C::kTransposed && !C::kBackward && arguments_.pairing == Pairing::kShuffle;
  }
  [[nodiscard]] __device__ bool saves() const {
    return !C::kBackward && arguments_.job.pre_activation != nullptr;
  }
  [[nodiscard]] __device__ bool weighs() const {
    return !C::kBackward && arguments_.job.terms.gammas.data != nullptr;
  }
  [[nodiscard]] __device__ bool quantizes() const {
    return C::kQuantizes && arguments_.job.quantized.elements != nullptr;
  }
  [[nodiscard]] __device__ int slabs_per_chunk(bool raw) const {
    return gated() && !raw ? 1 : C::kPanels;
  }
  [[nodiscard]] __device__ int first_panel() const {
    return ((tile_.channel_tile * C::kConsumers) + consumer_) * C::kPanels;
  }
  [[nodiscard]] __device__ int first_column() const {
    return first_panel() * (gated() ? kPanelChannels / 2 : kPanelChannels);
  }

  /// Which eight of a panel's channels, or of the gated columns, are this warp's lower or upper.
  [[nodiscard]] __device__ int piece_of(int half) const {
    if (C::kBricks && arguments_.pairing != Pairing::kAlternateRows)
      return (warp_ / 2 * 4) + (warp_ % 2) + (2 * half);
    return (2 * warp_) + half;
  }

  /// Past the last channel, that one.
  [[nodiscard]] __device__ int channel_of(int panel, int in_panel) const {
    const int channel = gated() && !shuffled()
                            ? arguments_.channel_of(first_column() + in_panel, panel)
                            : ((first_panel() + panel) * kPanelChannels) + in_panel;
    return min(channel, arguments_.job.channels() - 1);
  }

  /// In an upright tile a lane needs 16 biases of each panel, and holds two.
  __device__ __forceinline__ void add_bias(Values& values, const Affine& affine) const {
#pragma unroll
    for (int index = 0; index < 4; ++index) {
#pragma unroll
      for (int piece = 0; piece < kChunkSums / 4; ++piece) {
        const float bias = __shfl_sync(ptx::kAllLanes, affine.biases[index],
                                       (4 * piece) + (ptx::lane_index() % 4));
        values[index / 2][(4 * piece) + (index % 2)] += bias;
        values[index / 2][(4 * piece) + 2 + (index % 2)] += bias;
      }
    }
  }

  [[nodiscard]] __device__ Affine channel_terms() const {
    const float factor = bricks::row_factor(top_);
    const float bias = gpu::to_float(bias_bits_, arguments_.job.bias.dtype);
    Affine affine;
#pragma unroll
    for (int index = 0; index < 2 * C::kPanels; ++index) {
      affine.factors[index] = C::kBricks ? __shfl_sync(ptx::kAllLanes, factor, index, 4) : 1;
      affine.biases[index] =
          C::kBackward || C::kUpright ? 0 : __shfl_sync(ptx::kAllLanes, bias, index, 4);
      if (C::kUpright && arguments_.job.bias.data != nullptr) {
        affine.biases[index] =
            gpu::load_float(arguments_.job.bias_of(tile_.source), tile_.weight_index,
                            channel_of(index / 2, (2 * ptx::lane_index()) + (index % 2)));
      }
    }
    return affine;
  }

  /// Among the warps that read each other's slabs.
  __device__ __forceinline__ void sync_sharers() const {
    if (quantizes()) return ptx::sync_warpgroup(1 + C::kConsumers, C::kConsumers);
    ptx::sync_warpgroup(1 + consumer_);
  }

  /// Lane l gets that of row l, among those of the chunk that the warp has.
  [[nodiscard]] __device__ std::uint32_t load_gammas(int chunk) const {
    const int row = (chunk * C::kSlabRows) + (C::kUpright ? 16 * warp_ : 0) + ptx::lane_index();
    if (!weighs() || row >= tile_.rows) return 0;
    return gpu::load_bits(arguments_.job.terms.gammas, tile_.first_row + row, 0);
  }

  __device__ __forceinline__ void weigh(Values& values, std::uint32_t gammas) const {
    const float own = gpu::to_float(gammas, arguments_.job.terms.gammas.dtype);
#pragma unroll
    for (int sum = 0; sum < kChunkSums; ++sum) {
      const int lane = ptx::lane_index();
      const int row =
          C::kUpright ? (sum / 2 % 2 * 8) + (lane / 4) : (sum / 4 * 8) + (lane % 4 * 2) + (sum % 2);
      const float gamma = __shfl_sync(ptx::kAllLanes, own, row);
#pragma unroll
      for (auto& panel : values) panel[sum] *= gamma;
    }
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
                                                    const Affine& affine, int chunk) {
    if constexpr ((kChunk + 1) * kChunkSums < C::kSums) {
      if (chunk != kChunk) return take_chunk<kChunk + 1>(values, sums, affine, chunk);
    }
#pragma unroll
    for (int panel = 0; panel < C::kPanels; ++panel) {
#pragma unroll
      for (int sum = 0; sum < kChunkSums; ++sum) {
        const int channel = (2 * panel) + (sum / 2 % 2);
        // Volatile, or every chunk's additions are hoisted out of the loop and spill.
        asm volatile("fma.rn.f32 %0, %1, %2, %3;"
                     : "=f"(values[panel][sum])
                     : "f"(sums[panel][(kChunk * kChunkSums) + sum]), "f"(affine.factors[channel]),
                       "f"(C::kUpright ? -0.0F : affine.biases[channel]));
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

  /// One stmatrix takes two pieces of 8 channels, for 16 rows. The warp has such pieces in all the
  /// slab's rows or, if upright, all pieces in such rows.
  __device__ __forceinline__ void stage(const float (&values)[kChunkSums], std::byte* slab) const {
    const int lane = ptx::lane_index();
    const int half = C::kUpright ? lane / 16 : lane / 8 % 2;
    const int line = C::kUpright ? (16 * warp_) + (lane % 16) : (lane / 16 * 8) + (lane % 8);
    const int piece = C::kUpright ? half : shuffled() ? (4 * half) + warp_ : piece_of(half);
    const std::uint32_t address = ptx::shared_address(slab) + (line * kLineBytes) +
                                  ((piece ^ (line % 8)) * mma::kCoreMatrixBytes);
#pragma unroll
    for (int turn = 0; turn < kChunkSums / 8; ++turn) {
      std::uint32_t matrices[4];
#pragma unroll
      for (int matrix = 0; matrix < 4; ++matrix) {
        const int sum = (8 * turn) + (2 * matrix);
        matrices[matrix] = gpu::pack<C::kType>(values[sum], values[sum + 1]);
      }
      ptx::store_matrices<!C::kUpright>(C::kUpright ? address ^ (2 * turn * mma::kCoreMatrixBytes)
                                                    : address + (16 * turn * kLineBytes),
                                        matrices);
    }
  }

  const Arguments& arguments_;
  const WorkTile& tile_;
  int consumer_;
  int warp_;  ///< In the warpgroup.
  // The lanes of a warp share channels, and each keeps a few terms while the tile is multiplied.
  std::uint32_t bias_bits_ = 0;
  int top_ = 0;
};

}  // namespace evenmoe::detail::sm90
