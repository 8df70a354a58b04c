#include "cuda/sm90/matmul.cuh"

namespace evenmoe::detail::sm90 {

template void down_backward<DType::kFloat16>(const DownBackwardJob&, Kernel, const gpu::Queue&);

}  // namespace evenmoe::detail::sm90
