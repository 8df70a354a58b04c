#include "cuda/sm90/matmul.cuh"

namespace evenmoe::detail::sm90 {

template void matmul<DType::kBFloat16, Operands::kInt4Symmetric>(const MatmulJob&, Kernel,
                                                                 const gpu::Queue&);
template void matmul<DType::kFloat16, Operands::kInt4Symmetric>(const MatmulJob&, Kernel,
                                                                const gpu::Queue&);

}  // namespace evenmoe::detail::sm90
