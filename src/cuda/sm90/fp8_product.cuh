// A tile's product for fp8 weights with fp32 scales.
//
// A panel's sums over one step are formed apart, then scaled and added to the tile's in fp32. That
// applies the scales exactly, and keeps the tensor cores' short fp8 accumulator from losing bits.
// While one warpgroup adds, the other multiplies.
//
// With weights on wgmma's fixed side a lane holds a quarter of the tile's rows, and reads a scale
// for each. In a tall tile those reads, on top of wgmma's own, saturate shared memory. So that one
// is multiplied upright: 64 rows by the consumer's 128 channels, of which a lane holds two rows.
#pragma once

#include <cstdint>

#include "cuda/sm90/stages.cuh"
#include "cuda/sm90/widen.cuh"

namespace evenmoe::detail::sm90 {

/// Starts a panel's product for one step.
template <class C, int kRows>
__device__ __forceinline__ void start_panel(float (&partial)[kRows / 2], const std::byte* panel,
                                            std::uint64_t rows) {
  if constexpr (C::kOperands == Operands::kFp8) {
    constexpr mma::Shape kShape{mma::Arch::kHopper, C::kShape.m(), kRows, C::kShape.k()};
    const std::uint64_t weights = describe(panel);
    ptx::begin_wgmma();
#pragma unroll
    for (int slice = 0; slice < C::kSlices; ++slice) {
      ptx::wgmma<kShape.code(), C::kRowType, C::kLayout>(partial, weights + (slice * kSliceStride),
                                                         rows + (slice * kSliceStride), slice > 0);
    }
  } else {
    // The lines are 64 bytes, so two share a place in the swizzle. A slice is one piece of a line.
    const int lane = ptx::lane_index();
    const int line = (ptx::thread_index() / ptx::kWarpSize % 4 * 16) + (lane / 4);
#pragma unroll
    for (int slice = 0; slice < C::kSlices; ++slice) {
      const std::byte* codes = panel + (line * C::kTile.k) +
                               ((slice ^ (lane / 8)) * mma::kCoreMatrixBytes) + (lane % 4 * 2);
      std::uint32_t fragment[4];
#pragma unroll
      for (int part = 0; part < 4; ++part) {
        fragment[part] = widen<C::kType>(*reinterpret_cast<const std::uint16_t*>(
            codes + (part % 2 * 8 * C::kTile.k) + (part / 2 * 8)));
      }
#pragma unroll
      for (std::uint32_t& bits : fragment) ptx::pin(bits);
      ptx::begin_wgmma();
      ptx::wgmma<kRows>(partial, fragment, rows + (slice * kSliceStride), slice > 0);
    }
  }
  ptx::commit_wgmma();
}

/// Waits for a panel's product, and adds it.
template <class C, int kRows>
__device__ __forceinline__ void add_panel(float (&sums)[C::kSums], float (&partial)[kRows / 2],
                                          const StageScales<C>& scales, int panel) {
  const float weight = scales.panels[panel];
  ptx::wait_for_wgmma<0>();
  pin<kRows / 2>(partial);
#pragma unroll
  for (int first = 0; first < kRows; first += 16) {
    float factors[4] = {weight, weight, weight, weight};
    if constexpr (C::kOperands == Operands::kFp8) {
      const float4 rows =
          *reinterpret_cast<const float4*>(&scales.rows[first + (ptx::lane_index() % 4 * 4)]);
      factors[0] *= rows.x;
      factors[1] *= rows.y;
      factors[2] *= rows.z;
      factors[3] *= rows.w;
    }
#pragma unroll
    for (int index = 0; index < 8 && first + (2 * index) < kRows; ++index) {
      const int sum = (first / 2) + index;
      sums[sum] = fmaf(partial[sum], factors[(index / 4 * 2) + (index % 2)], sums[sum]);
    }
  }
  pin<kRows / 2>(sums);
}

/// The sums start as zeros.
template <class C, int kRows>
__device__ __forceinline__ void multiply_fp8(Sums<C>& sums, Stages<C>& stages) {
  float partial[kRows / 2];
#pragma unroll 1
  for (int step = 0; step < stages.steps(); ++step) {
    stages.acquire();
#pragma unroll
    for (int panel = 0; panel < C::kPanels; ++panel) {
      start_panel<C, kRows>(partial, stages.panels() + (panel * C::kPanelBytes), stages.rows());
      if (panel == 0 && step == 0) stages.release_held();
      add_panel<C, kRows>(sums[panel], partial, stages.scales(),
                          (stages.consumer() * C::kPanels) + panel);
    }
    __syncwarp();
    stages.advance();
    stages.release(step);
  }
}

/// A panel's sums are those of its first 64 rows, and those of the rest.
template <class C, int kRows>
__device__ __forceinline__ void multiply_fp8_upright(Sums<C>& sums, Stages<C>& stages) {
  constexpr mma::Shape kShape{mma::Arch::kHopper, C::kGranule, kConsumerChannels, C::kShape.k()};
  constexpr int kPanelSums = kShape.output_per_thread() / C::kPanels;
  constexpr int kBandStride = kShape.m() * kLineBytes / mma::kCoreMatrixBytes;
  const int own_rows = ptx::thread_index() % ptx::kWarpgroupSize / 4 * 4;
  float partial[kShape.output_per_thread()];
  // All that a step needs is fetched while the one before is in the tensor cores.
  std::uint64_t weights = 0;
  std::uint64_t rows = 0;
  float2 of_panels;
  float4 of_rows;
  const auto fetch = [&] {
    stages.acquire();
    weights = describe(stages.panels());
    rows = stages.rows();
    of_panels = reinterpret_cast<const float2*>(stages.scales().panels)[stages.consumer()];
    of_rows = *reinterpret_cast<const float4*>(&stages.scales().rows[own_rows]);
  };
  // The first step has code of its own, which saves zeroing the sums.
  const auto multiply = [&]<bool kFirst>(int step) {
#pragma unroll
    for (int band = 0; band < kRows / kShape.m(); ++band) {
      ptx::begin_wgmma();
#pragma unroll
      for (int slice = 0; slice < C::kSlices; ++slice) {
        ptx::wgmma<kShape.code(), C::kRowType, C::kLayout>(
            partial, rows + ((band * kBandStride) + (slice * kSliceStride)),
            weights + (slice * kSliceStride), slice > 0);
      }
      ptx::commit_wgmma();
      if (kFirst && band == 0) stages.release_held();
      const float upper = band == 0 ? of_rows.x : of_rows.z;
      const float lower = band == 0 ? of_rows.y : of_rows.w;
      float factors[C::kPanels][2] = {{upper * of_panels.x, lower * of_panels.x},
                                      {upper * of_panels.y, lower * of_panels.y}};
      pin<2>(factors[0]);
      pin<2>(factors[1]);
      const bool last = band + 1 == kRows / kShape.m();
      if (last) stages.advance();
      if (last && step + 1 < stages.steps()) fetch();
      ptx::wait_for_wgmma<0>();
      pin<kShape.output_per_thread()>(partial);
      if (last) __syncwarp();
      if (last) stages.release(step);
#pragma unroll
      for (int index = 0; index < kShape.output_per_thread(); ++index) {
        float& sum = sums[index / kPanelSums][(band * kPanelSums) + (index % kPanelSums)];
        sum = fmaf(partial[index], factors[index / kPanelSums][index / 2 % 2], kFirst ? 0 : sum);
        ptx::pin(sum);
      }
    }
  };
  fetch();
  multiply.template operator()<true>(0);
#pragma unroll 1
  for (int step = 1; step < stages.steps(); ++step) multiply.template operator()<false>(step);
#pragma unroll
  for (auto& panel : sums) {
#pragma unroll
    for (int sum = kRows / 2; sum < C::kSums; ++sum) panel[sum] = 0;
  }
}

}  // namespace evenmoe::detail::sm90
