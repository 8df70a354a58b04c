#include "layer/ranks.hpp"

#include <algorithm>
#include <optional>
#include <string>
#include <utility>

#include "core/message.hpp"
#include "ops/operand.hpp"

namespace evenmoe::detail::layer {
namespace {

void append(std::vector<NamedTensor>& tensors, std::string_view name,
            const std::optional<TensorView>& view) {
  if (view) tensors.push_back({.name = std::string(name), .view = *view});
}

/// Where the slots of the tensor of this name start. Without one, nowhere.
Plane slots_of(std::span<const NamedTensor> tensors, std::span<const SlotTensor> slots,
               std::string_view name) {
  const auto found = std::ranges::find(tensors, name, &NamedTensor::name);
  return found == tensors.end() ? Plane{} : slots[found - tensors.begin()].slots;
}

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

}  // namespace

Ranks::Ranks(const ep::Buffer& buffer, Call::Operation operation, const ep::LayerCall& identity,
             Reserve reserve)
    : state_(*buffer.state_),
      call_(operation),
      check_(state_.enter(call_.name())),
      reserve_(std::move(reserve)) {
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
  if (copies_experts()) {
    // In the order that ep::Buffer::experts() documents for reserve().
    const auto projections = {&request.gate_up, &request.down};
    for (const auto* each : projections)
      append(parameters_, each->names->weights, each->weights.data);
    for (const auto* each : projections) append(parameters_, each->names->bias, each->bias);
    for (const auto* each : projections)
      append(parameters_, each->names->scales, each->weights.scales);
    for (const auto* each : projections)
      append(parameters_, each->names->extra, extra_of(each->weights));
    for (const auto* each : projections)
      append(parameters_, each->names->input_scales, each->weights.input_scales);
    for (const auto* each : projections) {
      if (!each->adapter) continue;
      append(parameters_, each->names->a->weights, each->adapter->a);
      append(parameters_, each->names->b->weights, each->adapter->b);
      factors_ += 2;
    }
    call_.with(request.activation).with(pooled_ ? "own" : "range", gate_up);
    for (const auto& [name, view] : parameters_) call_.with(name, view);
    for (const auto* each : projections) {  // In the fast layout, shapes do not tell these apart.
      const FastContents contents = each->weights.fast_contents();
      call_.with_size(static_cast<int>(contents.format))
          .with_size(static_cast<int>(contents.scale_dtype));
    }
    slots_ = pooled_ ? slots_in_pool(state_, check_, parameters_, PoolHalf::kWeights, false)
                     : slots_in_range(state_, check_, parameters_);
  }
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
  const auto add = [&](Call::Option option, std::string_view name,
                       const std::optional<TensorView>& view) {
    call_.with(option, view.has_value());
    append(parameter_gradients_, name, view);
  };
  add(Call::Option::kGateUpGradient, kGateUp.weights_gradient, gradients.gate_up.weights);
  add(Call::Option::kDownGradient, kDown.weights_gradient, gradients.down.weights);
  add(Call::Option::kGateUpBiasGradient, kGateUp.bias_gradient, gradients.gate_up.bias);
  add(Call::Option::kDownBiasGradient, kDown.bias_gradient, gradients.down.bias);
  const auto add_factors = [&](Call::Option option, const ProjectionNames& names,
                               const ProjectionGradients& wanted) {
    add(option, names.a->weights_gradient, wanted.a);
    add(option, names.b->weights_gradient, wanted.b);
    if (wanted.a || wanted.b) call_.with_size((wanted.a ? 1 : 0) + (wanted.b ? 2 : 0));
  };
  add_factors(Call::Option::kGateUpAdapterGradients, kGateUp, gradients.gate_up);
  add_factors(Call::Option::kDownAdapterGradients, kDown, gradients.down);
  for (const NamedTensor& gradient : parameter_gradients_) check_gradient(check_, gradient);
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
  const bool imports = geometry.ranks > 1 && copies_experts();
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
                          .claims = arena.take<std::uint32_t>(kClaimCounters),
                          .max_groups = layout_groups,
                          .padding = geometry.padding}};
  planning_.ids = as_matrix(request_->ids);
  planning_.tokens = static_cast<int>(request_->x.size(0));
  planning_.pooled = pooled_;
  planning_.by_pick = request_->bitwise_invariance;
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

QuantizedRows Ranks::quantized_rows() const {
  const auto [elements, scales] =
      state_.bytes.planes(state_.transport->regions(), state_.geometry.capacity, true);
  return {.elements = reinterpret_cast<std::uint8_t*>(elements.data),
          .scales = reinterpret_cast<float*>(scales.data)};
}

RowWeights Ranks::row_weights() const {
  return {.matrix = {.data = state_.transport->regions().weights, .row_stride = 1}};
}

void Ranks::locate_replicas() {
  if (!pooled_ || !copies_experts()) return;
  if (reserve_) {
    std::vector<TensorView> views(parameters_.size());
    std::ranges::transform(parameters_, views.begin(), &NamedTensor::view);
    // The small ones first, since a pool that is outgrown stays mapped.
    if (factors_ > 0) reserve_(std::span(views).last(factors_), /*gradients=*/true);
    reserve_(views, /*gradients=*/false);
  }
  slots_ = slots_in_pool(state_, check_, parameters_, PoolHalf::kWeights, true);
}

void Ranks::read_replicas(MatmulJob& job, const ProjectionNames& names) const {
  if (!pooled_ || !copies_experts()) return;
  const Plane weights = slots_of(parameters_, slots_, names.weights);
  const Plane scales = slots_of(parameters_, slots_, names.scales);
  const Plane extra = slots_of(parameters_, slots_, names.extra);
  job.pool = {.data = weights.data,
              .expert_stride = weights.stride / size_of(job.weights.dtype),
              .experts = state_.geometry.slots,
              .bias = job.bias,
              .scales = scales.data,
              .scales_expert_stride = scales.stride / size_of(job.weights.encoding.scales.dtype),
              .extra = extra.data,
              .extra_expert_stride = extra.stride / size_of(job.weights.encoding.extra.dtype)};
  if (job.bias.data == nullptr) return;
  const Plane bias = slots_of(parameters_, slots_, names.bias);
  job.pool.bias.data = bias.data;
  job.pool.bias.row_stride = bias.stride / size_of(job.bias.dtype);
}

void Ranks::read_replicas(std::optional<AdapterJobs>& jobs) const {
  if (!jobs) return;
  read_replicas(jobs->to_rank.job, *jobs->to_rank.names);
  if (jobs->from_rank) read_replicas(jobs->from_rank->job, *jobs->from_rank->names);
}

void Ranks::read_replicas(std::optional<QuantizeJob>& job, const Projection& projection) const {
  if (!job || !pooled_ || !copies_experts()) return;
  const Plane scales = slots_of(parameters_, slots_, projection.names->input_scales);
  job->pool_scales = {.data = scales.data, .row_stride = scales.stride / size_of(DType::kFloat32)};
}

ParameterJobs Ranks::for_replicas(ParameterJobs jobs, const Projection& projection,
                                  std::span<const SlotTensor> slots) const {
  if (slots.empty()) return {};
  const auto redirect = [&](GradientOutput& out, std::string_view name) {
    out.data = slots_of(parameter_gradients_, slots, name).data;
    out.experts = state_.geometry.slots;
    out.accumulate = true;  // Slots hold zeros, and the idle ones need no visit.
    out.source = WeightSource::kPool;
  };
  if (jobs.weights) {
    redirect(jobs.weights->job.out, projection.names->weights_gradient);
    // These took the replicas' rows too.
    jobs.weights->round_gathered.reset();
    jobs.weights->round_sorted.reset();
  }
  if (jobs.a) redirect(jobs.a->job.out, projection.names->a->weights_gradient);
  if (jobs.b) redirect(jobs.b->job.out, projection.names->b->weights_gradient);
  if (jobs.bias) redirect(jobs.bias->out, projection.names->bias_gradient);
  return jobs;
}

DispatchRequest Ranks::dispatch_of(const Plane& rows) const {
  return {.plan = planning_.plan,
          .tokens = planning_.tokens,
          .sources = {rows},
          .weights = as_matrix(request_->weights),
          .with_weights = true,
          .zero_padding = false};
}

Replicas Ranks::replicas() const {
  return {.experts_to_copy = planning_.plan.experts_to_copy, .tensors = slots_, .pooled = pooled_};
}

void Ranks::run(ForwardJobs& jobs, const TensorView& out, Stream stream) {
  locate_replicas();
  read_replicas(jobs.gate_up, kGateUp);
  read_replicas(jobs.down, kDown);
  read_replicas(jobs.gate_up_adapter);
  read_replicas(jobs.down_adapter);
  read_replicas(jobs.quantize_picks, request_->gate_up);
  read_replicas(jobs.quantize_activation, request_->down);
  read_replicas(jobs.keep_activation, request_->down);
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
    exchange.dispatch(dispatch, replicas(), stream);
    jobs.multiply(backend, stream);
    exchange.combine({.plan = planning_.plan,
                      .tokens = planning_.tokens,
                      .out = as_matrix(out),
                      .apply_weights = jobs.down.terms.gammas.data == nullptr,
                      .by_pick = planning_.by_pick},
                     stream);
    exchange.barrier(stream);
  });
}

// The buffer's rows hold the output's gradient, then x, then x's gradient; and its weights the
// routing weights, then their gradient. So training needs no more rows than inference.
void Ranks::run(BackwardJobs& jobs, const Gradients& gradients, Stream stream) {
  DownJobs& down = jobs.down;
  GateUpJobs& gate_up = jobs.gate_up;
  // accept() has seen to it that these are wanted.
  // NOLINTBEGIN(bugprone-unchecked-optional-access)
  MatmulJob& through_down = down.matmul->matmul;
  RoutingGradientJob& routing = *down.routing;
  MatmulJob& through_gate_up = *gate_up.matmul;
  const CombineRequest combine{.plan = planning_.plan,
                               .tokens = planning_.tokens,
                               .out = as_matrix(*gradients.x),
                               .weights_out = gradients.weights->data<float>(),
                               .by_pick = planning_.by_pick};
  // NOLINTEND(bugprone-unchecked-optional-access)
  locate_replicas();
  read_replicas(through_down, kDown);
  if (down.of_codes) read_replicas(*down.of_codes, kDown);
  read_replicas(routing.down, kDown);
  read_replicas(through_gate_up, kGateUp);
  read_replicas(down.adapter);
  read_replicas(gate_up.adapter);
  std::vector<SlotTensor> slots;
  if (copies_experts()) {
    slots = slots_in_pool(state_, check_, parameter_gradients_, PoolHalf::kGradients, true);
  }
  std::vector<PoisonJob::Output> outputs;
  outputs.reserve(parameter_gradients_.size());
  for (const auto& [name, view] : parameter_gradients_) {
    outputs.push_back(
        {.data = view.data<std::byte>(), .bytes = view.numel() * size_of(view.dtype())});
  }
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
    exchange.dispatch(gradient, replicas(), stream);
    jobs.run_through_down(backend, stream);
    down.parameters.run(backend, stream);
    for_replicas(down.parameters, request_->down, slots).run(backend, stream);
    backend.run(routing, stream);

    if (gate_up.reads_x()) {
      DispatchRequest dispatch = prepare(x_, jobs.round_x);
      dispatch.with_weights = false;
      exchange.barrier(stream);
      exchange.dispatch(dispatch, {}, stream);
    }
    jobs.run_gate_up_parameters(backend, stream);
    for_replicas(gate_up.parameters, request_->gate_up, slots).run(backend, stream);
    gate_up.multiply(backend, stream);
    exchange.combine(combine, stream);

    // Either way, no peer reads this rank's rows afterwards.
    if (slots.empty()) {
      exchange.barrier(stream);
    } else {
      exchange.reduce_slots(
          {.experts_to_copy = planning_.plan.experts_to_copy, .tensors = slots, .pooled = true},
          stream);
    }
    poison_outputs(exchange, outputs, stream);
  });
}

}  // namespace evenmoe::detail::layer
