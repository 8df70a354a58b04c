#include "layer/ranks.hpp"

#include <algorithm>
#include <optional>

#include "core/message.hpp"

namespace evenmoe::detail::layer {
namespace {

Plane plane_of(const Matrix& rows) {
  return {.data = static_cast<std::byte*>(rows.data),
          .stride = rows.row_stride * size_of(rows.dtype)};
}

/// Has a dispatch send what the job writes.
void send_codes(DispatchRequest& dispatch, const QuantizeJob& quantize) {
  dispatch.quantized = true;
  dispatch.sources[0] = plane_of(quantize.to.first.elements);
  dispatch.sources[1] = plane_of(quantize.to.first.encoding.scales);
}

Product product_of(const Backend& backend, const MatmulJob& matmul, Kernel kernel,
                   const std::optional<AdapterJobs>& adapter, Stream stream) {
  const auto run = [=, &backend, &matmul, &adapter](const Overlap& overlap, Columns columns) {
    MatmulJob part = matmul;
    part.overlap = overlap;
    part.columns = columns;
    part.follows_matmul = matmul.follows_matmul && !overlap.with_transfer;
    multiply(backend, part, kernel, adapter, stream);
  };
  return {.run = run,
          .overlaps = family_of(kernel).overlaps && !(adapter && adapter->update),
          .depth = matmul.depth};
}

}  // namespace

Ranks::Ranks(const ep::Buffer& buffer, Call::Operation operation, const ep::LayerCall& identity,
             PoolGrowth growth)
    : state_(*buffer.state_),
      call_(operation),
      check_(state_.enter(call_.name())),
      growth_(growth) {
  call_.with(identity);
  if (!identity.stamp) return;
  check_.tensor("the stamp", *identity.stamp, DType::kInt32, {{"", 1}});
  stamp_ = identity.stamp->data<std::int32_t>();
}

Axis Ranks::accept(const Request& request) {
  const Geometry& geometry = state_.geometry;
  const TensorView& gate_up = request.gate_up.weights.data;
  request_ = &request;
  if (const std::optional<Operand>& rows = request.quantized_x) {
    check_rows(state_, check_, request.x);
    x_ = plane_to_send(state_, check_, "x", rows->data);
    x_scales_ =
        plane_to_send(state_, check_, "the scales of x", rows->scales.value_or(TensorView()));
  } else {
    x_ = rows_to_send(state_, check_, request.x);
  }
  check_.tensor("ids", request.ids, Elements::kInteger,
                {{"T"}, {"the buffer's K", geometry.top_k}});
  check_outside("weights", request.weights);
  pooled_ = gate_up.size(0) == geometry.local_experts;
  if (!pooled_ && gate_up.size(0) != geometry.groups()) {
    check_.fail("gate_up",
                concat("hold this rank's m=", geometry.local_experts,
                       " experts, or the E+B=", geometry.groups(), " of the shared range"),
                shape_text(gate_up));
  }
  if (request.pre_activation) check_outside("pre_activation", *request.pre_activation);

  const bool quantized = request.precision.activation != Format::kNone;
  call_.with(Call::Option::kFp8Training, request.precision.trains_in_fp8())
      .with(Call::Option::kQuantizeActivations, quantized)
      .with(Call::Option::kUe8m0, quantized && request.precision.scales == ScaleFormat::kUe8m0);
  call_.with(Call::Option::kFp8Rows, sends_fp8())
      .with(Call::Option::kBitwiseInvariance, request.bitwise_invariance);
  slots_.accept(request, pooled_, call_);
  choose_path();
  return {"NvS", geometry.capacity};
}

void Ranks::accept(const Gradients& gradients) {
  if (!pooled_) {
    check_.fail("gate_up", "hold this rank's experts (the shared range has no backward pass)",
                shape_text(request_->gate_up.weights.data));
  }
  if (!gradients.x || !gradients.weights) {
    check_.fail("the gradients of x and weights", "be given across ranks", "none");
  }
  grad_out_ = plane_to_send(state_, check_, kOutGradient, gradients.out);
  check_outside(kXGradient, *gradients.x);
  check_outside(kWeightsGradient, *gradients.weights);
  // The gradient of gate_up reads x last.
  if (gradients.gate_up.weights || gradients.gate_up.a)
    check_.distinct(kXGradient, *gradients.x, "x", request_->x);
  slots_.accept(gradients, call_);
}

bool Ranks::sends_fp8() const {
  return request_->precision.x != Format::kNone &&
         !request_->quantizes_picks(/*across_ranks=*/true) &&
         !request_->gate_up.takes_rounded_rows();
}

void Ranks::check_outside(std::string_view name, const TensorView& view) const {
  state_.check_outside(check_, name, view);
}

/// Only this rank's tokens are known to the host. Its peers likely have as many; but they may be
/// full while it is empty, so a large buffer never counts on fewer than a few rows an expert.
int Ranks::expected_group_rows() const {
  constexpr int kFewRows = 8;
  const Geometry& geometry = state_.geometry;
  const auto mean = [&](int picks) {
    return ceil_div(picks, std::min(std::max(picks, 1), geometry.local_experts));
  };
  return std::max(mean(static_cast<int>(request_->ids.numel())),
                  std::min(mean(geometry.picks), kFewRows));
}

Rows Ranks::take_rows(Arena& arena) {
  const Geometry& geometry = state_.geometry;
  const auto take = [&](std::int64_t count) { return arena.take<std::int32_t>(count); };
  const std::int64_t groups = geometry.groups();
  // A rank computes its own experts, and those of one other rank.
  const bool imports = geometry.ranks > 1 && geometry.balance != ep::Balance::kOff;
  const int layout_groups =
      max_groups(geometry.capacity, geometry.local_experts * std::int64_t{imports ? 2 : 1});
  planning_ = {.plan = {.dst = take(geometry.picks),
                        .cu_seqlens = take(groups),
                        .experts_to_copy = take(std::int64_t{geometry.ranks} * geometry.slots),
                        .zero_fill_ranges = take(2 * groups),
                        .remote_stats = take(2),
                        .dup_groups = take(std::int64_t{3} * geometry.capacity),
                        .dup_loffs = take(geometry.capacity),
                        .dup_counts = take(2)},
               .layout = {.groups = arena.take<Group>(layout_groups),
                          .row_slot = primary_rows(),
                          .claims = arena.take<std::uint32_t>(kClaimCounters),
                          .max_groups = layout_groups,
                          .padding = geometry.padding}};
  planning_.ids = as_matrix(request_->ids);
  planning_.tokens = static_cast<int>(request_->x.size(0));
  planning_.pooled = pooled_;
  planning_.by_pick = request_->bitwise_invariance;
  if (slots_.has_gradients()) {
    planning_.exported = take(geometry.local_experts);
    planning_.postponed = take(geometry.local_experts);
  }
  slots_.take_scratch(arena);
  return {.layout = planning_.layout,
          .max_rows = geometry.capacity,
          .expected_group_rows = expected_group_rows(),
          .scratch = arena.take(check_.backend().matmul_scratch_bytes())};
}

RowSource Ranks::rows() const {
  return {.matrix = {.data = state_.transport->regions().rows,
                     .row_stride = state_.options.hidden,
                     .column_stride = 1,
                     .dtype = state_.options.dtype},
          .width = state_.options.hidden};
}

RowSource Ranks::delivered_rows() const {
  RowSource delivered = rows();
  delivered.slots_per_row = primary_rows() != nullptr ? 1 : 0;
  return delivered;
}

/// The tuned kernels gather fp8 rows only within 4 GiB. Beyond that, duplicates are copied.
std::int32_t* Ranks::primary_rows() const {
  const std::int64_t fp8_bytes = std::int64_t{state_.geometry.capacity} * state_.options.hidden;
  const bool too_far = request_->precision.x != Format::kNone && fp8_bytes >= INT32_MAX;
  return too_far ? nullptr : state_.primary_rows();
}

Overlap Ranks::deliver(Exchange& exchange, const DispatchRequest& request, const Replicas& replicas,
                       bool overlaps, Stream stream) const {
  if (primary_rows() != nullptr) return exchange.deliver(request, replicas, overlaps, stream);
  exchange.dispatch(request, replicas, stream);
  return {};
}

QuantizedRows Ranks::quantized_rows() const {
  const auto [elements, scales] =
      state_.bytes.planes(state_.transport->regions(), state_.geometry.capacity, true);
  return {.elements = reinterpret_cast<std::uint8_t*>(elements.data),
          .scales = reinterpret_cast<float*>(scales.data)};
}

RowWeights Ranks::row_weights() const {
  return {.matrix = {.data = state_.transport->regions().weights, .row_stride = 1}, .by_row = true};
}

DispatchRequest Ranks::dispatch_of(const Plane& rows) const {
  return {.plan = planning_.plan,
          .tokens = planning_.tokens,
          .sources = {rows},
          .weights = as_matrix(request_->weights),
          .with_weights = true,
          .zero_padding = false};
}

Replicas Ranks::replicas(std::span<const SlotTensor> slots) const {
  return {.experts_to_copy = planning_.plan.experts_to_copy, .tensors = slots, .pooled = pooled_};
}

void Ranks::run(ForwardJobs& jobs, const TensorView& out, Stream stream) {
  slots_.locate(growth_, stream);
  slots_.serve(jobs);
  planning_.stamp = stamp_;
  DispatchRequest dispatch = dispatch_of(x_);
  dispatch.quantized = sends_fp8();
  if (dispatch.quantized && jobs.quantize_x) {  // Each token is quantised on its own rank.
    send_codes(dispatch, *jobs.quantize_x);
  } else if (dispatch.quantized) {
    dispatch.sources[1] = x_scales_;
  } else if (jobs.quantize_x || jobs.widen_x) {
    dispatch.sources[0] = plane_of(
        {.data = jobs.widen_x ? jobs.widen_x->to.first.elements.data : jobs.quantize_x->rounded,
         .row_stride = request_->x.size(1),
         .dtype = request_->x.dtype()});
  }

  const Backend& backend = check_.backend();
  state_.exchange(call_, stream, [&](Exchange& exchange) {
    if (planning_.tokens > 0) jobs.prepare_x(backend, stream);
    // Planning also waits until no peer still multiplies with the slots of the layer before.
    exchange.plan(planning_, stream);
    jobs.gate_up.overlap =
        deliver(exchange, dispatch, replicas(slots_.weights()), jobs.starts_with_overlap(), stream);
    jobs.activate(backend, stream);
    exchange.multiply_and_combine(
        product_of(backend, jobs.down, jobs.plan.down, jobs.down_adapter, stream), {},
        {.plan = planning_.plan,
         .tokens = planning_.tokens,
         .out = as_matrix(out),
         .apply_weights = jobs.down.terms.gammas.data == nullptr,
         .by_pick = planning_.by_pick},
        stream);
    exchange.barrier(stream);
  });
}

void Ranks::compute_replica_gradients(const Exchange& exchange, const ParameterJobs& jobs,
                                      const Projection& projection, Stream stream) const {
  const std::span slots = slots_.gradients_of(projection);
  if (slots.empty()) return;
  exchange.clear_own_slots(replicas(slots), stream);
  slots_.for_replicas(jobs, projection).run(check_.backend(), stream);
}

Overlap Ranks::send_gradients_home(Exchange& exchange, const Projection& projection, bool overlaps,
                                   Stream stream) const {
  const std::span slots = slots_.gradients_of(projection);
  return slots.empty() ? Overlap{} : exchange.start_reducing(replicas(slots), overlaps, stream);
}

void Ranks::wait_for_gradients(Exchange& exchange, const Projection& projection,
                               Stream stream) const {
  const std::span slots = slots_.gradients_of(projection);
  if (slots.empty()) return exchange.barrier(stream);
  exchange.finish_reducing(replicas(slots), stream);
  if (slots_.must_leave_zeros()) exchange.clear_own_slots(replicas(slots), stream);
}

/// No product follows these. So some of the rank's own experts wait, to hide the replicas' way.
void Ranks::compute_gate_up_gradients(Exchange& exchange, BackwardJobs& jobs, Stream stream) const {
  const Projection& gate_up = request_->gate_up;
  ParameterJobs& parameters = jobs.gate_up.parameters;
  std::optional<MatrixGradient>& weights = parameters.weights;
  const bool postpones = weights && family_of(weights->kernel).overlaps &&
                         !slots_.gradients_of(gate_up).empty() && exchange.overlaps_on(stream);
  if (postpones) weights->job.parts = planning_.postponed;
  jobs.run_gate_up_parameters(check_.backend(), stream);
  compute_replica_gradients(exchange, parameters, gate_up, stream);
  const Overlap overlap = send_gradients_home(exchange, gate_up, postpones, stream);
  if (postpones) {
    weights->job.part = 1;
    weights->job.overlap = overlap;
    check_.backend().weight_gradient(weights->job, weights->kernel, stream);
  }
  wait_for_gradients(exchange, gate_up, stream);
}

// The buffer's rows hold the output's gradient, then x's gradient, then x; and its weights the
// routing weights, then their gradient. So training needs no more rows than inference. The order
// also lets gradients take the place of weights in the pool; see replica_slots.hpp.
void Ranks::run(BackwardJobs& jobs, const Gradients& gradients, Stream stream) {
  DownJobs& down = jobs.down;
  GateUpJobs& gate_up = jobs.gate_up;
  // accept() has seen to it that these are wanted.
  // NOLINTBEGIN(bugprone-unchecked-optional-access)
  const RoutingGradientJob& routing = *down.routing;
  MatmulJob& through_down = down.of_codes ? *down.of_codes : down.matmul->matmul;
  const Product grad_x =
      product_of(check_.backend(), *gate_up.matmul, gate_up.kernel, gate_up.adapter, stream);
  const CombineRequest combine{.plan = planning_.plan,
                               .tokens = planning_.tokens,
                               .out = as_matrix(*gradients.x),
                               .weights_out = gradients.weights->data<float>(),
                               .by_pick = planning_.by_pick};
  // NOLINTEND(bugprone-unchecked-optional-access)
  slots_.locate(growth_, stream);
  slots_.serve(jobs);
  const auto round_down = slots_.postpone_rounding(down.parameters, planning_.exported);
  const auto round_gate_up = slots_.postpone_rounding(gate_up.parameters, planning_.exported);
  call_.about(stamp_, stamp_ != nullptr ? 1 : 0);

  const Backend& backend = check_.backend();
  const auto prepare = [&](const Plane& rows, const std::optional<RoundingJobs>& rounding) {
    DispatchRequest dispatch = dispatch_of(rows);
    if (!rounding || !rounding->travels) return dispatch;
    if (planning_.tokens > 0) backend.run(rounding->quantize, stream);
    send_codes(dispatch, rounding->quantize);
    return dispatch;
  };
  state_.exchange(call_, stream, [&](Exchange& exchange) {
    const DispatchRequest gradient = prepare(grad_out_, jobs.round_grad_out);
    exchange.plan(planning_, stream);
    through_down.overlap =
        deliver(exchange, gradient, replicas(slots_.weights()), jobs.starts_with_overlap(), stream);
    jobs.run_through_down(backend, stream);
    down.parameters.run(backend, stream);
    compute_replica_gradients(exchange, down.parameters, request_->down, stream);
    backend.run(routing, stream);
    if (gate_up.quantize) backend.run(*gate_up.quantize, stream);
    const Overlap overlap = send_gradients_home(exchange, request_->down, grad_x.overlaps, stream);
    exchange.multiply_and_combine(grad_x, overlap, combine, stream);
    wait_for_gradients(exchange, request_->down, stream);  // No peer reads the rows afterwards.
    if (round_down) backend.run(*round_down, stream);

    if (gate_up.reads_x()) {
      DispatchRequest dispatch = prepare(x_, jobs.round_x);
      dispatch.with_weights = false;
      const Overlap with_x = deliver(exchange, dispatch, {}, jobs.ends_with_overlap(), stream);
      if (gate_up.parameters.weights) gate_up.parameters.weights->job.overlap = with_x;
    }
    if (gradients.gate_up.any()) compute_gate_up_gradients(exchange, jobs, stream);
    if (round_gate_up) backend.run(*round_gate_up, stream);
    poison_outputs(exchange, slots_.outputs(), stream);
  });
}

}  // namespace evenmoe::detail::layer
