#include "layer/replica_slots.hpp"

#include <algorithm>
#include <string>
#include <utility>

#include "ops/choose_kernel.hpp"
#include "ops/operand.hpp"

namespace evenmoe::detail::layer {
namespace {

void append(std::vector<NamedTensor>& tensors, std::string_view name,
            const std::optional<TensorView>& view) {
  if (view) tensors.push_back({.name = std::string(name), .view = *view});
}

void append_factors(std::vector<NamedTensor>& tensors, const Projection& projection) {
  if (!projection.adapter) return;
  append(tensors, projection.names->a->weights, projection.adapter->a);
  append(tensors, projection.names->b->weights, projection.adapter->b);
}

}  // namespace

Plane ReplicaSlots::Tensors::slots_of(std::string_view name) const {
  const auto found = std::ranges::find(named, name, &NamedTensor::name);
  return found == named.end() ? Plane{} : slots[found - named.begin()].slots;
}

const TensorView* ReplicaSlots::Tensors::short_matrices() const {
  return named.empty() || named[0].view.dtype() == DType::kFloat32 ? nullptr : &named[0].view;
}

void ReplicaSlots::accept(const Request& request, bool pooled, Call& call) {
  request_ = &request;
  pooled_ = pooled;
  if (!copies_experts()) return;
  std::vector<NamedTensor>& named = weights_.named;
  const auto projections = {&request.gate_up, &request.down};
  for (const Projection* each : projections) {
    append_factors(named, *each);
    append(named, each->names->input_scales, each->weights.input_scales);
    append(named, each->names->bias, each->bias);
    append(named, each->names->extra, extra_of(each->weights));
    append(named, each->names->scales, each->weights.scales);
  }
  for (const Projection* each : projections)
    append(named, each->names->weights, each->weights.data);

  call.with(request.activation).with(pooled ? "own" : "range", request.gate_up.weights.data);
  for (const auto& [name, view] : named) call.with(name, view);
  for (const Projection* each : projections) {  // In the fast layout, shapes do not tell these.
    const FastContents contents = each->weights.fast_contents();
    call.with_size(static_cast<int>(contents.format))
        .with_size(static_cast<int>(contents.scale_dtype));
  }
  if (pooled) {
    weights_.layout = {state_.geometry, check_, named, PoolHalf::kWeights};
  } else {
    weights_.slots = slots_in_range(state_.geometry, check_, named);
  }
}

void ReplicaSlots::accept(const Gradients& gradients, Call& call) {
  using enum Call::Option;
  const auto accept_one = [&](const Projection& projection, const ProjectionGradients& wanted,
                              std::array<Call::Option, 3> options) {
    const ProjectionNames& names = *projection.names;
    Tensors& tensors = gradients_.at(index_of(projection));
    append(tensors.named, names.weights_gradient, wanted.weights);
    append(tensors.named, names.bias_gradient, wanted.bias);
    append(tensors.named, names.a->weights_gradient, wanted.a);
    append(tensors.named, names.b->weights_gradient, wanted.b);
    if (wanted.weights) check_.contiguous(names.weights_gradient, *wanted.weights);
    for (const NamedTensor& gradient : std::span(tensors.named).subspan(wanted.weights ? 1 : 0))
      check_gradient(check_, gradient);
    if (uses_pool())
      tensors.layout = {state_.geometry, check_, tensors.named, PoolHalf::kGradients};

    const auto [of_weights, of_bias, of_adapter] = options;
    call.with(of_weights, wanted.weights.has_value()).with(of_bias, wanted.bias.has_value());
    call.with(of_adapter, wanted.a || wanted.b);
    if (wanted.a || wanted.b) call.with_size((wanted.a ? 1 : 0) + (wanted.b ? 2 : 0));
  };
  accept_one(request_->gate_up, gradients.gate_up,
             {kGateUpGradient, kGateUpBiasGradient, kGateUpAdapterGradients});
  accept_one(request_->down, gradients.down,
             {kDownGradient, kDownBiasGradient, kDownAdapterGradients});
}

std::size_t ReplicaSlots::gradient_bytes(const Projection& projection, PoolGrowth growth) const {
  std::vector<NamedTensor> expected;
  if (growth != PoolGrowth::kNone) append_factors(expected, projection);
  if (growth == PoolGrowth::kToTrain) {
    append(expected, projection.names->bias, projection.bias);
    if (projection.weights.format == Format::kNone || request_->precision.trains_in_fp8())
      append(expected, projection.names->weights, projection.weights.data);
  }
  return std::max(gradients_.at(index_of(projection)).layout.bytes(),
                  SlotLayout(state_.geometry, check_, expected, PoolHalf::kGradients).bytes());
}

void ReplicaSlots::take_scratch(Arena& arena) {
  std::int64_t elements = 0;
  for (const Tensors& tensors : gradients_) {
    if (const TensorView* view = tensors.short_matrices(); view != nullptr && uses_pool())
      elements = std::max(elements, view->numel());
  }
  scratch_ = arena.take<float>(elements);
}

void ReplicaSlots::locate(PoolGrowth growth, Stream stream) {
  if (!uses_pool()) return;
  const Transport& transport = *state_.transport;
  const Pool& pool = transport.pool();
  const std::size_t weight_bytes = weights_.layout.bytes();
  const std::size_t of_gate_up = gradient_bytes(request_->gate_up, growth);
  const std::size_t of_down = gradient_bytes(request_->down, growth);
  const std::size_t bytes = std::max(down_offset() + of_down, of_gate_up);
  const std::size_t inbox = std::max(of_gate_up, of_down) / state_.geometry.slots;
  if (growth != PoolGrowth::kNone) {
    const std::size_t missing = bytes - std::min(bytes, pool.sizes.gradients);
    reserve_pool(state_, {.weights = std::max(weight_bytes, missing), .inbox = inbox}, stream);
  }
  check_room(check_, PoolHalf::kWeights, weight_bytes, pool.sizes.weights);
  check_room(check_, PoolHalf::kGradients, bytes, pool.sizes.weights + pool.sizes.gradients);
  if (transport.pool_has_inbox()) check_room(check_, PoolHalf::kGradients, inbox, pool.sizes.inbox);

  const auto place = [&](Tensors& tensors, std::size_t offset) {
    tensors.slots = tensors.layout.at(pool.memory.data + offset);
  };
  place(weights_, 0);
  place(gradients_[kOfGateUp], 0);
  place(gradients_[kOfDown], down_offset());
  for (Tensors& tensors : gradients_) {
    if (tensors.short_matrices() == nullptr) continue;
    SlotTensor& matrices = tensors.slots.front();
    matrices.bytes = matrices.slots.stride;
    matrices.experts = {.data = reinterpret_cast<std::byte*>(scratch_), .stride = matrices.bytes};
  }
}

std::vector<PoisonJob::Output> ReplicaSlots::outputs() const {
  std::vector<PoisonJob::Output> outputs;
  for (const Tensors& tensors : gradients_) {
    for (const auto& [name, view] : tensors.named) {
      outputs.push_back(
          {.data = view.data<std::byte>(), .bytes = view.numel() * size_of(view.dtype())});
    }
  }
  return outputs;
}

void ReplicaSlots::serve(ForwardJobs& jobs) const {
  if (!uses_pool()) return;
  serve(jobs.gate_up, kGateUp);
  serve(jobs.down, kDown);
  serve(jobs.gate_up_adapter);
  serve(jobs.down_adapter);
  serve(jobs.quantize_picks, request_->gate_up);
  serve(jobs.quantize_activation, request_->down);
  serve(jobs.keep_activation, request_->down);
}

void ReplicaSlots::serve(BackwardJobs& jobs) const {
  if (!uses_pool()) return;
  DownJobs& down = jobs.down;
  if (down.matmul) serve(down.matmul->matmul, kDown);
  if (down.of_codes) serve(*down.of_codes, kDown);
  if (down.routing) serve(down.routing->down, kDown);
  if (jobs.gate_up.matmul) serve(*jobs.gate_up.matmul, kGateUp);
  serve(down.adapter);
  serve(jobs.gate_up.adapter);
}

void ReplicaSlots::serve(MatmulJob& job, const ProjectionNames& names) const {
  const Plane weights = weights_.slots_of(names.weights);
  const Plane scales = weights_.slots_of(names.scales);
  const Plane extra = weights_.slots_of(names.extra);
  job.pool = {.data = weights.data,
              .expert_stride = weights.stride / size_of(job.weights.dtype),
              .experts = state_.geometry.slots,
              .bias = job.bias,
              .scales = scales.data,
              .scales_expert_stride = scales.stride / size_of(job.weights.encoding.scales.dtype),
              .extra = extra.data,
              .extra_expert_stride = extra.stride / size_of(job.weights.encoding.extra.dtype)};
  if (job.bias.data == nullptr) return;
  const Plane bias = weights_.slots_of(names.bias);
  job.pool.bias.data = bias.data;
  job.pool.bias.row_stride = bias.stride / size_of(job.bias.dtype);
}

void ReplicaSlots::serve(std::optional<AdapterJobs>& jobs) const {
  if (!jobs) return;
  serve(jobs->to_rank.job, *jobs->to_rank.names);
  if (jobs->from_rank) serve(jobs->from_rank->job, *jobs->from_rank->names);
}

void ReplicaSlots::serve(std::optional<QuantizeJob>& job, const Projection& projection) const {
  if (!job) return;
  const Plane scales = weights_.slots_of(projection.names->input_scales);
  job->pool_scales = {.data = scales.data, .row_stride = scales.stride / size_of(DType::kFloat32)};
}

std::optional<RoundGradientJob> ReplicaSlots::postpone_rounding(
    ParameterJobs& jobs, const std::int32_t* exported) const {
  if (!uses_pool() || !jobs.weights || jobs.weights->job.out.dtype == DType::kFloat32)
    return std::nullopt;
  GradientOutput& out = jobs.weights->job.out;
  void* const rounded = std::exchange(out.data, scratch_);
  const DType dtype = std::exchange(out.dtype, DType::kFloat32);
  if (family_of(jobs.weights->kernel).rounds_by_expert) {
    out.rounded = rounded;
    out.unfinished = exported;
  }
  return RoundGradientJob{.from = out, .to = rounded, .dtype = dtype};
}

ParameterJobs ReplicaSlots::for_replicas(ParameterJobs jobs, const Projection& projection) const {
  const Tensors& tensors = gradients_.at(index_of(projection));
  const ProjectionNames& names = *projection.names;
  const auto redirect = [&](GradientOutput& out, std::string_view name) {
    out = {.data = tensors.slots_of(name).data,
           .experts = state_.geometry.slots,
           .expert_elements = out.expert_elements,
           .accumulate = true,  // So that the idle slots need no visit.
           .source = WeightSource::kPool};
  };
  if (jobs.weights) {
    redirect(jobs.weights->job.out, names.weights_gradient);
    jobs.weights->job.overlap = {};
    jobs.weights->job.parts = nullptr;
    // These took the replicas' rows too.
    jobs.weights->round_gathered.reset();
    jobs.weights->round_sorted.reset();
  }
  if (jobs.a) redirect(jobs.a->job.out, names.a->weights_gradient);
  if (jobs.b) redirect(jobs.b->job.out, names.b->weights_gradient);
  if (jobs.bias) redirect(jobs.bias->out, names.bias_gradient);
  return jobs;
}

}  // namespace evenmoe::detail::layer
