// ep::Buffer's copies of experts, and the way back for their gradients.
#include <algorithm>
#include <array>
#include <utility>

#include "core/math.hpp"
#include "ep/state.hpp"
#include "ops/arena.hpp"

namespace evenmoe {
namespace detail {
namespace {

std::vector<NamedTensor> numbered(std::string_view list, std::span<const TensorView> views) {
  std::vector<NamedTensor> tensors;
  for (const TensorView& view : views) {
    tensors.push_back({.name = concat(list, "[", tensors.size(), "]"), .view = view});
  }
  return tensors;
}

Call call_on(Call::Operation operation, std::span<const TensorView> experts,
             const TensorView& table) {
  Call call(operation);
  call.about(table.data<std::int32_t>(), static_cast<int>(table.numel()));
  for (const TensorView& tensor : experts) call.with("tensor", tensor);
  return call;
}

/// For each tensor, so many contiguous experts or slots.
void poison_planes(const Exchange& exchange, std::span<const SlotTensor> tensors,
                   Plane SlotTensor::* plane, int count, Stream stream) {
  std::vector<PoisonJob::Output> outputs;
  for (const SlotTensor& tensor : tensors)
    outputs.push_back({.data = (tensor.*plane).data, .bytes = count * tensor.bytes});
  poison_outputs(exchange, outputs, stream);
}

/// Checks a tensor of `experts` experts, each of which fills a run of memory, and describes them.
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

struct PoolSlots {
  std::vector<SlotTensor> tensors;
  std::size_t bytes = 0;
};

/// Lays the tensors' slots out in one half of the pool, which may be too small to give addresses.
PoolSlots lay_out_slots(const BufferState& state, const Checker& check,
                        std::span<const NamedTensor> tensors, PoolHalf half) {
  const bool gradients = half == PoolHalf::kGradients;
  const Geometry& geometry = state.geometry;
  const bool copies = geometry.balance != ep::Balance::kOff;
  if (copies && geometry.slots < geometry.local_experts) {
    check.fail("the buffer",
               concat("have B >= m = ", geometry.local_experts,
                      " slots for ordinary parameters (fewer need the shared [E+B] range)"),
               concat("B = ", geometry.slots));
  }
  PoolSlots slots;
  std::vector<std::size_t> offsets;
  for (const NamedTensor& tensor : tensors) {
    SlotTensor& slot =
        slots.tensors.emplace_back(dense_experts(check, tensor, {"m", geometry.local_experts}));
    slot.slots.stride = gradients
                            ? slot.bytes / size_of(tensor.view.dtype()) * size_of(DType::kFloat32)
                            : slot.bytes;
    offsets.push_back(slots.bytes);
    if (copies)
      slots.bytes += round_up<std::size_t>(geometry.slots * slot.slots.stride, Arena::kAlignment);
  }
  const Pool& pool = state.transport->pool();
  if (copies && slots.bytes <= pool.bytes(half)) {
    for (std::size_t index = 0; index < offsets.size(); ++index) {
      slots.tensors[index].slots.data = pool.data(half) + offsets[index];
    }
  }
  return slots;
}

std::vector<SlotTensor> reserved_slots(const BufferState& state, const Checker& check,
                                       std::span<const NamedTensor> tensors, PoolHalf half) {
  PoolSlots slots = lay_out_slots(state, check, tensors, half);
  const std::size_t reserved = state.transport->pool().bytes(half);
  if (slots.bytes > reserved) {
    check.fail(
        "the slot pool",
        concat("have ", slots.bytes, " bytes for ",
               half == PoolHalf::kGradients ? "gradients" : "weights", " (call reserve first)"),
        concat(reserved));
  }
  return std::move(slots.tensors);
}

/// With Balance::kOff there are no slots, and the views have none.
std::vector<TensorView> pool_views(const BufferState& state, std::string_view operation,
                                   std::span<const TensorView> parameters, PoolHalf half) {
  const bool gradients = half == PoolHalf::kGradients;
  const Entry check = state.enter(operation);
  const std::vector<SlotTensor> slots =
      reserved_slots(state, check, numbered("parameters", parameters), half);
  std::vector<TensorView> views;
  for (const TensorView& parameter : parameters) {
    const auto rank = static_cast<std::size_t>(parameter.rank());
    std::array<std::int64_t, TensorView::kMaxRank> shape{};
    std::array<std::int64_t, TensorView::kMaxRank> strides{};
    std::int64_t inner = 1;
    for (int axis = parameter.rank() - 1; axis > 0; --axis) {
      shape.at(axis) = parameter.size(axis);
      strides.at(axis) = gradients ? inner : parameter.stride(axis);
      inner *= parameter.size(axis);
    }
    shape[0] = state.geometry.balance == ep::Balance::kOff ? 0 : state.geometry.slots;
    strides[0] = inner;
    views.emplace_back(
        slots[views.size()].slots.data, gradients ? DType::kFloat32 : parameter.dtype(),
        std::span(shape.data(), rank), std::span(strides.data(), rank), state.options.device);
  }
  return views;
}

const std::int32_t* slot_table(const Checker& check, const Geometry& geometry,
                               const TensorView& view) {
  check.tensor("experts_to_copy", view, DType::kInt32,
               {{"R", geometry.ranks}, {"B", geometry.slots}});
  check.contiguous("experts_to_copy", view);
  return view.data<std::int32_t>();
}

/// Checks every rank's slots for experts like these, and adds them to the experts' description.
void add_slots(const Checker& check, const Geometry& geometry, const TensorView& experts,
               const NamedTensor& slots, SlotTensor& tensor) {
  const TensorView& view = slots.view;
  if (view.dtype() != experts.dtype()) {
    check.fail(slots.name, concat("be ", to_string(experts.dtype())), to_string(view.dtype()),
               ErrorCode::kWrongType);
  }
  check.placed(slots.name, view);
  bool matches = view.rank() == experts.rank() + 1 && view.size(0) == geometry.ranks &&
                 view.size(1) == geometry.slots;
  for (int axis = 1; matches && axis < experts.rank(); ++axis) {
    matches = view.size(axis + 1) == experts.size(axis);
  }
  if (!matches) {
    check.fail(slots.name,
               concat("have shape [R=", geometry.ranks, ", B=", geometry.slots,
                      ", ...] with experts like those of ", shape_text(experts)),
               shape_text(view));
  }
  bool contiguous = true;
  std::int64_t elements = 1;
  for (int axis = view.rank() - 1; axis > 0; --axis) {
    contiguous = contiguous && (view.size(axis) == 1 || view.stride(axis) == elements);
    elements *= view.size(axis);
  }
  if (elements > 0 && (!contiguous || (geometry.ranks > 1 && view.stride(0) < elements))) {
    check.fail(slots.name, "be contiguous within each rank, in memory of its own",
               strides_text(view));
  }
  tensor.slots = {.data = view.data<std::byte>(), .stride = tensor.bytes};
  tensor.rank_stride = elements > 0 ? view.stride(0) * size_of(view.dtype()) : 0;
}

SlotTensor gradient_slots(const Checker& check, const Geometry& geometry, const ep::Gradients& pair,
                          std::size_t index) {
  const NamedTensor experts{.name = concat("gradients[", index, "].experts"), .view = pair.experts};
  check_gradient(check, experts);
  const bool own = pair.experts.rank() > 0 && pair.experts.size(0) == geometry.local_experts;
  SlotTensor tensor = dense_experts(
      check, experts, own ? Axis{"m", geometry.local_experts} : Axis{"E+B", geometry.groups()});
  if (!own) tensor.experts.data = tensor.experts.row(geometry.first_expert(geometry.rank));
  add_slots(check, geometry, pair.experts,
            {.name = concat("gradients[", index, "].slots"), .view = pair.slots}, tensor);
  return tensor;
}

}  // namespace

std::vector<SlotTensor> slots_in_range(const BufferState& state, const Checker& check,
                                       std::span<const NamedTensor> tensors) {
  std::vector<SlotTensor> slots;
  for (const NamedTensor& tensor : tensors) {
    SlotTensor& slot =
        slots.emplace_back(dense_experts(check, tensor, {"E+B", state.geometry.groups()}));
    slot.slots = {.data = slot.experts.row(state.geometry.experts), .stride = slot.experts.stride};
  }
  return slots;
}

std::vector<SlotTensor> slots_in_pool(const BufferState& state, const Checker& check,
                                      std::span<const NamedTensor> tensors, PoolHalf half,
                                      bool reserved) {
  return reserved ? reserved_slots(state, check, tensors, half)
                  : lay_out_slots(state, check, tensors, half).tensors;
}

void check_gradient(const Checker& check, const NamedTensor& tensor) {
  if (tensor.view.dtype() != DType::kFloat32) {
    check.fail(tensor.name, "be float32", to_string(tensor.view.dtype()), ErrorCode::kWrongType);
  }
  check.contiguous(tensor.name, tensor.view);
}

}  // namespace detail

namespace ep {

using detail::Call;
using detail::call_on;
using detail::Entry;
using detail::numbered;
using detail::poison_planes;
using detail::PoolHalf;
using detail::SlotTensor;

void Buffer::prefetch(const TensorView& experts_to_copy, std::span<const TensorView> tensors,
                      Stream stream) try {
  const Entry check = state_->enter("prefetch");
  const std::vector<SlotTensor> slots =
      slots_in_range(*state_, check, numbered("tensors", tensors));
  const detail::Replicas replicas{
      .experts_to_copy = detail::slot_table(check, state_->geometry, experts_to_copy),
      .tensors = slots};
  state_->exchange(Call(Call::Operation::kPrefetch), stream,
                   [&](detail::Exchange& exchange) { exchange.fill_slots(replicas, stream); });
} catch (const Error& error) {
  state_->refuse_and_throw(error, stream);
}

void Buffer::push_experts(const TensorView& experts_to_copy, std::span<const TensorView> parameters,
                          std::span<const TensorView> slots, Stream stream) try {
  const Entry check = state_->enter("push_experts");
  const detail::Geometry& geometry = state_->geometry;
  if (slots.size() != parameters.size()) {
    check.fail("slots", detail::concat("hold ", parameters.size(), " tensors like parameters"),
               detail::concat(slots.size()));
  }
  const std::vector<detail::NamedTensor> pools = numbered("slots", slots);
  std::vector<SlotTensor> tensors;
  std::vector<detail::PoisonJob::Output> own_slots;
  for (const detail::NamedTensor& parameter : numbered("parameters", parameters)) {
    check.contiguous(parameter.name, parameter.view);
    SlotTensor tensor = detail::dense_experts(check, parameter, {"m", geometry.local_experts});
    detail::add_slots(check, geometry, parameter.view, pools[tensors.size()], tensor);
    tensors.push_back(tensor);
    own_slots.push_back({.data = tensor.slots.data + (geometry.rank * tensor.rank_stride),
                         .bytes = geometry.slots * tensor.bytes});
  }
  const detail::Replicas replicas{
      .experts_to_copy = detail::slot_table(check, geometry, experts_to_copy), .tensors = tensors};
  const Call call = call_on(Call::Operation::kPushExperts, parameters, experts_to_copy);
  state_->exchange(call, stream, [&](detail::Exchange& exchange) {
    exchange.push_slots(replicas, stream);
    poison_outputs(exchange, own_slots, stream);
  });
} catch (const Error& error) {
  state_->refuse_and_throw(error, stream);
}

void Buffer::reduce_gradients(const TensorView& experts_to_copy,
                              std::span<const Gradients> gradients, Stream stream) try {
  const Entry check = state_->enter("reduce_gradients");
  std::vector<SlotTensor> slots;
  Call call(Call::Operation::kReduceGradients);
  for (const Gradients& pair : gradients) {
    slots.push_back(detail::gradient_slots(check, state_->geometry, pair, slots.size()));
    call.with("tensor", pair.experts);
  }
  const detail::Replicas replicas{
      .experts_to_copy = detail::slot_table(check, state_->geometry, experts_to_copy),
      .tensors = slots};
  call.about(replicas.experts_to_copy, static_cast<int>(experts_to_copy.numel()));
  state_->exchange(call, stream, [&](detail::Exchange& exchange) {
    exchange.reduce_slots(replicas, stream);
    poison_planes(exchange, slots, &SlotTensor::experts, state_->geometry.local_experts, stream);
  });
} catch (const Error& error) {
  state_->refuse_and_throw(error, stream);
}

void Buffer::reserve(std::span<const TensorView> parameters, bool gradients, Stream stream) try {
  const Entry check = state_->enter("reserve");
  const std::vector<detail::NamedTensor> tensors = numbered("parameters", parameters);
  const detail::Pool& held = state_->transport->pool();
  const auto needed = [&](PoolHalf half) {
    return std::max(held.bytes(half), detail::lay_out_slots(*state_, check, tensors, half).bytes);
  };
  const std::size_t weight_bytes = needed(PoolHalf::kWeights);
  const std::size_t gradient_bytes = gradients ? needed(PoolHalf::kGradients) : held.gradient_bytes;
  if (weight_bytes == held.weight_bytes && gradient_bytes == held.gradient_bytes) return;
  if (state_->capturing(stream)) {
    check.fail("the slot pool", "be reserved before graph capture", "a first use under capture");
  }
  // Only ranks that are known to be in step may turn to their team, where none can be dropped.
  Call call(Call::Operation::kReserve);
  call.with_size(weight_bytes).with_size(gradient_bytes);
  detail::Transport& transport = *state_->transport;
  state_->exchange(call, stream, [&](const detail::Exchange& /*exchange*/) {
    transport.barrier(stream);
    transport.executor().synchronize(stream);
    transport.check_peers();
  });
  state_->set_up("reserve", [&] { transport.grow_pool(weight_bytes, gradient_bytes); });
} catch (const Error& error) {
  state_->refuse_and_throw(error, stream);
}

std::vector<TensorView> Buffer::replicas(std::span<const TensorView> parameters) const {
  return detail::pool_views(*state_, "replicas", parameters, PoolHalf::kWeights);
}

std::vector<TensorView> Buffer::replica_gradients(std::span<const TensorView> parameters) const {
  return detail::pool_views(*state_, "replica_gradients", parameters, PoolHalf::kGradients);
}

void Buffer::push_replicas(const TensorView& experts_to_copy,
                           std::span<const TensorView> parameters, Stream stream) try {
  const Entry check = state_->enter("push_replicas");
  const std::vector<SlotTensor> slots = detail::reserved_slots(
      *state_, check, numbered("parameters", parameters), PoolHalf::kWeights);
  const detail::Replicas replicas{
      .experts_to_copy = detail::slot_table(check, state_->geometry, experts_to_copy),
      .tensors = slots,
      .pooled = true,
      .planned = false};
  if (options().balance == Balance::kOff) return;
  const Call call = call_on(Call::Operation::kPushReplicas, parameters, experts_to_copy);
  state_->exchange(call, stream, [&](detail::Exchange& exchange) {
    exchange.barrier(stream);
    exchange.fill_slots(replicas, stream);
    exchange.barrier(stream);
    poison_planes(exchange, slots, &SlotTensor::slots, state_->geometry.slots, stream);
  });
} catch (const Error& error) {
  state_->refuse_and_throw(error, stream);
}

void Buffer::reduce_replica_gradients(const TensorView& experts_to_copy,
                                      std::span<const TensorView> gradients, Stream stream) try {
  const Entry check = state_->enter("reduce_replica_gradients");
  const std::vector<detail::NamedTensor> tensors = numbered("gradients", gradients);
  for (const detail::NamedTensor& tensor : tensors) detail::check_gradient(check, tensor);
  const std::vector<SlotTensor> slots =
      detail::reserved_slots(*state_, check, tensors, PoolHalf::kGradients);
  const detail::Replicas replicas{
      .experts_to_copy = detail::slot_table(check, state_->geometry, experts_to_copy),
      .tensors = slots,
      .pooled = true,
      .planned = false};
  if (options().balance == Balance::kOff) return;
  const Call call = call_on(Call::Operation::kReduceReplicaGradients, gradients, experts_to_copy);
  state_->exchange(call, stream, [&](detail::Exchange& exchange) {
    exchange.reduce_slots(replicas, stream);
    poison_planes(exchange, slots, &SlotTensor::experts, state_->geometry.local_experts, stream);
  });
} catch (const Error& error) {
  state_->refuse_and_throw(error, stream);
}

}  // namespace ep
}  // namespace evenmoe
