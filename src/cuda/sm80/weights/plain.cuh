// Weights that mma.sync takes as they are: 16-bit ones, in either orientation. See mainloop.cuh.
#pragma once

#include <cstddef>
#include <cstdint>

#include "cuda/sm80/staging.cuh"
#include "cuda/sm80/weights/elements.cuh"

namespace evenmoe::detail::sm80 {

template <class S>
struct PlainWeights : AtomsInOrder<S> {
  using Copier = ElementCopier<S>;
  static constexpr int kRawSlices = 1;
  static constexpr bool kScalesDepth = false;

  struct Raw {
    std::uint32_t fragments[S::kAtoms][4];
  };

  __device__ __forceinline__ Raw load(const std::byte* stage, int slice) const {
    const FragmentLoader<mma::Operand::kA, S::kTransposed> loader(S::first_channel(0));
    Raw raw;
#pragma unroll
    for (int atom = 0; atom < S::kAtoms; ++atom) {
      loader.load(raw.fragments[atom], ptx::shared_address(stage) + S::kWeights,
                  S::atom_offset(atom), slice);
    }
    return raw;
  }

  static __device__ __forceinline__ void expand(std::uint32_t (&a)[4], const Raw& raw, int atom,
                                                int /*slice*/) {
#pragma unroll
    for (int part = 0; part < 4; ++part) a[part] = raw.fragments[atom][part];
  }
};

}  // namespace evenmoe::detail::sm80
