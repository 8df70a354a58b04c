#include <algorithm>
#include <cstdint>

#include "layer/passes.hpp"
#include "layer/ranks.hpp"
#include "ops/choose_kernel.hpp"
#include "ops/operand.hpp"

namespace evenmoe::detail::layer {

std::optional<Forward> Forward::of_received() const {
  const Request* received = ranks_ != nullptr ? ranks_->received() : nullptr;
  return received != nullptr ? std::optional(Forward(*received, *ranks_)) : std::nullopt;
}

/// An expert's output may overflow fp16 where its share of the sum does not. One device can compute
/// that sum again from the weights. A token's rank cannot, so there each row is weighted before it
/// is rounded; and likewise beside an adapter, and where the bits must be those of any ranks.
bool Forward::down_applies_weights() const {
  return request_.x.dtype() == DType::kFloat16 &&
         (ranks_ != nullptr || receiver_ != nullptr || request_.bitwise_invariance ||
          request_.has_adapters());
}

Forward::Memory Forward::carve(Workspace workspace) const {
  Arena arena(workspace);
  Memory memory{.rows = take_rows(arena)};
  if (receiver_ != nullptr) memory.rows.expected_group_rows = receiver_->expected_group_rows();
  const int rows = memory.rows.max_rows;
  memory.activation = take_matrix(arena, rows, sizes_.inner, request_.x.dtype());
  memory.outputs = take_results(arena, memory.rows);
  take_quantized_rows(arena, memory);
  if (down_applies_weights()) {
    memory.row_weights = ranks_ != nullptr ? ranks_->row_weights().matrix
                                           : take_matrix(arena, rows, 1, DType::kFloat32).matrix;
  }
  if (request_.has_adapters()) take_adapters(arena, memory);
  memory.bytes = arena.bytes();
  return memory;
}

/// The two adapters use the same memory in turn.
void Forward::take_adapters(Arena& arena, Memory& memory) const {
  const DType dtype = request_.x.dtype();
  const auto take = [&](int width) {
    return take_matrix(arena, memory.rows.max_rows, width, dtype);
  };
  const int channels = request_.gate_up.adapter ? sizes_.channels : 0;
  const int hidden = request_.down.adapter ? sizes_.hidden : 0;
  void* const at_rank = take(std::max(request_.gate_up.rank(), request_.down.rank())).matrix.data;
  void* const update = take(std::max(channels, hidden)).matrix.data;
  const KeptAtRank kept = kept_at_rank(request_, sizes_).value_or(KeptAtRank{at_rank, at_rank});
  memory.gate_up_adapter = {
      .at_rank = contiguous_rows(kept.gate_up, request_.gate_up.rank(), dtype),
      .update = contiguous_rows(update, channels, dtype),
      .base = take(channels)};
  memory.down_adapter = {.at_rank = contiguous_rows(kept.down, request_.down.rank(), dtype),
                         .update = contiguous_rows(update, hidden, dtype)};
}

ForwardJobs Forward::describe(const Memory& memory) const {
  const Precision& precision = request_.precision;
  const SortJob& sort = memory.rows.sort;
  ForwardJobs jobs{
      .gate_up = forward_matmul(memory.rows, rows_of(request_.x), request_.gate_up,
                                memory.activation, request_.activation),
      .down = forward_matmul(memory.rows, memory.activation, request_.down, memory.outputs),
      .plan = {.workspace_bytes = memory.bytes}};
  MatmulJob& gate_up = jobs.gate_up;
  MatmulJob& down = jobs.down;
  if (request_.pre_activation) gate_up.pre_activation = request_.pre_activation->data();
  gate_up.scale_format = down.scale_format = precision.scales;
  gate_up.bitwise_invariance = down.bitwise_invariance = request_.bitwise_invariance;
  down.follows_matmul = !request_.has_adapters();
  if (ranks_ == nullptr && receiver_ == nullptr && take_layer_kernel(jobs, sort)) return jobs;

  down.terms.gammas = memory.row_weights;
  const AdapterSteps steps(check_, memory.rows, request_.kernel, request_.bitwise_invariance);
  // gate_up's kernel decides who quantises the activation, and so comes first.
  if (precision.x != Format::kNone) quantize_x(jobs, memory);
  if (request_.gate_up.adapter) {
    jobs.gate_up_adapter =
        steps.forward(request_.gate_up, rows_of(request_.x), memory.gate_up_adapter, gate_up,
                      precision.x != Format::kNone);
  }
  jobs.plan.gate_up = kernel_for(gate_up);
  if (precision.activation != Format::kNone) quantize_activation(jobs, memory);
  if (request_.down.adapter) {
    jobs.down_adapter = steps.forward(request_.down, memory.activation, memory.down_adapter, down,
                                      precision.activation != Format::kNone);
  }
  jobs.plan.down = kernel_for(down);
  arrange_quantized_rows(jobs, memory);
  if (ranks_ == nullptr && precision.x == Format::kNone && !down_applies_weights() &&
      !request_.has_adapters() && fusions(gate_up, jobs.plan.gate_up).sorts_picks &&
      fusions(down, jobs.plan.down).sorts_picks) {
    gate_up.picks = down.picks = {.ids = sort.ids, .top_k = sort.top_k};
  }
  return jobs;
}

/// Hands the whole layer to a kernel that takes both projections, if that is the choice.
bool Forward::take_layer_kernel(ForwardJobs& jobs, const SortJob& sort) const {
  if (sort.slots == 0 || request_.quantized_x || request_.has_adapters()) return false;
  const Precision& precision = request_.precision;
  jobs.gate_up.picks = {.ids = sort.ids,
                        .top_k = sort.top_k,
                        .quantizes = precision.x != Format::kNone,
                        .static_scales = request_.gate_up.weights.input_scales.has_value()};
  jobs.down.picks = {.ids = sort.ids,
                     .top_k = sort.top_k,
                     .quantizes = precision.activation != Format::kNone,
                     .static_scales = request_.down.weights.input_scales.has_value(),
                     .combines = true,
                     .weights = as_matrix(request_.weights)};
  if (const auto kernel = choose_layer_kernel(jobs.gate_up, jobs.down, check_.backend().info(),
                                              request_.kernel, check_)) {
    jobs.plan.gate_up = jobs.plan.down = *kernel;
    return true;
  }
  jobs.gate_up.picks = jobs.down.picks = {};
  return false;
}

bool Forward::take_route(ForwardJobs& jobs) const {
  jobs.gate_up.picks.route = jobs.down.picks.route = request_.route;
  if (fusions(jobs.gate_up, jobs.plan.gate_up).routes && fusions(jobs.down, jobs.plan.down).routes)
    return true;
  jobs.gate_up.picks.route = jobs.down.picks.route = nullptr;
  return false;
}

Kernel Forward::kernel_for(const MatmulJob& job) const {
  return choose_kernel(job, check_.backend().info(), request_.kernel, check_);
}

Fusions Forward::fusions(const MatmulJob& job, Kernel kernel) {
  return family_of(kernel).fusions(job);
}

void Forward::check_out(const TensorView& out) const {
  check_rows_like_x(check_, "out", out, request_.x);
  if (ranks_ != nullptr) ranks_->check_outside("out", out);
}

std::size_t Forward::workspace_bytes() const {
  const std::optional<Forward> received = of_received();
  return (received ? *received : *this).carve({}).bytes;
}

ExpertsPlan Forward::plan() const {
  const std::optional<Forward> received = of_received();
  const Forward& pass = received ? *received : *this;
  return pass.describe(pass.carve({})).plan;
}

void Forward::run(const TensorView& out, Workspace workspace, Stream stream) const {
  check_out(out);
  const std::optional<Forward> received = of_received();
  const Forward& pass = received ? *received : *this;
  const Memory memory = pass.carve(workspace);
  ForwardJobs jobs = pass.describe(memory);
  check_workspace(check_, workspace, memory.bytes, request_, out);
  if (received)
    return ranks_->run(jobs.down, [&] { pass.multiply(jobs, memory, stream); }, out, stream);
  if (ranks_ != nullptr) return ranks_->run(jobs, out, stream);
  if (out.size(0) > 0) run_on_one_device(jobs, memory, out, stream);
}

void Forward::multiply(const ForwardJobs& jobs, const Memory& memory, Stream stream) const {
  const Backend& backend = check_.backend();
  const SortJob& sort = memory.rows.sort;
  if (jobs.gate_up.picks.top_k == 0) backend.run(sort, stream);
  jobs.prepare_x(backend, stream);
  if (down_applies_weights()) {
    backend.run(
        RowWeightsJob{.layout = sort.layout,
                      .max_rows = sort.slots,
                      .weights = {.matrix = as_matrix(request_.weights), .top_k = sort.top_k},
                      .out = static_cast<float*>(memory.row_weights.data)},
        stream);
  }
  jobs.activate(backend, stream);
  layer::multiply(backend, jobs.down, jobs.plan.down, jobs.down_adapter, stream);
}

void Forward::run_on_one_device(ForwardJobs& jobs, const Memory& memory, const TensorView& out,
                                Stream stream) const {
  const Backend& backend = check_.backend();
  const SortJob& sort = memory.rows.sort;
  const Matrix weights = as_matrix(request_.weights);
  // An fp16 sum that overflows is computed again from x, so it cannot go over x at once. It waits
  // where the down projection's rows lie.
  const bool recomputes = out.dtype() == DType::kFloat16 && !request_.has_adapters();
  const bool sums_wait = recomputes && out.data() == request_.x.data() && sort.slots > 0;
  const bool down_combines = jobs.down.picks.combines;
  Matrix sums = as_matrix(out);
  if (sums_wait) sums = down_combines ? memory.outputs.matrix : Matrix{.dtype = DType::kFloat16};

  auto again = recomputes ? recompute_job(sort, jobs.down, sums, weights) : std::nullopt;
  if (again) {
    again->first = jobs.gate_up;
    if (jobs.gate_up.slots_per_input == 0 || request_.gate_up.takes_rounded_rows()) {
      // Its quantised rows go by pick, or may have overflowed themselves.
      const StoredStack x = stack_of(request_.quantized_x.value_or(request_.x));
      again->first.input = x.first.elements;
      again->first.input_encoding = x.first.encoding;
    }
    if (jobs.down.input_interleaved) {
      again->last.input = memory.activation.matrix;
      again->last.input_encoding = {};
    }
    if (sums_wait) again->out = as_matrix(out);
  }
  if (request_.route != nullptr && !take_route(jobs)) backend.run(*request_.route, stream);
  const RecomputeJob* const recompute = again ? &*again : nullptr;
  if (down_combines) {
    jobs.down.picks.out = sums;
    jobs.down.picks.recompute = recompute;
    return multiply(jobs, memory, stream);
  }
  if (sort.slots > 0) multiply(jobs, memory, stream);
  CombineJob combine = combine_job(jobs.down, sort.top_k, out.size(0), sums,
                                   down_applies_weights() ? Matrix{} : weights);
  combine.follows_matmul = sort.slots > 0;
  combine.recompute = recompute;
  backend.run(combine, stream);
}

}  // namespace evenmoe::detail::layer
