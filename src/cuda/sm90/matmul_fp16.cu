#include "cuda/sm90/matmul.cuh"

namespace evenmoe::detail::sm90 {

template void matmul<DType::kFloat16, Operands::kPlain>(const MatmulJob&, Kernel,
                                                        const gpu::Queue&);

}  // namespace evenmoe::detail::sm90
