// GPU memory, partitions and reductions, in a build without nvcc.
#include "comm/collectives/device_ops.hpp"
#include "comm/memory/mapping.hpp"
#include "evenmoe/error.hpp"

namespace evenmoe {
namespace {

[[noreturn]] void refuse(const std::string& prefix = {}) {
  throw Error(ErrorCode::kUnavailable,
              prefix + "this build of evenmoe is CPU-only; install it again with nvcc on PATH");
}

}  // namespace

std::size_t detail::cuda_granularity(int /*device*/) { refuse(); }

std::size_t detail::cuda_multicast_granularity(int /*device*/, int /*ranks*/) { refuse(); }

void detail::require_peer_atomics(Bootstrap& /*bootstrap*/, int /*device*/) { refuse(); }

bool detail::any_share_a_gpu(Bootstrap& /*bootstrap*/, int /*device*/) { refuse(); }

detail::Mapping detail::map_cuda_memory(Bootstrap& /*bootstrap*/,
                                        const comm::SymmetricOptions& /*options*/) {
  refuse();
}

std::shared_ptr<const detail::DeviceOps> detail::make_cuda_ops(int /*index*/) { refuse(); }

std::vector<Stream> comm::partition_gpu(Device /*device*/, int /*parts*/) {
  refuse("partition_gpu: ");
}

}  // namespace evenmoe
