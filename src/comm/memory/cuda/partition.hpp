#pragma once

#include <vector>

#include "comm/memory/cuda/gpu.hpp"
#include "evenmoe/tensor.hpp"

namespace evenmoe::detail {

/// What comm::partition_gpu() remembers. The streams and their contexts are never destroyed.
std::vector<Stream> create_partitions(const Gpu& gpu, int parts);

}  // namespace evenmoe::detail
