// The pipeline that the matmul and the weight gradient share. The weights are mma.sync's A and the
// rows its B, so a tile wastes less than a granule of rows.
//
// Warps. All copy, multiply and store. Each loads a slice's fragments while it multiplies the slice
// before, also across the end of a step, and has code of its own for each count of rows.
//
// Barriers. One a step, before its last slice: it says that the next step's copies have landed, and
// that this step's stage has been read. That stage is then filled again; in the wide 16-bit tile
// over three slices, since so many copies at once would stall on their address registers. One more
// barrier lies on each side of a tile's steps. Then the next tile's copies start into all stages
// but the last, through which the sums leave meanwhile.
//
// Weights are read by a type that has
//
//   Raw, kRawSlices                  What a lane loads for so many slices.
//   load(stage, slice)               Loads that.
//   expand(a, raw, atom, slice)      An atom's fragments. `slice` counts within the Raw.
//   block_scale(stage, atom)         If the tile promotes.
//   depth_scales(raw, slice)         If kScalesDepth.
//   run_channel(run), column(half)   Where an atom's sums belong; see staging.cuh.
#pragma once

#include <cstddef>
#include <cstdint>

#include "cuda/operands/pairs.cuh"
#include "cuda/sm80/scaling.cuh"

namespace evenmoe::detail::sm80 {

/// A stage goes by its address in shared memory.
template <class S>
class Ring {
 public:
  __device__ Ring(std::byte* memory, int stages)
      : first_(ptx::shared_address(memory)), stages_(stages) {}

  [[nodiscard]] __device__ int stages() const { return stages_; }
  [[nodiscard]] __device__ std::uint32_t stage(int index) const {
    return first_ + (index * S::kStageBytes);
  }
  [[nodiscard]] __device__ std::uint32_t last() const { return stage(stages_ - 1); }
  [[nodiscard]] __device__ std::uint32_t after(std::uint32_t stage) const {
    return stage == last() ? first_ : stage + S::kStageBytes;
  }
  static __device__ std::byte* at(std::uint32_t stage) {
    return static_cast<std::byte*>(__cvta_shared_to_generic(stage));
  }

  /// Until the oldest step's copies have landed, for all threads.
  __device__ __forceinline__ void wait() const {
    ptx::wait_for_copies<S::kConfig.many_stages() - 2>();
    if constexpr (S::kConfig.more_stages() < S::kConfig.many_stages()) {
      if (stages_ == S::kConfig.more_stages()) ptx::wait_for_copies<S::kConfig.more_stages() - 2>();
    }
    if (stages_ == S::kConfig.few_stages()) ptx::wait_for_copies<S::kConfig.few_stages() - 2>();
    ptx::sync_block();
  }

 private:
  std::uint32_t first_;
  int stages_;
};

template <class S>
__device__ __forceinline__ void multiply_add(float (&sums)[4], const std::uint32_t (&a)[4],
                                             std::uint32_t b_low, std::uint32_t b_high) {
  if constexpr (S::kOperands != Operands::kFp8) {
    ptx::mma_sync<S::kProductType>(sums, a, b_low, b_high);
  } else {
#if __CUDA_ARCH__ == 890 || __CUDA_ARCH__ >= 1200
    ptx::mma_sync_e4m3(sums, a, b_low, b_high);
#else
    // Elsewhere mma.sync has no fp8 tensor cores. Any order of depth serves, if both operands have
    // it, and the compiler widens each word once.
    constexpr DType kHalf = DType::kFloat16;
#pragma unroll
    for (int part = 0; part < 2; ++part) {
      const auto low = [](std::uint32_t codes) { return widen<kHalf>(codes); };
      const auto high = [](std::uint32_t codes) { return widen<kHalf>(half_of(codes, 1)); };
      const std::uint32_t upper = a[2 * part];
      const std::uint32_t lower = a[(2 * part) + 1];
      const std::uint32_t b = part == 0 ? b_low : b_high;
      ptx::mma_sync<kHalf>(sums, {low(upper), low(lower), high(upper), high(lower)}, low(b),
                           high(b));
    }
#endif
  }
}

/// Where float16 rows meet fp32 scales, those go to the rows.
template <class S, int kFragments, class Weights>
__device__ __forceinline__ void multiply_split_rows(
    typename S::Sums& sums, const Weights& weights, const typename Weights::Raw& raw, int slice,
    const std::uint32_t (&rows)[ceil_div(kFragments, 2)][4]) {
  const float4 factors = weights.depth_scales(raw, slice);
  std::uint32_t a[S::kAtoms][4];
#pragma unroll
  for (int atom = 0; atom < S::kAtoms; ++atom) weights.expand(a[atom], raw, atom, slice);
#pragma unroll
  for (int n = 0; n < kFragments; ++n) {
    const Split low = split_scaled(rows[n / 2][n % 2 * 2], factors.x, factors.y);
    const Split high = split_scaled(rows[n / 2][(n % 2 * 2) + 1], factors.z, factors.w);
#pragma unroll
    for (int atom = 0; atom < S::kAtoms; ++atom) {
      multiply_add<S>(sums[atom][n], a[atom], low.near, high.near);
      multiply_add<S>(sums[atom][n], a[atom], low.rest, high.rest);
    }
  }
}

template <class S, int kFragments, class Weights>
__device__ __forceinline__ void multiply_slice(
    typename S::Sums& sums, const Weights& weights, const typename Weights::Raw& raw, int slice,
    const std::uint32_t (&rows)[ceil_div(kFragments, 2)][4]) {
  float4 factors{};
  if constexpr (Weights::kScalesDepth) factors = weights.depth_scales(raw, slice);
  const DepthScales<S> scales(factors);
#pragma unroll
  for (int atom = 0; atom < S::kAtoms; ++atom) {
    const auto add = [&](const std::uint32_t (&a)[4]) {
#pragma unroll
      for (int n = 0; n < kFragments; ++n)
        multiply_add<S>(sums[atom][n], a, rows[n / 2][n % 2 * 2], rows[n / 2][(n % 2 * 2) + 1]);
    };
    std::uint32_t a[4];
    weights.expand(a, raw, atom, slice);
    if constexpr (Weights::kScalesDepth) {
      scales.apply(a, add);
    } else {
      add(a);
    }
  }
}

/// If the depth is a group's rows, it is short and ends anywhere. The last step then has code of
/// its own, which stops after the slices that exist.
template <class S, int kFragments, bool kDepthIsRows, class Weights, class Copier>
__device__ __forceinline__ void multiply_steps(typename S::Sums& sums, const Ring<S>& ring,
                                               int slices, const Weights& weights, Copier& copier) {
  std::uint32_t read = ring.stage(0);
  std::uint32_t write = ring.last();
  std::uint32_t rows[2][ceil_div(kFragments, 2)][4];
  const FragmentLoader<mma::Operand::kB, kDepthIsRows> loader(S::first_row(0));
  const auto load_rows = [&](int slice) {
    constexpr int kWhole = kFragments / 2;
#pragma unroll
    for (int granule = 0; granule < kWhole; ++granule)
      loader.load(rows[slice % 2][granule], read, S::granule_offset(granule), slice);
    if constexpr (kFragments % 2 != 0)
      loader.template load<true>(rows[slice % 2][kWhole], read, S::granule_offset(kWhole), slice);
  };
  // What starts beside the loads of this slice.
  const auto copy = [&](int slice) {
    constexpr bool kSpreads = S::kRowWarps > 1 && S::kOperands == Operands::kPlain;
#pragma unroll
    for (int part = 0; part < kCopyParts; ++part) {
      if (slice != (kSpreads ? part : 1)) continue;
      copier.copy(write, part);
      if (part == kCopyParts - 1) ptx::commit_copies();
    }
  };
  typename Weights::Raw raw = weights.load(ring.at(read), 0);
  load_rows(0);
  copy(0);
  const int steps = ceil_div(slices, kSlices) - (kDepthIsRows ? 1 : 0);
#pragma unroll 1
  for (int step = 0; step < steps; ++step) {
    typename S::Sums unscaled = {};
    typename S::Sums& into = S::kPromotes ? unscaled : sums;
    Promotion<S, kFragments> promotion;
#pragma unroll
    for (int slice = 0; slice < kSlices; ++slice) {
      const int next = (slice + 1) % kSlices;
      if (next == 0) {
        if constexpr (S::kPromotes) promotion.load(weights, ring.at(read));
        ring.wait();
        write = read;
        read = ring.after(read);
      }
      const typename Weights::Raw current = raw;
      if (next % Weights::kRawSlices == 0) raw = weights.load(ring.at(read), next);
      load_rows(next);
      copy(next);
      const int in_raw = slice % Weights::kRawSlices;
      if constexpr (S::kProductType == S::kType) {
        multiply_slice<S, kFragments>(into, weights, current, in_raw, rows[slice % 2]);
      } else {
        multiply_split_rows<S, kFragments>(into, weights, current, in_raw, rows[slice % 2]);
      }
    }
    if constexpr (S::kPromotes) promotion.add(sums, unscaled);
  }
  if constexpr (kDepthIsRows) {
#pragma unroll
    for (int slice = 0; slice < kSlices; ++slice) {
      const typename Weights::Raw current = raw;
      if (slice + 1 < kSlices) {
        raw = weights.load(ring.at(read), slice + 1);
        load_rows(slice + 1);
      }
      if (slice == 0 || (steps * kSlices) + slice < slices)
        multiply_slice<S, kFragments>(sums, weights, current, 0, rows[slice % 2]);
    }
  }
}

/// The whole block works through its tiles. `Work` has
///
///   Tile next()                      With exists() and rows().
///   kDepthIsRows, slices(tile)
///   Copier, copier(tile)             With copy(stage, part), for each part of each step in turn.
///   store(tile, sums, staging)       For each warp, through a stage that no copy touches.
template <class S, class Work, class Weights>
__device__ __forceinline__ void run_tiles(Work& work, const Weights& weights, const Ring<S>& ring) {
  typename S::Sums sums;
  typename Work::Tile tile{};
  typename Work::Tile next = work.next();
  // The first round only copies, and the last only stores.
  for (bool has_sums = false;; has_sums = true) {
    const bool goes_on = next.exists();
    typename Work::Copier copier = work.copier(next);
#pragma unroll 1
    for (int step = 0; goes_on && step < ring.stages() - 1; ++step) {
#pragma unroll
      for (int part = 0; part < kCopyParts; ++part) copier.copy(ring.stage(step), part);
      ptx::commit_copies();
    }
    // Loads that follow the stores wait behind them, which a short tile would feel.
    typename Work::Tile after{};
    if constexpr (Work::kDepthIsRows) after = work.next();
    if (has_sums) work.store(tile, sums, ring.at(ring.last()));
    if (!goes_on) return;
    tile = next;
    // What it loads has a whole tile's time to arrive.
    next = Work::kDepthIsRows ? after : work.next();

#pragma unroll
    for (int at = 0; at < S::kAtoms * 8 * S::kGranules; ++at)
      sums[at / (8 * S::kGranules)][at / 4 % (2 * S::kGranules)][at % 4] = 0;
    ring.wait();
    with_fragments<S>(S::fragments_of(tile.rows()), [&]<int kFragments>() {
      multiply_steps<S, kFragments, Work::kDepthIsRows>(sums, ring, work.slices(tile), weights,
                                                        copier);
    });
    ptx::sync_block();
  }
}

}  // namespace evenmoe::detail::sm80
