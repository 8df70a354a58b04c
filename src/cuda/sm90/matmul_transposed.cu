#include <type_traits>

#include "cuda/sm90/epilogue/transposed.cuh"
#include "cuda/sm90/mainloop/transposed.cuh"
#include "cuda/sm90/matmul.cuh"

namespace evenmoe::detail::sm90 {

template <DType kType>
void transposed_matmul(const MatmulJob& job, const gpu::Queue& queue) {
  const auto start = [&]<Operands kOperands>() {
    using Reader =
        std::conditional_t<is_packed(kOperands), TransposedPackedReader<kOperands, kType>,
                           TransposedByteReader<kOperands, kType>>;
    launch<TransposedMainloop<Reader>, TransposedEpilogue>(job, job, queue);
  };
  using enum Operands;
  const Operands operands = operands_of(job);
  if (is_int4(operands)) return start.template operator()<kInt4>();
  switch (operands) {
    case kMxfp4: return start.template operator()<kMxfp4>();
    case kNvfp4: return start.template operator()<kNvfp4>();
    case kScaledFp8: return start.template operator()<kScaledFp8>();
    case kInt8Channel: return start.template operator()<kInt8Channel>();
    default: break;
  }
  // Rows that share a scale are as those of a block.
  if (operands == kFp8Weights || job.weights.encoding.scales.row_stride == 0)
    return start.template operator()<kFp8Weights>();
  start.template operator()<kFp8Channel>();
}

template void transposed_matmul<DType::kBFloat16>(const MatmulJob&, const gpu::Queue&);
template void transposed_matmul<DType::kFloat16>(const MatmulJob&, const gpu::Queue&);

}  // namespace evenmoe::detail::sm90
