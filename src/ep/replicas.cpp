// ep::Buffer's copies of experts, and the way back for their gradients.
#include <array>

#include "ep/pool.hpp"
#include "ep/state.hpp"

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

std::vector<SlotTensor> reserved_slots(const BufferState& state, const Checker& check,
                                       std::span<const NamedTensor> tensors, PoolHalf half) {
  const SlotLayout layout(state.geometry, check, tensors, half);
  const Pool& pool = state.transport->pool();
  check_room(check, half, layout.bytes(), pool.bytes(half));
  return layout.at(pool.data(half));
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
      slots_in_range(state_->geometry, check, numbered("tensors", tensors));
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
    exchange.clear_own_slots(replicas, stream);
    poison_planes(exchange, slots, &SlotTensor::experts, state_->geometry.local_experts, stream);
  });
} catch (const Error& error) {
  state_->refuse_and_throw(error, stream);
}

void Buffer::reserve(std::span<const TensorView> parameters, bool gradients, Stream stream) try {
  const Entry check = state_->enter("reserve");
  const std::vector<detail::NamedTensor> tensors = numbered("parameters", parameters);
  const auto bytes = [&](PoolHalf half) {
    return detail::SlotLayout(state_->geometry, check, tensors, half).bytes();
  };
  const std::size_t gradient_bytes = gradients ? bytes(PoolHalf::kGradients) : 0;
  reserve_pool(*state_,
               {.weights = bytes(PoolHalf::kWeights),
                .gradients = gradient_bytes,
                .inbox = gradient_bytes / state_->geometry.slots},
               stream);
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
    exchange.clear_own_slots(replicas, stream);
    poison_planes(exchange, slots, &SlotTensor::experts, state_->geometry.local_experts, stream);
  });
} catch (const Error& error) {
  state_->refuse_and_throw(error, stream);
}

}  // namespace ep
}  // namespace evenmoe
