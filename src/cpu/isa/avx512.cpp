#include "cpu/isa/avx512.hpp"

#include "cpu/simd/instantiate.hpp"

namespace evenmoe::detail::cpu {
namespace {

struct Private;

}  // namespace

const Routines& avx512_routines(DType dtype) {
  return simd::widened_routines<Avx512<Private>>(dtype);
}

const IsaRoutines& avx512_isa_routines() { return simd::isa_routines<Avx512<Private>>(); }

}  // namespace evenmoe::detail::cpu
