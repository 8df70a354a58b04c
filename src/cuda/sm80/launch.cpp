// From a job's type to the file that was compiled for it.
#include "cuda/families.hpp"
#include "cuda/kernels.hpp"

namespace evenmoe::detail::portable {

constinit const gpu::Launchers kLaunchers{
    .matmul =
        [](const MatmulJob& job, Kernel, const gpu::Queue& queue) {
          gpu::with_float_type(job.product_dtype(),
                               [&]<DType kType>() { matmul<kType>(job, queue); });
        },
    .weight_gradient =
        [](const WeightGradientJob& job, const gpu::Queue& queue) {
          gpu::with_float_type(job.sorted.dtype,
                               [&]<DType kType>() { weight_gradient<kType>(job, queue); });
        }};

}  // namespace evenmoe::detail::portable
