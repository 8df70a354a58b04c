#include "cuda/sm90/matmul.cuh"

namespace evenmoe::detail::sm90 {

template void matmul<Problem{.type = DType::kBFloat16, .operands = Operands::kFp8}>(
    const DownBackwardJob&, Kernel, const gpu::Queue&);

}  // namespace evenmoe::detail::sm90
