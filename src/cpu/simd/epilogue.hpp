// Adds the bias to fp32 accumulators, applies the factors and the activation, and rounds to the
// output's type.
#pragma once

#include "cpu/routines.hpp"
#include "cpu/simd/activation.hpp"
#include "cpu/simd/vector.hpp"

namespace evenmoe::detail::cpu::simd {

template <class Isa, class T>
[[gnu::flatten]] void finish(const Epilogue& epilogue) {
  using V = Vector<Isa>;
  using Floats = typename Isa::Floats;
  const Activation activation = epilogue.activation;
  const Factors factors = epilogue.factors;
  const std::int64_t kept_stride = (activation.gated ? 2 : 1) * epilogue.output_stride;
  for (int row = 0; row < epilogue.rows; ++row) {
    const float* accumulators = epilogue.accumulators + (row * epilogue.accumulator_stride);
    T* output = static_cast<T*>(epilogue.output) + (row * epilogue.output_stride);
    const auto channels = [&](int n) {
      return (V::load(accumulators + n) + (V::load(epilogue.bias + n) * factors.beta)) *
             factors.alpha;
    };
    for (int n = 0; n < epilogue.width; n += Isa::kLanes) {
      Floats gate{};
      Floats up{};
      if (activation.interleaved) {
        const Floats low = channels(2 * n);
        const Floats high = channels((2 * n) + Isa::kLanes);
        gate = V::template alternate<0>(low, high);
        up = V::template alternate<1>(low, high);
      } else {
        gate = channels(n);
        if (activation.gated) up = channels(epilogue.up_column + n);
      }
      if (epilogue.pre_activation != nullptr) {
        T* kept = static_cast<T*>(epilogue.pre_activation) + (row * kept_stride) + n;
        V::store_some(gate, kept, epilogue.width - n);
        if (activation.gated) V::store_some(up, kept + epilogue.output_stride, epilogue.width - n);
      }
      V::store_some(Activations<Isa>::apply(activation, gate, up) * factors.gamma, output + n,
                    epilogue.width - n);
    }
  }
}

}  // namespace evenmoe::detail::cpu::simd
