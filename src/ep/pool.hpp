// The slots for replicas, which all layers share: where they lie in the pool, and how that grows.
#pragma once

#include <cstddef>
#include <span>
#include <string>
#include <vector>

#include "ep/transport.hpp"
#include "ops/check.hpp"

namespace evenmoe::detail {

class BufferState;

/// A tensor of experts, and the name that errors give it.
struct NamedTensor {
  std::string name;
  TensorView view;
};

/// Checks a tensor of so many experts, each of which fills a run of memory, and describes them.
SlotTensor dense_experts(const Checker& check, const NamedTensor& tensor, const Axis& experts);

/// For [E + B, ...] tensors.
std::vector<SlotTensor> slots_in_range(const Geometry& geometry, const Checker& check,
                                       std::span<const NamedTensor> tensors);

/// That it is fp32 and contiguous.
void check_gradient(const Checker& check, const NamedTensor& tensor);

/// The B slots of each of this rank's [m, ...] tensors, in their order. Those for gradients are
/// fp32. With Balance::kOff they take no room.
class SlotLayout {
 public:
  SlotLayout() = default;
  SlotLayout(const Geometry& geometry, const Checker& check, std::span<const NamedTensor> tensors,
             PoolHalf contents);

  [[nodiscard]] std::size_t bytes() const { return offsets_.back(); }
  /// Of those before this tensor's.
  [[nodiscard]] std::size_t bytes_before(std::size_t tensor) const { return offsets_.at(tensor); }
  [[nodiscard]] std::vector<SlotTensor> at(std::byte* start) const;

 private:
  std::vector<SlotTensor> tensors_;
  std::vector<std::size_t> offsets_{0};
};

/// Throws unless the pool holds so many bytes for this purpose.
void check_room(const Checker& check, PoolHalf purpose, std::size_t needed, std::size_t held);

/// Collective, unless the pool has these sizes already.
void reserve_pool(const BufferState& state, PoolSizes needed, Stream stream);

}  // namespace evenmoe::detail
