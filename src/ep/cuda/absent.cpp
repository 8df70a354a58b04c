// The CUDA executor of a build without nvcc.
#include "core/backend.hpp"
#include "ep/executor.hpp"

namespace evenmoe::detail {

std::unique_ptr<Executor> make_cuda_executor(const ep::BufferOptions& options, int /*local_sms*/) {
  cuda_backend(options.device.index);  // Throws, saying why.
  return nullptr;
}

}  // namespace evenmoe::detail
