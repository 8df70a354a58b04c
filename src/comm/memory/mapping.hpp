// What each kind of device provides for symmetric memory. The options have been checked.
#pragma once

#include <cstddef>
#include <memory>

#include "comm/bootstrap/bootstrap.hpp"
#include "evenmoe/symmetric.hpp"

namespace evenmoe::detail {

struct Mapping {
  std::shared_ptr<const void> owner;
  std::byte* data = nullptr;
  std::byte* multicast_data = nullptr;
};

/// In the error for ranks that were told to use fabric handles, and cannot.
inline constexpr std::string_view kFabricHandles = "fabric handle, which needs an IMEX channel";

/// Of the chunks that precede the private one.
inline std::size_t shared_bytes(const comm::SymmetricOptions& options, int ranks) {
  return options.chunk_bytes * (options.owner ? 1 : ranks);
}

std::size_t host_granularity();
Mapping map_host_memory(Bootstrap& bootstrap, const comm::SymmetricOptions& options);

std::size_t cuda_granularity(int device);
std::size_t cuda_multicast_granularity(int device, int ranks);
/// Collective. Throws kUnavailable on all ranks if two of their GPUs lack native atomics between
/// them, as over PCIe.
void require_peer_atomics(Bootstrap& bootstrap, int device);
/// Collective.
bool any_share_a_gpu(Bootstrap& bootstrap, int device);
Mapping map_cuda_memory(Bootstrap& bootstrap, const comm::SymmetricOptions& options);

}  // namespace evenmoe::detail
