#include "cuda/sm80/general/matmul.cuh"

namespace evenmoe::detail::portable {

template void matmul<DType::kBFloat16>(const MatmulJob&, const gpu::Queue&);

}  // namespace evenmoe::detail::portable
