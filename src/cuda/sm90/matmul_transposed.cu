#include "cuda/sm90/epilogue/transposed.cuh"
#include "cuda/sm90/mainloop/transposed.cuh"
#include "cuda/sm90/matmul.cuh"

namespace evenmoe::detail::sm90 {

template <DType kType>
void transposed_matmul(const MatmulJob& job, const gpu::Queue& queue) {
  const auto start = [&]<class Reader>() {
    launch<TransposedMainloop<Reader>, TransposedEpilogue>(job, job, queue);
  };
  using enum Operands;
  const Operands operands = operands_of(job);
  if (is_int4(operands)) return start.template operator()<TransposedPackedReader<kInt4, kType>>();
  if (is_packed(operands))
    return start.template operator()<TransposedPackedReader<kMxfp4, kType>>();
  if (operands == kInt8Channel)
    return start.template operator()<TransposedByteReader<kInt8Channel, kType>>();
  start.template operator()<TransposedByteReader<kFp8Channel, kType>>();
}

template void transposed_matmul<DType::kBFloat16>(const MatmulJob&, const gpu::Queue&);
template void transposed_matmul<DType::kFloat16>(const MatmulJob&, const gpu::Queue&);

}  // namespace evenmoe::detail::sm90
