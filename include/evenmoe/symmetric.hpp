// Memory that every rank of a team can address: CUDA virtual memory shared by file descriptor or
// fabric handle, or shared memory on the CPU.
#pragma once

#include <cstddef>
#include <memory>
#include <optional>

#include "evenmoe/team.hpp"
#include "evenmoe/tensor.hpp"

namespace evenmoe::comm {

/// Chunks must be multiples of this many bytes: the largest over the usable handle types.
std::size_t granularity(Device device);

/// The same for memory with a multicast view. Throws kUnavailable where there is no multicast.
std::size_t multicast_granularity(Device device, int ranks);

/// All ranks pass the same, but for the device's index.
struct SymmetricOptions {
  Device device;
  std::size_t chunk_bytes = 0;  ///< Positive, and a multiple of granularity().
  std::optional<int> owner =
      std::nullopt;  ///< Only this rank gives a chunk. By default every rank does.
  /// A private chunk that follows the shared ones in the address range; a multiple likewise.
  std::size_t local_bytes = 0;
  /// Also map a view of one chunk that stands for every rank's, until that rank unmaps its own.
  /// Only PTX's multimem instructions may touch it, and a kernel that also uses the range needs
  /// fence.proxy.alias between the two.
  bool multicast = false;
  double timeout = kDefaultTimeout;
};

/// One address range: rank 0's chunk, rank 1's and so on, then the private chunk. It starts as
/// zeros. Copies share the mapping. The last one unmaps it, having waited for its own GPU as
/// cudaFree does, and for no peer; a chunk lives as long as any rank maps it.
class SymmetricMemory {
 public:
  /// Collective. If it fails on one rank it throws on all.
  SymmetricMemory(Team& team, const SymmetricOptions& options);

  [[nodiscard]] std::byte* data() const { return data_; }
  [[nodiscard]] std::size_t bytes() const { return bytes_; }  ///< Of the whole range.
  [[nodiscard]] std::byte* multicast_data() const { return multicast_data_; }  ///< Or null.

 private:
  std::shared_ptr<const void> mapping_;
  std::byte* data_ = nullptr;
  std::byte* multicast_data_ = nullptr;
  std::size_t bytes_ = 0;
};

}  // namespace evenmoe::comm
