// The CUDA backend of a build without nvcc.
#include "core/backend.hpp"
#include "evenmoe/error.hpp"

namespace evenmoe {

int cuda_device_count() { return 0; }

namespace detail {

const Backend& cuda_backend(int /*index*/) {
  throw Error(
      ErrorCode::kUnavailable,
      "this build of evenmoe is CPU-only; install it again with nvcc 12.8 or later on PATH");
}

std::string cuda_version() { return {}; }

}  // namespace detail
}  // namespace evenmoe
