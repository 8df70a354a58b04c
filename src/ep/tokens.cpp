// ep::Buffer's plan, dispatch and combine.
#include <array>
#include <optional>

#include "ep/state.hpp"

namespace evenmoe {
namespace detail {
namespace {

PlanArrays arrays_of(const Checker& check, const Geometry& geometry, const ep::Plan& plan) {
  const auto array = [&](std::string_view name, const TensorView& view,
                         std::initializer_list<Axis> axes) {
    check.tensor(name, view, DType::kInt32, axes);
    check.contiguous(name, view);
    return view.data<std::int32_t>();
  };
  const Axis groups{geometry.local_groups ? "m+B" : "E+B", geometry.listed_groups()};
  const Axis rows{"NvS", geometry.capacity};
  return {
      .dst = array("plan.dst", plan.dst, {{"S*K", geometry.picks}}),
      .cu_seqlens = array("plan.cu_seqlens", plan.cu_seqlens, {groups}),
      .experts_to_copy = array("plan.experts_to_copy", plan.experts_to_copy,
                               {{"R", geometry.ranks}, {"B", geometry.slots}}),
      .zero_fill_ranges = array("plan.zero_fill_ranges", plan.zero_fill_ranges, {groups, {"", 2}}),
      .remote_stats = array("plan.remote_stats", plan.remote_stats, {{"", 2}}),
      .dup_groups = array("plan.dup_groups", plan.dup_groups, {rows, {"", 3}}),
      .dup_loffs = array("plan.dup_loffs", plan.dup_loffs, {rows}),
      .dup_counts = array("plan.dup_counts", plan.dup_counts, {{"", 2}}),
      .number = plan.number};
}

void check_tokens(const BufferState& state, const Checker& check, std::string_view name,
                  const TensorView& view) {
  if (view.size(0) <= state.options.max_tokens) return;
  check.fail(concat("the number of tokens in ", name),
             concat("be from 0 to ", state.options.max_tokens),
             concat(view.size(0), ", which is over max_tokens"));
}

/// The copies of one operation between the buffer's views and the caller's tensors.
class RowCopies {
 public:
  RowCopies(const BufferState& state, const Checker& check, const PlanArrays& plan)
      : state_(state), check_(check), used_rows_(plan.used_rows(state.geometry)) {}

  void copy_in(std::string_view name, const TensorView& tensor, const TensorView& view) {
    if (is_other(name, tensor, view)) add(tensor, view, false);
  }

  void copy_out(std::string_view name, const std::optional<TensorView>& tensor,
                const TensorView& view, bool zero_rest) {
    if (tensor && is_other(name, *tensor, view)) add(view, *tensor, zero_rest);
  }

  void run(Stream stream) const {
    for (int index = 0; index < count_; ++index) state_.transport->run(jobs_.at(index), stream);
  }

 private:
  [[nodiscard]] bool is_other(std::string_view name, const TensorView& tensor,
                              const TensorView& view) const {
    const Axis rows{"NvS", view.size(0)};
    if (view.rank() == 1) {
      check_.tensor(name, tensor, view.dtype(), {rows});
    } else {
      check_.tensor(name, tensor, view.dtype(), {rows, {"", view.size(1)}});
    }
    check_.contiguous(name, tensor);
    if (tensor.data() == view.data()) return false;
    state_.check_outside(check_, name, tensor);
    return true;
  }

  void add(const TensorView& from, const TensorView& to, bool zero_rest) {
    jobs_.at(count_++) = {.from = {.data = from.data<std::byte>(),
                                   .stride = from.numel() / from.size(0) * size_of(from.dtype())},
                          .to = to.data<std::byte>(),
                          .used_rows = used_rows_,
                          .capacity = state_.geometry.capacity,
                          .zero_rest = zero_rest,
                          .control = state_.transport->peers().control};
  }

  const BufferState& state_;
  const Checker& check_;
  const std::int32_t* used_rows_;
  std::array<CopyRowsJob, 3> jobs_{};
  int count_ = 0;
};

}  // namespace

Plane plane_to_send(const BufferState& state, const Checker& check, std::string_view name,
                    const TensorView& view) {
  if (view.numel() > 0 && view.size(1) > 1 && view.stride(1) != 1) {
    check.fail(name, "have contiguous rows", concat("a column stride of ", view.stride(1)));
  }
  state.check_outside(check, name, view);
  return {.data = view.data<std::byte>(), .stride = view.stride(0) * size_of(view.dtype())};
}

void check_rows(const BufferState& state, const Checker& check, const TensorView& x) {
  check.tensor("x", x, state.options.dtype, {{"T"}, {"H", state.options.hidden}});
  check_tokens(state, check, "x", x);
}

Plane rows_to_send(const BufferState& state, const Checker& check, const TensorView& x) {
  check_rows(state, check, x);
  return plane_to_send(state, check, "x", x);
}

}  // namespace detail

namespace ep {

using detail::Axis;
using detail::Call;
using detail::Elements;
using detail::Entry;

void Buffer::plan(const TensorView& ids, Plan& plan, Stream stream) try {
  const Entry check = state_->enter("plan");
  check.tensor("ids", ids, Elements::kInteger, {{"T"}, {"K", options().top_k}});
  detail::check_tokens(*state_, check, "ids", ids);
  const detail::PlanRequest request{.ids = detail::as_matrix(ids),
                                    .tokens = static_cast<int>(ids.size(0)),
                                    .plan = detail::arrays_of(check, state_->geometry, plan)};
  plan.tokens = request.tokens;
  state_->exchange(Call(Call::Operation::kPlan), stream, [&](detail::Exchange& exchange) {
    plan.number = exchange.plan(request, stream);
  });
} catch (const Error& error) {
  state_->refuse_and_throw(error, stream);
}

void Buffer::dispatch(const Plan& plan, const DispatchTensors& tensors,
                      const DispatchOptions& options, Stream stream) try {
  const Entry check = state_->enter("dispatch");
  const Axis tokens{"the plan's T", plan.tokens};
  const bool fp8 = state_->bytes.scaled || tensors.x.dtype() == DType::kFloat8E4M3;
  const TensorView rows = fp8 ? fp8_rows() : dispatch_rows();
  check.tensor("x", tensors.x, rows.dtype(), {{"T"}, {"H", state_->options.hidden}});
  detail::check_tokens(*state_, check, "x", tensors.x);
  detail::DispatchRequest request{.plan = detail::arrays_of(check, state_->geometry, plan),
                                  .tokens = plan.tokens,
                                  .sources = {plane_to_send(*state_, check, "x", tensors.x)},
                                  .weights = detail::as_matrix(tensors.weights),
                                  .with_weights = tensors.weights.has_value(),
                                  .quantized = fp8 && !state_->bytes.scaled};
  check.tensor("x", tensors.x, tensors.x.dtype(), {tokens, {"H"}});
  if (tensors.weights) {
    check.tensor("weights", *tensors.weights, Elements::kFloat,
                 {tokens, {"K", state_->geometry.top_k}});
    state_->check_outside(check, "weights", *tensors.weights);
  } else if (tensors.weights_out) {
    check.fail("weights", "be given with weights_out", "none");
  }
  if (tensors.scales.has_value() != fp8 || (tensors.scales_out && !tensors.scales)) {
    check.fail("scales", "be given exactly for fp8 rows",
               detail::concat(fp8 ? "none" : "some", " for ", to_string(tensors.x.dtype())));
  }

  const bool full = plan.tokens == state_->options.max_tokens;
  detail::RowCopies copies(*state_, check, request.plan);
  copies.copy_out("rows_out", tensors.rows_out, rows, full);
  copies.copy_out("weights_out", tensors.weights_out, row_weights(), full);
  if (tensors.scales) {
    check.tensor("scales", *tensors.scales, DType::kFloat32,
                 {tokens, {"ceil(H/128)", row_scales().size(1)}});
    request.sources[1] = detail::plane_to_send(*state_, check, "scales", *tensors.scales);
    copies.copy_out("scales_out", tensors.scales_out, row_scales(), full);
  }

  Call call(Call::Operation::kDispatch);
  const bool waits = options.inter_rank_sync || state_->restarted();
  call.with(Call::Option::kInterRankSync, waits)
      .with(Call::Option::kWeights, request.with_weights)
      .with(Call::Option::kScales, fp8)
      .about(request.plan.stamp(state_->geometry), 1);
  state_->exchange(call, stream, [&](detail::Exchange& exchange) {
    if (waits) exchange.barrier(stream);
    exchange.dispatch(request, {}, stream);
    copies.run(stream);
  });
} catch (const Error& error) {
  state_->refuse_and_throw(error, stream);
}

void Buffer::combine(const Plan& plan, const CombineTensors& tensors, const CombineOptions& options,
                     Stream stream) try {
  const Entry check = state_->enter("combine");
  const detail::PlanArrays arrays = detail::arrays_of(check, state_->geometry, plan);
  check.range("plan.tokens", plan.tokens, 0, state_->options.max_tokens);
  const Axis tokens{"the plan's T", plan.tokens};
  detail::RowCopies copies(*state_, check, arrays);
  copies.copy_in("rows", tensors.rows, combine_rows());
  if (tensors.weights) {
    copies.copy_in("weights", *tensors.weights, row_weights());
  } else if (tensors.weights_out || options.apply_weights) {
    check.fail("weights", "be given with weights_out or apply_weights", "none");
  }
  check.tensor("out", tensors.out, state_->bytes.combined_type,
               {tokens, {"H", state_->options.hidden}});
  check.contiguous_rows("out", tensors.out);
  state_->check_outside(check, "out", tensors.out);
  detail::CombineRequest request{.plan = arrays,
                                 .tokens = plan.tokens,
                                 .out = detail::as_matrix(tensors.out),
                                 .apply_weights = options.apply_weights};
  if (tensors.weights_out) {
    check.tensor("weights_out", *tensors.weights_out, DType::kFloat32,
                 {tokens, {"K", state_->geometry.top_k}});
    check.contiguous("weights_out", *tensors.weights_out);
    state_->check_outside(check, "weights_out", *tensors.weights_out);
    request.weights_out = tensors.weights_out->data<float>();
  }

  Call call(Call::Operation::kCombine);
  call.with(Call::Option::kInterRankSync, options.inter_rank_sync)
      .with(Call::Option::kApplyWeights, options.apply_weights)
      .with(Call::Option::kWeights, tensors.weights.has_value())
      .about(arrays.stamp(state_->geometry), 1);
  state_->exchange(call, stream, [&](detail::Exchange& exchange) {
    if (options.inter_rank_sync) exchange.barrier(stream);
    copies.run(stream);
    exchange.combine(request, stream);
    if (options.inter_rank_sync) exchange.barrier(stream);
  });
} catch (const Error& error) {
  state_->refuse_and_throw(error, stream);
}

}  // namespace ep
}  // namespace evenmoe
