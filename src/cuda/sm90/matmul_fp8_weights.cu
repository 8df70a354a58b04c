#include "cuda/sm90/matmul.cuh"

namespace evenmoe::detail::sm90 {

template void matmul<DType::kBFloat16, Operands::kFp8Weights>(const MatmulJob&, Kernel,
                                                              const gpu::Queue&);

}  // namespace evenmoe::detail::sm90
