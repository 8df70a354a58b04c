#include "cpu/isa/avx512.hpp"

#include "cpu/simd/instantiate.hpp"

namespace evenmoe::detail::cpu {
namespace {

struct Private;

}  // namespace

const Routines& avx512_routines(DType dtype) {
  return simd::widened_routines<Avx512<Private>>(dtype);
}

}  // namespace evenmoe::detail::cpu
