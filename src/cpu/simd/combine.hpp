// One token's weighted sum, a chunk of columns at a time so that the fp32 sums stay in L1.
#pragma once

#include <algorithm>

#include "core/jobs/forward.hpp"
#include "cpu/simd/vector.hpp"

namespace evenmoe::detail::cpu::simd {

template <class Isa, class T>
[[gnu::flatten]] void combine(const CombineJob& job, std::int64_t token) {
  using V = Vector<Isa>;
  constexpr int kLanes = Isa::kLanes;
  constexpr int kChunk = 1024;
  T* out = static_cast<T*>(job.out.data) + job.out.offset(token, 0);
  if (out == nullptr) {
    const std::int64_t row = first_row_of(job.slot_row, token, job.top_k);
    if (row < 0) return;
    out = static_cast<T*>(const_cast<void*>(job.rows)) + (row * job.width);
  }
  for (int first = 0; first < job.width; first += kChunk) {
    const int width = std::min(kChunk, job.width - first);
    std::array<typename Isa::Floats, kChunk / kLanes> sums{};
    for (int pick = 0; pick < job.top_k; ++pick) {
      const std::int64_t row = job.slot_row[(token * job.top_k) + pick];
      if (row < 0) continue;
      const auto weight =
          V::splat(job.weights.data == nullptr ? 1 : float_at(job.weights, token, pick));
      const T* from = static_cast<const T*>(job.rows) + (row * job.width) + first;
      for (int n = 0; n < width; n += kLanes) {
        auto& sum = sums[n / kLanes];
        sum = Isa::fma(weight, Edge<Widened<Isa, T>>::along_depth(from + n, 1, width - n), sum);
      }
    }
    for (int n = 0; n < width; n += kLanes) {
      V::store_some(sums[n / kLanes], out + first + n, width - n);
    }
  }
}

}  // namespace evenmoe::detail::cpu::simd
