// vdpbf16ps multiplies two pairs of bf16 into each fp32 lane, so a word holds two elements and
// nothing is widened. The instruction takes subnormals, those below 2^-126, as zero.
#include "cpu/isa/avx512.hpp"
#include "cpu/simd/instantiate.hpp"

namespace evenmoe::detail::cpu {
namespace {

struct Paired {
  using Isa = Avx512<Paired>;
  using Element = BFloat16;
  using Floats = Isa::Floats;
  static constexpr int kStepDepth = 2;

  static Floats along_depth(const BFloat16* from) { return _mm512_loadu_ps(from); }

  static Floats across_channels(const BFloat16* from, std::int64_t depth_stride) {
    return std::bit_cast<Floats>(Isa::extend(from) | Isa::extend(from + depth_stride) << 16);
  }

  static Floats multiply_add(Floats a, Floats b, Floats sum) {
    return _mm512_dpbf16_ps(sum, std::bit_cast<__m512bh>(a), std::bit_cast<__m512bh>(b));
  }
};

}  // namespace

const Routines& avx512_bf16_routines() { return simd::kRoutines<Paired, avx512_isa_routines>; }

}  // namespace evenmoe::detail::cpu
