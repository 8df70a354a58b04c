// Handles of GPU memory, and how they travel between ranks.
#pragma once

#include <memory>
#include <vector>

#include "comm/bootstrap/bootstrap.hpp"
#include "comm/memory/cuda/gpu.hpp"

namespace evenmoe::detail {

/// Physical memory or a multicast object. The last copy releases it.
using Handle = std::shared_ptr<CUmemGenericAllocationHandle>;

Handle create_memory(const Gpu& gpu, std::size_t bytes, HandleType type);
Handle create_multicast(const Gpu& gpu, std::size_t bytes, HandleType type, int ranks);

/// Collective: the type that the environment asks for, or the best that all ranks have.
HandleType choose_handle_type(Bootstrap& bootstrap, const Gpu& gpu);

/// Collective: what `make` returns on each rank, which may be null, by rank.
std::vector<Handle> share_handles(Bootstrap& bootstrap, const Gpu& gpu, HandleType type,
                                  const std::function<Handle()>& make);

}  // namespace evenmoe::detail
