// The part of a DownBackwardJob that follows its matmul, for one row.
#pragma once

#include <algorithm>

#include "core/jobs/backward.hpp"
#include "cpu/simd/activation.hpp"
#include "cpu/simd/vector.hpp"

namespace evenmoe::detail::cpu::simd {

template <class Isa, class T>
[[gnu::flatten]] void activation_backward(const DownBackwardJob& job, std::int64_t row,
                                          float weight, float scale) {
  using V = Vector<Isa>;
  using Floats = typename Isa::Floats;
  constexpr int kLanes = Isa::kLanes;
  const Activation activation = job.activation;
  const int width = job.matmul.width;
  const int channels = activation.gated ? 2 * width : width;
  const T* kept = static_cast<const T*>(job.pre_activation) + (row * channels);
  T* grad_kept = static_cast<T*>(job.grad_pre_activation) + (row * channels);
  T* output = static_cast<T*>(job.matmul.output) + (row * width);

  Floats dot{};
  for (int n = 0; n < width; n += kLanes) {
    const int count = width - n;
    const auto load = [&](const T* from) {
      return Edge<Widened<Isa, T>>::along_depth(from + n, 1, count);
    };
    const Floats gradient = load(output) * scale;
    const Floats gate = load(kept);
    const Floats up = activation.gated ? load(kept + width) : Floats{};
    const Floats value = Activations<Isa>::apply(activation, gate, up);
    const auto to = Activations<Isa>::backward(activation, gate, up, weight * gradient);
    dot = Isa::fma(gradient, value, dot);
    V::store_some(weight * value, output + n, count);
    if (activation.interleaved) {
      V::store_some(V::template interleave<0>(to.gate, to.up), grad_kept + (2 * n), 2 * count);
      if (2 * count <= kLanes) continue;
      V::store_some(V::template interleave<1>(to.gate, to.up), grad_kept + (2 * n) + kLanes,
                    (2 * count) - kLanes);
    } else {
      V::store_some(to.gate, grad_kept + n, count);
      if (activation.gated) V::store_some(to.up, grad_kept + width + n, count);
    }
  }
  const int parts = dot_parts(width);
  float* dots = job.dots + (row * parts);
  dots[0] = V::sum(dot);
  std::fill_n(dots + 1, parts - 1, 0.0F);
}

}  // namespace evenmoe::detail::cpu::simd
