#include "cuda/sm80/matmul.cuh"

namespace evenmoe::detail::sm80 {

template void matmul<DType::kBFloat16, Operands::kInt4Symmetric>(const MatmulJob&,
                                                                 const gpu::Queue&);
template void matmul<DType::kFloat16, Operands::kInt4Symmetric>(const MatmulJob&,
                                                                const gpu::Queue&);

}  // namespace evenmoe::detail::sm80
