#include "ep/pool.hpp"

#include <algorithm>

#include "core/math.hpp"
#include "ep/state.hpp"
#include "ops/arena.hpp"

namespace evenmoe::detail {

SlotTensor dense_experts(const Checker& check, const NamedTensor& tensor, const Axis& experts) {
  const TensorView& view = tensor.view;
  check.placed(tensor.name, view);
  if (view.rank() == 0 || view.size(0) != experts.size) {
    check.fail(tensor.name, concat("have shape [", experts.name, "=", experts.size, ", ...]"),
               shape_text(view));
  }
  const std::int64_t elements = view.numel() / experts.size;
  // Dense means that, in some order, each axis' stride is the size of those before it.
  std::int64_t covered = 1;
  for (int pass = 1; pass < view.rank(); ++pass) {
    for (int axis = 1; axis < view.rank(); ++axis) {
      if (view.stride(axis) == covered) covered *= view.size(axis);
    }
  }
  if (elements > 0 && (covered != elements || (experts.size > 1 && view.stride(0) < elements))) {
    check.fail(tensor.name, "hold each expert densely, in memory of its own", strides_text(view));
  }
  const int size = size_of(view.dtype());
  return {.experts = {.data = view.data<std::byte>(), .stride = view.stride(0) * size},
          .bytes = elements * size};
}

std::vector<SlotTensor> slots_in_range(const Geometry& geometry, const Checker& check,
                                       std::span<const NamedTensor> tensors) {
  std::vector<SlotTensor> slots;
  for (const NamedTensor& tensor : tensors) {
    SlotTensor& slot = slots.emplace_back(dense_experts(check, tensor, {"E+B", geometry.groups()}));
    slot.slots = {.data = slot.experts.row(geometry.experts), .stride = slot.experts.stride};
  }
  return slots;
}

void check_gradient(const Checker& check, const NamedTensor& tensor) {
  if (tensor.view.dtype() != DType::kFloat32) {
    check.fail(tensor.name, "be float32", to_string(tensor.view.dtype()), ErrorCode::kWrongType);
  }
  check.contiguous(tensor.name, tensor.view);
}

SlotLayout::SlotLayout(const Geometry& geometry, const Checker& check,
                       std::span<const NamedTensor> tensors, PoolHalf contents) {
  const std::size_t slots = geometry.balance == ep::Balance::kOff ? 0 : geometry.slots;
  if (slots > 0 && geometry.slots < geometry.local_experts && geometry.max_replicas == 0) {
    check.fail(
        "the buffer",
        concat(
            "have B >= m = ", geometry.local_experts,
            " slots for ordinary parameters (fewer need max_replicas, or the shared [E+B] range)"),
        concat("B = ", geometry.slots));
  }
  for (const NamedTensor& tensor : tensors) {
    SlotTensor& slot =
        tensors_.emplace_back(dense_experts(check, tensor, {"m", geometry.local_experts}));
    slot.slots.stride = contents == PoolHalf::kGradients
                            ? slot.bytes / size_of(tensor.view.dtype()) * size_of(DType::kFloat32)
                            : slot.bytes;
    offsets_.push_back(bytes() + round_up(slots * slot.slots.stride, Arena::kAlignment));
  }
}

std::vector<SlotTensor> SlotLayout::at(std::byte* start) const {
  std::vector<SlotTensor> placed = tensors_;
  for (std::size_t index = 0; index < placed.size(); ++index)
    placed[index].slots.data = start + offsets_[index];
  return placed;
}

void check_room(const Checker& check, PoolHalf purpose, std::size_t needed, std::size_t held) {
  if (needed <= held) return;
  check.fail(
      "the slot pool",
      concat("have ", needed, " bytes for ",
             purpose == PoolHalf::kGradients ? "gradients" : "weights", " (call reserve first)"),
      concat(held));
}

void reserve_pool(const BufferState& state, PoolSizes needed, Stream stream) {
  const Entry check = state.enter("reserve");
  Transport& transport = *state.transport;
  const PoolSizes& held = transport.pool().sizes;
  const PoolSizes sizes{
      .weights = std::max(held.weights, needed.weights),
      .gradients = std::max(held.gradients, needed.gradients),
      .inbox = transport.pool_has_inbox() ? std::max(held.inbox, needed.inbox) : 0};
  if (sizes == held) return;
  if (state.capturing(stream)) {
    check.fail("the slot pool", "be reserved before graph capture", "a first use under capture");
  }
  // Only ranks that are known to be in step may turn to their team, where none can be dropped.
  Call call(Call::Operation::kReserve);
  call.with_size(sizes.weights).with_size(sizes.gradients).with_size(sizes.inbox);
  state.exchange(call, stream, [&](const Exchange& /*exchange*/) {
    transport.barrier(stream);
    transport.executor().synchronize(stream);
    transport.check_peers();
  });
  state.set_up("reserve", [&] { transport.grow_pool(sizes); });
}

}  // namespace evenmoe::detail
